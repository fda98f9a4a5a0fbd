// The one kernel behind every op: find the call's plan, make its empty results, and record it.
// For a call that was planned before, no Python code runs.
#pragma once

#include <pybind11/stl.h>

#include "boxing.h"
#include "derived.h"
#include "generator.h"
#include "indices.h"
#include "metadata.h"
#include "signals.h"
#include "signature.h"

namespace torch_pjrt {

// What this file needs to know of a plan.
struct NativePlan {
  struct Result {
    std::vector<int64_t> sizes, strides;
    at::ScalarType dtype;
    size_t nbytes;
  };
  struct Return {
    int argument = -1;  // the argument that is returned, if it is one
    bool is_list = false;
    std::vector<Result> results;  // a single return with none is an undefined tensor
  };
  py::object plan;
  const void* pattern;  // or the plan, if that is rigid
  c10::DeviceIndex device;
  int draws;
  bool has_checks;
  std::vector<int> written;
  std::vector<Return> returns;
  Derivation derivation;

  static const NativePlan& of(py::handle capsule) {
    const auto* plan = PyCapsule_GetPointer(capsule.ptr(), nullptr);
    if (!plan) throw py::error_already_set();
    return *static_cast<const NativePlan*>(plan);
  }
};

// The Python side. See `connect` in native.pyi.
struct Callbacks {
  py::handle plans, resolve, route_late, fall_back, tape_for, hand_over, review, settle_index;
} inline python;

inline py::object number_to_python(const c10::Scalar& number) {
  if (number.isFloatingPoint()) return py::float_(number.toDouble());
  if (number.isComplex()) return torch::jit::toPyObject(number);
  return py::int_(number.type() == at::kUInt64 ? int64_t(number.toUInt64()) : number.toLong());
}

// This thread's tape, once it is ready to take the node: a loop is cut, and no other tape has an operand pending.
inline Tape& tape_ready_for(const NativePlan& plan, c10::ArrayRef<Block*> operands) {
  auto& tape = this_thread.tapes[plan.device];
  if (!tape) tape = &python.tape_for(int(plan.device)).cast<Tape&>();
  auto& mine = *tape;
  if (mine.cut_before.is(plan.plan)) python.review(int(plan.device), true);
  const auto is_foreign = [&](const Block* block) { return block->writer && block->writer != &mine; };
  for (auto found = operands.begin(); (found = std::find_if(operands.begin(), operands.end(), is_foreign)) != operands.end();) {
    python.hand_over((*found)->id);
  }
  return mine;
}

// Sets what the host knows of each target, which are the written storages and then the new ones.
inline void derive_contents(const c10::OperatorHandle& op, const NativePlan& plan, const Operands& call,
                            c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<c10::IValue> returned,
                            c10::ArrayRef<Block*> targets) {
  const auto& derivation = plan.derivation;
  c10::SmallVector<SharedContents, 8> found(targets.size());
  const bool is_certain = !this_thread.is_capturing && this_thread.phase != kUpdate;  // that the op will run as it is
  if (MirroredCall mirrored; is_certain && derivation.is_mirrored &&
                             mirrored.run(op, derivation, arguments, call.storages, plan.written)) {
    size_t place = 0;
    for (; place < plan.written.size(); place++) found[place] = mirrored.written(targets[place]);
    for (size_t i = 0; i < returned.size(); i++) {
      if (plan.returns[i].argument < 0) found[place++] = mirrored.returned(i, returned[i].toTensor());
    }
  } else if (const auto range = is_certain && derivation.rule ? derived_range(derivation, arguments) : std::nullopt) {
    const auto& last = returned.back().toTensor();
    std::optional<Range> rest;
    if (const auto bytes = targets.back()->nbytes; !last.is_non_overlapping_and_dense() || int64_t(last.nbytes()) != bytes) {
      rest = range_of(tensor_over(last.storage(), last.dtype(), bytes / last.itemsize()));
    }
    found.back() = contents_with(*range, last, rest);
  }
  for (size_t i = 0; i < targets.size(); i++) {
    if (targets[i]->nbytes) targets[i]->contents = std::move(found[i]);
  }
}

// Without an op, what the host knows of the storages stays as it is.
inline c10::SmallVector<c10::IValue, 4> record(const c10::OperatorHandle* op, const NativePlan& plan, Operands& call,
                                               c10::ArrayRef<c10::IValue> arguments) {
  auto& allocator = Allocator::instance();
  c10::SmallVector<Block*, 8> targets;
  for (const auto position : plan.written) targets.push_back(call.storages[position]);
  const auto allocate = [&](const NativePlan::Result& result) {
    c10::Storage storage(c10::Storage::use_byte_size_t(), result.nbytes,
                         allocator.allocate_on(plan.device, result.nbytes), &allocator, true);
    targets.push_back(allocator.find(storage.data()).first);
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kKeys, c10::scalarTypeToTypeMeta(result.dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(result.sizes), c10::IntArrayRef(result.strides));
    return tensor;
  };
  c10::SmallVector<c10::IValue, 4> returned;
  for (const auto& entry : plan.returns) {
    if (entry.argument >= 0) {
      returned.push_back(arguments[entry.argument]);
    } else if (entry.is_list) {
      c10::List<Tensor> list;
      list.reserve(entry.results.size());
      for (const auto& result : entry.results) list.push_back(allocate(result));
      returned.emplace_back(std::move(list));
    } else {
      returned.emplace_back(entry.results.empty() ? Tensor() : allocate(entry.results[0]));
    }
  }
  auto line = Line::current();
  auto& tape = tape_ready_for(plan, call.storages);
  if (plan.draws) {
    const auto [seed, offset] = draw(call.generator, plan.device, plan.draws);
    call.numbers.append({seed, offset});
  }
  for (const auto& number : call.numbers) tape.recording.numbers.append(number_to_python(number));
  if (op) derive_contents(*op, plan, call, arguments, returned, targets);
  tape.append(plan.plan, plan.pattern, call.storages, targets, std::move(line), this_thread.phase);
  tape.has_checks |= plan.has_checks;
  tape.has_forward_checks |= plan.has_checks && this_thread.phase != kBackward;
  if (tape.recording.entries.size() >= tape.review_at) python.review(int(plan.device), false);
  return returned;
}

// Raises for a bad index that came from the host.
inline bool has_good_indices(const Route& route, c10::ArrayRef<c10::IValue> arguments) {
  if (!route.index_rule) return false;
  if (this_thread.is_capturing) return this_thread.trusts_indices;
  return are_good_indices(*route.index_rule, arguments, [&](const c10::IValue& index, int64_t size, auto ignored) {
    if (this_thread.phase == kBackward) return false;
    const auto settled = Signals::held_during([&] {
      const PlainDispatch plain;
      return python.settle_index(route.id, torch::jit::toPyObject(index), size, ignored);
    });
    return settled.template cast<bool>();
  });
}

// Hold the GIL.
inline c10::SmallVector<c10::IValue, 4> results_of(const Route& route, const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  Signature call(route, arguments, has_good_indices(route, arguments));
  const py::bytes key(call.key.data(), call.key.size());
  const bool is_intercepted = route.id == this_thread.intercepted;
  auto answer = py::reinterpret_borrow<py::object>(is_intercepted ? nullptr : PyDict_GetItem(python.plans.ptr(), key.ptr()));
  if (!answer) {
    answer = Signals::held_during([&] {
      const PlainDispatch plain;
      return python.resolve(route.id, key, to_python(arguments, op.schema().arguments()));
    });
  }
  if (!PyList_Check(answer.ptr())) return record(&op, NativePlan::of(answer), call, arguments);
  c10::Stack results;  // Python did the work itself
  push(results, answer, op.schema().returns());
  return {results.begin(), results.end()};
}

inline void serve(const Route& route, const c10::OperatorHandle& op, c10::Stack& stack) {
  const auto count = op.schema().arguments().size();
  const py::gil_scoped_acquire gil;
  auto returned = results_of(route, op, torch::jit::last(stack, count));
  torch::jit::drop(stack, count);
  for (auto& value : returned) stack.push_back(std::move(value));
}

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(Route route) : route_(route) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
    require_started();
    serve(route_, op, *stack);
  }

 private:
  Route route_;
};

