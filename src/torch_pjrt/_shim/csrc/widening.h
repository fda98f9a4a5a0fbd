// Reads a weight of any stored format as vectors of float32.
//
// The vectors are the compiler's own, so this code serves each processor. All of it is inlined into a function that is
// compiled for one instruction set. It has no comparison of vectors, which GCC would then do lane by lane.
#pragma once

#include <cstdint>
#include <cstring>

#define TORCH_PJRT_INLINE [[gnu::always_inline]] inline

namespace torch_pjrt {

// As in _platforms/cpu/weight_products.py.
enum class Format : int64_t { kFloat32, kBFloat16, kFloat16, kInt8, kUInt8, kFloat8E4M3, kFloat8E5M2 };

constexpr int64_t bits_of(Format format) {
  constexpr int64_t bits[] = {32, 16, 16, 8, 8, 8, 8};
  return bits[int(format)];
}

template <class Element, int kLanes>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(sizeof(Element) * kLanes)));
};

template <int kLanes>
struct Lanes {
  using Floats = typename VectorOf<float, kLanes>::Type;
  using Ints = typename VectorOf<int32_t, kLanes>::Type;

  TORCH_PJRT_INLINE static Floats load(const float* from) {
    Floats loaded;
    std::memcpy(&loaded, from, sizeof(loaded));
    return loaded;
  }

  TORCH_PJRT_INLINE static void store(float* to, Floats stored) { std::memcpy(to, &stored, sizeof(stored)); }

  TORCH_PJRT_INLINE static float sum(Floats terms) {
    if constexpr (kLanes == 1) {
      return terms[0];
    } else {
      typename Lanes<kLanes / 2>::Floats halves[2];
      std::memcpy(halves, &terms, sizeof(terms));
      return Lanes<kLanes / 2>::sum(halves[0] + halves[1]);
    }
  }

  // The elements from `index` on.
  template <Format kFormat>
  TORCH_PJRT_INLINE static Floats widened(const void* data, int64_t index) {
    if constexpr (kFormat == Format::kFloat32) return load(static_cast<const float*>(data) + index);
    if constexpr (kFormat == Format::kBFloat16) return Floats(integers<uint16_t>(data, index) << 16);
    if constexpr (kFormat == Format::kFloat16) return from_narrow_floats<5, 10>(integers<uint16_t>(data, index), 0x7C00);
    if constexpr (kFormat == Format::kFloat8E5M2) return from_narrow_floats<5, 2>(integers<uint8_t>(data, index), 0x7C);
    if constexpr (kFormat == Format::kFloat8E4M3) return from_narrow_floats<4, 3>(integers<uint8_t>(data, index), 0x7F);
    if constexpr (kFormat == Format::kInt8) return __builtin_convertvector(integers<int8_t>(data, index), Floats);
    if constexpr (kFormat == Format::kUInt8) return __builtin_convertvector(integers<uint8_t>(data, index), Floats);
  }

  // To the nearest, or to the even one. A NaN that arithmetic has made of widened numbers has no low bits to carry.
  TORCH_PJRT_INLINE static Floats rounded_to_bfloat16(Floats exact) {
    const auto bits = Ints(exact);
    return Floats((bits + 0x7FFF + (bits >> 16 & 1)) & ~0xFFFF);
  }

 private:
  template <class Stored>
  TORCH_PJRT_INLINE static Ints integers(const void* data, int64_t index) {
    Ints wide;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; lane++) wide[lane] = static_cast<const Stored*>(data)[index + lane];
    return wide;
  }

  template <int kExponent, int kFraction>
  TORCH_PJRT_INLINE static Floats from_narrow_floats(Ints bits, int least_not_finite) {
    constexpr int bias = (1 << (kExponent - 1)) - 1, sign = kExponent + kFraction;
    const Ints size = bits & ((1 << sign) - 1);
    const Ints is_subnormal = (size - (1 << kFraction)) >> 31, is_not_finite = (least_not_finite - 1 - size) >> 31;
    const Ints normal = ((size << (23 - kFraction)) + ((127 - bias) << 23)) | (is_not_finite & 0x7F800000);
    const auto subnormal = Ints(__builtin_convertvector(size, Floats) * (1.0f / (1 << (bias - 1 + kFraction))));
    return Floats((is_subnormal & subnormal) | (~is_subnormal & normal) | (bits >> sign << 31));
  }
};

}  // namespace torch_pjrt
