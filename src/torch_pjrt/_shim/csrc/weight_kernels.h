// The loops of a product of float32 rows with a weight, which is read once, at its stored width.
#pragma once

#include <algorithm>
#include <utility>

#include "widening.h"

namespace torch_pjrt {

// Some rows of a weight, as it lies in memory. An element's value is (stored - zero) * scale + offset.
struct Panel {
  const char* data;
  Format format;
  int64_t rows, length;
  // Each has a number for each group of a row, or is null. Without scales, it has none of them.
  const float *scales = nullptr, *zeros = nullptr, *offsets = nullptr;
  int64_t group = 0;
  bool rounds_scaled = false, rounds_sum = false;  // to bfloat16, before the offset is added and after
};

template <int kLanes, Format kFormat>
struct Loops {
  using L = Lanes<kLanes>;
  using Floats = typename L::Floats;
  static constexpr int64_t kBits = bits_of(kFormat);
  static constexpr int64_t kBytesAhead = 6144;  // the processor's own prefetching stops at each page

  // Gives `take` each vector of `kRows` rows, with its row among them and its column.
  template <int kRows, class Take>
  TORCH_PJRT_INLINE static void visit(const Panel& panel, int64_t first, Take take) {
    const int64_t length = panel.length, start = first * length;
    const char* const data = panel.data;
    const auto each_row = [&](int64_t column, auto finish) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int row = 0; row < kRows; row++) {
        if (row * kLanes * kBits % 512 == 0) __builtin_prefetch(data + (start + column * kRows + row * kLanes) * kBits / 8 + kBytesAhead);
        take(row, column, finish(row, L::template widened<kFormat>(data, start + row * length + column)));
      }
    };
    if (kBits > 8 || !panel.scales) {
      for (int64_t column = 0; column < length; column += kLanes) {
        each_row(column, [](int, Floats stored) __attribute__((always_inline)) { return stored; });
      }
      return;
    }
    // Each common encoding gets a loop of its own, with no branch in it.
    const auto in_groups = [&](auto has_zeros, auto rounds_scaled, auto has_offsets, auto rounds_sum) __attribute__((always_inline)) {
      const int64_t group = panel.group, groups = length / group;
      const float *const zeros = panel.zeros, *const scales = panel.scales, *const offsets = panel.offsets;
      for (int64_t index = first * groups, column = 0; column < length; index++) {
        for (const auto end = column + group; column < end; column += kLanes) {
          each_row(column, [&](int row, Floats value) __attribute__((always_inline)) {
            const auto at = index + row * groups;
            value = (has_zeros ? value - zeros[at] : value) * scales[at];
            if (rounds_scaled) value = L::rounded_to_bfloat16(value);
            if (has_offsets) value += offsets[at];
            return rounds_sum ? L::rounded_to_bfloat16(value) : value;
          });
        }
      }
    };
    constexpr std::true_type yes;
    constexpr std::false_type no;
    if (kLanes > 1 && panel.rounds_scaled && !panel.offsets) {
      panel.zeros ? in_groups(yes, yes, no, no) : in_groups(no, yes, no, no);
    } else {
      in_groups(bool(panel.zeros), panel.rounds_scaled, bool(panel.offsets), panel.rounds_sum);
    }
  }

  TORCH_PJRT_INLINE static void widen(const Panel& panel, float* wide) {
    for (int64_t first = 0; first < panel.rows; first++, wide += panel.length) {
      visit<1>(panel, first, [&](int, int64_t column, Floats value) __attribute__((always_inline)) { L::store(wide + column, value); });
    }
  }

  // Writes a panel of float32 that has only numbers of bfloat16 in that format.
  TORCH_PJRT_INLINE static void keep_high_halves(const Panel& panel, char* target) {
    const auto* const source = reinterpret_cast<const float*>(panel.data);
    for (int64_t index = 0, count = panel.rows * panel.length; index < count; index += kLanes) {
      const auto bits = typename VectorOf<uint32_t, kLanes>::Type(L::load(source + index)) >> 16;
      const auto halves = __builtin_convertvector(bits, typename VectorOf<uint16_t, kLanes>::Type);
      std::memcpy(target + 2 * index, &halves, sizeof(halves));
    }
  }

  // out[i][j] is row i of `x` times row j of the panel.
  template <int kInputs>
  TORCH_PJRT_INLINE static void dot(const Panel& panel, const float* x, float* out, int64_t out_stride) {
    constexpr int kRows = kInputs > 1 && kLanes < 16 ? 2 : 4;  // what the registers hold
    int64_t first = 0;
    for (; first + kRows <= panel.rows; first += kRows) dot_rows<kInputs, kRows>(panel, first, x, out, out_stride);
    for (; first < panel.rows; first++) dot_rows<kInputs, 1>(panel, first, x, out, out_stride);
  }

  // Adds to `out` the rows of the panel, each times its element of `x`.
  TORCH_PJRT_INLINE static void add_scaled(const Panel& panel, const float* x, float* out) {
    int64_t first = 0;
    for (; first + 4 <= panel.rows; first += 4) add_rows<4>(panel, first, x, out);
    for (; first < panel.rows; first++) add_rows<1>(panel, first, x, out);
  }

 private:
  template <int kInputs, int kRows>
  TORCH_PJRT_INLINE static void dot_rows(const Panel& panel, int64_t first, const float* x, float* out, int64_t out_stride) {
    const auto length = panel.length;
    Floats sums[kInputs][kRows] = {};
    visit<kRows>(panel, first, [&](int row, int64_t column, Floats value) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int input = 0; input < kInputs; input++) sums[input][row] += value * L::load(x + input * length + column);
    });
