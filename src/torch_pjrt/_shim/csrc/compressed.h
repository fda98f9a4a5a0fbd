// Sparse tensors in CSR and its sister layouts. torch's class for them refuses any device that it has not listed.
#pragma once

#include <ATen/Context.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/ops/_validate_sparse_compressed_tensor_args.h>
#include <torch/library.h>

namespace torch_pjrt {

// It starts on the meta device, which is listed, and then moves.
class CompressedImpl final : public at::SparseCsrTensorImpl {
 public:
  CompressedImpl(c10::Device device, c10::Layout layout, caffe2::TypeMeta dtype)
      : SparseCsrTensorImpl(c10::DispatchKeySet(c10::DispatchKey::SparseCsrMeta), c10::kMeta, layout, dtype) {
    _change_backend_component_keys(device);
    device_opt_ = device;
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allows_changes) const override {
    const bool sees_python = !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Python);
    if (sees_python && (is_python_dispatch() || c10::impl::TorchDispatchModeTLS::stack_len())) {
      return SparseCsrTensorImpl::shallow_copy_and_detach(version, allows_changes);
    }
    auto copy = c10::make_intrusive<CompressedImpl>(device(), layout_, dtype());
    TensorImpl::copy_tensor_metadata(this, copy.get(), version, allows_changes);
    copy->crow_indices_ = crow_indices_;
    copy->col_indices_ = col_indices_;
    copy->values_ = values_;
    copy->refresh_numel();
    return copy;
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allows_changes) const override {
    return shallow_copy_and_detach(std::as_const(version), allows_changes);
  }
};

inline at::Tensor compressed_tensor(const at::Tensor& compressed, const at::Tensor& plain, const at::Tensor& values,
                                    c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                                    std::optional<at::Layout> layout, std::optional<c10::Device> device,
                                    std::optional<bool> pinned) {
  TORCH_CHECK(layout, "sparse_compressed_tensor: expected a compressed layout, but got none");
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  TORCH_CHECK(values.is_xla() && (!device || device->is_xla()), "sparse_compressed_tensor: expected its values on ",
              device.value_or(c10::kXLA), ", but they are on ", values.device());
  if (at::globalContext().checkSparseTensorInvariants() == true) {
    at::_validate_sparse_compressed_tensor_args(compressed, plain, values, size, *layout);
  }
  const auto type = c10::scalarTypeToTypeMeta(dtype.value_or(values.scalar_type()));
  auto impl = c10::make_intrusive<CompressedImpl>(values.device(), *layout, type);
  impl->set_layout(*layout);  // which checks it
  impl->set_member_tensors(compressed, plain, values, size);
  return at::Tensor(std::move(impl));
}

}  // namespace torch_pjrt

// The op is a composite, which runs at whichever of these comes first.
TORCH_LIBRARY_IMPL(aten, AutogradXLA, m) {
  m.impl("_sparse_compressed_tensor_unsafe", TORCH_FN(torch_pjrt::compressed_tensor));
}

TORCH_LIBRARY_IMPL(aten, SparseCsrXLA, m) {
  m.impl("_sparse_compressed_tensor_unsafe", TORCH_FN(torch_pjrt::compressed_tensor));
}
