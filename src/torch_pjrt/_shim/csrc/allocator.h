// Addresses with no memory behind them. An address says which storage a tensor uses; the
// contents are kept in Python under the storage's serial number, which is never reused.
#pragma once

#include <c10/core/Allocator.h>

#include <mutex>

#include "device.h"

namespace torch_pjrt {

class Allocator final : public c10::Allocator {
 public:
  struct Block {
    int64_t serial = 0;
    int64_t nbytes = 0;
    c10::DeviceIndex device = 0;
    bool known_to_python = false;
  };
  struct Usage {
    int64_t current = 0, peak = 0;
  };

  std::mutex mutex;
  int64_t capacity = 0;
  std::array<Usage, kMaxDevices> usage;

  static Allocator& instance() {
    static auto* allocator = new Allocator;  // tensors may outlive static destructors
    return *allocator;
  }

  c10::DataPtr allocate(size_t nbytes) override {
    const auto device = checked_index(current_device);
    TORCH_CHECK_WITH(OutOfMemoryError, nbytes <= size_t(std::min(capacity, kSpan - 1)),
                     "xla out of memory: tried to allocate ", nbytes >> 20, " MiB, but there are only ",
                     capacity >> 20, " MiB in all.");
    std::lock_guard<std::mutex> lock(mutex);
    if (vacant_.empty()) {
      TORCH_CHECK_WITH(OutOfMemoryError, blocks_.size() < kMaxBlocks,
                       "xla out of memory: more than ", kMaxBlocks, " storages are alive.");
      vacant_.push_back(blocks_.size());
      blocks_.emplace_back();
    }
    const auto index = vacant_.back();
    vacant_.pop_back();
    blocks_[index] = {++last_serial_, int64_t(nbytes), device};
    usage[device].current += nbytes;
    usage[device].peak = std::max(usage[device].peak, usage[device].current);
    void* address = address_of(index);
    return {address, address, &release, {kXLA, device}};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "xla storages do not support copy-on-write.");
  }

  // The block that holds `address`, and the address's distance in bytes from its start.
  std::pair<Block, int64_t> find(const void* address) {
    if (address == nullptr) return {};
    const auto bits = reinterpret_cast<uint64_t>(address);
    std::lock_guard<std::mutex> lock(mutex);
    TORCH_CHECK((bits & kUnmapped) && index_of(bits) < blocks_.size(),
                "This xla tensor points at memory that torch-pjrt did not allocate.");
    auto& block = blocks_[index_of(bits)];
    block.known_to_python = true;
    return {block, bits % kSpan};
  }

  std::vector<int64_t> take_freed() {
    std::lock_guard<std::mutex> lock(mutex);
    return std::exchange(freed_, {});
  }

 private:
  // Bits 0-39 are the offset. The block's index goes around bit 55, which keeps every address
  // unmapped, also on arm64, where the top byte is ignored.
  static constexpr int64_t kSpan = int64_t(1) << 40;
  static constexpr uint64_t kUnmapped = uint64_t(1) << 55;
  static constexpr uint64_t kMaxBlocks = 1 << 22;

  static void* address_of(uint64_t index) {
    return reinterpret_cast<void*>((index >> 15 << 56) | kUnmapped | ((index & 0x7fff) << 40));
  }
  static uint64_t index_of(uint64_t bits) { return (bits >> 56 << 15) | ((bits >> 40) & 0x7fff); }

  // Runs on any thread, without the GIL, so Python learns of it later, from take_freed.
  static void release(void* address) {
    auto& self = instance();
    const auto index = index_of(reinterpret_cast<uint64_t>(address));
    std::lock_guard<std::mutex> lock(self.mutex);
    const auto& block = self.blocks_[index];
    self.usage[block.device].current -= block.nbytes;
    if (block.known_to_python) self.freed_.push_back(block.serial);
    self.vacant_.push_back(index);
  }

  std::vector<Block> blocks_;
  std::vector<uint64_t> vacant_;
  std::vector<int64_t> freed_;
  int64_t last_serial_ = 0;
};

}  // namespace torch_pjrt
