// The contents of an op's integer results, from those of its operands. _device/integers.py says how for each op.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "alone.h"
#include "contents.h"

namespace torch_pjrt {

struct Derivation {
  enum Rule { kUnknown, kMoves, kPositions, kDraws, kSum, kDifference, kProduct, kClamp, kRemainder, kRunningSum };
  bool is_mirrored = false;
  Rule rule = kUnknown;
  std::vector<int> sources;   // positions of arguments, with -1 for one that the op lacks
  int64_t size = 0;           // of the axis that it works along
  std::vector<int> replaced;  // the written operands of whose storages nothing is left
};

// A CPU tensor that lies in `mirror` as `tensor` does in its storage.
inline at::Tensor mirror_view(c10::Storage mirror, const at::Tensor& tensor, int64_t offset) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(mirror), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), offset);
  return view;
}

// Runs the op on the mirrors of its operands, if each has one.
class MirroredCall {
  c10::SmallVector<std::pair<const Block*, c10::Storage>, 4> storages_;
  c10::Stack stack_;

  c10::Storage storage_of(const Block* block) const {
    const auto found = std::find_if(storages_.begin(), storages_.end(), [&](auto& each) { return each.first == block; });
    return found == storages_.end() ? contents_of(*block)->mirror : found->second;
  }

  c10::IValue on_host(const c10::IValue& value) const {
    if (value.isDevice()) return c10::Device(at::kCPU);
    if (value.isList()) {
      c10::impl::GenericList items(value.toList().elementType());
      for (const auto& item : value.toListRef()) items.push_back(on_host(item));
      return items;
    }
    if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_xla()) return value;
    const auto& tensor = value.toTensor();
    TORCH_CHECK(!tensor.is_neg());
    const auto location = locate(tensor);
    return mirror_view(storage_of(location.block), tensor, location.offset);
  }

 public:
  bool run(const c10::OperatorHandle& op, const Derivation& derivation, c10::ArrayRef<c10::IValue> arguments,
           c10::ArrayRef<Block*> operands, c10::ArrayRef<int> written) {
    const auto mirror_of = [](const Block* block) { return contents_of(*block) ? contents_of(*block)->mirror : c10::Storage(); };
    const auto is_among = [](auto& list, int item) { return std::find(list.begin(), list.end(), item) != list.end(); };
    for (size_t i = 0; i < operands.size(); i++) {
      if (!mirror_of(operands[i]) && !is_blank(*operands[i]) && !is_among(derivation.replaced, i) && operands[i]->nbytes) return false;
    }
    const Alone alone;
    for (size_t i = 0; i < operands.size(); i++) {
      const auto mirror = mirror_of(operands[i]);
      if (mirror && !is_among(written, i)) continue;
      const size_t nbytes = operands[i]->nbytes;
      c10::Storage own(c10::Storage::use_byte_size_t(), nbytes, c10::GetAllocator(at::kCPU), true);
      if (nbytes) mirror ? std::memcpy(own.mutable_data(), mirror.data(), nbytes) : std::memset(own.mutable_data(), 0, nbytes);
      storages_.emplace_back(operands[i], std::move(own));
    }
    try {
      for (const auto& argument : arguments) stack_.push_back(on_host(argument));
      op.callBoxed(stack_);
    } catch (const std::exception&) {  // such as for a dtype that only CUDA's kernel takes
      return false;
    }
    return true;
  }

  SharedContents written(const Block* block) const { return std::make_shared<Contents>(Contents{storage_of(block)}); }

  SharedContents returned(size_t place, const at::Tensor& planned) const {
    const auto& made = stack_[place].toTensor();
    const bool is_alike = made.dtype() == planned.dtype() && made.sizes() == planned.sizes() && made.strides() == planned.strides() &&
                          !made.storage_offset() && made.storage().nbytes() == planned.storage().nbytes();
    return is_alike ? std::make_shared<Contents>(Contents{made.storage()}) : nullptr;
  }
};

// The range of the op's last result. It has to be asked before the op is recorded, as that may overwrite an operand.
inline std::optional<Range> derived_range(const Derivation& derivation, c10::ArrayRef<c10::IValue> arguments) {
  using Wide = __int128;
  c10::SmallVector<Range, 3> given;
  bool is_from_host = true;
  for (const auto position : derivation.sources) {
    given.push_back(position < 0 || arguments[position].isNone() ? Range() : range_of(arguments[position]));
    is_from_host &= given.back().is_from_host();
  }
  const auto spanning = [&](std::initializer_list<Wide> ends) {
    const auto [low, high] = std::minmax(ends);
    const auto all = low < INT64_MIN || high > INT64_MAX ? Extremes::of_any(at::kLong) : Extremes::between(low, high);
    return is_from_host ? Range::known(all) : Range{all};
  };
  const auto low = [&](int i, Wide otherwise = INT64_MIN) { return given[i].all.empty() ? otherwise : given[i].all.low(); };
  const auto high = [&](int i, Wide otherwise = INT64_MAX) { return given[i].all.empty() ? otherwise : given[i].all.high(); };
  switch (derivation.rule) {
    case Derivation::kMoves: {
      Range range;
      for (const auto& each : given) range.add(each);
      return range;
    }
    case Derivation::kPositions: return Range{Extremes::between(0, derivation.size - 1)};
    case Derivation::kDraws: return is_from_host = false, spanning({low(0, 0), high(1) - 1});
    case Derivation::kSum: return spanning({low(0) + low(1) * low(2, 1), high(0) + high(1) * low(2, 1),
                                            low(0) + high(1) * low(2, 1), high(0) + low(1) * low(2, 1)});
    case Derivation::kDifference: return spanning({low(0) - low(1) * low(2, 1), high(0) - high(1) * low(2, 1),
                                                   low(0) - high(1) * low(2, 1), high(0) - low(1) * low(2, 1)});
    case Derivation::kProduct: return spanning({low(0) * low(1), low(0) * high(1), high(0) * low(1), high(0) * high(1)});
    case Derivation::kClamp: return spanning({std::min(std::max(low(0), low(1)), low(2, INT64_MAX)),
                                              std::min(std::max(high(0), high(1, INT64_MIN)), high(2))});
    case Derivation::kRemainder:
      if (low(1) > 0) return is_from_host = false, spanning({0, high(1) - 1});
      break;
    case Derivation::kRunningSum:
      return is_from_host = false, spanning({low(0), high(0), low(0) * derivation.size, high(0) * derivation.size});
    case Derivation::kUnknown: break;
  }
  return {};
}

// For a storage whose part `target` gets values in this range. `rest` is that of the elements which stay, if any do.
inline SharedContents contents_with(Range range, const at::Tensor& target, const std::optional<Range>& rest) {
  const auto any = Extremes::of_any(target.scalar_type());
  if (!range.all.lie_within(any.low(), any.high())) range = range.from_host.empty() ? Range{any} : Range::known(any);
  if (rest) range.add(*rest);
  return target.is_neg() ? nullptr : std::make_shared<Contents>(Contents{{}, range, target.scalar_type()});
}

}  // namespace torch_pjrt
