// Splits a call into a key (all that its plan depends on), storages and run-time numbers.
// _record/calls.py describes a call in the same order when it makes the plan.
#pragma once

#include <ATen/Context.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/ivalue.h>

#include <algorithm>
#include <limits>

#include "allocator.h"

namespace torch_pjrt {

struct Location {
  Block* block;
  int64_t offset;
  bool spans_storage;
};

inline Location locate(const at::Tensor& tensor) {
  const auto [block, skipped] = Allocator::instance().find(tensor.storage().data());
  const int64_t itemsize = tensor.itemsize();
  if (tensor.numel() == 0) return {block, 0, true};
  int64_t extent = 1;
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t d = 0; d < sizes.size(); d++) extent += (sizes[d] - 1) * strides[d];
  const int64_t offset = tensor.storage_offset() + (skipped ? skipped / itemsize : 0);
  TORCH_CHECK((!skipped || skipped % itemsize == 0) && (offset + extent) * itemsize <= block->nbytes,
              "A tensor of size ", sizes, " does not fit its storage of ", block->nbytes, " bytes.");
  return {block, offset, extent * itemsize == block->nbytes};
}

// Where an op has its indices, by the positions of its arguments. The first is the tensor that it indexes.
struct IndexRule {
  int indices, dim_argument, ignored, offsets;  // -1 for none
  std::optional<int64_t> dim;                   // without one, it indexes all the elements
  bool wraps;                                   // whether -1 is the last
};

// How the calls of one op are split.
struct Route {
  int64_t id;
  uint64_t runtime_mask;  // bit i says that argument i's numbers are passed to the program as it runs
  bool plans_each_value;  // those numbers are part of the key too
  bool mutates;
  std::optional<IndexRule> index_rule;
};

struct Operands {
  c10::SmallVector<Block*, 8> storages;
  c10::SmallVector<c10::Scalar, 4> numbers;
  std::optional<at::Generator> generator;
};

class Signature : public Operands {
 public:
  c10::SmallVector<char, 512> key;  // the route's id, in 8 bytes, and then what is the same in every process

  Signature(const Route& route, c10::ArrayRef<c10::IValue> arguments, bool has_good_indices)
      : plans_each_value_(route.plans_each_value) {
    put(route.id);
    put(has_good_indices);
    put(c10::get_default_dtype_as_scalartype());
    put(at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL));
    for (size_t i = 0; i < arguments.size(); i++) add(arguments[i], route.runtime_mask >> i & 1);
    if (route.mutates) put_overlaps(arguments);
  }

 private:
  const bool plans_each_value_;

  template <class T>
  void put(T value) {
    const auto size = key.size();
    key.resize_for_overwrite(size + sizeof(T));
    std::memcpy(key.data() + size, &value, sizeof(T));
  }

  void add(const c10::IValue& value, bool runtime) {
    if (value.isTensor()) {
      add_tensor(value.toTensor(), runtime);
    } else if (value.isScalar()) {
      add_number(value.toScalar(), runtime);
    } else if (value.isList()) {
      put('[');
      for (const auto& item : value.toListRef()) add(item, runtime);
      put(']');
    } else if (value.isString()) {
      put('s');
      for (const auto letter : value.toStringRef()) put(letter);
      put('\0');
    } else if (value.isDevice()) {
      put('d');
      put(value.toDevice().type());
      put(value.toDevice().has_index() ? value.toDevice().index() : current_device);
    } else {
      if (value.isGenerator()) generator = value.toGenerator();
      put('-');
    }
  }

  void add_tensor(const at::Tensor& tensor, bool runtime) {
    if (!tensor.defined()) return put('-');
    put('t');
    put(tensor.device().type());
    put(tensor.device().index());
    put(tensor.scalar_type());
    put(int8_t(tensor.dim()));
    for (const auto size : tensor.sizes()) put(size);
    if (tensor.is_xla()) {
      for (const auto stride : tensor.strides()) put(stride);
      put(int8_t(tensor.is_conj() + 2 * tensor.is_neg()));
      const auto location = locate(tensor);
      put(location.block->nbytes);
      storages.push_back(location.block);
      if (!location.spans_storage) numbers.emplace_back(location.offset);
    } else if (tensor.is_cpu() && tensor.dim() == 0) {
      put(tensor.unsafeGetTensorImpl()->is_wrapped_number());
      add_number(tensor.item(), runtime);
    }
  }

  void add_number(const c10::Scalar& number, bool runtime) {
    put(number.type());
    if (runtime) numbers.push_back(number);
    if (runtime && !plans_each_value_) {
      put(range_of(number.isComplex() ? std::abs(number.toComplexDouble()) : number.toDouble()));
    } else if (number.isIntegral(true) && number.type() != at::kUInt64) {
      put(number.toLong());
    } else {
      put(number.toComplexDouble());
    }
  }

  // A plan is checked against one value only. Torch's checks of a value (its sign, whether it is
  // a probability, whether it fits a dtype) all change their answer at one of these bounds.
  static int8_t range_of(double value) {
    constexpr double inf = std::numeric_limits<double>::infinity();
    constexpr double f32 = std::numeric_limits<float>::max(), bf16 = 0x1.fep127;
    static constexpr double bounds[] = {
        -inf, -f32, -bf16, -0x1p63, 1 - 0x1p32, -0x1p31, -65535, -65504, -57344, -32768, -448, -255, -240, -128, 0,
        0x1p-127, 1, 127, 240, 255, 448, 32767, 57344, 65504, 65535, 0x1p31 - 1, 0x1p32 - 1, 0x1p63, bf16, f32, inf};
    if (std::isnan(value)) return -1;
    const auto* bound = std::lower_bound(std::begin(bounds), std::end(bounds), value);
    return 2 * (bound - bounds) + (*bound == value);
  }

  // The CPU rejects some writes that overlap an input, so overlaps need a plan of their own.
  void put_overlaps(c10::ArrayRef<c10::IValue> arguments) {
    const auto on_device = [](const c10::IValue& v) { return v.isTensor() && v.toTensor().defined() && v.toTensor().is_xla(); };
    for (size_t i = 0; i < arguments.size(); i++) {
      for (size_t j = 0; j < i && on_device(arguments[i]); j++) {
        if (!on_device(arguments[j])) continue;
        const auto &a = arguments[i].toTensor(), &b = arguments[j].toTensor();
        put(a.is_alias_of(b) ? at::get_overlap_status(a, b) : at::MemOverlapStatus::No);
      }
    }
  }
};

}  // namespace torch_pjrt
