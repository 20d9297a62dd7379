#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "core/memory/memory_budget.h"
#include "proto/sluice.pb.h"
#include "transport/payload.h"

namespace sluice {

// Memory that the two ends of one lane share: a ring of chunk-sized slots each way.
//
// It is a sealed anonymous file, so it needs no room in /dev/shm, cannot shrink under a reader, and
// goes away with the last process. The client opens it through /proc, which the kernel allows to
// the server's own user alone. It holds payload only, and each end copies a slot out before looking
// at it, so neither trusts what the other writes.
class SharedSegment {
 public:
  static constexpr uint32_t kSlots = 4;

  static absl::StatusOr<std::unique_ptr<SharedSegment>> Create(size_t slot_bytes,
                                                               const MemoryBudget& budget);
  static absl::StatusOr<std::unique_ptr<SharedSegment>> Open(const v1::Segment& offer,
                                                             size_t slot_bytes);
  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;
  ~SharedSegment();

  // What the client needs in order to Open the segment.
  v1::Segment offer() const;
  size_t slot_bytes() const { return slot_bytes_; }
  size_t size() const { return 2 * kSlots * slot_bytes_; }

  // One thread at a time calls each of these two, with at most a slot's bytes.

  // Copies a range to the next slot that this end sends. A failure uses up no slot.
  absl::Status FillNextSlot(const Payload& from, uint64_t offset, size_t size);
  // Copies the next slot that this end receives, or passes over it if `into` is null.
  absl::Status EmptyNextSlot(ReceiveBuffer* into, uint64_t offset, size_t size);

 private:
  SharedSegment(int fd, size_t slot_bytes) : fd_(fd), slot_bytes_(slot_bytes) {}

  absl::Status Map();
  // Lets a GPU copy straight to and from the slots. If that fails, copies are only slower.
  void PinOnce();
  Buffer Slot(bool from_server, uint64_t n, size_t size) const;

  const int fd_;
  const size_t slot_bytes_;
  bool created_ = false;
  uint64_t id_ = 0;
  uint64_t slots_filled_ = 0;
  uint64_t slots_emptied_ = 0;
  std::byte* data_ = nullptr;
  MemoryBudget budget_;  // Charged if created_.
  std::once_flag pin_once_;
  std::shared_ptr<void> pin_;
};

}  // namespace sluice
