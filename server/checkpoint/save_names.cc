#include "server/checkpoint/save_names.h"

#include <algorithm>

#include "core/status.h"

namespace sluice::checkpoint {

void SaveNames::Begin(uint64_t idle_run, uint64_t step, ServerIndex server) {
  const absl::StatusOr<Catalog> catalog = folder_.Scan();
  MutexLock lock(mutex_);
  idle_run_ = idle_run;
  last_named_ =
      catalog.ok() ? catalog->NewestOfStep({idle_run, true, step, 0, server}) : std::nullopt;
}

void SaveNames::TakeOver(uint64_t idle_run) {
  const absl::StatusOr<Catalog> catalog = folder_.Scan();
  MutexLock lock(mutex_);
  idle_run_ = idle_run;
  if (!catalog.ok()) return;
  last_named_ =
      catalog->NewestOfStep({RunOfFiles(), true, engine_.progress(), 0, engine_.index.get()});
}

uint64_t SaveNames::idle_run() const {
  MutexLock lock(mutex_);
  return idle_run_;
}

absl::StatusOr<FileName> SaveNames::Choose(uint64_t step, ServerIndex server,
                                           std::optional<uint64_t> again) {
  ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
  if (catalog.empty() && server.count > 1) RETURN_IF_ERROR(folder_.MarkIncomplete());
  if (!engine_.synchronous()) return catalog.NextSave(server);
  MutexLock lock(mutex_);
  FileName name = FreeNameOfStep(catalog, step, server);
  name.again = again.value_or(name.again);
  if (!IsLastNamed(step) || name.again > last_named_->again) last_named_ = name;
  return name;
}

FileName SaveNames::OfNextSave(const Catalog& catalog, ServerIndex server) const {
  MutexLock lock(mutex_);
  return FreeNameOfStep(catalog, engine_.steps.applied(), server);
}

uint64_t SaveNames::UnusedAgain(uint64_t step) const {
  MutexLock lock(mutex_);
  return IsLastNamed(step) ? last_named_->again + 1 : 0;
}

bool SaveNames::IsOnDisk(uint64_t again, ServerIndex server) const {
  if (!engine_.synchronous()) return false;
  const absl::StatusOr<Catalog> catalog = folder_.Scan();
  MutexLock lock(mutex_);
  return catalog.ok() && catalog->Has({RunOfFiles(), true, engine_.steps.applied(), again, server});
}

uint64_t SaveNames::RunOfFiles() const {
  const uint64_t run = engine_.job.run();
  return run != 0 ? run : idle_run_;
}

bool SaveNames::IsLastNamed(uint64_t step) const {
  return last_named_ && last_named_->run == RunOfFiles() && last_named_->number == step;
}

FileName SaveNames::FreeNameOfStep(const Catalog& catalog, uint64_t step,
                                   ServerIndex server) const {
  FileName name = {RunOfFiles(), true, step, IsLastNamed(step) ? last_named_->again : 0, server};
  // A restore takes the highest, so that must be this server's latest.
  if (const std::optional<FileName> own = catalog.NewestOfServer(name))
    name.again = std::max(name.again, own->again + 1);
  return name;
}

}  // namespace sluice::checkpoint
