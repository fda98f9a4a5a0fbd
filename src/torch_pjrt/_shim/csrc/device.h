// The device's life cycle and its guard.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pybind11/pybind11.h>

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
  TORCH_CHECK(index < device_count, "invalid device ordinal: xla:", int(index),
              " does not exist, torch.xla.device_count() is ", device_count.load());
  return index < 0 ? current_device : index;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kXLA; }
  c10::Device getDevice() const override { return {kXLA, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto previous = getDevice();
    uncheckedSetDevice(device);
    return previous;
  }
  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  void recordDataPtrOnStream(const c10::DataPtr&, const c10::Stream&) const override {}
};

}  // namespace torch_pjrt
