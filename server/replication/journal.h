#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <span>

#include "core/thread/mutex.h"
#include "server/replication/applied_calls.h"
#include "server/replication/journal_record.h"

namespace sluice {

struct Call;

// Puts the changes of a partition in one order, for its backups. It keeps no entry for them: only
// the calls that have applied, and the entries of work that is still under way, which a new copy
// needs beside a snapshot. Outside a cluster it is off, and does nothing. Thread-safe, and safe
// under any lock but its listener's.
//
// Write an entry before anyone can see its change, and under the lock that keeps conflicting
// changes out. An answer may then leave as soon as the backups have reached position().
class Journal {
 public:
  using Listener = std::function<void(const RecordPtr&)>;
  using Calls = std::span<Call* const>;

  // Begins as that of a backup. Call it before any other thread has the object.
  void Enable(const MemoryBudget& budget) { applied_.emplace(budget); }
  bool enabled() const { return applied_.has_value(); }

  // From now on, it is that of the primary of that term.
  void Lead(uint64_t term);
  bool leads() const { return leads_; }
  // The listener gets each new entry in order, under the journal's lock. Null stops that.
  void set_listener(Listener listener);
  // Whether the values of entries go anywhere.
  bool has_listener() const { return has_listener_; }

  uint64_t position() const { return position_; }
  // That of the entry at position().
  uint64_t term() const;

  // These write an entry on a primary, and do nothing elsewhere.

  void Write(v1::JournalEntry entry, std::vector<NamedVariable> values = {});
  // Has the backups serve these calls, which must be `journaled`.
  void WriteCalls(Calls calls);
  void WriteClient(uint64_t client, v1::JournalEntry::Client::Event event);
  // Does nothing if the edit has been committed or cancelled.
  void CancelEdit(uint64_t client, uint64_t ticket);

  // The calls have made their change, and their replies are as a repeat should get them. Call it
  // on every copy, under the lock that their entry was written under.
  void NoteAnswers(Calls calls);
  // Takes what an earlier primary has done already out of a call that is sent again. Returns false
  // if nothing is left, and the reply is complete.
  bool LeaveOutApplied(Call& call) const;
  std::vector<uint64_t> Clients() const;
  // The client will not send these again, or none but these.
  void Forget(uint64_t client, std::span<const uint64_t> calls);
  void ForgetAllBut(uint64_t client, const std::set<uint64_t>& kept);

  // On a backup, for each entry that it applies.
  void Follow(const RecordPtr& record);
  // Adds the position and the applied calls, and returns the entries of the work under way.
  std::vector<RecordPtr> Export(v1::CopyState& state) const;
  void Import(const v1::CopyState& state);

 private:
  // By client and ticket.
  using EditKey = std::pair<uint64_t, uint64_t>;

  std::optional<v1::AppliedCall> FindApplied(uint64_t client, uint64_t call) const;
  void Append(JournalRecord record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Track(const RecordPtr& record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TrackOpenWork(const RecordPtr& record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ForgetLocked(uint64_t client, uint64_t call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<bool> leads_ = false;
  std::atomic<bool> has_listener_ = false;
  std::atomic<uint64_t> position_ = 0;

  mutable Mutex mutex_;
  // Its contents are guarded too.
  std::optional<AppliedCalls> applied_;
  Listener listener_ ABSL_GUARDED_BY(mutex_);
  uint64_t own_term_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t last_term_ ABSL_GUARDED_BY(mutex_) = 0;
  // These go with the next entry.
  AppliedCalls::List forgotten_ ABSL_GUARDED_BY(mutex_);
  std::map<int, std::vector<RecordPtr>> open_shares_ ABSL_GUARDED_BY(mutex_);
  std::map<EditKey, RecordPtr> reserved_edits_ ABSL_GUARDED_BY(mutex_);
};

// Adds the call to those that `entry` applies.
v1::AppliedCall& AddApplied(v1::JournalEntry& entry, uint64_t client, uint64_t call);
// The same, for a call whose answer a backup could not work out by itself.
void AddAnswer(v1::JournalEntry& entry, const Call& call);

}  // namespace sluice
