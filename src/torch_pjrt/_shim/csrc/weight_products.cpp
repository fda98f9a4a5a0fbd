// Products with a weight, a few of its rows at a time. _platforms/cpu/weight_products.py writes what is read here.
#define AT_PER_OPERATOR_HEADERS  // much less to parse
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "busy_host.h"
#include "pieces.h"
#include "weights.h"

namespace torch_pjrt {
namespace {

// The buffers are the input, those of the weight, and the result.
struct Product {
  struct Settings {
    int64_t inputs, sums_rows, pieces;
    Weight::Layout layout;
  } settings;
  std::vector<void*> buffers;

  void operator()(int64_t piece) const {
    const Weight weight(settings.layout, &buffers[1]);
    const auto inputs = settings.inputs, rows = settings.layout.rows, length = settings.layout.length;
    const auto edge = [&](int64_t index) { return std::min(rows, (rows + 3) / 4 * index / settings.pieces * 4); };
    const auto* const x = static_cast<const float*>(buffers.front());
    auto* const out = static_cast<float*>(buffers.back()) + (settings.sums_rows ? piece * inputs * length : 0);
    if (settings.sums_rows) std::fill_n(out, inputs * length, 0);
    weight.in_panels(edge(piece), edge(piece + 1), inputs > 1 || settings.sums_rows, [&](int64_t first, const Panel& panel) {
      const auto& kernels = kernels_for(panel);
      for (int64_t input = 0; input < inputs; input++) {
        if (settings.sums_rows) {
          kernels.add_scaled(panel, x + input * rows + first, out + input * length);
        } else if (input + 4 <= inputs) {
          kernels.dot_four(panel, x + input * length, out + input * rows + first, rows);
          input += 3;
        } else {
          kernels.dot_one(panel, x + input * length, out + input * rows + first, rows);
        }
      }
    });
  }
};

ffi::Future multiply(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     ffi::Span<const int64_t> settings) {
  Product product{{}, buffers_of(operands, results)};
  std::memcpy(&product.settings, settings.begin(), sizeof(product.settings));
  const auto pieces = product.settings.pieces;
  // A thread that loses its core in the middle of a piece holds all the others up.
  return in_pieces(pool, pieces, std::move(product), BusyHost::needs_a_core());
}

// Some rows of a weight, for a library to multiply. To be given as bfloat16, its values must be such numbers.
at::Tensor widened_rows(at::TensorList parts, at::IntArrayRef settings, int64_t first, int64_t end, bool as_bfloat16) {
  Weight::Layout layout;
  TORCH_CHECK(settings.size() * sizeof(int64_t) == sizeof(layout), "the weight's layout is malformed");
  std::memcpy(&layout, settings.data(), sizeof(layout));
  std::vector<void*> buffers;
  for (const auto& part : parts) buffers.push_back(part.data_ptr());
  auto wide = at::empty({end - first, layout.length}, as_bfloat16 ? at::kBFloat16 : at::kFloat);
  Weight(layout, buffers.data()).in_panels(first, end, true, [&](int64_t row, const Panel& panel) {
    const auto count = panel.rows * panel.length;
    auto* const target = static_cast<char*>(wide.data_ptr()) + (row - first) * panel.length * wide.itemsize();
    as_bfloat16 ? kernels_for(panel).keep_high_halves(panel, target) : void(std::memcpy(target, panel.data, 4 * count));
  });
  return wide;
}

}  // namespace
}  // namespace torch_pjrt

TORCH_LIBRARY_FRAGMENT(torch_pjrt, m) {
  m.def("widened_rows(Tensor[] parts, int[] layout, int first, int end, bool as_bfloat16) -> Tensor", &torch_pjrt::widened_rows);
}

extern "C" [[gnu::visibility("default")]] XLA_FFI_Error* torch_pjrt_weight_product(XLA_FFI_CallFrame* frame) {
  namespace ffi = xla::ffi;
  static const auto* const handler = ffi::Ffi::Bind()
                                         .Ctx<ffi::ThreadPool>()
                                         .RemainingArgs()
                                         .RemainingRets()
                                         .Attr<ffi::Span<const int64_t>>("settings")
                                         .To(torch_pjrt::multiply)
                                         .release();
  return handler->Call(frame);
}
