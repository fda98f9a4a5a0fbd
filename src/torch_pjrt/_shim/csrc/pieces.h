// Shares the pieces of one call among XLA's CPU threads.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace torch_pjrt {

namespace ffi = xla::ffi;

// To wake a thread can take as long as a small product does. So one that will soon be needed stays awake, and lets
// any other thread have its core. This decides only who runs a piece, never what the piece computes.
template <class Condition>
void briefly_await(Condition is_met) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
  while (!is_met() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

// It outlives the handler's frame, so `run` must own all that it needs of that.
class Work {
 public:
  ffi::Promise promise;

  Work(int64_t pieces, int64_t threads, std::function<void(int64_t)> run) : pieces_(pieces), shares_(threads), run_(std::move(run)) {}

  // A thread starts on a share of its own, whose pieces lie side by side in memory, and then helps with the others.
  void take_part() {
    const int64_t count = shares_.size(), own = joined_++;
    int64_t done = 0;
    for (int64_t turn = 0; turn < count; turn++) {
      const auto share = (own + turn) % count, first = pieces_ * share / count, end = pieces_ * (share + 1) / count;
      for (int64_t piece; (piece = first + shares_[share].claimed++) < end; done++) attempt(piece);
    }
    if (done) finish(done);
  }

  // It waits a moment for the other pieces, so that the program stays on this thread and the helpers stay helpers.
  void lead() {
    take_part();
    briefly_await([this] { return finished_ == pieces_; });
    finish(1);
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> claimed = 0;
  };

  // Each piece counts, and so does the leader. Whoever is last goes on with the program.
  void finish(int64_t count) {
    if ((finished_ += count) > pieces_) error_ ? promise.SetError(*error_) : promise.SetAvailable();
  }

  void attempt(int64_t piece) {
    try {
      run_(piece);
    } catch (const std::exception& thrown) {
      std::call_once(has_failed_, [&] { error_ = ffi::Error::Internal(thrown.what()); });
    }
  }

  const int64_t pieces_;
  std::vector<Share> shares_;
  const std::function<void(int64_t)> run_;
  std::atomic<int64_t> joined_ = 0, finished_ = 0;
  std::once_flag has_failed_;
  std::optional<ffi::Error> error_;
};

// XLA's threads that have just helped with a call, and wait for the next.
class Helpers {
  std::mutex mutex_;
  int idle_ = 0;  // those that wait, less one for each call in `handed_`
  std::vector<std::shared_ptr<Work>> handed_;
  std::atomic<bool> has_work_ = false;

  std::shared_ptr<Work> next() {
    std::unique_lock lock(mutex_);
    idle_++;
    lock.unlock();
    briefly_await([this] { return has_work_.load(); });
    lock.lock();
    if (handed_.empty()) return idle_--, nullptr;
    auto work = std::move(handed_.back());
    handed_.pop_back();
    has_work_ = !handed_.empty();
    return work;
  }

 public:
  void enlist_one(const std::shared_ptr<Work>& work, ffi::ThreadPool& pool) {
    if (const std::lock_guard lock(mutex_); idle_) {
      idle_--;
      handed_.push_back(work);
      has_work_ = true;
      return;
    }
    pool.Schedule([this, work] {
      for (auto current = work; current; current = next()) current->take_part();
    });
  }
};

inline Helpers& helpers = *new Helpers;  // they may still wait when the process exits

inline ffi::Future in_pieces(ffi::ThreadPool& pool, int64_t pieces, std::function<void(int64_t)> run, int64_t spared_threads = 0) {
  const auto threads = std::max<int64_t>(1, std::min(pieces, pool.num_threads() - spared_threads));
  const auto work = std::make_shared<Work>(pieces, threads, std::move(run));
  ffi::Future done(work->promise);
  for (auto others = threads - 1; others > 0; others--) helpers.enlist_one(work, pool);
  work->lead();
  return done;
}

inline std::vector<void*> buffers_of(const ffi::RemainingArgs& operands, const ffi::RemainingRets& results) {
  std::vector<void*> buffers;
  for (size_t i = 0; i < operands.size(); i++) buffers.push_back(operands.get<ffi::AnyBuffer>(i)->untyped_data());
  for (size_t i = 0; i < results.size(); i++) buffers.push_back(results.get<ffi::AnyBuffer>(i).value()->untyped_data());
  return buffers;
}

}  // namespace torch_pjrt
