// A product with a weight, a few of its rows at a time. _platforms/cpu/weight_products.py writes what is read here.
#include "pieces.h"
#include "weight_kernels.h"

namespace torch_pjrt {
namespace {

struct Product {
  // The operands are the input, the weight, and then those of the zeros, the scales and the offsets that it has.
  struct Settings {
    int64_t inputs, rows, length, sums_rows, pieces;
    Format format;
    int64_t group, rounds;
    Format of_groups[3];  // -1 for none
  } settings;
  std::vector<void*> buffers;

  static constexpr int64_t kElementsInCache = 4096;

  void operator()(int64_t piece) const {
    const auto& [inputs, rows, length, sums_rows, pieces, format, group, rounds, of_groups] = settings;
    const auto edge = [&](int64_t index) { return std::min(settings.rows, (settings.rows + 3) / 4 * index / settings.pieces * 4); };
    const auto* const x = static_cast<const float*>(buffers.front());
    auto* const out = static_cast<float*>(buffers.back()) + (sums_rows ? piece * inputs * length : 0);
    if (sums_rows) std::fill_n(out, inputs * length, 0);
    const auto step = std::max<int64_t>(4, kElementsInCache / length / 4 * 4);
    for (int64_t first = edge(piece), end = edge(piece + 1); first < end; first += step) {
      auto panel = panel_at(first, std::min(step, end - first));
      if (inputs > 1 || sums_rows) panel = widened(panel, scratch[3]);
      const auto& kernels = kernels_for(panel);
      for (int64_t input = 0; input < inputs; input++) {
        if (sums_rows) {
          kernels.add_scaled(panel, x + input * rows + first, out + input * length);
        } else if (input + 4 <= inputs) {
          kernels.dot_four(panel, x + input * length, out + input * rows + first, rows);
          input += 3;
        } else {
          kernels.dot_one(panel, x + input * length, out + input * rows + first, rows);
        }
      }
    }
  }

 private:
  struct alignas(64) Line {
    float numbers[16];
  };
  static inline thread_local std::vector<Line> scratch[4];

  static Panel rows_of(const void* data, Format format, int64_t length, int64_t first, int64_t count) {
    return {static_cast<const char*>(data) + first * length * bits_of(format) / 8, format, count, length};
  }

  static Panel widened(const Panel& panel, std::vector<Line>& room) {
    if (panel.format == Format::kFloat32) return panel;
    room.resize(std::max<size_t>(room.size(), panel.rows * panel.length / 16 + 1));
    kernels_for(panel).widen(panel, room.data()->numbers);
    return rows_of(room.data(), Format::kFloat32, panel.length, 0, panel.rows);
  }

  Panel panel_at(int64_t first, int64_t count) const {
    auto panel = rows_of(buffers[1], settings.format, settings.length, first, count);
    panel.group = settings.group, panel.rounds = settings.rounds;
    const float** targets[] = {&panel.zeros, &panel.scales, &panel.offsets};
    for (size_t kind = 0, operand = 2; kind < 3; kind++) {
      if (int(settings.of_groups[kind]) < 0) continue;
      auto numbers = rows_of(buffers[operand++], settings.of_groups[kind], settings.length / settings.group, first, count);
      numbers.length *= std::exchange(numbers.rows, 1);  // as one row, more of them fill whole vectors
      *targets[kind] = reinterpret_cast<const float*>(widened(numbers, scratch[kind]).data);
    }
    return panel;
  }
};

ffi::Future multiply(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     ffi::Span<const int64_t> settings) {
  Product product{{}, buffers_of(operands, results)};
  std::memcpy(&product.settings, settings.begin(), sizeof(product.settings));
  const auto pieces = product.settings.pieces;
  return in_pieces(pool, pieces, std::move(product));
}

}  // namespace
}  // namespace torch_pjrt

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
