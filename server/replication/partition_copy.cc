#include "server/replication/partition_copy.h"

#include "core/status.h"
#include "server/training/parameter_reader.h"

namespace sluice {
namespace {

// A snapshot leaves these out, because a job that resumes from one makes its lookups again.
RecordPtr RecordOfOpenSightings(const std::vector<ParameterPtr>& parameters) {
  JournalRecord record;
  for (const ParameterPtr& parameter : parameters) {
    if (!parameter->is_table()) continue;
    for (const std::vector<int64_t>& ids : parameter->table()->OpenSightings())
      AddUse(record, parameter->name(), {ids, ids});
  }
  return std::make_shared<const JournalRecord>(std::move(record));
}

}  // namespace

absl::StatusOr<PartitionCopy> PartitionCopy::Take(
    const checkpoint::EngineParts& engine, const checkpoint::CheckpointManager* checkpoints) {
  const Backlog::Entry long_task(engine.backlog, {Work::kUnbounded, true});
  const CommitPoint::Locks no_change = engine.commit_point.Lock(CommitPoint::Extent::kEverything);
  ServerImage image;
  v1::CopyState state;
  if (checkpoints != nullptr)
    RETURN_IF_ERROR(checkpoints->ExportLive(*state.mutable_checkpoints(), image.job));
  std::vector<RecordPtr> open_work = engine.job.ExportLive(state);
  engine.store.Export(image);
  engine.store.ExportLive(image, state);
  open_work.push_back(RecordOfOpenSightings(image.parameters));
  state.set_open_entries(open_work.size());
  return PartitionCopy{engine.index.get(),
                       checkpoint::Snapshot(std::move(image), checkpoint::Snapshot::Purpose::kCopy),
                       std::move(state), std::move(open_work)};
}

}  // namespace sluice
