// A stored weight, which is read in panels that fit the processor's first cache.
#pragma once

#include <vector>

#include "weight_kernels.h"

namespace torch_pjrt {

class Weight {
 public:
  // How 4-bit numbers lie in its bytes. `_lowering/linalg/narrow.py` describes each.
  enum class Packing : int64_t { kNone, kHalves, kTiles };
  struct Layout {
    int64_t rows, length;
    Format format;
    Packing packing;
    int64_t tiles, group, rounds_scaled, rounds_sum;
    Format of_groups[3];  // of the zeros, the scales and the offsets, or -1 for none
  };

  // The buffers are the stored elements, and then those numbers of its groups that it has.
  Weight(const Layout& layout, void* const* buffers) : layout_(layout), buffers_(buffers) {}

  // Gives `take` each panel of these rows, after the index of its first. With `widens`, each is plain float32.
  template <class Take>
  void in_panels(int64_t first, int64_t end, bool widens, Take take) const {
    const auto step = std::max<int64_t>(4, (widens ? kElementsInCache : 4 * kElementsInCache) / layout_.length / 4 * 4);
    for (; first < end; first += step) {
      const auto panel = panel_at(first, std::min(step, end - first));
      take(first, widens ? widened(panel, kWide) : panel);
    }
  }

 private:
  static constexpr int64_t kElementsInCache = 4096;
  enum Room { kZeros, kScales, kOffsets, kWide, kUnpacked };
  using Words = VectorOf<uint32_t, 4>::Type;

  template <class Element>
  static Element* room_for(int64_t count, Room which) {
    struct alignas(64) Line {
      char bytes[64];
    };
    static thread_local std::vector<Line> rooms[kUnpacked + 1];
    auto& room = rooms[which];
    room.resize(std::max(room.size(), count * sizeof(Element) / sizeof(Line) + 1));
    return reinterpret_cast<Element*>(room.data());
  }

  static Panel rows_of(const void* data, Format format, int64_t length, int64_t first, int64_t count) {
    return {static_cast<const char*>(data) + first * length * bits_of(format) / 8, format, count, length};
  }

  static Panel widened(const Panel& panel, Room room) {
    if (panel.format == Format::kFloat32) return panel;
    auto* const wide = room_for<float>(panel.rows * panel.length, room);
    kernels_for(panel).widen(panel, wide);
    return rows_of(wide, Format::kFloat32, panel.length, 0, panel.rows);
  }

  Panel panel_at(int64_t first, int64_t count) const {
    auto panel = rows_of(buffers_[0], layout_.format, layout_.length, first, count);
    if (layout_.packing != Packing::kNone) {
      auto* const bytes = room_for<uint8_t>(count * layout_.length, kUnpacked);
      for (int64_t row = 0; row < count; row++) {
        auto* const target = bytes + row * layout_.length;
        layout_.packing == Packing::kHalves ? unpack_half(first + row, target) : unpack_tiles(first + row, target);
      }
      panel.data = reinterpret_cast<const char*>(bytes);
    }
    panel.group = layout_.group, panel.rounds_scaled = layout_.rounds_scaled, panel.rounds_sum = layout_.rounds_sum;
    const float** targets[] = {&panel.zeros, &panel.scales, &panel.offsets};
    for (int kind = kZeros, buffer = 1; kind <= kOffsets; kind++) {
      if (int(layout_.of_groups[kind]) < 0) continue;
      auto numbers = rows_of(buffers_[buffer++], layout_.of_groups[kind], layout_.length / layout_.group, first, count);
      // As one row they fill whole vectors. Those past its end are later rows', and are not used.
      const auto needed = count * numbers.length, left = (layout_.rows - first) * numbers.length;
      numbers.rows = 1, numbers.length = std::min((needed + 15) / 16 * 16, left);
      *targets[kind] = reinterpret_cast<const float*>(widened(numbers, Room(kind)).data);
    }
    return panel;
  }

  // Its rows are a multiple of 16 long, and there is an even number of them.
  void unpack_half(int64_t row, uint8_t* target) const {
    const auto half = layout_.rows / 2, length = layout_.length;
    const auto* const source = static_cast<const uint8_t*>(buffers_[0]) + row % half * length;
    for (int64_t column = 0, shift = row < half ? 0 : 4; column < length; column += sizeof(Words)) {
      Words words;
      std::memcpy(&words, source + column, sizeof(words));
      words = words >> shift & 0x0F0F0F0F;
      std::memcpy(target + column, &words, sizeof(words));
    }
  }

  void unpack_tiles(int64_t row, uint8_t* target) const {
    const auto pairs = layout_.tiles / 2, length = layout_.length;
    const auto* words = static_cast<const uint32_t*>(buffers_[0]) + row / 8 * length + row % 8 * 4 * pairs;
    for (const auto* const end = target + length; target < end; words += 32 * pairs) {
      for (int64_t pair = 0; pair < pairs; pair++, target += 32) {
        const Words four{words[pair], words[pairs + pair], words[2 * pairs + pair], words[3 * pairs + pair]};
        for (int part = 0; part < 4; part++) {
          const auto spread = VectorOf<uint16_t, 8>::Type(four >> 4 * part & 0x000F000F);
          const auto bytes = __builtin_convertvector(spread, VectorOf<uint8_t, 8>::Type);
          std::memcpy(target + 8 * part, &bytes, sizeof(bytes));
        }
      }
    }
  }

  const Layout& layout_;
  void* const* buffers_;
};

}  // namespace torch_pjrt
