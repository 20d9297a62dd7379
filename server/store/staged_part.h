#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/store/part_value.h"
#include "sluice/variable.h"

namespace sluice {

class StagedPart;
using PartPtr = std::shared_ptr<const StagedPart>;

// One server's part of one version of a variable, with the deltas that have led to it. It never
// changes, and versions in which it is the same share it. Thread-safe.
class StagedPart {
 public:
  // All of `value` counts as changed in the published version `changed`.
  static absl::StatusOr<PartPtr> Create(const std::string& name, Variable value, uint64_t changed,
                                        const MemoryBudget& budget);
  // The same, but finds the delta from `before`, which may be null.
  static absl::StatusOr<PartPtr> After(const PartPtr& before, const std::string& name,
                                       Variable value, uint64_t version,
                                       const PartResources& resources);
  // Requires a dense part, and a delta that fits it.
  static absl::StatusOr<PartPtr> Patched(const PartPtr& before, const std::string& name,
                                         const Delta& delta, uint64_t version,
                                         const PartResources& resources);

  absl::StatusOr<Variable> Value(const PartResources& resources) const;
  // The published version in which any of it last changed.
  uint64_t changed() const { return changed_; }
  uint64_t bytes() const { return bytes_; }
  // The delta from the part of the version before, if there is one.
  std::optional<Delta> DeltaFrom(const StagedPart& before) const;

  // The rest is for a dense part, which is a tensor with elements and no LoD, and for boxes in it.
  bool is_dense() const { return dense_ != nullptr; }
  bool Is(DType dtype, const Dims& dims) const {
    return is_dense() && dtype == dtype_ && dims == dims_;
  }
  DType dtype() const { return dtype_; }
  const Dims& dims() const { return dims_; }

  absl::StatusOr<LoDTensor> Slice(const Box& box, const PartResources& resources) const;
  // What has changed since that version. Nothing if the reader should get the values instead.
  // Readers that ask for the same share the result.
  absl::StatusOr<std::optional<CheckedDelta>> DeltaSince(uint64_t since, const Box& box,
                                                         const PartResources& resources) const;
  absl::StatusOr<uint64_t> Checksum(const Box& box, const PartResources& resources) const;
  // Frees the results that DeltaSince keeps.
  void ForgetReaders() const;

 private:
  struct Step {
    // The version in which the part before it had last changed.
    uint64_t from;
    Delta delta;
  };

  static absl::StatusOr<std::shared_ptr<StagedPart>> New(const std::string& name, uint64_t changed,
                                                         uint64_t numbers,
                                                         const MemoryBudget& budget);
  // All but the value of the part to which `delta` leads.
  absl::StatusOr<std::shared_ptr<StagedPart>> Next(const std::string& name, const Delta& delta,
                                                   uint64_t version,
                                                   const MemoryBudget& budget) const;
  BoxRuns RunsOf(const Box& box) const { return {dtype_, dims_, box}; }

  uint64_t changed_ = 0;
  uint64_t bytes_ = 0;
  MemoryBudget::Lease description_;
  // Unless the part is dense.
  Variable other_;

  PartValue::Ptr dense_;
  DType dtype_ = DType::kFloat32;
  Dims dims_;
  // Of all the bytes, if it is known from the start.
  std::optional<uint64_t> checksum_;
  // The oldest first.
  std::vector<Step> steps_;

  struct Shared {
    std::optional<CheckedDelta> delta;
    MemoryBudget::Lease description;
  };
  mutable Mutex mutex_;
  // By the first step that the readers lack, and their box.
  mutable std::map<std::pair<size_t, Box>, Shared> shared_ ABSL_GUARDED_BY(mutex_);
  mutable uint64_t shared_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

// A reader that is further behind gets a whole version.
inline constexpr size_t kMostVersionsBehind = 64;

}  // namespace sluice
