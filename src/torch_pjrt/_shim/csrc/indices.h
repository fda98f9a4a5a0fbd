// Judges an op's indices by what the host knows of them. _device/indices.py describes each op, and settles doubts.
#pragma once

#include "contents.h"

namespace torch_pjrt {

inline bool are_good_offsets(const at::Tensor& offsets, int64_t count) {
  const auto location = locate(offsets);
  const auto* contents = contents_of(*location.block);
  if (!contents || !contents->mirror || offsets.dim() != 1) return false;
  const auto at = [&](int64_t i) -> int64_t {
    const auto place = location.offset + i * offsets.stride(0);
    const auto* data = contents->mirror.data();
    return offsets.itemsize() == 8 ? static_cast<const int64_t*>(data)[place] : static_cast<const int32_t*>(data)[place];
  };
  if (offsets.scalar_type() != at::kLong && offsets.scalar_type() != at::kInt) return false;
  for (int64_t i = 0; i < offsets.size(0); i++) {
    if (at(i) > count || (i ? at(i) < at(i - 1) : at(i) != 0)) return false;
  }
  return true;
}

// Whether they are all known to be in range. `settle(index, size, ignored)` is asked about one from the host that
// may not be. It raises, or says whether it could tell.
template <class Settle>
bool are_good_indices(const IndexRule& rule, c10::ArrayRef<c10::IValue> arguments, Settle settle) {
  const auto& indexed = arguments[0].toTensor();
  if (!indexed.defined() || !indexed.numel()) return false;
  const auto ignored = rule.ignored < 0 ? std::nullopt : std::optional(arguments[rule.ignored].toInt());
  const auto is_plain = [](const c10::IValue& value) {
    const auto& index = value.toTensor();
    return index.defined() && index.is_xla() && index.numel() && (index.scalar_type() == at::kLong || index.scalar_type() == at::kInt);
  };
  const auto is_good = [&](const c10::IValue& index, int64_t size) {
    const auto range = range_of(index);
    const auto low = rule.wraps ? -size : 0;
    if (range.all.lie_within(low, size - 1, ignored)) return true;
    return !range.from_host.lie_within(low, size - 1, ignored) && settle(index, size, ignored);
  };
  const auto& indices = arguments[rule.indices];
  const auto rank = std::max<int64_t>(indexed.dim(), 1);
  if (indices.isList()) {
    const auto items = indices.toListRef();
    const auto is_given = [](const c10::IValue& item) { return item.isTensor() && item.toTensor().defined(); };
    if (int64_t(items.size()) > indexed.dim()) return false;
    if (!std::all_of(items.begin(), items.end(), [&](auto& item) { return !is_given(item) || is_plain(item); })) return false;
    bool are_good = true;
    for (size_t dim = 0; dim < items.size(); dim++) are_good &= !is_given(items[dim]) || is_good(items[dim], indexed.size(dim));
    return are_good;
  }
  const auto dim = rule.dim_argument >= 0 ? arguments[rule.dim_argument].toInt() : std::min(rule.dim.value_or(0), rank - 1);
  if (!is_plain(indices) || dim < -rank || dim >= rank) return false;
  const bool has_good_values = is_good(indices, rule.dim && indexed.dim() ? indexed.size(dim) : indexed.numel());
  if (rule.offsets < 0) return has_good_values;
  const auto& offsets = arguments[rule.offsets];
  return has_good_values && is_plain(offsets) && are_good_offsets(offsets.toTensor(), indices.toTensor().numel());
}

}  // namespace torch_pjrt
