// Counter-based generators, and the hooks through which torch creates them.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>
#include <ATen/detail/XLAHooksInterface.h>

#include "device.h"

namespace torch_pjrt {

struct Generator final : c10::GeneratorImpl {
  // The stored form, documented in docs/random.md. Users keep it in checkpoints.
  struct State {
    char magic[4] = {'P', 'J', 'R', 'T'};
    uint32_t version = 1;
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  } state;

  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl({kXLA, index}, c10::DispatchKeySet(c10::DispatchKey::XLA)) {}

  void set_current_seed(uint64_t seed) override { state = State{.seed = seed}; }
  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof(State));
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "An xla generator's state has ", sizeof(State),
                " bytes, but this one has ", bytes.numel(), ". Is it another device's state?");
    State given;
    std::memcpy(&given, bytes.data(), sizeof(State));
    TORCH_CHECK(std::memcmp(given.magic, state.magic, sizeof(state.magic)) == 0,
                "This is not the state of an xla generator: it does not start with 'PJRT'.");
    TORCH_CHECK(given.version == state.version, "This xla generator state has format version ",
                given.version, ", but this torch-pjrt reads version ", state.version, ".");
    state = given;
  }

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state = state;
    return copy;
  }
};

// Takes the place of its device's default generator, for one thread alone.
inline thread_local std::optional<at::Generator> stand_in_generator;

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  index = index < 0 ? current_device : index;
  if (stand_in_generator && stand_in_generator->device().index() == index) return *stand_in_generator;
  static const auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    const auto seed = c10::detail::getNonDeterministicRandom(true);
    for (int i = 0; i < kMaxDevices; i++) {
      all->push_back(at::make_generator<Generator>(i));
      all->back().set_current_seed(seed + i);
    }
    return all;
  }();
  return generators->at(index);
}

// While a graph is captured for later replay, its random ops must not use up the stream.
inline thread_local bool draws_paused = false;

// Reserves `count` consecutive offsets, and returns the seed and the first of them.
inline std::pair<int64_t, int64_t> draw(const std::optional<at::Generator>& given,
                                        c10::DeviceIndex index, int count) {
  auto generator = given && given->defined() ? *given : default_generator(index);
  TORCH_CHECK(generator.device().type() == kXLA,
              "Expected a 'xla' device type for generator but found '", generator.device().type(), "'");
  TORCH_CHECK(generator.device().index() == index, "Expected a generator on xla:", int(index),
              " but found one on ", generator.device());
  std::lock_guard<std::mutex> lock(generator.mutex());
  auto& state = generator.get<Generator>()->state;
  const auto first = state.offset;
  if (!draws_paused) state.offset += count;
  return {state.seed, first};
}

struct Hooks final : at::XLAHooksInterface {
  Hooks() = default;
  explicit Hooks(at::XLAHooksArgs) {}
  void init() const override {}
  bool hasXLA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  std::string showConfig() const override { return "  - xla device: torch-pjrt\n"; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return device_count > 0; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(checked_index(index));
  }
};

}  // namespace torch_pjrt

namespace at {
// torch looks the hooks up under torch_xla's name, not under REGISTER_XLA_HOOKS's.
C10_REGISTER_TYPED_CLASS(XLAHooksRegistry, "torch_xla::detail::XLAHooks", torch_pjrt::Hooks)
}  // namespace at
