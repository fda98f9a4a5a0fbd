// The one kernel behind every op: find the call's recipe, make its empty results, and record it.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>

#include "boxing.h"
#include "generator.h"
#include "metadata.h"
#include "signature.h"

namespace torch_pjrt {

// What this file needs to know of a plan.
struct Recipe {
  struct Result {
    std::vector<int64_t> sizes, strides;
    at::ScalarType dtype;
  };
  struct Return {
    int argument = -1;  // the argument that is returned, if it is one
    bool is_list = false;
    std::vector<Result> results;  // a single return with none is an undefined tensor
  };
  py::object plan;
  c10::DeviceIndex device;
  int draws;
  std::vector<int> written;
  std::vector<Return> returns;
};

inline py::handle recipes, resolve_callback, record_callback, fallback_callback;
inline thread_local bool is_serving = false;

// Python code that serves an op runs below autograd, autocast, functorch and any mode.
class PlainDispatch {
  const c10::impl::ForceDispatchKeyGuard keys_{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  const at::impl::TorchFunctionDisabledState previous_ = at::impl::PythonTorchFunctionTLS::get_disabled_state();
  const c10::AutoGradMode no_grad_{false};
  const bool was_serving_ = std::exchange(is_serving, true);

 public:
  PlainDispatch() { at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED); }
  ~PlainDispatch() {
    at::impl::PythonTorchFunctionTLS::set_disabled_state(previous_);
    is_serving = was_serving_;
  }
};

inline py::object number_to_python(const c10::Scalar& number) {
  if (number.isFloatingPoint()) return py::float_(number.toDouble());
  if (number.isComplex()) return torch::jit::toPyObject(number);
  return py::int_(number.type() == at::kUInt64 ? int64_t(number.toUInt64()) : number.toLong());
}

template <class Items, class Convert>
py::tuple to_tuple(const Items& items, Convert convert) {
  py::tuple tuple(items.size());
  for (size_t i = 0; i < items.size(); i++) PyTuple_SET_ITEM(tuple.ptr(), i, convert(items[i]).release().ptr());
  return tuple;
}

inline c10::Stack record(const Recipe& recipe, Signature& call, c10::ArrayRef<c10::IValue> arguments) {
  if (recipe.draws) {
    const auto [seed, offset] = draw(call.generator, recipe.device, recipe.draws);
    call.numbers.append({seed, offset});
  }
  c10::SmallVector<int64_t, 8> targets;
  for (const auto position : recipe.written) targets.push_back(call.storages[position]);
  const auto allocate = [&](const Recipe::Result& result) {
    const c10::Device device(kXLA, recipe.device);
    auto tensor = torch_pjrt::empty_strided(result.sizes, result.strides, result.dtype, {}, device, {});
    targets.push_back(Allocator::instance().find(tensor.storage().data()).first.serial);
    return tensor;
  };
  c10::Stack returned;
  for (const auto& entry : recipe.returns) {
    if (entry.argument >= 0) {
      returned.push_back(arguments[entry.argument]);
    } else if (entry.is_list) {
      c10::List<Tensor> list;
      for (const auto& result : entry.results) list.push_back(allocate(result));
      returned.emplace_back(std::move(list));
    } else {
      returned.emplace_back(entry.results.empty() ? Tensor() : allocate(entry.results[0]));
    }
  }
  const auto to_int = [](int64_t serial) { return py::int_(serial); };
  record_callback(recipe.plan, to_tuple(call.storages, to_int), to_tuple(targets, to_int),
                  to_tuple(call.numbers, number_to_python));
  return returned;
}

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(int64_t id, uint64_t runtime_mask) : id_(id), runtime_mask_(runtime_mask) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
    require_started();
    const auto& schema = op.schema();
    const auto arguments = torch::jit::last(*stack, schema.arguments().size());
    Signature call(id_, runtime_mask_, schema.is_mutable(), arguments);
    c10::Stack returned;
    {
      py::gil_scoped_acquire gil;
      const py::bytes key(call.key);
      auto answer = py::reinterpret_borrow<py::object>(PyDict_GetItem(recipes.ptr(), key.ptr()));
      if (!answer) {
        const PlainDispatch plain;
        answer = resolve_callback(id_, key, to_python(arguments, schema.arguments()));
      }
      if (PyList_Check(answer.ptr())) {  // Python did the work itself, and these are the results
        push(returned, answer, schema.returns());
      } else {
        returned = record(answer.cast<const Recipe&>(), call, arguments);
      }
    }
    torch::jit::drop(*stack, arguments.size());
    for (auto& value : returned) stack->push_back(std::move(value));
  }

 private:
  int64_t id_;
  uint64_t runtime_mask_;
};

inline void fallback(const c10::OperatorHandle& op, c10::Stack* stack) {
  require_started();
  // torch keeps these composites from backends called XLA, on the ground that they have no views.
  constexpr auto composite = c10::DispatchKey::CompositeExplicitAutogradNonFunctional;
  if (op.hasKernelForDispatchKey(composite) && !op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
    return op.callBoxedForDispatchKey(composite, *stack);
  }
  const auto& schema = op.schema();
  const auto arguments = torch::jit::pop(*stack, schema.arguments().size());
  py::gil_scoped_acquire gil;
  const PlainDispatch plain;
  push(*stack, fallback_callback(schema.name(), schema.overload_name(), to_python(arguments, schema.arguments())),
       schema.returns());
}

inline void route(const std::string& ns, const std::string& name, int64_t id, uint64_t runtime_mask) {
  auto* library = new torch::Library(torch::Library::IMPL, ns, c10::DispatchKey::XLA, __FILE__, __LINE__);
  library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(id, runtime_mask)));
}

}  // namespace torch_pjrt

TORCH_LIBRARY_IMPL(_, XLA, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&torch_pjrt::fallback>());
}
