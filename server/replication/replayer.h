#pragma once

#include <functional>
#include <string>

#include "server/checkpoint/engine_parts.h"
#include "server/replication/job_replayer.h"
#include "server/training/job_monitor.h"
#include "server/training/parameter_reader.h"

namespace sluice {

// Makes an engine a backup: loads a PartitionCopy into it, and then applies the primary's entries.
// After an error the engine is still as it was at the entry before. Not thread-safe.
class Replayer {
 public:
  // Serves a request on the calling thread, and gives its status once it has one.
  using Serve = std::function<void(const Caller&, v1::Request, std::vector<NamedVariable>,
                                   std::function<void(const absl::Status&)>)>;

  Replayer(const checkpoint::EngineParts& engine, JobState& job, JobMonitor& monitor,
           ParameterReader& reader, Serve serve)
      : engine_(engine),
        job_(job, engine.applier, engine.store.variables()),
        monitor_(monitor),
        reader_(reader),
        serve_(std::move(serve)) {}

  // `path` has what the copy's snapshot wrote.
  absl::Status Load(const std::string& path, const v1::CopyState& state);
  absl::Status Replay(const RecordPtr& record);

  // What the engine needs in order to take checkpoints, once it is the primary.
  const v1::CopyState::Checkpoints& checkpoints() const { return checkpoints_; }
  const JobImage& restored_job() const { return restored_job_; }

 private:
  absl::Status Apply(const JournalRecord& record);
  absl::Status ServeRequests(const JournalRecord& record);
  void ApplyClientEvent(const v1::JournalEntry::Client& client);

  const checkpoint::EngineParts engine_;
  JobReplayer job_;
  JobMonitor& monitor_;
  ParameterReader& reader_;
  const Serve serve_;
  v1::CopyState::Checkpoints checkpoints_;
  JobImage restored_job_;
};

}  // namespace sluice
