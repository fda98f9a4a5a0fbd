// Converts between the dispatcher's stack and Python objects, always in the schema's order.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/utils/tensor_memoryformats.h>

#include "device.h"

// From torch's Exceptions.h and pybind_utils.h, which would double the time of this build.
namespace torch {
void translate_exception_to_python(const std::exception_ptr& error);
}
namespace torch::jit {
pybind11::object toPyObject(c10::IValue value);
c10::IValue toIValue(pybind11::handle object, const c10::TypePtr& type, std::optional<int32_t> length);
class ToIValueAllowNumbersAsTensors {
  bool old_;

 public:
  ToIValueAllowNumbersAsTensors(bool enable);
  ~ToIValueAllowNumbersAsTensors();
};
}  // namespace torch::jit

namespace torch_pjrt {

inline py::object to_python(const c10::IValue& value, c10::TypePtr type) {
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  const auto borrow = [](void* object) { return py::reinterpret_borrow<py::object>(static_cast<PyObject*>(object)); };
  if (value.isInt()) {  // the stack holds these enums as plain integers
    if (type->kind() == c10::TypeKind::ScalarTypeType) return borrow(torch::getTHPDtype(value.toScalarType()));
    if (type->kind() == c10::TypeKind::LayoutType) return borrow(torch::getTHPLayout(value.toLayout()));
    if (type->kind() == c10::TypeKind::MemoryFormatType) return borrow(torch::utils::getTHPMemoryFormat(value.toMemoryFormat()));
  }
  return torch::jit::toPyObject(value);
}

inline py::list to_python(c10::ArrayRef<c10::IValue> values, const std::vector<c10::Argument>& schema) {
  py::list objects;
  for (size_t i = 0; i < values.size(); i++) objects.append(to_python(values[i], schema[i].real_type()));
  return objects;
}

inline void push(c10::Stack& stack, const py::sequence& objects, const std::vector<c10::Argument>& schema) {
  TORCH_CHECK(objects.size() == schema.size(), "Expected ", schema.size(), " values, got ", objects.size());
  const torch::jit::ToIValueAllowNumbersAsTensors wrap_numbers(true);
  for (size_t i = 0; i < schema.size(); i++) {
    stack.push_back(torch::jit::toIValue(objects[i], schema[i].real_type(), schema[i].N()));
  }
}

// Unlike torch.ops, takes every argument by position, and a number wherever a tensor may stand.
inline py::list call_operator(const std::string& name, const std::string& overload, const py::sequence& arguments) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  c10::Stack stack;
  push(stack, arguments, op.schema().arguments());
  {
    py::gil_scoped_release others_may_run;
    op.callBoxed(stack);
  }
  return to_python(stack, op.schema().returns());
}

}  // namespace torch_pjrt
