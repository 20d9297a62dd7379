#include "server/store/staged_part.h"

#include <algorithm>
#include <utility>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "params/sum.h"
#include "server/store/description_bytes.h"

namespace sluice {
namespace {

// Beside its newest delta, a part keeps earlier ones up to this much for slow readers.
uint64_t BytesForSlowReaders(uint64_t bytes_of_part) {
  return std::max<uint64_t>(bytes_of_part / 8, std::min<uint64_t>(bytes_of_part, 4 * kKiB));
}

}  // namespace

absl::StatusOr<std::shared_ptr<StagedPart>> StagedPart::New(const std::string& name,
                                                            uint64_t changed, uint64_t numbers,
                                                            const MemoryBudget& budget) {
  auto part = std::make_shared<StagedPart>();
  ASSIGN_OR_RETURN(part->description_, budget.Hold(DescriptionBytes(name, numbers)));
  part->changed_ = changed;
  return part;
}

absl::StatusOr<PartPtr> StagedPart::Create(const std::string& name, Variable value,
                                           uint64_t changed, const MemoryBudget& budget) {
  ASSIGN_OR_RETURN(const auto part, New(name, changed, NumbersInShape(value), budget));
  part->bytes_ = params::BytesOf(value);
  const auto* tensor = std::get_if<LoDTensor>(&value);
  if (tensor == nullptr || tensor->numel() == 0 || !tensor->lod().empty()) {
    part->other_ = std::move(value);
  } else {
    part->dense_ = std::make_shared<PartValue>(tensor->buffer());
    part->dtype_ = tensor->dtype();
    part->dims_ = tensor->dims();
  }
  return PartPtr(part);
}

absl::StatusOr<std::shared_ptr<StagedPart>> StagedPart::Next(const std::string& name,
                                                             const Delta& delta, uint64_t version,
                                                             const MemoryBudget& budget) const {
  auto first = steps_.end();
  for (uint64_t kept = 0; first != steps_.begin(); --first) {
    kept += first[-1].delta.encoded().size();
    if (kept > BytesForSlowReaders(bytes_) || steps_.end() - first + 1 == kMostVersionsBehind)
      break;
  }
  const uint64_t numbers = dims_.size() + 2 * (steps_.end() - first);
  ASSIGN_OR_RETURN(const auto next, New(name, version, numbers, budget));
  next->bytes_ = bytes_;
  next->dtype_ = dtype_;
  next->dims_ = dims_;
  next->steps_.assign(first, steps_.end());
  next->steps_.push_back({changed_, delta});
  return next;
}

absl::StatusOr<PartPtr> StagedPart::After(const PartPtr& before, const std::string& name,
                                          Variable value, uint64_t version,
                                          const PartResources& resources) {
  const auto* now = std::get_if<LoDTensor>(&value);
  std::optional<CheckedDelta> found;
  if (before != nullptr && now != nullptr && now->lod().empty() &&
      before->Is(now->dtype(), now->dims())) {
    ASSIGN_OR_RETURN(const Buffer old, before->dense_->Read(resources));
    const Comparison both = {now->dtype(), now->buffer(), old};
    found = FindDeltas({&both, 1}, false, resources.budget, {&resources.pool})->front();
  }
  if (!found) return Create(name, std::move(value), version, resources.budget);
  if (found->delta.changes() == 0) return before;
  ++resources.encodings;
  ASSIGN_OR_RETURN(const auto next, before->Next(name, found->delta, version, resources.budget));
  next->dense_ = before->dense_->Then(now->buffer(), found->delta);
  next->checksum_ = found->checksum;
  return PartPtr(next);
}

absl::StatusOr<PartPtr> StagedPart::Patched(const PartPtr& before, const std::string& name,
                                            const Delta& delta, uint64_t version,
                                            const PartResources& resources) {
  if (delta.changes() == 0) return before;
  ASSIGN_OR_RETURN(const auto next, before->Next(name, delta, version, resources.budget));
  ASSIGN_OR_RETURN(next->dense_,
                   before->dense_->Patched(delta, resources, next->checksum_.emplace()));
  return PartPtr(next);
}

absl::StatusOr<Variable> StagedPart::Value(const PartResources& resources) const {
  if (!is_dense()) return other_;
  ASSIGN_OR_RETURN(LoDTensor all, Slice(Box::All(dims_), resources));
  return Variable(std::move(all));
}

std::optional<Delta> StagedPart::DeltaFrom(const StagedPart& before) const {
  if (is_dense() && this == &before) return Delta(dtype_, bytes_);
  if (steps_.empty() || steps_.back().from != before.changed_) return std::nullopt;
  return steps_.back().delta;
}

absl::StatusOr<LoDTensor> StagedPart::Slice(const Box& box, const PartResources& resources) const {
  ASSIGN_OR_RETURN(const Buffer bytes, dense_->Read(resources));
  const BoxRuns runs = RunsOf(box);
  if (runs.count() == 1)
    return LoDTensor::Wrap(dtype_, box.dims, bytes.Slice(runs.Start(0), runs.bytes()));
  ASSIGN_OR_RETURN(LoDTensor gathered, params::AllocateIn(resources.budget, dtype_, box.dims));
  runs.Gather(bytes.data(), 0, runs.bytes(), gathered.buffer().data());
  return gathered;
}

absl::StatusOr<uint64_t> StagedPart::Checksum(const Box& box,
                                              const PartResources& resources) const {
  if (checksum_ && box.dims == dims_) return *checksum_;
  ASSIGN_OR_RETURN(const Buffer bytes, dense_->Read(resources));
  return ChecksumOfBox(bytes, RunsOf(box), &resources.pool);
}

absl::StatusOr<std::optional<CheckedDelta>> StagedPart::DeltaSince(
    uint64_t since, const Box& box, const PartResources& resources) const {
  size_t first = steps_.size();
  if (since < changed_) {
    const auto later = std::ranges::upper_bound(steps_, since, {}, &Step::from);
    if (later == steps_.begin()) return std::nullopt;
    first = later - steps_.begin() - 1;
  }
  // The other readers wait for the first, and do not repeat its work.
  MutexLock lock(mutex_);
  if (const auto found = shared_.find({first, box}); found != shared_.end())
    return found->second.delta;
  std::vector<PlacedDelta> lacking;
  for (size_t i = first; i < steps_.size(); ++i)
    lacking.push_back({steps_[i].delta, RunsOf(Box::All(dims_))});
  const absl::StatusOr<Delta> combined =
      CombineDeltas(dtype_, lacking, RunsOf(box), resources.budget);
  if (!combined.ok()) return std::nullopt;
  const bool encoded = lacking.size() > 1 || (lacking.size() == 1 && box.dims != dims_);
  resources.encodings += encoded;
  std::optional<CheckedDelta> result;
  if (combined->IsWorthwhile(combined->changes())) {
    ASSIGN_OR_RETURN(const uint64_t checksum, Checksum(box, resources));
    result = {*combined, checksum};
  }
  // What is kept for readers must not take the room that writers need.
  const uint64_t description = DescriptionBytes("", 2 * dims_.size());
  const uint64_t cost = description + (encoded && result ? combined->encoded().size() : 0);
  if (shared_bytes_ + cost <= bytes_ / 4 &&
      resources.budget.free() >= resources.budget.limit() / 4) {
    if (auto lease = resources.budget.Hold(description); lease.ok()) {
      shared_[{first, box}] = {result, *std::move(lease)};
      shared_bytes_ += cost;
    }
  }
  return result;
}

void StagedPart::ForgetReaders() const {
  MutexLock lock(mutex_);
  shared_.clear();
  shared_bytes_ = 0;
}

}  // namespace sluice