#pragma GCC unroll 16
    for (int i = 0; i < kInputs * kRows; i++) out[i / kRows * out_stride + first + i % kRows] = L::sum(sums[i / kRows][i % kRows]);
  }

  template <int kRows>
  TORCH_PJRT_INLINE static void add_rows(const Panel& panel, int64_t first, const float* x, float* out) {
    float factors[kRows];
    std::copy_n(x + first, kRows, factors);
    Floats sum;
    visit<kRows>(panel, first, [&](int row, int64_t column, Floats value) __attribute__((always_inline)) {
      sum = (row ? sum : L::load(out + column)) + value * factors[row];
      if (row == kRows - 1) L::store(out + column, sum);
    });
  }
};

struct Kernels {
  void (*widen)(const Panel&, float*);
  void (*dot_one)(const Panel&, const float*, float*, int64_t);
  void (*dot_four)(const Panel&, const float*, float*, int64_t);  // this and the rest are for float32 alone
  void (*keep_high_halves)(const Panel&, char*);
  void (*add_scaled)(const Panel&, const float*, float*);
};

#define TORCH_PJRT_INSTRUCTION_SET(Name, kLanes, attribute)                                                        \
  template <Format kFormat>                                                                                        \
  struct Name {                                                                                                    \
    using Own = Loops<kLanes, kFormat>;                                                                            \
    attribute static void widen(const Panel& panel, float* wide) { Own::widen(panel, wide); }                      \
    attribute static void keep_high_halves(const Panel& panel, char* to) { Own::keep_high_halves(panel, to); }     \
    template <int kInputs>                                                                                         \
    attribute static void dot(const Panel& panel, const float* x, float* out, int64_t stride) {                    \
      Own::template dot<kInputs>(panel, x, out, stride);                                                           \
    }                                                                                                              \
    attribute static void add_scaled(const Panel& panel, const float* x, float* out) { Own::add_scaled(panel, x, out); } \
  };

TORCH_PJRT_INSTRUCTION_SET(Scalars, 1, )
#ifdef __x86_64__
TORCH_PJRT_INSTRUCTION_SET(Narrow, 8, [[gnu::target("avx2,fma")]])
TORCH_PJRT_INSTRUCTION_SET(Wide, 16, [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma")]])
inline int most_lanes() { return __builtin_cpu_supports("avx512bw") ? 16 : __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? 8 : 1; }
#else
TORCH_PJRT_INSTRUCTION_SET(Narrow, 4, )
template <Format kFormat>
using Wide = Narrow<kFormat>;
inline int most_lanes() { return 8; }
#endif

template <template <Format> class Set, int... kFormats>
const Kernels& kernels_in(Format format, std::integer_sequence<int, kFormats...>) {
  using Plain = Set<Format::kFloat32>;
  static constexpr Kernels all[] = {
      {Set<Format(kFormats)>::widen, Set<Format(kFormats)>::template dot<1>, Plain::template dot<4>,
       Plain::keep_high_halves, Plain::add_scaled}...};
  return all[int(format)];
}

// The widest that the processor has, and that divide the panel's rows and groups evenly.
inline const Kernels& kernels_for(const Panel& panel) {
  static const int most = most_lanes();
  constexpr auto formats = std::make_integer_sequence<int, int(Format::kFloat8E5M2) + 1>();
  const auto sizes = panel.length | panel.group;
  if (most >= 16 && sizes % 16 == 0) return kernels_in<Wide>(panel.format, formats);
  return most >= 8 && sizes % 8 == 0 ? kernels_in<Narrow>(panel.format, formats) : kernels_in<Scalars>(panel.format, formats);
}

}  // namespace torch_pjrt
