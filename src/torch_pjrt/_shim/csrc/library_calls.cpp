// Lets a program on the CPU platform call torch's CPU kernels. _lowering/cpu/library.py writes what is read here.
//
// A call comes in pieces, which XLA's own threads share out, and each piece runs on one thread. So OpenMP never
// starts a team here: its idle threads would spin against XLA's, and change how those of the user's CPU code wait.
#define AT_PER_OPERATOR_HEADERS  // much less to parse
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <pthread.h>
#include <torch/library.h>

#include <bit>
#include <shared_mutex>

#include "xla/ffi/api/ffi.h"

// A build of torch may lack any of these.
extern "C" [[gnu::weak]] void omp_set_num_threads(int);
extern "C" [[gnu::weak]] int MKL_Set_Num_Threads_Local(int);
namespace at::native {
[[gnu::weak]] TORCH_API void mkldnn_matmul(const Tensor&, const Tensor&, const Tensor&, float beta, float alpha);
}

namespace torch_pjrt {
namespace {

namespace ffi = xla::ffi;

// While it lives, kernels use this thread alone, and see none of its modes. It may be the user's own thread.
class Alone {
  const int threads_ = at::get_num_threads();  // the first one on a thread sets OpenMP up, so it comes first
  const int blas_threads_ = MKL_Set_Num_Threads_Local ? MKL_Set_Num_Threads_Local(1) : 0;
  const c10::impl::ForceDispatchKeyGuard plain_{
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  const at::DisableRecordFunctionGuard unobserved_;

 public:
  Alone() {
    if (omp_set_num_threads) omp_set_num_threads(1);
  }
  ~Alone() {
    if (omp_set_num_threads) omp_set_num_threads(threads_);
    if (MKL_Set_Num_Threads_Local) MKL_Set_Num_Threads_Local(blas_threads_);
  }
};

// A fork waits for the pieces that are running, or the child could inherit one of oneDNN's locks held.
std::shared_mutex running;
const int waits_at_fork =
    pthread_atfork([] { running.lock(); }, [] { running.unlock(); }, [] { new (&running) std::shared_mutex; });

// Reads a piece, and runs its calls as it goes.
class Reader {
  enum Tag { kNone, kBool, kInt, kFloat, kString, kList, kView, kCall };
  const int64_t* next_;
  const std::vector<void*>& buffers_;

  int64_t integer() { return *next_++; }

  c10::IntArrayRef integers() {
    const auto count = integer();
    return {std::exchange(next_, next_ + count), size_t(count)};
  }

  std::string string() {
    const auto bytes = integers();
    return {bytes.begin(), bytes.end()};
  }

  c10::IValue list(const c10::TypePtr& type) {
    const auto plain = type->kind() == c10::OptionalType::Kind ? type->containedType(0) : type;
    c10::impl::GenericList elements(plain->expect<c10::ListType>()->getElementType());
    for (auto count = integer(); count > 0; count--) elements.push_back(value(elements.elementType()));
    return elements;
  }

  at::Tensor view() {
    auto* const buffer = static_cast<char*>(buffers_.at(integer()));
    const auto dtype = c10::ScalarType(integer());
    const auto offset = integer() * c10::elementSize(dtype);
    const auto sizes = integers(), strides = integers();
    return at::from_blob(buffer + offset, sizes, strides, at::TensorOptions(dtype));
  }

  c10::IValue value(const c10::TypePtr& type) {
    switch (integer()) {
      case kNone: return {};
      case kBool: return bool(integer());
      case kInt: return integer();
      case kFloat: return std::bit_cast<double>(integer());
      case kString: return string();
      case kList: return list(type);
      case kView: return view();
      case kCall: return run_call().at(0);
    }
    TORCH_CHECK(false, "the call is malformed");
  }

 public:
  std::string op_name;  // of the last one that was started

  Reader(const int64_t* start, const std::vector<void*>& buffers) : next_(start), buffers_(buffers) {}

  torch::jit::Stack run_call() {
    const auto name = op_name = string(), overload = string();
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
    torch::jit::Stack stack;
    for (const auto& argument : op.schema().arguments()) stack.push_back(value(argument.type()));
    op_name = name;
    op.callBoxed(stack);
    for (const auto& returned : stack) {
      const auto target = value(c10::TensorType::get());
      if (target.isNone()) continue;
      const auto &from = returned.toTensor(), &to = target.toTensor();
      TORCH_CHECK(from.sizes() == to.sizes(), "it returned sizes ", from.sizes(), " in place of ", to.sizes());
      to.copy_(from);
    }
    return stack;
  }
};

// It outlives the handler's frame, so it owns all that it needs of that.
struct Work {
  std::vector<int64_t> code;  // the number of pieces, where each starts, and the pieces
  std::vector<void*> buffers;
  ffi::Promise promise;
  std::atomic<int64_t> claimed = 0, finished = 0;
  std::once_flag has_failed;
  std::optional<ffi::Error> error;

  int64_t pieces() const { return code[0]; }

  // No thread waits for another: the one that finishes last goes on with the program.
  void take_part() {
    for (int64_t piece; (piece = claimed++) < pieces();) {
      attempt(Reader(&code[code[1 + piece]], buffers));
      if (++finished == pieces()) error ? promise.SetError(*error) : promise.SetAvailable();
    }
  }

  void attempt(Reader reader) {
    const auto fail = [&](const char* what) {
      const auto message = "torch's CPU kernel for " + reader.op_name + " failed: " + what;
      std::call_once(has_failed, [&] { error = ffi::Error::Internal(message); });
    };
    try {
      const std::shared_lock no_fork(running);
      const Alone alone;
      reader.run_call();
    } catch (const c10::Error& thrown) {
      fail(thrown.what_without_backtrace());
    } catch (const std::exception& thrown) {
      fail(thrown.what());
    }
  }
};

ffi::Future call(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Span<const int64_t> code) {
  const auto work = std::make_shared<Work>();
  work->code.assign(code.begin(), code.end());
  for (size_t i = 0; i < operands.size(); i++) work->buffers.push_back(operands.get<ffi::AnyBuffer>(i)->untyped_data());
  for (size_t i = 0; i < results.size(); i++) {
    work->buffers.push_back(results.get<ffi::AnyBuffer>(i).value()->untyped_data());
  }
  ffi::Future done(work->promise);
  for (auto helpers = std::min(work->pieces(), pool.num_threads()) - 1; helpers > 0; helpers--) {
    pool.Schedule([work] { work->take_part(); });
  }
  work->take_part();
  return done;
}

// No op of torch's gives a float32 product to oneDNN, or lets it write into a given tensor.
void onednn_product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out, bool adds) {
  TORCH_CHECK(at::native::mkldnn_matmul, "this torch has no oneDNN");
  at::native::mkldnn_matmul(a, b, out, adds ? 1 : 0, 1);
}

}  // namespace
}  // namespace torch_pjrt

TORCH_LIBRARY_FRAGMENT(torch_pjrt, m) {
  m.def("onednn_product(Tensor a, Tensor b, Tensor(a!) out, bool adds) -> ()", &torch_pjrt::onednn_product);
}

extern "C" [[gnu::visibility("default")]] XLA_FFI_Error* torch_pjrt_library_call(XLA_FFI_CallFrame* frame) {
  namespace ffi = xla::ffi;
  static const auto* const handler = ffi::Ffi::Bind()
                                         .Ctx<ffi::ThreadPool>()
                                         .RemainingArgs()
                                         .RemainingRets()
                                         .Attr<ffi::Span<const int64_t>>("code")
                                         .To(torch_pjrt::call)
                                         .release();
  return handler->Call(frame);
}
