#include "server/training/applier.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/time/clock.h"
#include "core/status.h"
#include "core/text.h"
#include "core/thread/parallel.h"
#include "params/sum.h"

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
      budget_(budget),
      pool_(pool),
      commit_point_(commit_point),
      variables_(variables),
      telemetry_(telemetry),
      spare_(budget),
      workers_(threads, backlog) {}

absl::Status Applier::ApplyStep(uint64_t step, std::map<int, Share> shares, Shadows shadows,
                                v1::JournalEntry* entry, absl::FunctionRef<void()> count) {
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
  const absl::Status status = Apply(CommitPoint::Extent::kStep, UpdateKind::kOptimizerStep,
                                    std::move(batch), reserved, std::move(shadows), entry, [&] {
                                      KeepSightings();
                                      telemetry_.Applied(began, step);
                                      count();
                                    });
  return Annotate(status, "step ", step);
}

// A step's lookups of a table count even if the step pushed nothing to it.
void Applier::KeepSightings() {
  if (!variables_.counts_sightings()) return;
  for (const ParameterPtr& parameter : variables_.Parameters()) {
    if (const auto table = parameter->table()) table->KeepSightings();
  }
}

absl::Status Applier::ApplyPush(UpdateKind kind, Share push, v1::JournalEntry* entry,
                                absl::FunctionRef<void()> count) {
  const Clock::time_point began = Clock::now();
  Batch batch;
  for (Contribution& one : push.contributions)
    batch[one.target].push_back({std::move(one.gradient)});
  return Apply(CommitPoint::Extent::kParameters, kind, std::move(batch), push, {}, entry, [&] {
    telemetry_.Applied(began, 0);
    count();
  });
}

absl::Status Applier::Replay(UpdateKind kind, const JournalRecord& record,
                             absl::FunctionRef<void()> count) {
  if (std::ssize(record.values) != record.entry.weights_size())
    return InvalidArgument("each gradient needs a weight");
  Batch batch;
  // With funds, however small, no charge fails.
  Share reserved = {.funds = std::make_unique<MemoryBudget::Reservation>(budget_)};
  for (int i = 0; i < record.entry.weights_size(); ++i) {
    const auto& [name, gradient] = record.values[i];
    ASSIGN_OR_RETURN(const ParameterPtr target, variables_.FindParameter(name));
    // A limit on rows is for the update to check, which knows of no promises here.
    const absl::Status fits = target->parameter()->CheckOn(gradient, {.known_finite = true});
    if (!absl::IsResourceExhausted(fits)) RETURN_IF_ERROR(fits);
    reserved.bytes += target->parameter()->BytesTouchedByUpdate(gradient);
    batch[target].push_back({gradient, record.entry.weights(i)});
  }
  return Apply(CommitPoint::Extent::kParameters, kind, std::move(batch), reserved, {}, nullptr,
               [&] {
                 if (record.entry.has_step()) KeepSightings();
                 count();
               });
}

void Applier::KeepMatching(Shadows& shadows, const Batch& batch) {
  std::erase_if(shadows, [&](const auto& entry) {
    const auto& [target, shadow] = entry;
    const auto gradients = batch.find(target);
    return gradients == batch.end() ||
           !shadow->Matches(target->dense()->Snapshot(), gradients->second);
  });
}

std::vector<std::unique_ptr<PreparedChange>> Applier::PrepareToAdopt(Shadows& shadows,
                                                                     Batch& batch) {
  std::vector<std::unique_ptr<PreparedChange>> adoptions;
  for (const auto& [target, shadow] : std::exchange(shadows, {})) {
    adoptions.push_back(target->dense()->PrepareToAdopt(*shadow));
    // The entry stays, since it keeps the parameter alive.
    batch[target].clear();
  }
  return adoptions;
}

absl::Status Applier::Sum(Batch& batch, bool in_parallel) {
  std::vector<Batch::value_type*> parameters;
  parameters.reserve(batch.size());
  for (auto& entry : batch) parameters.push_back(&entry);
  return RunTasks(in_parallel ? &pool_ : nullptr, std::ssize(parameters), [&](int64_t i) {
    auto& [target, gradients] = *parameters[i];
    return params::SumGradients(gradients, target->row_width(), budget_, pool_);
  });
}

JournalRecord Applier::RecordOf(v1::JournalEntry entry, const Batch& batch) {
  JournalRecord record = {std::move(entry)};
  for (const auto& [target, gradients] : batch) {
    if (!variables_.Holds(target)) continue;
    for (const Gradient& gradient : gradients) {
      record.values.push_back({target->name(), gradient.value});
      record.entry.add_weights(gradient.weight);
    }
  }
  return record;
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
                            const Share& reserved, Shadows shadows, v1::JournalEntry* entry,
                            absl::FunctionRef<void()> count) {
  MemoryBudget::Reservation* const funds = reserved.funds.get();
  const MemoryBudget::Funds spendable = {funds, &spare_, /*promised=*/funds != nullptr};
  const bool is_step = extent == CommitPoint::Extent::kStep;
  const bool in_parallel = !Work{reserved.bytes}.is_short();
  Journal& journal = commit_point_.journal();
  JournalRecord record;
  const auto write_record = [&] {
    journal.Write(std::move(record.entry), std::move(record.values));
  };
  RETURN_IF_ERROR(commit_point_.Commit(extent, [&]() -> absl::StatusOr<Change> {
    KeepMatching(shadows, batch);
    if (entry != nullptr && is_step && journal.has_listener()) {
      const MemoryBudget::Spending spending(spendable);
      RETURN_IF_ERROR(Sum(batch, in_parallel));
    }
    if (entry != nullptr) record = RecordOf(std::move(*entry), batch);
    // A step that fails ends the job, so the backups may begin it before it is certain.
    if (entry != nullptr && is_step) write_record();
    auto adoptions = PrepareToAdopt(shadows, batch);
    if (is_step && funds != nullptr) RETURN_IF_ERROR(CompleteFunds(batch, *funds));
    const MemoryBudget::Spending spending(spendable);
    std::vector<Batch::value_type*> parameters;
    parameters.reserve(batch.size());
    for (auto& one : batch) {
      if (!one.second.empty()) parameters.push_back(&one);
    }
    const auto prepare = [&](int64_t i) {
      auto& [target, gradients] = *parameters[i];
      auto update = target->parameter()->PrepareUpdate(kind, gradients, pool_);
      if (!update.ok()) update = Annotate(update.status(), "update ", Quote(target->name()));
      gradients.clear();
      return update;
    };
    ASSIGN_OR_RETURN(auto updates, commit_point_.PrepareEach(in_parallel ? &pool_ : nullptr,
                                                             std::ssize(parameters), prepare));
    return [&, adoptions = std::move(adoptions), updates = std::move(updates)] {
      if (entry != nullptr && !is_step) write_record();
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
