// The Python module. _shim/native.pyi lists what it offers.
#define AT_PER_OPERATOR_HEADERS  // much less to parse
#include <pthread.h>

#include "accelerator.h"
#include "coordinates.h"
#include "kernel.h"
#include "linear.h"
#include "memory.h"
#include "pinned.h"

namespace torch_pjrt {

C10_REGISTER_GUARD_IMPL(XLA, Guard);

static Tensor to_tensor(py::handle object) {
  return torch::jit::toIValue(object, c10::TensorType::get(), {}).toTensor();
}

static at::Generator to_generator(py::handle object) {
  return torch::jit::toIValue(object, c10::GeneratorType::get(), {}).toGenerator();
}

// An entry is an argument's position, None, a View, or a tuple of Views.
static NativePlan::Return to_return(py::handle entry) {
  const auto to_result = [](py::handle view) {
    using Sizes = std::vector<int64_t>;
    const auto dtype = torch::jit::toIValue(view.attr("dtype"), c10::ScalarTypeType::get(), {}).toScalarType();
    return NativePlan::Result{view.attr("sizes").cast<Sizes>(), view.attr("strides").cast<Sizes>(), dtype,
                              view.attr("storage_nbytes").cast<size_t>()};
  };
  NativePlan::Return converted;
  if (py::isinstance<py::int_>(entry)) {
    converted.argument = entry.cast<int>();
  } else if (py::isinstance<py::tuple>(entry)) {
    converted.is_list = true;
    for (const auto view : entry) converted.results.push_back(to_result(view));
  } else if (!entry.is_none()) {
    converted.results.push_back(to_result(entry));
  }
  return converted;
}

static NativePlan to_native(const py::object& plan) {
  const py::object pattern = plan.attr("sized").attr("pattern");
  NativePlan native{plan, (pattern.attr("is_rigid").cast<bool>() ? plan : pattern).ptr(),
                    c10::DeviceIndex(plan.attr("device").cast<int>()), plan.attr("draws").cast<int>(),
                    plan.attr("has_checks").cast<bool>(), plan.attr("written").cast<std::vector<int>>()};
  for (const auto entry : plan.attr("returns")) native.returns.push_back(to_return(entry));
  return native;
}

static Block& block_of(int64_t storage) {
  auto* block = Allocator::instance().alive(storage);
  TORCH_CHECK(block, "This xla storage has been freed.");
  return *block;
}

static void bind_device(py::module_& m) {
  m.def("on_first_use", [](py::object callback) { start_callback = callback.release(); });
  m.def("open", [](int count, int64_t capacity, int rank) {
    local_rank = rank;
    Allocator::instance().capacity = capacity;
    device_count = std::min(count, kMaxDevices);
  });
  m.def("device_count", [] { return device_count.load(); });
  m.def("become_accelerator", &become_accelerator);
  m.def("forked", [] { return forked.load(); });
  m.def("checked_index", [](int index) { return int(checked_index(std::min(index, kMaxDevices))); });
  m.def("fail_at_exit", [] {
    Py_AtExit([] {
      std::fflush(nullptr);
      std::_Exit(1);
    });
  });
  m.def("current_device", [] { return int(current_device); });
  m.def("set_device", [](int index) { current_device = index; });
  m.def("current_stream", [](int index) { return current_streams.at(index); });
  m.def("set_stream", [](int index, c10::StreamId stream) { current_streams.at(index) = stream; });
  m.def("connect_marks", [](py::object make) { make_mark = make.release(); });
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
    return draw(to_generator(generator), index, 1);
  });
  m.def("stand_in_generator", [](py::handle generator) {
    stand_in_generator.reset();
    if (!generator.is_none()) stand_in_generator = to_generator(generator);
  });
  m.def("pause_draws", [](bool paused) { return std::exchange(draws_paused, paused); });
}

static void bind_storages(py::module_& m) {
  m.def("locate", [](py::handle tensor) {
    const auto location = locate(to_tensor(tensor));
    return std::tuple(location.block->id, location.block->nbytes, location.offset);
  });
  m.def("resize_storage", [](py::handle bytes, size_t nbytes) {
    const auto tensor = to_tensor(bytes);
    resize_storage(tensor.storage(), nbytes, tensor.dtype());
  });
}

