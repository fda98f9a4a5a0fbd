// What the host knows of a storage's integers, without asking the device: all of them, or only their range.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <limits>

#include "signature.h"

namespace torch_pjrt {

// The least and the greatest of some integers. It keeps the next ones too, as a marker such as -100 may be set aside.
class Extremes {
  c10::SmallVector<int64_t, 5> values_;  // ascending

 public:
  static Extremes between(int64_t low, int64_t high) {
    Extremes extremes;
    if (low <= high) {
      for (const auto value : {low, high, low + (low < high), high - (low < high)}) extremes.add(value);
    }
    return extremes;
  }

  static Extremes of_any(at::ScalarType dtype) {
    if (dtype == at::kBool) return between(0, 1);
    const int bits = c10::isIntegralType(dtype, false) ? 8 * c10::elementSize(dtype) : 64;
    if (bits == 64) return between(INT64_MIN, INT64_MAX);
    const auto count = int64_t(1) << bits;
    return c10::isSignedType(dtype) ? between(-count / 2, count / 2 - 1) : between(0, count - 1);
  }

  bool empty() const { return values_.empty(); }
  int64_t low() const { return values_.front(); }
  int64_t high() const { return values_.back(); }
  bool operator==(const Extremes& other) const { return values_ == other.values_; }

  void add(int64_t value) {
    if (values_.size() == 4 && value >= values_[1] && value <= values_[2]) return;
    const auto place = std::lower_bound(values_.begin(), values_.end(), value);
    if (place != values_.end() && *place == value) return;
    values_.insert(place, value);
    if (values_.size() == 5) values_.erase(values_.begin() + 2);
  }

  void add(const Extremes& other) {
    for (const auto value : other.values_) add(value);
  }

  bool lie_within(int64_t low, int64_t high, std::optional<int64_t> ignored = {}) const {
    return std::all_of(values_.begin(), values_.end(), [&](auto v) { return v == ignored || (low <= v && v <= high); });
  }
};

struct Range {
  Extremes all;
  Extremes from_host;  // of those among them that the host gave

  static Range known(const Extremes& extremes) { return {extremes, extremes}; }
  bool is_from_host() const { return all == from_host; }

  void add(const Range& other) { all.add(other.all), from_host.add(other.from_host); }
};

struct Contents {
  static constexpr int64_t kMostMirrored = 1 << 17;  // elements
  static inline int64_t current_epoch = 0;  // a failure holds writes back, and so ends an epoch
  static constexpr int64_t kForGood = INT64_MAX;  // for what was seen, and not derived

  c10::Storage mirror;  // its bytes, on the host. They never change.
  Range range;          // without a mirror: of its elements, taken as `dtype`
  at::ScalarType dtype = at::ScalarType::Undefined;
  int64_t epoch = current_epoch;
};

using SharedContents = std::shared_ptr<const Contents>;

inline const Contents* contents_of(const Block& block) {
  return block.contents && block.contents->epoch >= Contents::current_epoch ? block.contents.get() : nullptr;
}

// A storage that was never written reads as zeros.
inline bool is_blank(const Block& block) { return !block.value && !block.writer; }

inline bool is_whole_number(at::ScalarType dtype) { return c10::isIntegralType(dtype, true) && dtype != at::kUInt64; }

// Two passes without a branch. To add each element would be slow for sorted ones, as each is the greatest so far.
template <class T>
void scan_row(const T* data, int64_t count, int64_t stride, Extremes& extremes) {
  T low = *data, high = *data;
  for (int64_t i = 0; i < count; i++) low = std::min(low, data[i * stride]), high = std::max(high, data[i * stride]);
  T next_low = high, next_high = low;
  for (int64_t i = 0; i < count; i++) {
    const auto value = data[i * stride];
    next_low = std::min(next_low, value == low ? high : value);
    next_high = std::max(next_high, value == high ? low : value);
  }
  for (const auto value : {low, high, next_low, next_high}) extremes.add(value);
}

template <class T>
void scan(const T* data, c10::IntArrayRef sizes, c10::IntArrayRef strides, Extremes& extremes) {
  if (sizes.empty()) return extremes.add(*data);
  const auto count = strides[0] ? sizes[0] : 1;
  if (sizes.size() == 1) return scan_row(data, count, strides[0], extremes);
  for (int64_t i = 0; i < count; i++, data += strides[0]) scan(data, sizes.slice(1), strides.slice(1), extremes);
}

// Of the elements that `view` would have if its storage were `bytes`.
inline Extremes extremes_in(const c10::Storage& bytes, const at::Tensor& view, int64_t offset) {
  Extremes extremes;
  const auto as = [&]<class T>(T) {
    if (view.numel()) scan(static_cast<const T*>(bytes.data()) + offset, view.sizes(), view.strides(), extremes);
    return extremes;
  };
  switch (view.scalar_type()) {
    case at::kLong: return as(int64_t());
    case at::kInt: return as(int32_t());
    case at::kShort: return as(int16_t());
    case at::kChar: return as(int8_t());
    case at::kUInt32: return as(uint32_t());
    case at::kUInt16: return as(uint16_t());
    case at::kByte: case at::kBool: return as(uint8_t());
    default: return Extremes::of_any(view.scalar_type());
  }
}

// Of a number, a tensor or a list of tensors.
inline Range range_of(const c10::IValue& value) {
  Range range;
  if (value.isList()) {
    for (const auto& item : value.toListRef()) range.add(range_of(item));
    return range;
  }
  if (!value.isTensor() || !value.toTensor().is_xla()) {
    const auto number = value.isTensor() ? value.toTensor().item() : value.toScalar();
    // `F.pad` passes its value as a float.
    const bool is_whole = number.isFloatingPoint() ? std::abs(number.toDouble()) < 0x1p24 : is_whole_number(number.type());
    if (!is_whole) return {Extremes::of_any(at::kLong)};
    return Range::known(Extremes::between(number.toLong(), number.toLong()));
  }
  const auto& tensor = value.toTensor();
  if (!tensor.numel()) return range;
  const auto location = locate(tensor);
  const auto* contents = contents_of(*location.block);
  const auto any = Extremes::of_any(tensor.scalar_type());
  if (tensor.is_neg()) return {any};
  if (!contents) return {is_blank(*location.block) ? Extremes::between(0, 0) : any};
  if (contents->mirror) return Range::known(extremes_in(contents->mirror, tensor, location.offset));
  if (contents->dtype == tensor.scalar_type()) return contents->range;
  return contents->range.from_host.empty() ? Range{any} : Range::known(any);
}

// `host` has all of the storage's bytes, and nobody changes it afterwards.
inline void note_contents(Block& block, const at::Tensor& host, bool may_keep) {
  const auto dtype = host.scalar_type();
  if (may_keep && host.numel() <= Contents::kMostMirrored) {
    block.contents = std::make_shared<Contents>(Contents{host.storage(), {}, dtype, Contents::kForGood});
    return;
  }
  // Narrower ones are mostly images and weights, which are not worth a pass.
  const auto extremes = dtype == at::kLong || dtype == at::kInt ? extremes_in(host.storage(), host, 0) : Extremes::of_any(dtype);
  block.contents = std::make_shared<Contents>(Contents{{}, Range::known(extremes), dtype, Contents::kForGood});
}

}  // namespace torch_pjrt
