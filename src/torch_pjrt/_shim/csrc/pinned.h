// `pin_memory` in a process with no accelerator that torch knows, where torch would raise.
//
// PJRT stages each transfer through buffers of its own, so this memory need not be locked. It only has to be told
// apart, since torch pins a tensor once and code asserts `is_pinned()`.
#pragma once

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_pin_memory_native.h>
#include <ATen/ops/empty_native.h>
#include <ATen/ops/empty_strided_native.h>
#include <ATen/ops/is_pinned_native.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include "device.h"

namespace torch_pjrt::pinned {

using std::optional;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::CPU);

struct HostAllocator final : c10::Allocator {
  static void release(void* data) { c10::free_cpu(data); }
  c10::DataPtr allocate(size_t nbytes) override {
    void* data = c10::alloc_cpu(nbytes);
    return {data, data, &release, c10::kCPU};
  }
  void copy_data(void* target, const void* source, size_t count) const override {
    default_copy_data(target, source, count);
  }
};

inline auto* const allocator = new HostAllocator;  // storages may outlive static destructors

// Asked only when memory is pinned, as it starts CUDA's driver. A build for CUDA names it even if there is no GPU.
inline bool is_ours_to_pin() {
  const auto other = at::getAccelerator(false);
  if (other != c10::kCUDA && other != c10::kXPU) return !other;
  return !at::globalContext().getAcceleratorHooksInterface(other).isAvailable();
}

inline at::Tensor empty(c10::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout> layout,
                        optional<c10::Device> device, optional<bool> pin, optional<at::MemoryFormat> format) {
  if (pin != true || !is_ours_to_pin()) return at::native::empty_cpu(size, dtype, layout, device, pin, format);
  return at::detail::empty_generic(size, allocator, kKeys, c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, optional<at::ScalarType> dtype,
                                optional<at::Layout> layout, optional<c10::Device> device, optional<bool> pin) {
  if (pin != true || !is_ours_to_pin()) return at::native::empty_strided_cpu(size, stride, dtype, layout, device, pin);
  return at::detail::empty_strided_generic(size, stride, allocator, kKeys, c10::dtype_or_default(dtype));
}

inline bool is_pinned(const at::Tensor& self, optional<c10::Device> device) {
  if (self.has_storage() && self.storage().data_ptr().get_deleter() == &HostAllocator::release) return true;
  return at::native::is_pinned(self, device && device->is_xla() ? std::nullopt : device);
}

inline at::Tensor pin_memory(const at::Tensor& self, optional<c10::Device> device) {
  if (device && device->is_xla()) device.reset();
  if (device || !is_ours_to_pin()) return at::native::_pin_memory(self, device);
  return at::Tensor(at::detail::empty_strided_generic(self.sizes(), self.strides(), allocator, kKeys, self.scalar_type()))
      .copy_(self);
}

}  // namespace torch_pjrt::pinned

TORCH_LIBRARY_IMPL(aten, CPU, m) {
  m.impl("is_pinned", TORCH_FN(torch_pjrt::pinned::is_pinned));
  m.impl("_pin_memory", TORCH_FN(torch_pjrt::pinned::pin_memory));
  // Every factory gets its memory from one of these two. torch warns when a kernel is wrapped like this.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  m.impl("empty.memory_format", TORCH_FN(torch_pjrt::pinned::empty));
  m.impl("empty_strided", TORCH_FN(torch_pjrt::pinned::empty_strided));
}
