// `linear`, which torch composes of several views and a product. For "xla" it would also add the bias by itself.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linear_native.h>
#include <ATen/ops/mm.h>
#include <c10/util/strides.h>

#include "metadata.h"

namespace torch_pjrt {

// Whether it is a dense tensor on the device, and no subclass, wrapper or lazy view.
inline bool is_plain(const Tensor& tensor) {
  static const auto plain = kKeys | c10::getAutogradRelatedKeySetFromBackend(c10::BackendComponent::XLABit) |
                            c10::getAutocastRelatedKeySetFromBackend(c10::BackendComponent::XLABit);
  return tensor.is_xla() && plain.isSupersetOf(tensor.key_set()) && !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

inline bool is_differentiated(const Tensor& tensor) {
  return (c10::GradMode::is_enabled() && tensor.requires_grad()) || tensor._fw_grad(0).defined();
}

// A view that autograd knows nothing of.
inline Tensor bare_view(const Tensor& base, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(base.storage()), kKeys, base.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, base.storage_offset());
  return view;
}

inline Tensor linear(const Tensor& input, const Tensor& weight, const optional<Tensor>& given_bias) {
  const auto* const bias = given_bias && given_bias->defined() ? &*given_bias : nullptr;
  const bool has_no_mode = c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_);
  const bool is_one_product = has_no_mode && is_plain(input) && is_plain(weight) && weight.dim() == 2 && input.dim() >= 2 &&
                              input.numel() && weight.numel() && input.is_contiguous() && input.size(-1) == weight.size(1) &&
                              (!bias || (is_plain(*bias) && bias->dim() == 1));
  if (!is_one_product) return at::native::linear(input, weight, given_bias);
  const int64_t length = weight.size(1), rows = input.numel() / length;
  at::DimVector sizes(input.sizes());
  sizes.back() = weight.size(0);
  if (is_differentiated(input) || is_differentiated(weight) || (bias && is_differentiated(*bias))) {
    if (!bias || input.dim() == 2) return at::native::linear(input, weight, given_bias);
    return at::addmm(*bias, input.view({rows, length}), weight.t()).view(sizes);
  }
  // A token has hundreds of these, and torch's views would cost more than recording the product does.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto flat = bare_view(input, {rows, length}, {length, 1});
  const auto transposed = bare_view(weight, {length, weight.size(0)}, {weight.stride(1), weight.stride(0)});
  const auto product = bias ? at::addmm(*bias, flat, transposed) : at::mm(flat, transposed);
  return bare_view(product.contiguous(), sizes, c10::contiguous_strides(sizes));
}

}  // namespace torch_pjrt

TORCH_LIBRARY_IMPL(aten, AutogradXLA, m) {
  m.impl("linear", TORCH_FN(torch_pjrt::linear));
}

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  m.impl("linear", TORCH_FN(torch_pjrt::linear));
}
