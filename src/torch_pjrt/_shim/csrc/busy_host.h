// Whether the user's code is likely to need a core, which on the CPU platform it takes from a running program.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace torch_pjrt {

class BusyHost {
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kLongestStep{30};  // after that, it may be waiting for something else
  static inline std::atomic<Clock::time_point> until_;
  static inline std::atomic<std::thread::id> thread_;

 public:
  static void goes_on() { thread_ = std::this_thread::get_id(), until_ = Clock::now() + kLongestStep; }
  static void waits() { until_ = Clock::time_point(); }
  static bool needs_a_core() { return thread_ != std::this_thread::get_id() && Clock::now() < until_.load(); }
};

}  // namespace torch_pjrt
