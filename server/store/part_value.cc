#include "server/store/part_value.h"

#include <cstring>
#include <utility>
#include <vector>

#include "core/status.h"

namespace sluice {
namespace {

// This also bounds the depth of the destructors.
constexpr uint64_t kMostLinks = 1024;

uint64_t CostOf(const Delta& delta) {
  return std::max<uint64_t>(delta.encoded().size(), delta.tensor_bytes() / kMostLinks);
}

absl::StatusOr<Buffer> CopyOfPart(const Buffer& bytes, const PartResources& resources) {
  ASSIGN_OR_RETURN(Buffer copy, resources.budget.Allocate(bytes.size()));
  resources.pool.ParallelFor(static_cast<int64_t>(bytes.size()), 4 * kMiB,
                             [&](int64_t begin, int64_t end) {
                               std::memcpy(copy.data() + begin, bytes.data() + begin, end - begin);
                             });
  return copy;
}

}  // namespace

PartValue::PartValue(Buffer bytes) : bytes_(std::move(bytes)) {}

PartValue::~PartValue() { Unlink(); }

absl::StatusOr<Buffer> PartValue::Read(const PartResources& resources) {
  MutexLock lock(family_->mutex);
  std::shared_ptr<Buffer> loan = lent_.lock();
  if (loan == nullptr) {
    RETURN_IF_ERROR(TakeOverBytes(resources));
    lent_ = loan = std::make_shared<Buffer>(bytes_);
  }
  return Buffer(loan->data(), loan->size(), loan->place(), loan);
}

PartValue::Ptr PartValue::Then(Buffer bytes, const Delta& delta) {
  Ptr next = std::make_shared<PartValue>(std::move(bytes));
  MutexLock lock(family_->mutex);
  if (!HasRoomFor(delta)) return next;
  next->family_ = family_;
  neighbour_ == nullptr ? LinkTo(next, delta) : next->LinkTo(shared_from_this(), delta);
  return next;
}

absl::StatusOr<PartValue::Ptr> PartValue::Patched(const Delta& delta,
                                                  const PartResources& resources,
                                                  uint64_t& checksum) {
  MutexLock lock(family_->mutex);
  RETURN_IF_ERROR(TakeOverBytes(resources));
  const bool joins = HasRoomFor(delta);
  ASSIGN_OR_RETURN(Buffer bytes, joins ? ReleaseBytes(resources) : CopyOfPart(bytes_, resources));
  const Patch patch = {bytes, delta};
  // Nothing fails in host memory.
  checksum = ApplyDeltas({&patch, 1}, {&resources.pool})->front();
  Ptr next = std::make_shared<PartValue>(std::move(bytes));
  if (joins) {
    next->family_ = family_;
    LinkTo(next, delta);
  }
  return next;
}

bool PartValue::HasRoomFor(const Delta& delta) const {
  return family_->linked + CostOf(delta) <= delta.tensor_bytes();
}

void PartValue::LinkTo(const Ptr& neighbour, const Delta& delta) {
  bytes_ = {};
  neighbour_ = neighbour;
  delta_ = delta;
  family_->linked += CostOf(delta);
}

void PartValue::Unlink() {
  if (delta_) family_->linked -= CostOf(*delta_);
  delta_.reset();
  neighbour_ = nullptr;
}

absl::Status PartValue::TakeOverBytes(const PartResources& resources) {
  if (neighbour_ == nullptr) return absl::OkStatus();
  std::vector<Ptr> path = {shared_from_this()};
  while (path.back()->neighbour_ != nullptr) path.push_back(path.back()->neighbour_);
  ASSIGN_OR_RETURN(Buffer bytes, path.back()->ReleaseBytes(resources));
  for (size_t i = path.size() - 1; i-- > 0;) {
    const Patch patch = {bytes, *path[i]->delta_};
    ApplyDeltasUnchecked({&patch, 1}, {&resources.pool}).IgnoreError();
    path[i]->Unlink();
    path[i + 1]->LinkTo(path[i], patch.delta);
  }
  bytes_ = std::move(bytes);
  return absl::OkStatus();
}

absl::StatusOr<Buffer> PartValue::ReleaseBytes(const PartResources& resources) {
  if (!bytes_.unique()) {
    absl::StatusOr<Buffer> copy = CopyOfPart(bytes_, resources);
    // Looking for room may have evicted the readers.
    if (copy.ok() || !bytes_.unique()) return copy;
  }
  return std::exchange(bytes_, {});
}

}  // namespace sluice
