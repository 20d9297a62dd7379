#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "sluice/optimizer.h"
#include "sluice/tensor.h"

namespace sluice {

// What a table knows of one shard, or of some of its ids, in no particular order.
struct ShardImage {
  static constexpr int64_t kNumbersOfCandidate = 3;

  // Uninitialised, with `stride` floats in a row.
  static absl::StatusOr<ShardImage> Allocate(int64_t rows, int64_t candidates, int64_t stride);

  // Fails unless the tensors have the dtypes and dims that a table with these options needs.
  absl::Status Check(const TableOptions& options) const;
  bool empty() const { return ids.numel() == 0 && candidates.numel() == 0; }

  // These three require that Check passes. The first two write to the tensors.

  // Removes the rows and candidates whose ids `keep` refuses.
  void Filter(absl::FunctionRef<bool(int64_t id)> keep);
  void AddIdleSteps(uint32_t steps);
  // The same values, with the first state of the optimizer of `options`.
  absl::StatusOr<ShardImage> WithFreshState(const TableOptions& options) const;

  // int64 [rows].
  LoDTensor ids;
  // int32 [rows]: steps since the last use. 0 in a table that neither evicts nor counts sightings.
  LoDTensor idle;
  // float32 [rows, n]: each row's values, then its optimizer state.
  LoDTensor rows;
  // int64 [ids, 3]: id, sightings and idle steps of each id that is not admitted yet.
  LoDTensor candidates;
  // The shard's sequence number. Checkpoints do not keep it.
  uint64_t sequence = 0;
};

// Takes the next piece of a shard.
using ShardSink = absl::FunctionRef<absl::Status(ShardImage)>;

}  // namespace sluice
