// Kernels that only make or change sizes, strides and storages. They record nothing themselves.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "allocator.h"
#include "compressed.h"

namespace torch_pjrt {

using at::Tensor;
using std::optional;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::XLA);

inline c10::Device allocation_device(optional<c10::Device> device, optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return {kXLA, checked_index(device ? device->index() : -1)};
}

inline Tensor empty(c10::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<c10::Device> device, optional<bool> pinned,
                    optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(allocation_device(device, pinned));
  return at::detail::empty_generic(size, &Allocator::instance(), kKeys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                            optional<at::ScalarType> dtype, optional<at::Layout>,
                            optional<c10::Device> device, optional<bool> pinned) {
  const c10::DeviceGuard guard(allocation_device(device, pinned));
  return at::detail::empty_strided_generic(size, stride, &Allocator::instance(), kKeys,
                                           c10::dtype_or_default(dtype));
}

// torch's own empty_like and _to_copy assume that xla tensors have no strides to preserve.
inline Tensor allocate_like(const Tensor& self, at::TensorOptions options, optional<at::MemoryFormat> format) {
  if (format.value_or(at::MemoryFormat::Preserve) != at::MemoryFormat::Preserve) {
    return at::empty(self.sizes(), options, format);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(self.layout() == at::kStrided && options.layout() == at::kStrided && !self.is_quantized(),
                              "The xla device has no quantized or mkldnn tensors.");
  if (self.is_non_overlapping_and_dense()) return at::empty_strided(self.sizes(), self.strides(), options);
  return at::empty_strided(self.sizes(), at::infer_dense_strides(self.sizes(), self.strides()), options);
}

inline Tensor empty_like(const Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
                         optional<c10::Device> device, optional<bool> pinned,
                         optional<at::MemoryFormat> format) {
  const auto given = at::TensorOptions().dtype(dtype).layout(layout).device(device).pinned_memory(pinned);
  return allocate_like(self, self.options().merge_in(given), format);
}

inline Tensor to_copy(const Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
                      optional<c10::Device> device, optional<bool> pinned, bool non_blocking,
                      optional<at::MemoryFormat> format) {
  if (non_blocking && self.is_xla() && device && device->is_cpu()) pinned = true;  // as torch does for an accelerator
  return torch_pjrt::empty_like(self, dtype, layout, device, pinned, format).copy_(self, non_blocking);
}

inline Tensor tensor_over(c10::Storage storage, caffe2::TypeMeta dtype, int64_t length) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kKeys, dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({length});
  return tensor;
}

// Gives `storage` a new size in place, keeping as much of its contents as fits.
inline void resize_storage(const c10::Storage& storage, size_t nbytes, caffe2::TypeMeta dtype) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(storage.device());
  c10::Storage resized(c10::Storage::use_byte_size_t(), nbytes, &Allocator::instance(), true);
  if (const auto kept = std::min(nbytes, storage.nbytes())) {
    if (kept % dtype.itemsize()) dtype = caffe2::TypeMeta::Make<uint8_t>();
    const int64_t length = kept / dtype.itemsize();
    tensor_over(resized, dtype, length).copy_(tensor_over(storage, dtype, length));
  }
  storage.set_data_ptr_noswap(resized.set_data_ptr({}));
  storage.set_nbytes(nbytes);
}

inline void grow_storage(const Tensor& self, c10::IntArrayRef size, c10::IntArrayRef stride, int64_t offset) {
  const auto needed = stride.data() ? at::detail::computeStorageNbytes(size, stride, self.itemsize(), offset)
                                    : at::detail::computeStorageNbytesContiguous(size, self.itemsize(), offset);
  if (c10::multiply_integers(size) > 0 && needed > self.storage().nbytes()) {
    resize_storage(self.storage(), needed, self.dtype());
  }
}

inline const Tensor& resize_(const Tensor& self, c10::IntArrayRef size, optional<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format", *format);
  auto* impl = self.unsafeGetTensorImpl();
  if (self.sizes() != size) {
    at::detail::check_size_nonnegative(size);
    grow_storage(self, size, {}, self.storage_offset());
    impl->set_sizes_contiguous(size);
  }
  if (format) impl->empty_tensor_restride(*format);
  return self;
}

inline Tensor& set_storage_(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                            c10::IntArrayRef stride) {
  at::native::checkSetStorage(self, std::move(storage), offset, size, stride, false);
  grow_storage(self, size, stride, offset);
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_offset(offset);
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  return self;
}

inline Tensor& set_empty_(Tensor& self) {
  return set_storage_(self, at::empty({0}, self.options()).storage(), 0, {0}, {});
}

inline bool can_swap_data(const Tensor& self, const Tensor& from) {
  const auto plain = [](const Tensor& t) {
    return (t.is_xla() || t.is_cpu() || t.is_cuda()) && t.layout() == at::kStrided && !t.is_quantized() && !t.is_nested();
  };
  if (self.unsafeGetTensorImpl()->is_sparse_compressed() && self.device() != from.device()) return false;  // its parts would stay
  return (plain(self) && plain(from)) || self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace torch_pjrt

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  m.impl("empty.memory_format", TORCH_FN(torch_pjrt::empty));
  m.impl("empty_strided", TORCH_FN(torch_pjrt::empty_strided));
  m.impl("empty_like", TORCH_FN(torch_pjrt::empty_like));
  m.impl("_to_copy", TORCH_FN(torch_pjrt::to_copy));
  m.impl("resize_", TORCH_FN(torch_pjrt::resize_));
  m.impl("set_", TORCH_FN(torch_pjrt::set_empty_));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(torch_pjrt::set_storage_));
  m.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, c10::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  m.impl("record_stream", [](at::Tensor&, c10::Stream) {});  // a value lives for as long as any work reads it
  m.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  m.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  m.impl("view", TORCH_FN(at::native::view));
  m.impl("unfold", TORCH_FN(at::native::unfold));
  m.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  m.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  m.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(torch_pjrt::can_swap_data));
}

// A composite op needs a kernel above the backend's too, or autograd reports that it has none.
TORCH_LIBRARY_IMPL(aten, AutogradXLA, m) {
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(torch_pjrt::can_swap_data));
}
