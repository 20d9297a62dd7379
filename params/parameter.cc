#include "params/parameter.h"

#include "core/status.h"

namespace sluice {
namespace {

absl::Status CommitIfPrepared(const absl::StatusOr<std::unique_ptr<PreparedChange>>& change,
                              ThreadPool& pool) {
  if (change.ok() && *change != nullptr) (*change)->Commit(pool);
  return change.status();
}

}  // namespace

absl::Status Parameter::Apply(std::span<const Gradient> gradients, ThreadPool& pool) {
  return CommitIfPrepared(PrepareUpdate(UpdateKind::kOptimizerStep, gradients, pool), pool);
}

absl::Status Parameter::Add(std::span<const Gradient> deltas, ThreadPool& pool) {
  return CommitIfPrepared(PrepareUpdate(UpdateKind::kAddDeltas, deltas, pool), pool);
}

absl::StatusOr<LoDTensor> Parameter::Lookup(std::span<const int64_t> ids, bool training,
                                            ThreadPool& pool) {
  std::vector<int64_t> absent;
  absl::StatusOr<LoDTensor> rows = ReadRows(ids, pool, training ? &absent : nullptr);
  if (rows.ok() && training) {
    const RowUse use{ids, absent};
    RETURN_IF_ERROR(CommitIfPrepared(PrepareUse({&use, 1}, pool), pool));
  }
  return rows;
}

}  // namespace sluice
