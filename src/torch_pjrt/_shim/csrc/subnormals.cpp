// Has XLA's CPU threads compute with subnormal numbers. _platforms/cpu/subnormals.py says when it is called.
#define AT_PER_OPERATOR_HEADERS  // much less to parse
#include <ATen/Context.h>

#include <condition_variable>

#include "xla/ffi/api/ffi.h"

namespace torch_pjrt {
namespace {

namespace ffi = xla::ffi;

// A task cannot be sent to a chosen thread. So each one holds its thread until all have begun.
bool reach_every_thread(ffi::ThreadPool& pool) {
  struct Meeting {
    std::mutex mutex;
    std::condition_variable arrived;
    int64_t missing;
    bool is_over = false;
  };
  const auto meeting = std::make_shared<Meeting>();
  meeting->missing = pool.num_threads();
  for (auto count = pool.num_threads(); count > 0; count--) {
    pool.Schedule([meeting] {
      at::globalContext().setFlushDenormal(false);
      std::unique_lock lock(meeting->mutex);
      meeting->missing--;
      meeting->arrived.notify_all();
      meeting->arrived.wait(lock, [&] { return meeting->is_over; });
    });
  }
  std::unique_lock lock(meeting->mutex);
  // One of them may be waiting for this very program, in a callback of the user's JAX code.
  const bool all_came = meeting->arrived.wait_for(lock, std::chrono::seconds(10), [&] { return !meeting->missing; });
  meeting->is_over = true;
  meeting->arrived.notify_all();
  return all_came;
}

ffi::Error keep_subnormals(ffi::ThreadPool pool, ffi::ResultBufferR0<ffi::PRED> done) {
  static std::mutex mutex;
  static bool pool_keeps_them = false;
  if (const std::lock_guard lock(mutex); !pool_keeps_them) pool_keeps_them = reach_every_thread(pool);
  at::globalContext().setFlushDenormal(false);  // PJRT restores this thread's own setting after the run
  *done->typed_data() = true;
  return ffi::Error::Success();
}

}  // namespace
}  // namespace torch_pjrt

extern "C" [[gnu::visibility("default")]] XLA_FFI_Error* torch_pjrt_keep_subnormals(XLA_FFI_CallFrame* frame) {
  namespace ffi = xla::ffi;
  static const auto* const handler =
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Ret<ffi::BufferR0<ffi::PRED>>().To(torch_pjrt::keep_subnormals).release();
  return handler->Call(frame);
}
