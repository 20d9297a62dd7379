#include "server/training/applier.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/time/clock.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {

void Share::Append(Share later) {
  for (Contribution& one : later.contributions) contributions.push_back(std::move(one));
  for (Promise& one : later.promises) promises.push_back(std::move(one));
  if (funds == nullptr) {
    funds = std::move(later.funds);
  } else if (later.funds != nullptr) {
    funds->TakeFrom(*later.funds, UINT64_MAX);
  }
  bytes += later.bytes;
}

Applier::Applier(int threads, absl::Duration patience, const MemoryBudget& budget, Backlog& backlog,
                 ThreadPool& pool, CommitPoint& commit_point, Variables& variables,
                 Telemetry& telemetry)
    : patience_(patience),
      pool_(pool),
      commit_point_(commit_point),
      variables_(variables),
      telemetry_(telemetry),
      spare_(budget),
      workers_(threads, backlog) {}

absl::Status Applier::ApplyStep(uint64_t step, std::map<int, Share> shares, Shadows shadows,
                                absl::FunctionRef<void()> count) {
  const Clock::time_point began = Clock::now();
  double samples = 0;
  bool vetoed = false;
  for (const auto& [rank, share] : shares) {
    samples += static_cast<double>(share.samples);
    vetoed |= share.vetoes;
  }
  Batch batch;
  Share reserved;
  for (auto& by_rank : shares) {
    Share& share = by_rank.second;
    for (auto& [target, gradient] : std::exchange(share.contributions, {})) {
      if (share.samples == 0 || vetoed) break;
      batch[target].push_back({std::move(gradient), WeightOfShare(share.samples, samples)});
    }
    reserved.Append(std::move(share));
  }
  const absl::Status status =
      Apply(CommitPoint::Extent::kStep, UpdateKind::kOptimizerStep, std::move(batch), reserved,
            std::move(shadows), [&] {
              // The step's lookups of a table count even if the step pushed nothing to it.
              if (variables_.counts_sightings()) {
                for (const ParameterPtr& parameter : variables_.Parameters()) {
                  if (const auto table = parameter->table()) table->KeepSightings();
                }
              }
              telemetry_.Applied(began, step);
              count();
            });
  return Annotate(status, "step ", step);
}

absl::Status Applier::ApplyPush(UpdateKind kind, Share push, absl::FunctionRef<void()> count) {
  const Clock::time_point began = Clock::now();
  Batch batch;
  for (Contribution& one : push.contributions)
    batch[one.target].push_back({std::move(one.gradient)});
  return Apply(CommitPoint::Extent::kParameters, kind, std::move(batch), push, {}, [&] {
    telemetry_.Applied(began, 0);
    count();
  });
}

std::vector<std::unique_ptr<PreparedChange>> Applier::PrepareToAdopt(Shadows& shadows,
                                                                     Batch& batch) {
  std::vector<std::unique_ptr<PreparedChange>> adoptions;
  for (const auto& [target, shadow] : std::exchange(shadows, {})) {
    const auto gradients = batch.find(target);
    const std::shared_ptr<DenseBlock> dense = target->dense();
    if (gradients == batch.end() || !shadow->Matches(dense->Snapshot(), gradients->second))
      continue;
    adoptions.push_back(dense->PrepareToAdopt(*shadow));
    // The entry stays, since it keeps the parameter alive.
    gradients->second.clear();
  }
  return adoptions;
}

// Values that an answer on its way still holds are copied. Reserving for that evicts readers, and a
// trainer lets go once it has received its answer or is found to be lost.
absl::Status Applier::CompleteFunds(const Batch& batch, MemoryBudget::Reservation& funds) {
  constexpr uint64_t kFewBytes = 4 * kMiB;
  for (const Deadline deadline = After(patience_);; absl::SleepFor(absl::Milliseconds(2))) {
    uint64_t copies = 0;
    for (const auto& [target, gradients] : batch) {
      if (!gradients.empty()) copies += target->parameter()->CostOfUpdate(gradients[0].value).copy;
    }
    copies -= std::min(copies, spare_.bytes());
    if (copies <= kFewBytes) return absl::OkStatus();
    const absl::Status status = funds.Grow(copies);
    if (status.ok() || stopped_ || Clock::now() >= deadline) {
      return Annotate(status, "a trainer is still receiving the weights of the step before");
    }
  }
}

absl::Status Applier::Apply(CommitPoint::Extent extent, UpdateKind kind, Batch batch,
                            const Share& reserved, Shadows shadows,
                            absl::FunctionRef<void()> count) {
  MemoryBudget::Reservation* const funds = reserved.funds.get();
  RETURN_IF_ERROR(commit_point_.Commit(extent, [&]() -> absl::StatusOr<Change> {
    auto adoptions = PrepareToAdopt(shadows, batch);
    if (extent == CommitPoint::Extent::kStep && funds != nullptr) {
      RETURN_IF_ERROR(CompleteFunds(batch, *funds));
    }
    const MemoryBudget::Spending spending({funds, &spare_, /*promised=*/funds != nullptr});
    std::vector<Batch::value_type*> parameters;
    parameters.reserve(batch.size());
    for (auto& entry : batch) {
      if (!entry.second.empty()) parameters.push_back(&entry);
    }
    const bool in_parallel = !Work{reserved.bytes}.is_short();
    const auto prepare = [&](int64_t i) {
      auto& [target, gradients] = *parameters[i];
      auto update = target->parameter()->PrepareUpdate(kind, gradients, pool_);
      if (!update.ok()) update = Annotate(update.status(), "update ", Quote(target->name()));
      gradients.clear();
      return update;
    };
    ASSIGN_OR_RETURN(auto updates, commit_point_.PrepareEach(in_parallel ? &pool_ : nullptr,
                                                             std::ssize(parameters), prepare));
    return
        [this, adoptions = std::move(adoptions), updates = std::move(updates), in_parallel, count] {
          CommitEach(adoptions, pool_, /*in_parallel=*/false);
          if (!adoptions.empty()) ++telemetry_.streamed_steps();
          CommitEach(updates, pool_, in_parallel);
          count();
        };
  }));
  variables_.WakeWaitersForUpdates();
  return absl::OkStatus();
}

}  // namespace sluice