static void bind_values(py::module_& m) {
  m.attr("Value") = Value::define_type();
  m.def("stored", [](int64_t storage) {
    auto* value = block_of(storage).value;
    return py::reinterpret_borrow<py::object>(value ? value->object() : Py_None);
  });
  m.def("store", [](int64_t storage, py::handle value) {
    if (auto* block = Allocator::instance().alive(storage)) store(*block, Value::from(value));
  });
  m.def("writer", [](int64_t storage) { return block_of(storage).writer; }, py::return_value_policy::reference);
  m.def("release_dead", [] { Discards().unstore_orphans(); });
  m.def("is_stored", [](py::handle value) { return bool(Value::from(value)->stored); });
  m.def("is_donatable", [](py::handle value) { return is_donatable(*Value::from(value)); });
  m.def("is_alive", [](int64_t storage) { return Allocator::instance().alive(storage) != nullptr; });
  m.def("start_reading", [](const py::sequence& values) {
    for (const auto value : py::iter(values)) Value::from(value)->readers++;
  });
  m.def("stop_reading", [](const py::sequence& values) {
    Discards discards;
    for (const auto value : py::iter(values)) discards.unread(Value::from(value));
  });
}

static void bind_contents(py::module_& m) {
  m.attr("MOST_MIRRORED") = Contents::kMostMirrored;
  m.def("note_contents", [](int64_t storage, py::handle host, bool may_keep) { note_contents(block_of(storage), to_tensor(host), may_keep); });
  m.def("share_contents", [](int64_t from, int64_t to) { block_of(to).contents = block_of(from).contents; });
  m.def("mirror", [](int64_t storage) -> py::object {
    const auto* contents = contents_of(block_of(storage));
    if (!contents || !contents->mirror) return py::none();
    return py::bytearray(static_cast<const char*>(contents->mirror.data()), contents->mirror.nbytes());
  });
  m.def("mirrored_item", [](py::handle object) -> py::object {
    const auto tensor = to_tensor(object);
    const auto location = locate(tensor);
    const auto* contents = contents_of(*location.block);
    if (!contents || !contents->mirror || tensor.numel() != 1 || tensor.is_conj() || tensor.is_neg()) return py::none();
    const Alone alone;
    return torch::jit::toPyObject(mirror_view(contents->mirror, tensor, location.offset).item());
  });
  m.def("forget_contents", [] { Contents::current_epoch++; });
  m.def("trust_indices", [](bool trusts) { return std::exchange(this_thread.trusts_indices, trusts); });
}

static void bind_tapes(py::module_& m) {
  py::class_<Recording>(m, "Recording", py::module_local())
      .def_readonly("numbers", &Recording::numbers)
      .def_readonly("inputs", &Recording::inputs)
      .def("__len__", [](const Recording& self) { return self.entries.size(); })
      .def("nodes", &Recording::nodes)
      .def("plans", [](const Recording& self) {
        py::tuple plans(self.entries.size());
        for (size_t i = 0; i < self.entries.size(); i++) plans[i] = self.entries[i].plan;
        return plans;
      })
      .def("phases", [](const Recording& self) {
        std::string phases;
        for (const auto& entry : self.entries) phases.push_back(entry.phase);
        return py::bytes(phases);
      })
      .def("line", &Recording::line);
  py::class_<Tape>(m, "Tape", py::module_local())
      .def(py::init<bool>())
      .def_readonly("recording", &Tape::recording)
      .def_readonly("input_storages", &Tape::input_storages)
      .def_readwrite("start", &Tape::start)
      .def_readonly("has_checks", &Tape::has_checks)
      .def_readonly("has_forward_checks", &Tape::has_forward_checks)
      .def_readwrite("review_at", &Tape::review_at)
      .def_readwrite("cut_before", &Tape::cut_before)
      .def("__len__", [](const Tape& self) { return self.recording.entries.size(); })
      .def("snapshot", [](const Tape& self) {
        const auto& live = self.recording;
        return Recording{live.entries, live.sources, live.numbers.attr("copy")(), live.inputs.attr("copy")()};
      })
      .def("find", [](const Tape& self, int64_t storage) { return self.find(block_of(storage)); })
      .def("source_of", [](Tape& self, int64_t storage) { return self.source_of(block_of(storage)); })
      .def("has_written", [](const Tape& self, py::handle value) { return self.has_written(Value::from(value)); })
      .def("pending", &Tape::pending)
      .def("meets_new_tensors", &Tape::meets_new_tensors)
      .def("cut", &Tape::cut);
}

