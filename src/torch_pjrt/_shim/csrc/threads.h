// What each thread records with, and the dispatch state under which Python serves its ops.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "tape.h"

namespace torch_pjrt {

struct DispatchState {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  at::impl::TorchFunctionDisabledState torch_function = at::impl::PythonTorchFunctionTLS::get_disabled_state();
  bool grad = c10::GradMode::is_enabled();

  void restore() const {
    c10::impl::_force_tls_local_dispatch_key_set(keys);
    at::impl::PythonTorchFunctionTLS::set_disabled_state(torch_function);
    c10::GradMode::set_enabled(grad);
  }
};

struct Liveness {
  std::shared_ptr<std::atomic<bool>> is_alive = std::make_shared<std::atomic<bool>>(true);
};

enum Phase { kForward, kBackward, kUpdate };  // as in _graph/graph.py

struct Thread {
  py::handle recorder;                    // Python owns it for as long as the thread lives
  std::array<Tape*, kMaxDevices> tapes{};  // the recorder's, once they were asked for
  bool is_capturing = false;
  bool trusts_indices = false;  // in a capture whose owner vouches for them
  int phase = kForward;
  int64_t intercepted = -1;                  // a route whose calls all go to Python
  const DispatchState* callers = nullptr;    // the user's, while Python serves an op
  Liveness liveness;

  ~Thread() { *liveness.is_alive = false; }
};

inline thread_local Thread this_thread;

// Python code that serves an op runs below autograd, autocast, functorch and any mode.
class PlainDispatch {
  const DispatchState previous_;
  const DispatchState* const callers_ = this_thread.callers;

 public:
  PlainDispatch() {
    auto plain = previous_;
    plain.keys.included_ = c10::default_included_set;
    plain.keys.excluded_ = c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView;
    plain.torch_function = at::impl::ALL_DISABLED;
    plain.grad = false;
    plain.restore();
    if (!callers_) this_thread.callers = &previous_;
  }
  ~PlainDispatch() {
    previous_.restore();
    this_thread.callers = callers_;
  }
};

// Undoes that for a while, so that the user's code can run in the middle of an op.
class CallersDispatch {
  const DispatchState previous_;
  const DispatchState* const callers_ = std::exchange(this_thread.callers, nullptr);

 public:
  CallersDispatch() {
    auto state = callers_ ? *callers_ : previous_;
    // The op that was interrupted had already passed autograd.
    if (!c10::InferenceMode::is_enabled()) {
      state.keys.excluded_ = state.keys.excluded_ - c10::autograd_dispatch_keyset_with_ADInplaceOrView;
    }
    state.restore();
  }
  ~CallersDispatch() {
    previous_.restore();
    this_thread.callers = callers_;
  }
};

}  // namespace torch_pjrt
