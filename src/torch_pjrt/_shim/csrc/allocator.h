// Addresses with no memory behind them. An address says which storage a tensor uses, and the
// storage's block says what it holds.
#pragma once

#include <c10/core/Allocator.h>

#include <mutex>

#include "device.h"

namespace torch_pjrt {

class Tape;
struct Contents;
struct Value;

class Allocator final : public c10::Allocator {
 public:
  struct Origin {
    PyObject* code = nullptr;  // never freed; null for the backward pass
    int instruction = 0;
  };
  struct Block {
    int64_t id = 0;  // never reused, and greater for a later storage; 0 once the storage has died
    int64_t nbytes = 0;
    c10::DeviceIndex device = 0;
    Value* value = nullptr;  // as of the last cut
    Tape* writer = nullptr;  // the tape that has a newer value pending
    std::shared_ptr<const Contents> contents;  // what the host knows of its latest value
    Origin origin;  // the user's line that made it, if it has at least kSmallestTraced bytes
  };
  struct Usage {
    int64_t current = 0, peak = 0, allocated = 0;

    void add(int64_t amount) { current += amount, allocated += amount, peak = std::max(peak, current); }
  };

  static constexpr int64_t kSmallestTraced = 256 << 10;
  // See memory.h. Each takes the GIL.
  static inline Origin (*current_origin)();
  static inline std::string (*describe_shortage)(c10::DeviceIndex);

  // Storages die on any thread and without the GIL, so hold this to use a block whose storage you do not own.
  std::mutex mutex;
  int64_t capacity = 0;
  std::array<Usage, kMaxDevices> usage, counts;  // in bytes, and in storages

  static Allocator& instance() {
    static auto* allocator = new Allocator;  // tensors may outlive static destructors
    return *allocator;
  }

  c10::DataPtr allocate(size_t nbytes) override { return allocate_on(checked_index(current_device), nbytes); }

  c10::DataPtr allocate_on(c10::DeviceIndex device, size_t nbytes) {
    TORCH_CHECK_WITH(OutOfMemoryError, nbytes <= size_t(std::min(capacity, kSpan - 1)),
                     "xla out of memory: tried to allocate ", nbytes >> 20, " MiB, but there are only ",
                     capacity >> 20, " MiB in all.", describe_shortage(device));
    const auto origin = int64_t(nbytes) < kSmallestTraced ? Origin() : current_origin();
    std::unique_lock<std::mutex> lock(mutex);
    if (vacant_.empty()) {
      TORCH_CHECK_WITH(OutOfMemoryError, used_ < kMaxBlocks,
                       "xla out of memory: more than ", kMaxBlocks, " storages are alive.");
      if (used_ % kPageBlocks == 0) pages_[used_ / kPageBlocks] = new Block[kPageBlocks];
      vacant_.push_back(used_++);
    }
    const auto index = vacant_.back();
    vacant_.pop_back();
    at(index) = {int64_t(++allocations_ * kMaxBlocks + index), int64_t(nbytes), device};
    at(index).origin = origin;
    usage[device].add(nbytes), counts[device].add(1);
    void* address = address_of(index);
    report(address, nbytes, device, lock);
    return {address, address, &release, {kXLA, device}};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "xla storages do not support copy-on-write.");
  }

  // The block that holds `address`, and the address's distance in bytes from its start.
  std::pair<Block*, int64_t> find(const void* address) {
    if (address == nullptr) return {&no_storage_, 0};
    const auto bits = reinterpret_cast<uint64_t>(address);
    TORCH_CHECK((bits & kUnmapped) && index_of(bits) < used_,
                "This xla tensor points at memory that torch-pjrt did not allocate.");
    return {&at(index_of(bits)), bits % kSpan};
  }

  // The block of the storage with this id, or null if that has died.
  Block* alive(int64_t id) {
    auto* block = id == 0 ? &no_storage_ : &at(id % kMaxBlocks);
    return block->id == id ? block : nullptr;
  }

  // Hold the mutex.
  template <typename Visit>
  void for_each_alive(Visit visit) {
    for (uint64_t index = 0; index < used_; index++) {
      if (at(index).id) visit(at(index));
    }
  }

  // The values of the storages that have died since the last call.
  std::vector<Value*> take_orphans() {
    std::lock_guard<std::mutex> lock(mutex);
    return std::exchange(orphans_, {});
  }

 private:
  // Bits 0-39 are the offset. The block's index goes around bit 55, which keeps every address
  // unmapped, also on arm64, where the top byte is ignored.
  static constexpr int64_t kSpan = int64_t(1) << 40;
  static constexpr uint64_t kUnmapped = uint64_t(1) << 55;
  static constexpr uint64_t kMaxBlocks = 1 << 22, kPageBlocks = 1 << 12;

  static void* address_of(uint64_t index) {
    return reinterpret_cast<void*>((index >> 15 << 56) | kUnmapped | ((index & 0x7fff) << 40));
  }
  static uint64_t index_of(uint64_t bits) { return (bits >> 56 << 15) | ((bits >> 40) & 0x7fff); }

  Block& at(uint64_t index) { return pages_[index / kPageBlocks][index % kPageBlocks]; }

  static void release(void* address) {
    auto& self = instance();
    const auto index = index_of(reinterpret_cast<uint64_t>(address));
    auto& block = self.at(index);
    const auto contents = std::move(block.contents);  // freed after the lock, as that may need the GIL
    std::unique_lock<std::mutex> lock(self.mutex);
    const auto nbytes = block.nbytes;
    const auto device = block.device;
    self.usage[device].current -= nbytes, self.counts[device].current--;
    if (block.value) self.orphans_.push_back(block.value);
    block = {};
    self.vacant_.push_back(index);
    self.report(address, -nbytes, device, lock);
  }

  // Lets the lock go, and tells torch's profiler, if it follows memory.
  void report(void* address, int64_t change, c10::DeviceIndex device, std::unique_lock<std::mutex>& lock) {
    const auto total = usage[device].current;
    lock.unlock();
    if (change) c10::reportMemoryUsageToProfiler(address, change, total, total, {kXLA, device});
  }

  std::array<Block*, kMaxBlocks / kPageBlocks> pages_{};  // so that a block never moves
  std::atomic<uint64_t> used_{0};
  uint64_t allocations_ = 0;
  Block no_storage_;
  std::vector<uint64_t> vacant_;
  std::vector<Value*> orphans_;
};

using Block = Allocator::Block;

}  // namespace torch_pjrt