static void bind_threads(py::module_& m) {
  Signals::connect();
  py::class_<Lock>(m, "Lock", py::module_local())
      .def(py::init())
      .def("__enter__", &Lock::enter)
      .def("__exit__", [](Lock& self, py::handle, py::handle, py::handle) { self.exit(); })
      .def("pause", &Lock::pause);
  py::class_<Liveness>(m, "Liveness", py::module_local()).def("__bool__", [](const Liveness& self) {
    return self.is_alive->load();
  });
  m.def("thread_recorder", [] { return py::reinterpret_borrow<py::object>(this_thread.recorder ? this_thread.recorder : Py_None); });
  m.def("adopt_thread", [](py::handle recorder) { return this_thread.recorder = recorder, this_thread.liveness; });
  m.def("switch_tapes", [](bool is_capturing) { this_thread.tapes = {}, this_thread.is_capturing = is_capturing; });
  m.def("rest_openmp", &rest_openmp, py::call_guard<py::gil_scoped_release>());
  m.def("set_phase", [](int phase) { return std::exchange(this_thread.phase, phase); });
  m.def("intercept", [](int64_t route) { this_thread.intercepted = route; });
}

static void bind_kernel(py::module_& m) {
  py::class_<IndexRule>(m, "IndexRule", py::module_local()).def(py::init<int, int, int, int, std::optional<int64_t>, bool>());
  py::class_<Route>(m, "Route", py::module_local()).def(py::init<int64_t, uint64_t, bool, bool, std::optional<IndexRule>>());
  m.def("native_plan", [](const py::object& plan, bool is_mirrored, int rule, std::vector<int> sources, int64_t size) {
    auto* native = new NativePlan(to_native(plan));
    native->derivation = {is_mirrored, Derivation::Rule(rule), sources, size, plan.attr("replaced").cast<std::vector<int>>()};
    return py::capsule(native, [](void* plan) { delete static_cast<NativePlan*>(plan); });
  });
  m.def("has_good_indices", [](const Route& route, const std::string& name, const std::string& overload, const py::sequence& arguments) {
    c10::Stack stack;
    push(stack, arguments, c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()).schema().arguments());
    return has_good_indices(route, stack);
  });
  m.def("connect", [](py::dict plans, py::dict file_roles, py::object resolve, py::object route_late, py::object fall_back,
                      py::object tape_for, py::object hand_over, py::object review, py::object settle_index) {
    Line::roles = file_roles.release();
    python = {plans.release(),    resolve.release(),   route_late.release(), fall_back.release(),
              tape_for.release(), hand_over.release(), review.release(),     settle_index.release()};
  });
  m.def("record", [](const py::object& plan, const std::vector<int64_t>& storages) {
    Operands call;
    for (const auto storage : storages) call.storages.push_back(&block_of(storage));
    for (const auto place : plan.attr("replaced").cast<std::vector<int>>()) call.storages[place]->contents = nullptr;
    record(nullptr, to_native(plan), call, {});
  });
  m.def("plainly", [](const py::function& function) {
    const PlainDispatch plain;
    return function();
  });
  m.def("is_serving", [] { return this_thread.callers != nullptr; });
  m.def("with_numbers_as_tensors", [](const py::function& call) {
    const torch::jit::ToIValueAllowNumbersAsTensors wrap_numbers(true);
    return call();
  });
  m.def("add_kernel", &add_kernel);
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
  bind_memory(m);
  bind_values(m);
  bind_contents(m);
  bind_tapes(m);
  bind_threads(m);
  bind_kernel(m);
}
