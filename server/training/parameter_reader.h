#pragma once

#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "server/call.h"
#include "server/commit_point.h"
#include "server/store/variables.h"

namespace sluice {

// Answers the pulls and lookups of a TrainCommand, with many tables side by side. Thread-safe.
class ParameterReader {
 public:
  // The parameters that the command's two lists name, in the same order.
  struct Targets {
    std::vector<ParameterPtr> pulls;
    std::vector<ParameterPtr> lookups;
  };

  ParameterReader(const MemoryBudget& budget, ThreadPool& pool, CommitPoint& commit_point,
                  Variables& variables)
      : budget_(budget), pool_(pool), commit_point_(commit_point), variables_(variables) {}

  static Work WorkOf(const TrainCommand& train, const Targets& targets);

  // Fills the reply, from within the commit point. The change records the lookups in their tables.
  absl::StatusOr<Change> Prepare(Call& call, const Targets& targets);
  // On a backup: records the lookups of an entry that such a change has written.
  absl::Status Replay(const JournalRecord& record);

 private:
  // What one lookup has found.
  struct Found {
    // The answer's values. The first has rows.
    absl::InlinedVector<LoDTensor, 3> values;
    uint64_t steps = 0;
    // Of bags, only these are read.
    DistinctIds distinct;
    std::span<const int64_t> ids;
    std::vector<int64_t> absent;
  };

  absl::Status LookUp(const TrainCommand& train, const TrainCommand::Lookup& lookup,
                      const DeclaredParameter& target, Found& found) const;
  absl::StatusOr<Change> PrepareUses(std::span<const ParameterPtr> targets,
                                     std::vector<Found> found, bool in_parallel);
  JournalRecord RecordOfUses(const Call& call, std::span<const ParameterPtr> targets,
                             std::span<const Found> found) const;

  const MemoryBudget& budget_;
  ThreadPool& pool_;
  CommitPoint& commit_point_;
  Variables& variables_;
};

// Adds a lookup to an entry of JournalEntry.Uses.
void AddUse(JournalRecord& record, const std::string& table, RowUse use);

}  // namespace sluice
