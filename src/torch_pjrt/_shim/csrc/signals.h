// Holds Python's signal handlers back while the device's state is half changed.
//
// A handler runs between any two bytecodes, and may use the device or raise. Python has no way to mask
// them, so they are swapped for one that only takes notes, and are called at the next safe point.
// A thread's own mask does not serve: the signal would go to another thread, and Python would still run the handler.
#pragma once

#include <csignal>

#include "busy_host.h"
#include "threads.h"

extern "C" int _PyOS_IsMainThread();

namespace torch_pjrt {

class Signals {
 public:
  static void connect() {
    const auto module = py::module_::import("_signal");
    get_ = py::object(module.attr("getsignal")).release();
    set_ = py::object(module.attr("signal")).release();
    note_taker_ = py::cpp_function([](int number, py::handle) { received_.push_back(number); }).release();
  }

  static void hold() {
    if (!_PyOS_IsMainThread() || depth_++) return;
    try {
      for (int number = 1; number < NSIG; number++) {
        const auto handler = handler_of(number);
        if (PyCallable_Check(handler.ptr()) && !handler.is(note_taker_)) {
          auto original = swap(number, note_taker_);
          originals_.emplace_back(number, original.release());
        }
      }
    } catch (...) {  // a handler that was not yet swapped has raised
      release();
      throw;
    }
  }

  // Every handler that is due runs, and then the first exception is raised.
  static void release() {
    if (!_PyOS_IsMainThread() || --depth_) return;
    std::exception_ptr error;
    const auto attempt = [&](const auto& action) {
      try {
        return action(), true;
      } catch (...) {
        if (!error) error = std::current_exception();
        return false;
      }
    };
    for (const auto& [number, handler] : std::exchange(originals_, {})) {
      const auto original = py::reinterpret_steal<py::object>(handler);
      const auto restore = [&, number = number] {
        if (handler_of(number).is(note_taker_)) swap(number, original);
      };
      while (!attempt(restore)) continue;  // a handler that is already back has raised
    }
    for (const auto number : std::exchange(received_, {})) {
      attempt([&] {
        const CallersDispatch dispatch;
        auto* frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
        const auto handler = handler_of(number);
        if (PyCallable_Check(handler.ptr())) handler(number, py::handle(frame ? frame : Py_None));
      });
    }
    if (error) std::rethrow_exception(error);
  }

  // For a point at which they are held, but the state is whole.
  static void run_due_handlers() {
    if (!_PyOS_IsMainThread() || received_.empty() || this_thread.is_capturing) return;
    const int depth = std::exchange(depth_, 1);
    std::exception_ptr error;
    try {
      release();
    } catch (...) {
      error = std::current_exception();
    }
    for (bool is_held = false; !is_held;) {
      try {
        hold(), is_held = true;
      } catch (...) {
        if (!error) error = std::current_exception();
      }
    }
    depth_ = depth;
    if (error) std::rethrow_exception(error);
  }

  template <class Function>
  static py::object held_during(Function function) {
    hold();
    py::object result;
    try {
      result = function();
    } catch (...) {
      release();
      throw;
    }
    release();
    return result;
  }

 private:
  static py::object handler_of(int number) {
    auto* handler = PyObject_CallOneArg(get_.ptr(), py::int_(number).ptr());
    if (!handler) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(handler);
  }

  // Python's `signal` would also reset the signal's flags, and drop a C handler that was chained before its own.
  static py::object swap(int number, py::handle handler) {
    struct sigaction action;
    sigaction(number, nullptr, &action);
    auto previous = set_(number, handler);
    sigaction(number, &action, nullptr);
    return previous;
  }

  static inline py::handle get_, set_, note_taker_;
  static inline int depth_ = 0;
  static inline std::vector<std::pair<int, py::handle>> originals_;
  static inline std::vector<int> received_;
};

// A re-entrant lock that also holds signal handlers back.
class Lock {
 public:
  void enter() {
    Signals::hold();
    if (owner_ != &this_thread) take();
    depth_++;
  }

  void exit() {
    if (--depth_ == 0) give(), BusyHost::goes_on();
    Signals::release();
  }

  // Lets other threads and signal handlers in while `wait` runs, however deeply the lock is held.
  void pause(const py::function& wait) {
    const int depth = std::exchange(depth_, 0);
    give();
    BusyHost::waits();
    std::exception_ptr error;
    try {
      wait();
      Signals::run_due_handlers();
    } catch (...) {
      error = std::current_exception();
    }
    BusyHost::goes_on();
    take();
    depth_ = depth;
    if (error) std::rethrow_exception(error);
  }

 private:
  void take() {
    if (!mutex_.try_lock()) {
      py::gil_scoped_release others_may_run;
      mutex_.lock();
    }
    owner_ = &this_thread;
  }

  void give() {
    owner_ = nullptr;
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::atomic<Thread*> owner_{nullptr};
  int depth_ = 0;
};

}  // namespace torch_pjrt