// For the commonest signatures. To put a Python tensor on a stack takes the GIL, so this does it under its own hold.
template <class... Arguments>
class UnboxedKernel {
 public:
  UnboxedKernel(Route route, c10::OperatorHandle op) : route_(route), op_(op) {}

  static bool fits(const c10::FunctionSchema& schema) {
    const auto is = [](const c10::Argument& given, const c10::TypePtr& type) { return !given.alias_info() && *given.type() == *type; };
    auto argument = schema.arguments().begin();
    return schema.returns().size() == 1 && is(schema.returns()[0], c10::TensorType::get()) &&
           schema.arguments().size() == sizeof...(Arguments) && (is(*argument++, c10::getTypePtrCopy<Arguments>()) && ...);
  }

  Tensor operator()(const Arguments&... given) const {
    require_started();
    const py::gil_scoped_acquire gil;
    const c10::IValue arguments[] = {given...};
    return std::move(results_of(route_, op_, arguments)[0]).toTensor();
  }

 private:
  Route route_;
  c10::OperatorHandle op_;
};

template <class First, class... Others>
torch::CppFunction kernel_for(Route route, const c10::OperatorHandle& op) {
  if (First::fits(op.schema())) return torch::CppFunction(First(route, op));
  if constexpr (sizeof...(Others)) return kernel_for<Others...>(route, op);
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(route));
}

