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
#include <shared_mutex>

#include "alone.h"
#include "pieces.h"

// A build of torch may lack it.
namespace at::native {
[[gnu::weak]] TORCH_API void mkldnn_matmul(const Tensor&, const Tensor&, const Tensor&, float beta, float alpha);
}

namespace torch_pjrt {
namespace {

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

// `code` has the number of pieces, where each starts, and the pieces.
ffi::Future call(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Span<const int64_t> code) {
  return in_pieces(pool, code[0], [code = std::vector(code.begin(), code.end()), buffers = buffers_of(operands, results)](int64_t piece) {
    Reader reader(&code[code[1 + piece]], buffers);
    try {
      const std::shared_lock no_fork(running);
      const Alone alone;
      reader.run_call();
    } catch (const c10::Error& thrown) {
      throw std::runtime_error("torch's CPU kernel for " + reader.op_name + " failed: " + thrown.what_without_backtrace());
    }
  });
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

// Writes `patch` over a part of `target`, which starts as near to `starts` as it can.
void write_patch(const at::Tensor& target, const at::Tensor& patch, const at::Tensor& starts) {
  int64_t offset = target.storage_offset();
  for (int64_t dim = 0; dim < target.dim(); dim++) {
    offset += target.stride(dim) * std::clamp<int64_t>(starts.data_ptr<int64_t>()[dim], 0, target.size(dim) - patch.size(dim));
  }
  target.as_strided(patch.sizes(), target.strides(), offset).copy_(patch);
}

// `target` and `slices` are dense, with three axes. An index along the middle one that lies outside it is left out.
void write_slices(const at::Tensor& target, const at::Tensor& slices, const at::Tensor& indices) {
  const int64_t outer = target.size(0), length = target.size(1), count = slices.size(1), nbytes = target.size(2) * target.itemsize();
  for (int64_t slice = 0; slice < outer * count; slice++) {
    if (const auto index = indices.data_ptr<int64_t>()[slice % count]; index >= 0 && index < length) {
      std::memcpy(static_cast<char*>(target.data_ptr()) + (slice / count * length + index) * nbytes,
                  static_cast<const char*>(slices.data_ptr()) + slice * nbytes, nbytes);
    }
  }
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
  m.def("write_patch(Tensor(a!) target, Tensor patch, Tensor starts) -> ()", &torch_pjrt::write_patch);
  m.def("write_slices(Tensor(a!) target, Tensor slices, Tensor indices) -> ()", &torch_pjrt::write_slices);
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
