// The Python module. _shim/native.pyi lists what it offers.
#define AT_PER_OPERATOR_HEADERS  // much less to parse
#include <pthread.h>
#include <pybind11/stl.h>

#include "kernel.h"

namespace torch_pjrt {

C10_REGISTER_GUARD_IMPL(XLA, Guard);

static Tensor to_tensor(py::handle object) {
  return torch::jit::toIValue(object, c10::TensorType::get(), {}).toTensor();
}

// An entry is an argument's position, None, a (sizes, strides, dtype), or a list of those.
static Recipe::Return to_return(py::handle entry) {
  const auto to_result = [](py::handle result) {
    const auto [sizes, strides, dtype] = result.cast<std::tuple<std::vector<int64_t>, std::vector<int64_t>, py::object>>();
    return Recipe::Result{sizes, strides, torch::jit::toIValue(dtype, c10::ScalarTypeType::get(), {}).toScalarType()};
  };
  Recipe::Return converted;
  if (py::isinstance<py::int_>(entry)) {
    converted.argument = entry.cast<int>();
  } else if (py::isinstance<py::list>(entry)) {
    converted.is_list = true;
    for (const auto result : entry) converted.results.push_back(to_result(result));
  } else if (!entry.is_none()) {
    converted.results.push_back(to_result(entry));
  }
  return converted;
}

static void bind_device(py::module_& m) {
  m.def("on_first_use", [](py::object callback) { start_callback = callback.release(); });
  m.def("open", [](int count, int64_t capacity) {
    Allocator::instance().capacity = capacity;
    device_count = std::min(count, kMaxDevices);
  });
  m.def("device_count", [] { return device_count.load(); });
  m.def("forked", [] { return forked.load(); });
  m.def("checked_index", [](int index) { return int(checked_index(std::min(index, kMaxDevices))); });
  m.def("current_device", [] { return int(current_device); });
  m.def("set_device", [](int index) { current_device = index; });
}

static void bind_generators(py::module_& m) {
  m.def("default_generator", [](int index) { return torch::jit::toPyObject(default_generator(index)); });
  m.def("seed_all", [](uint64_t seed) {
    for (int i = 0; i < kMaxDevices; i++) {
      auto generator = default_generator(i);
      std::lock_guard<std::mutex> lock(generator.mutex());
      generator.set_current_seed(seed);
    }
  });
  m.def("draw", [](py::handle generator, int index) {
    if (generator.is_none()) return draw({}, index, 1);
    return draw(torch::jit::toIValue(generator, c10::GeneratorType::get(), {}).toGenerator(), index, 1);
  });
  m.def("pause_draws", [](bool paused) { return std::exchange(draws_paused, paused); });
}

static void bind_storages(py::module_& m) {
  m.def("locate", [](py::handle tensor) {
    const auto location = locate(to_tensor(tensor));
    return std::tuple(location.serial, location.storage_nbytes, location.offset);
  });
  m.def("resize_storage", [](py::handle bytes, size_t nbytes) {
    const auto tensor = to_tensor(bytes);
    resize_storage(tensor.storage(), nbytes, tensor.dtype());
  });
  m.def("take_freed", [] { return Allocator::instance().take_freed(); });
  m.def("usage", [](int index) {
    std::lock_guard<std::mutex> lock(Allocator::instance().mutex);
    const auto usage = Allocator::instance().usage.at(index);
    return std::pair(usage.current, usage.peak);
  });
  m.def("set_peak", [](int index, int64_t peak) {
    std::lock_guard<std::mutex> lock(Allocator::instance().mutex);
    Allocator::instance().usage.at(index).peak = peak;
  });
}

static void bind_kernel(py::module_& m) {
  py::class_<Recipe>(m, "Recipe", py::module_local())
      .def(py::init([](py::object plan, int device, int draws, std::vector<int> written, py::sequence returns) {
        Recipe recipe{std::move(plan), c10::DeviceIndex(device), draws, std::move(written), {}};
        for (const auto entry : returns) recipe.returns.push_back(to_return(entry));
        return recipe;
      }));
  m.def("connect", [](py::dict table, py::object resolve, py::object record, py::object fallback) {
    recipes = table.release();
    resolve_callback = resolve.release();
    record_callback = record.release();
    fallback_callback = fallback.release();
  });
  m.def("plainly", [](const py::function& function) {
    const PlainDispatch plain;
    return function();
  });
  m.def("is_serving", [] { return is_serving; });
  m.def("with_numbers_as_tensors", [](const py::function& call) {
    const torch::jit::ToIValueAllowNumbersAsTensors wrap_numbers(true);
    return call();
  });
  m.def("route", &route);
  m.def("call_operator", &call_operator);
}

}  // namespace torch_pjrt

PYBIND11_MODULE(torch_pjrt_shim, m) {
  using namespace torch_pjrt;
  c10::SetAllocator(kXLA, &Allocator::instance());
  pthread_atfork([] { Allocator::instance().mutex.lock(); }, [] { Allocator::instance().mutex.unlock(); },
                 [] {
                   Allocator::instance().mutex.unlock();
                   forked = device_count > 0;
                 });
  py::register_local_exception_translator([](std::exception_ptr error) { torch::translate_exception_to_python(error); });
  bind_device(m);
  bind_generators(m);
  bind_storages(m);
  bind_kernel(m);
}