// ATen ops that have no lowering are too many to register, so each is asked about at its first call.
inline std::optional<Route> late_route(const c10::FunctionSchema& schema) {
  static auto& known = *new ska::flat_hash_map<const c10::FunctionSchema*, std::optional<Route>>;
  py::gil_scoped_acquire gil;
  if (const auto found = known.find(&schema); found != known.end()) return found->second;
  const auto answer = Signals::held_during([&] { return python.route_late(schema.name(), schema.overload_name()); });
  return known[&schema] = answer.is_none() ? std::nullopt : std::optional(answer.cast<Route>());
}

inline void fallback(const c10::OperatorHandle& op, c10::Stack* stack) {
  require_started();
  // torch keeps these composites from backends called XLA, on the ground that they have no views.
  constexpr auto composite = c10::DispatchKey::CompositeExplicitAutogradNonFunctional;
  if (op.hasKernelForDispatchKey(composite) && !op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
    return op.callBoxedForDispatchKey(composite, *stack);
  }
  const auto& schema = op.schema();
  const bool is_aten = schema.name().starts_with("aten::");
  if (const auto route = is_aten ? late_route(schema) : std::nullopt) return serve(*route, op, *stack);
  const auto arguments = torch::jit::pop(*stack, schema.arguments().size());
  py::gil_scoped_acquire gil;
  const auto run = [&] {
    const PlainDispatch plain;
    return python.fall_back(schema.name(), schema.overload_name(), to_python(arguments, schema.arguments()));
  };
  // A custom op can be the user's Python code, which Ctrl-C has to reach.
  push(*stack, is_aten ? Signals::held_during(run) : run(), schema.returns());
}

inline void add_kernel(const std::string& ns, const std::string& name, Route route) {
  auto* library = new torch::Library(torch::Library::IMPL, ns, c10::DispatchKey::XLA, __FILE__, __LINE__);
  const auto op = c10::Dispatcher::singleton().findSchema(torch::jit::parseName(ns + "::" + name)).value();
  using at::Scalar;
  library->impl(name.c_str(), kernel_for<UnboxedKernel<Tensor>, UnboxedKernel<Tensor, Tensor>, UnboxedKernel<Tensor, Scalar>,
                                         UnboxedKernel<Tensor, Tensor, Scalar>>(route, op));
}

}  // namespace torch_pjrt

TORCH_LIBRARY_IMPL(_, XLA, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&torch_pjrt::fallback>());
}
