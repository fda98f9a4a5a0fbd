// CPU tensors with no memory, which raise `message` when their data is touched. See _trace/probe_hollow.py.
#define AT_PER_OPERATOR_HEADERS  // much less to parse
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

namespace torch_pjrt {

static at::Tensor hollow(c10::IntArrayRef sizes, c10::IntArrayRef strides, at::ScalarType dtype, int64_t nbytes,
                         std::string message) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), nbytes, c10::DataPtr(), c10::GetCPUAllocator(), true);
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(std::move(message));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                         c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

}  // namespace torch_pjrt

TORCH_LIBRARY_FRAGMENT(torch_pjrt, m) {
  m.def("hollow(int[] sizes, int[] strides, ScalarType dtype, int nbytes, str message) -> Tensor", &torch_pjrt::hollow);
}
