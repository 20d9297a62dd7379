#pragma once

#include <memory>
#include <shared_mutex>
#include <string>
#include <variant>
#include <vector>

#include "core/path.h"
#include "server/call.h"
#include "server/image.h"
#include "server/session/wait_queue.h"

namespace sluice {

// The server's tree of scopes: stored variables, the placements of those that are split over
// servers, and parameters. Thread-safe. Each method that takes a call finishes or parks it.
class Store {
 public:
  // `weights` is held exclusively while a synchronous step applies.
  Store(WaitQueue& room, std::shared_mutex& weights) : waiting_(room), weights_(weights) {}

  void Put(const CallPtr& call);
  void Get(const CallPtr& call);
  void Delete(const CallPtr& call);
  void List(const CallPtr& call);
  void Publish(const CallPtr& call);
  void Follow(const CallPtr& call);

  // Returns whichever parameter has the name afterwards.
  absl::StatusOr<std::shared_ptr<DeclaredParameter>> AddTrainable(
      std::shared_ptr<DeclaredParameter> trainable);
  // NOT_FOUND if the name is free. With a waiter, that instead parks it and returns null.
  absl::StatusOr<std::shared_ptr<DeclaredParameter>> FindTrainable(
      const std::string& name, const WaitQueue::Waiter* waiter = nullptr);
  std::vector<std::shared_ptr<DeclaredParameter>> Trainables() const;
  // Wakes those who wait for a parameter to reach a version.
  void WeightsChanged();

  // Nothing is stored, replaced or deleted from the export's start to the end of `meanwhile`.
  void Export(ServerImage& image, const std::function<void()>& meanwhile) const;
  // Replaces what has the same names. Wakes nobody.
  void Import(const ServerImage& image);
  void Clear();
  // Changes to stored variables so far.
  uint64_t commits() const;

 private:
  struct Entry {
    uint64_t Version() const;

    std::variant<Variable, std::shared_ptr<v1::Placement>, std::shared_ptr<DeclaredParameter>>
        content;
    uint64_t puts = 0;
  };

  // It outlasts DropScope, empty, so that a reader's version never comes to mean other values.
  struct Publication {
    uint64_t version = 0;
    bool dropped = false;
    google::protobuf::RepeatedPtrField<v1::Placement> variables;
  };

  // Parameters are read after the lock, into the reply's value with that index.
  using DeferredReads = std::vector<std::pair<size_t, std::shared_ptr<DeclaredParameter>>>;

  static v1::Placement Locate(const std::string& name, const Entry& entry);
  absl::Status Commit(Call& call, std::vector<Entry>& replaced);
  // Fills the reply, or parks the call and returns false.
  absl::StatusOr<bool> Collect(const CallPtr& call, DeferredReads& deferred);
  absl::Status ExplainWait(const Call& call) const;
  absl::Status Remove(Call& call, std::vector<Entry>& removed);

  WaitQueue& waiting_;
  std::shared_mutex& weights_;

  mutable Mutex mutex_;
  PathMap<Entry> entries_ ABSL_GUARDED_BY(mutex_);
  // Keyed by the scope's path and a slash.
  PathMap<Publication> publications_ ABSL_GUARDED_BY(mutex_);
  uint64_t commits_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sluice
