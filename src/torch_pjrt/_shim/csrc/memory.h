// What the allocator tells Python about the live storages: their totals, and the lines that made the large ones.
#pragma once

#include <pybind11/stl.h>

#include "tape.h"

namespace torch_pjrt {

inline py::handle shortage_callback;

// A storage dies without the GIL, so it cannot own its code object. This set does.
inline Allocator::Origin current_origin() {
  static auto& kept = *new ska::flat_hash_set<PyObject*>;
  py::gil_scoped_acquire gil;
  const auto line = Line::current();
  if (line.code && kept.insert(line.code.ptr()).second) line.code.inc_ref();
  return {line.code.ptr(), line.instruction};
}

inline py::list large_storages(int device) {
  auto& allocator = Allocator::instance();
  std::vector<std::pair<int64_t, Allocator::Origin>> found;  // a garbage collection must not run under the mutex
  {
    std::lock_guard<std::mutex> lock(allocator.mutex);
    allocator.for_each_alive([&](const Block& block) {
      if (block.device == device && block.nbytes >= Allocator::kSmallestTraced) found.emplace_back(block.nbytes, block.origin);
    });
  }
  py::list storages;
  for (const auto& [nbytes, origin] : found) {
    const auto line = origin.code ? py::object(py::make_tuple(py::handle(origin.code), origin.instruction)) : py::none();
    storages.append(py::make_tuple(nbytes, line));
  }
  return storages;
}

inline void bind_memory(py::module_& m) {
  static auto& allocator = Allocator::instance();
  Allocator::current_origin = &current_origin;
  Allocator::describe_shortage = [](c10::DeviceIndex device) {
    py::gil_scoped_acquire gil;
    return shortage_callback(int(device)).cast<std::string>();
  };
  m.def("on_shortage", [](py::object describe) { shortage_callback = describe.release(); });
  m.def("large_storages", &large_storages);
  m.def("usage", [](int index) {
    std::lock_guard<std::mutex> lock(allocator.mutex);
    return std::pair(allocator.usage.at(index).current, allocator.usage.at(index).peak);
  });
  m.def("set_peak", [](int index, int64_t peak) {
    std::lock_guard<std::mutex> lock(allocator.mutex);
    allocator.usage.at(index).peak = peak;
  });
  m.def("statistics", [](int index) {
    std::lock_guard<std::mutex> lock(allocator.mutex);
    const auto figures = [](const Allocator::Usage& each) { return std::tuple(each.current, each.peak, each.allocated); };
    return std::vector{figures(allocator.usage.at(index)), figures(allocator.counts.at(index))};
  });
  m.def("reset_peaks", [](int index) {
    std::lock_guard<std::mutex> lock(allocator.mutex);
    for (auto* each : {&allocator.usage.at(index), &allocator.counts.at(index)}) each->peak = each->current;
  });
}

}  // namespace torch_pjrt
