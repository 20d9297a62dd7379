#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "server/cluster/context.h"
#include "server/engine.h"
#include "server/replication/backup_pace.h"
#include "transport/reconnector.h"

namespace sluice {

// A primary's link to one of its backups. It sends the copy that the backup begins with, and then
// the journal's entries, again after a break if need be. It also keeps the lease: a backup that
// answers a ping does not take over for the failover timeout. Thread-safe.
class BackupLink final : private Reconnector::Listener,
                         public std::enable_shared_from_this<BackupLink> {
 public:
  struct Options {
    std::string address;
    v1::Feed feed;
    // Runs with no lock held whenever status() may have changed.
    std::function<void()> on_progress;
  };

  struct Status {
    // As AnswerGate::Set takes them.
    uint64_t limit = AnswerGate::kEverything;
    Deadline lease = Deadline::max();
    // See BackupPace.
    bool holds_answers = false;
    uint64_t applied = 0;
    // It has applied every entry that it was given.
    bool is_level = false;
    bool is_open = false;
    bool awaits_copy = false;
    absl::Duration silence;
    // Set once the backup must be replaced. ABORTED means that nothing is wrong with its server.
    absl::Status failure;
  };

  BackupLink(ClusterContext& context, Options options);

  // For a backup of the primary before, which can go on only if it has just the same entries as
  // `journal`. Call it before Start.
  void Inherit(const Journal& journal);
  void Start();
  void Close();

  // Blocks until the backup has loaded a copy of `engine`, or has failed. It returns at once if no
  // copy can be taken now.
  void SendCopy(Engine& engine);
  // Gets every entry in order. It only queues, so that it is safe under the journal's lock.
  void Send(const RecordPtr& record);
  // Has the backup, which the map has made the primary, wait for Release while this link lives.
  void BeginHandover();
  // Tells the backup that it may take over without waiting for the lease.
  void Release();

  Status status() const;

 private:
  enum class Stage : uint8_t { kAwaitsCopy, kCopying, kFollowing };

  void OnDialing(v1::Hello& hello) override;
  void OnConnected(const std::shared_ptr<Link>& link, const v1::Welcome& welcome) override;
  void OnDisconnected() override;
  void OnRefused(const absl::Status& why) override { Fail(why); }
  void OnLost(const absl::Status&) override {}
  void OnHeartbeatDue() override;
  void Flush() override;
  std::shared_ptr<ReceiveBuffer> OnFrame(uint64_t epoch, v1::Frame& frame) override;
  void OnSendFailed(uint64_t, uint64_t, const absl::Status& why) override { Fail(why); }

  absl::Status Copy(Engine& engine);
  absl::Status SendBytesOfCopy(std::span<const std::byte> bytes);
  // These return the bytes that they have queued.
  uint64_t Enqueue(v1::Replicate part, const std::vector<NamedVariable>& values = {})
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t EnqueueEntry(const JournalRecord& record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EnqueuePing() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TakeProgress(const v1::BackupProgress& progress) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Fail(const absl::Status& why);
  void FailLocked(const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  ClusterContext& context_;
  const Options options_;
  const uint64_t client_ = RandomId();
  Reconnector reconnector_;
  std::atomic<bool> flush_is_due_ = false;

  mutable Mutex mutex_;
  CondVar changed_;
  Stage stage_ ABSL_GUARDED_BY(mutex_) = Stage::kAwaitsCopy;
  BackupPace pace_ ABSL_GUARDED_BY(mutex_);
  // The position and term that an inherited backup must have. Reset once it was found to.
  std::optional<std::pair<uint64_t, uint64_t>> expected_ ABSL_GUARDED_BY(mutex_);
  std::deque<RecordPtr> unapplied_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Link> link_ ABSL_GUARDED_BY(mutex_);
  uint64_t epoch_ ABSL_GUARDED_BY(mutex_) = 0;
  bool hands_over_ ABSL_GUARDED_BY(mutex_) = false;
  bool needs_channels_ ABSL_GUARDED_BY(mutex_) = false;
  // The bytes of the copy's file so far.
  uint64_t copy_sent_ ABSL_GUARDED_BY(mutex_) = 0;
  v1::BackupProgress progress_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point last_heard_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  Deadline lease_ ABSL_GUARDED_BY(mutex_);
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
