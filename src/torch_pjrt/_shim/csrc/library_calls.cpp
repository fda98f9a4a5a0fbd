// Lets a program on the CPU platform call torch's CPU kernels. _platforms/cpu/library.py writes what is read here.
//
// A call comes in pieces, which XLA's own threads share out, and each piece runs on one thread. So OpenMP never
// starts a team here: its idle threads would spin against XLA's, and change how those of the user's CPU code wait.
#define AT_PER_OPERATOR_HEADERS  // much less to parse
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>
#include <pthread.h>
#include <torch/library.h>

#include <bit>
#include <chrono>
#include <shared_mutex>
#include <thread>

#include "alone.h"
#include "xla/ffi/api/ffi.h"

// A build of torch may lack it.
namespace at::native {
[[gnu::weak]] TORCH_API void mkldnn_matmul(const Tensor&, const Tensor&, const Tensor&, float beta, float alpha);
}

namespace torch_pjrt {
namespace {

namespace ffi = xla::ffi;

// A fork waits for the pieces that are running, or the child could inherit one of oneDNN's locks held.
std::shared_mutex running;
const int waits_at_fork =
    pthread_atfork([] { running.lock(); }, [] { running.unlock(); }, [] { new (&running) std::shared_mutex; });

// Reads a piece, and runs its calls as it goes.
class Reader {
  enum Tag { kNone, kBool, kInt, kFloat, kString, kList, kView, kCall, kElement };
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
      case kElement: {
        const auto* const vector = static_cast<const int32_t*>(buffers_.at(integer()));
        return int64_t(vector[integer()]);
      }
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

// To wake a thread can take as long as a small product does. So one that will soon be needed stays awake, and lets
// any other thread have its core. This decides only who runs a piece, never what the piece computes.
template <class Condition>
void briefly_await(Condition is_met) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
  while (!is_met() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

// It outlives the handler's frame, so it owns all that it needs of that.
struct Work {
  std::vector<int64_t> code;  // the number of pieces, where each starts, and the pieces
  std::vector<void*> buffers;
  ffi::Promise promise;
  std::atomic<int64_t> claimed = 0, finished = 0;
  std::once_flag has_failed;
  std::optional<ffi::Error> error;

  int64_t pieces() const { return code[0]; }

  void take_part() {
    for (int64_t piece; (piece = claimed++) < pieces();) {
      attempt(Reader(&code[code[1 + piece]], buffers));
      finish_one();
    }
  }

  // It waits a moment for the other pieces, so that the program stays on this thread and the helpers stay helpers.
  void lead() {
    take_part();
    briefly_await([this] { return finished == pieces(); });
    finish_one();
  }

  // Each piece counts, and so does the leader. Whoever is last goes on with the program.
  void finish_one() {
    if (finished++ == pieces()) error ? promise.SetError(*error) : promise.SetAvailable();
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

// XLA's threads that have just helped with a call, and wait for the next.
class Helpers {
  std::mutex mutex_;
  int idle_ = 0;  // those that wait, less one for each call in `handed_`
  std::vector<std::shared_ptr<Work>> handed_;
  std::atomic<bool> has_work_ = false;

  std::shared_ptr<Work> next() {
    std::unique_lock lock(mutex_);
    idle_++;
    lock.unlock();
    briefly_await([this] { return has_work_.load(); });
    lock.lock();
    if (handed_.empty()) return idle_--, nullptr;
    auto work = std::move(handed_.back());
    handed_.pop_back();
    has_work_ = !handed_.empty();
    return work;
  }

 public:
  void enlist_one(const std::shared_ptr<Work>& work, ffi::ThreadPool& pool) {
    if (const std::lock_guard lock(mutex_); idle_) {
      idle_--;
      handed_.push_back(work);
      has_work_ = true;
      return;
    }
    pool.Schedule([this, work] {
      for (auto current = work; current; current = next()) current->take_part();
    });
  }
};

Helpers& helpers = *new Helpers;  // they may still wait when the process exits

ffi::Future call(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Span<const int64_t> code) {
  const auto work = std::make_shared<Work>();
  work->code.assign(code.begin(), code.end());
  for (size_t i = 0; i < operands.size(); i++) work->buffers.push_back(operands.get<ffi::AnyBuffer>(i)->untyped_data());
  for (size_t i = 0; i < results.size(); i++) {
    work->buffers.push_back(results.get<ffi::AnyBuffer>(i).value()->untyped_data());
  }
  ffi::Future done(work->promise);
  for (auto others = std::min(work->pieces(), pool.num_threads()) - 1; others > 0; others--) helpers.enlist_one(work, pool);
  work->lead();
  return done;
}

// No op of torch's gives a float32 product to oneDNN, or lets it write into a given tensor.
void onednn_product(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out, bool adds) {
  TORCH_CHECK(at::native::mkldnn_matmul, "this torch has no oneDNN");
  at::native::mkldnn_matmul(a, b, out, adds ? 1 : 0, 1);
}

// For matrices whose sizes are known only now. The rows of `out` may lie along several axes.
void product_of_any_size(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out, bool by_onednn) {
  auto matrix = out.dim() == 2 ? out : a.new_empty({a.size(0), b.size(1)});
  const auto dense = [](const at::Tensor& x) { return x.is_non_overlapping_and_dense() ? x : x.clone(); };
  if (by_onednn && a.numel()) {
    onednn_product(dense(a), dense(b), matrix, false);
  } else {
    at::mm_out(matrix, a, b);
  }
  if (out.dim() > 2) out.copy_(matrix.view(out.sizes()));
}

void copy_alone(const at::Tensor& target, const at::Tensor& source) {
  const Alone alone;
  target.copy_(source);
}

}  // namespace
}  // namespace torch_pjrt

TORCH_LIBRARY_FRAGMENT(torch_pjrt, m) {
  m.def("onednn_product(Tensor a, Tensor b, Tensor(a!) out, bool adds) -> ()", &torch_pjrt::onednn_product);
  m.def("product_of_any_size(Tensor a, Tensor b, Tensor(a!) out, bool by_onednn) -> ()", &torch_pjrt::product_of_any_size);
  m.def("copy_alone(Tensor(a!) target, Tensor source) -> ()", &torch_pjrt::copy_alone);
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
