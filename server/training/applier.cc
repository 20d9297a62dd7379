#include "server/training/applier.h"

#include <memory>
#include <utility>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

Applier::Applier(int threads, Backlog& backlog, ThreadPool& pool, CommitPoint& commit_point,
                 Variables& variables, Telemetry& telemetry)
    : pool_(pool),
      commit_point_(commit_point),
      variables_(variables),
      telemetry_(telemetry),
      workers_(threads, backlog) {}

absl::Status Applier::ApplyStep(uint64_t step, std::map<int, Share> shares,
                                absl::FunctionRef<void()> count) {
  const Clock::time_point began = Clock::now();
  double samples = 0;
  for (const auto& [rank, share] : shares) samples += static_cast<double>(share.samples);
  Batch batch;
  for (auto& [rank, share] : shares) {
    if (share.samples == 0) continue;
    const auto weight = static_cast<float>(static_cast<double>(share.samples) / samples);
    for (auto& [target, gradient] : share.contributions) {
      batch[target].push_back({std::move(gradient), weight});
    }
  }
  shares.clear();
  const absl::Status status =
      Apply(CommitPoint::Extent::kStep, UpdateKind::kOptimizerStep, std::move(batch), [&] {
        // The step's lookups of a table count even if the step pushed nothing to it.
        if (variables_.counts_sightings()) {
          for (const ParameterPtr& parameter : variables_.Parameters()) {
            if (Table* table = parameter->table()) table->KeepSightings();
          }
        }
        telemetry_.Applied(began, step);
        count();
      });
  return Annotate(status, "step ", step);
}

absl::Status Applier::ApplyPush(UpdateKind kind, std::vector<Contribution> contributions,
                                absl::FunctionRef<void()> count) {
  const Clock::time_point began = Clock::now();
  Batch batch;
  for (Contribution& one : contributions) batch[one.target].push_back({std::move(one.gradient)});
  return Apply(CommitPoint::Extent::kParameters, kind, std::move(batch), [&] {
    telemetry_.Applied(began, 0);
    count();
  });
}

absl::Status Applier::Apply(CommitPoint::Extent extent, UpdateKind kind, Batch batch,
                            absl::FunctionRef<void()> count) {
  RETURN_IF_ERROR(commit_point_.Commit(extent, [&]() -> absl::StatusOr<Change> {
    std::vector<std::unique_ptr<PreparedChange>> updates;
    updates.reserve(batch.size());
    for (auto& [target, gradients] : batch) {
      auto update = target->parameter().PrepareUpdate(kind, gradients, pool_);
      if (!update.ok()) return Annotate(update.status(), "update ", Quote(target->name()));
      updates.push_back(*std::move(update));
      gradients.clear();
    }
    return [this, updates = std::move(updates), count] {
      for (const std::unique_ptr<PreparedChange>& update : updates) update->Commit(pool_);
      count();
    };
  }));
  variables_.WakeWaitersForUpdates();
  return absl::OkStatus();
}

}  // namespace sluice
