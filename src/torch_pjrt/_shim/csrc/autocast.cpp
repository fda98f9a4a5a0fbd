// torch.autocast("xla"), with CUDA's lists of ops. The kernels are boxed because torch's typed
// ones take 15 s longer to compile.
#include <ATen/autocast_mode.h>

namespace {

constexpr auto kXLA = c10::DeviceType::XLA;

enum class Policy { lower_precision, float32, float32_result, widest };

bool is_eligible(const c10::IValue& value) {
  return value.isTensor() && at::autocast::is_eligible(value.toTensor(), kXLA);
}

void cast_tensors(c10::IValue& value, at::ScalarType dtype) {
  if (value.isTensor()) {
    value = at::autocast::cached_cast(dtype, value.toTensor(), kXLA);
  } else if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      auto item = list.get(i);
      cast_tensors(item, dtype);
      list.set(i, std::move(item));
    }
    value = std::move(list);
  }
}

bool holds_other_than(const c10::IValue& value, at::ScalarType dtype) {
  if (!value.isList()) return is_eligible(value) && value.toTensor().scalar_type() != dtype;
  const auto items = value.toListRef();
  return std::any_of(items.begin(), items.end(), [&](const auto& item) { return holds_other_than(item, dtype); });
}

template <Policy policy>
void autocast(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastXLA);
  const auto first = stack->end() - op.schema().arguments().size();
  if (policy == Policy::float32_result) {
    auto& dtype = first[op.schema().argumentIndexWithName("dtype").value()];
    if (dtype.isNone() && is_eligible(*first)) dtype = at::kFloat;
  } else {
    const auto lower = at::autocast::get_autocast_dtype(kXLA);
    const auto is_wider = [&](const auto& value) { return holds_other_than(value, lower); };
    const bool widen = policy == Policy::float32 || (policy == Policy::widest && std::any_of(first, stack->end(), is_wider));
    for (auto argument = first; argument != stack->end(); argument++) cast_tensors(*argument, widen ? at::kFloat : lower);
  }
  op.callBoxed(stack);
}

template <Policy policy>
void add(torch::Library& library, const char* name) {
  library.impl(name, torch::CppFunction::makeFromBoxedFunction<&autocast<policy>>());
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastXLA, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}

#define NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__)
#define LOWER_PRECISION(...) add<Policy::lower_precision>(m, NAME(__VA_ARGS__));
#define FLOAT32(...) add<Policy::float32>(m, NAME(__VA_ARGS__));
#define FLOAT32_RESULT(...) add<Policy::float32_result>(m, NAME(__VA_ARGS__));
#define FLOAT32_BY_NAME(function, name, ...) add<Policy::float32>(m, name);
#define WIDEST(...) add<Policy::widest>(m, NAME(__VA_ARGS__));

TORCH_LIBRARY_IMPL(aten, AutocastXLA, m) {
  AT_FORALL_LOWER_PRECISION_FP(LOWER_PRECISION)
  AT_FORALL_FP32(FLOAT32)
  AT_FORALL_FP32_SET_OPT_DTYPE(FLOAT32_RESULT)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(FLOAT32_BY_NAME)
  AT_FORALL_PROMOTE(WIDEST)
  FLOAT32(binary_cross_entropy)  // CUDA refuses it; the CPU runs it in float32
  LOWER_PRECISION(_sparse_addmm)  // it calls addmm below autograd, which would not see the casts
}
