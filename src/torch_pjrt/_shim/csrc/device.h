// The device's life cycle, and its guard, which is also behind torch.Stream and torch.Event.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pybind11/pybind11.h>

#include <array>
#include <atomic>

namespace torch_pjrt {

namespace py = pybind11;
constexpr auto kXLA = c10::DeviceType::XLA;
constexpr int kMaxDevices = 127;  // what a c10::DeviceIndex can count

// Zero until first use, so that a program that never uses the device starts neither JAX nor
// autograd's device threads.
inline std::atomic<int> device_count{0};
inline std::atomic<bool> forked{false};
inline thread_local c10::DeviceIndex current_device = 0;
inline py::handle start_callback;
// A rank that sees only its own device has it as xla:0. Scripts name it by their local rank, so that means it too.
inline std::atomic<int> local_rank{0};

inline c10::DeviceIndex own_index(c10::DeviceIndex index) { return device_count == 1 && index == local_rank ? 0 : index; }

// A stream is only a name: a thread's work on a device is one queue. An event holds a mark in that queue.
inline thread_local std::array<c10::StreamId, kMaxDevices> current_streams{};
inline std::atomic<c10::StreamId> streams_made{0};
inline py::handle make_mark;  // see `connect_marks` in native.pyi

inline void require_started() {
  TORCH_CHECK(!forked,
              "The xla device cannot be used in a process forked after its first use. Keep the "
              "child on the CPU, or use multiprocessing's 'spawn' start method.");
  if (device_count == 0) {
    py::gil_scoped_acquire gil;
    start_callback();
  }
}

inline c10::DeviceIndex checked_index(c10::DeviceIndex index) {
  require_started();
  index = own_index(index);
  TORCH_CHECK(index < device_count, "invalid device ordinal: xla:", int(index),
              " does not exist, torch.xla.device_count() is ", device_count.load());
  return index < 0 ? current_device : index;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kXLA; }
  c10::Device getDevice() const override { return {kXLA, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = own_index(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto previous = getDevice();
    uncheckedSetDevice(device);
    return previous;
  }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }

  c10::Stream getStream(c10::Device device) const override {
    return stream_on(index_of(device), current_streams.at(index_of(device)));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(index_of(device), 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return stream_on(checked_index(device.index()), ++streams_made);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const auto index = index_of(stream.device());
    return stream_on(index, std::exchange(current_streams.at(index), stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    py::gil_scoped_acquire gil;
    return mark(stream.device_index(), false).attr("is_reached")().cast<bool>();
  }
  void synchronizeStream(const c10::Stream& stream) const override { synchronizeDevice(stream.device_index()); }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    py::gil_scoped_acquire gil;
    mark(index, false).attr("wait")();
  }
  void recordDataPtrOnStream(const c10::DataPtr&, const c10::Stream&) const override {}

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag flag) const override {
    py::gil_scoped_acquire gil;
    auto made = mark(stream.device_index(), flag == c10::EventFlag::BACKEND_DEFAULT);
    Py_XDECREF(static_cast<PyObject*>(std::exchange(*event, made.release().ptr())));
  }
  void block(void*, const c10::Stream&) const override {}  // work already waits for the values that it reads
  bool queryEvent(void* event) const override {
    py::gil_scoped_acquire gil;
    return mark_in(event).attr("is_reached")().cast<bool>();
  }
  void synchronizeEvent(void* event) const override {
    py::gil_scoped_acquire gil;
    mark_in(event).attr("wait")();
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    py::gil_scoped_acquire gil;
    return mark_in(start).attr("milliseconds_until")(mark_in(end)).cast<double>();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    if (!Py_IsInitialized()) return;
    py::gil_scoped_acquire gil;
    Py_DECREF(static_cast<PyObject*>(event));
  }

 private:
  static c10::DeviceIndex index_of(c10::Device device) { return device.has_index() ? own_index(device.index()) : current_device; }
  static c10::Stream stream_on(c10::DeviceIndex index, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kXLA, index}, id);
  }
  static py::object mark(c10::DeviceIndex index, bool is_timed) {
    const int device = checked_index(index);  // first, as it connects `make_mark`
    return make_mark(device, is_timed);
  }
  static py::object mark_in(void* event) {
    require_started();  // raises in a forked child
    return py::reinterpret_borrow<py::object>(static_cast<PyObject*>(event));
  }
};

}  // namespace torch_pjrt
