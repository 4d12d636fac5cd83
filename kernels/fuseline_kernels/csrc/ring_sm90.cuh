// A ring of shared-memory slots between the copy engine and the warps that consume them. Each slot
// has two barriers: `full` completes when its bytes have landed, and `free` when all readers are done.
#pragma once

#include "ptx_sm90.cuh"

namespace fuseline {

// Every role keeps its own cursor, and walks the slots in the same order.
template <int kSlotCount, int kSlotSize>
class Ring {
 public:
  static constexpr int kSlotBytes = kSlotSize;
  static constexpr int kDataBytes = kSlotCount * kSlotBytes;
  static constexpr int kBarrierBytes = kSlotCount * 16;

  __device__ Ring(uint32_t data, uint32_t barriers) : data_(data), barriers_(barriers) {}

  __device__ void init(int readers) const {
    for (int slot = 0; slot < kSlotCount; ++slot) {
      ptx::init_barrier(barriers_ + 16 * slot, 1);
      ptx::init_barrier(barriers_ + 16 * slot + 8, readers);
    }
  }

  __device__ uint32_t data() const { return data_ + slot_ * kSlotBytes; }
  __device__ uint32_t full() const { return barriers_ + 16 * slot_; }
  __device__ uint32_t free() const { return full() + 8; }

  __device__ void wait_until_full() const { ptx::wait_barrier(full(), parity_); }

  // On the first lap this waits for the phase before the barrier's first, which counts as complete.
  __device__ void acquire(uint32_t bytes) const {
    ptx::wait_barrier(free(), parity_ ^ 1);
    ptx::arrive_expecting(full(), bytes);
  }

  __device__ void advance() {
    if (++slot_ == kSlotCount) slot_ = 0, parity_ ^= 1;
  }

 private:
  uint32_t data_;
  uint32_t barriers_;
  uint32_t slot_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace fuseline
