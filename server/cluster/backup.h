#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <thread>

#include "core/file.h"
#include "server/cluster/context.h"
#include "server/engine.h"
#include "server/rpc/cluster_service.h"

namespace sluice {

// A copy of a partition that follows its primary. It takes what the primary's BackupLink sends, and
// applies that to its engine in order, on a thread of its own. Thread-safe.
//
// It is also the fence. Once a primary of a later term has called, or this copy has been promoted,
// the earlier primary gets no more answers from it, and so can acknowledge nothing more.
class Backup : public std::enable_shared_from_this<Backup> {
 public:
  Backup(ClusterContext& context, std::shared_ptr<Engine> engine);

  // Shuts the link before it out, and adds to the Welcome.
  absl::StatusOr<std::shared_ptr<FeedHandler>> Accept(uint64_t term, v1::Welcome& welcome);

  // The map has made this copy the primary, so it gives no more leases.
  void Promote();
  // After that: whether the primary before has stopped answering its clients, because it has said
  // so or its lease has run out. One that is handing over is waited for as long as it says so: if
  // it were cut short, the other backups would have other entries than this copy, and be dropped.
  bool may_take_over() const;

  // Hangs up, and ends the thread. With `finish`, that first applies all that has arrived whole.
  // Call it before the last reference drops, and not on a network thread.
  void Stop(bool finish);
  const std::shared_ptr<Engine>& engine() const { return engine_; }

 private:
  class Feed;

  // One message of the primary.
  struct Part {
    v1::Replicate head;
    JournalRecord record;
    bool arrived = false;
  };
  using PartPtr = std::shared_ptr<Part>;

  std::shared_ptr<ReceiveBuffer> OnPart(const Feed& feed, v1::Request& request);
  void OnArrived(const Feed* feed, const PartPtr& part,
                 absl::StatusOr<std::vector<NamedVariable>> values);
  void OnPing(const Feed& feed, uint64_t ping);
  void OnHandingOver(const Feed& feed);
  // Returns the link that was open.
  std::shared_ptr<Link> ShutOut() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Fail(const absl::Status& why);
  void SendProgress(const Feed* only_to = nullptr, uint64_t ping = 0);

  // These belong to the thread.
  void Work();
  absl::Status Apply(Part& part);
  absl::Status AddToFile(const std::vector<NamedVariable>& values);

  ClusterContext& context_;
  const std::shared_ptr<Engine> engine_;

  // These too. The copy's file is in memory until it has been loaded.
  std::optional<File> file_;
  std::vector<MemoryBudget::Lease> memory_of_file_;
  uint64_t bytes_of_file_ = 0;
  // The entries still to come before the copy is complete. Empty until its state has come.
  std::optional<uint32_t> open_entries_;

  mutable Mutex mutex_;
  CondVar changed_;
  const Feed* feed_ ABSL_GUARDED_BY(mutex_) = nullptr;  // Only compared.
  std::weak_ptr<Link> link_ ABSL_GUARDED_BY(mutex_);
  uint64_t term_ ABSL_GUARDED_BY(mutex_) = 0;
  // In the order of their heads: those that can be applied, and then those that wait for a payload.
  std::deque<PartPtr> ready_ ABSL_GUARDED_BY(mutex_);
  std::deque<PartPtr> arriving_ ABSL_GUARDED_BY(mutex_);
  v1::BackupProgress progress_ ABSL_GUARDED_BY(mutex_);
  Deadline lease_ ABSL_GUARDED_BY(mutex_);
  bool promoted_ ABSL_GUARDED_BY(mutex_) = false;
  bool released_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace sluice
