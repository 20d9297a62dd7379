#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "core/memory/memory_budget.h"
#include "core/tensor/changes.h"
#include "core/thread/mutex.h"

namespace sluice {

// What the work on staged parts draws on.
struct PartResources {
  MemoryBudget budget;
  ThreadPool& pool;
  // Counts the deltas that the server has worked out itself.
  std::atomic<uint64_t>& encodings;
};

// The bytes of one version of a dense part. Thread-safe.
//
// Versions that differ by deltas form a family, in which only one holds the bytes. Each of the
// others holds a delta that leads to a neighbour, and so in the end to that one. Reading another
// version patches the bytes in place, and turns the links on the way around. So a version costs its
// delta, and the bytes are copied only while a reader still has them.
class PartValue : public std::enable_shared_from_this<PartValue> {
 public:
  using Ptr = std::shared_ptr<PartValue>;

  explicit PartValue(Buffer bytes);
  ~PartValue();

  // The result never changes.
  absl::StatusOr<Buffer> Read(const PartResources& resources);

  // Returns the version with `bytes`, to which `delta` leads from this one.
  Ptr Then(Buffer bytes, const Delta& delta);
  // Works that version out, and sets its `checksum`.
  absl::StatusOr<Ptr> Patched(const Delta& delta, const PartResources& resources,
                              uint64_t& checksum);

 private:
  struct Family {
    Mutex mutex;
    // The sum of CostOf over its links.
    std::atomic<uint64_t> linked = 0;
  };

  // All of these require the family's lock.

  // An old version keeps every link between itself and the bytes alive. Once those cost more than
  // the bytes do, the next version begins a family of its own.
  bool HasRoomFor(const Delta& delta) const;
  void LinkTo(const Ptr& neighbour, const Delta& delta);
  void Unlink();
  // Makes this the version that holds the bytes.
  absl::Status TakeOverBytes(const PartResources& resources);
  // Takes the bytes from this version, or a copy if a reader has them too.
  absl::StatusOr<Buffer> ReleaseBytes(const PartResources& resources);

  std::shared_ptr<Family> family_ = std::make_shared<Family>();
  // It has either the bytes, or a neighbour and a delta.
  Buffer bytes_;
  Ptr neighbour_;
  std::optional<Delta> delta_;
  // What its readers share, even after the bytes have moved on.
  std::weak_ptr<Buffer> lent_;
};

}  // namespace sluice
