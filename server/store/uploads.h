#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/thread/mutex.h"
#include "server/call.h"
#include "server/commit_point.h"
#include "server/image.h"
#include "server/store/staged_part.h"

namespace sluice {

// Parts of variables that span servers. A writer stages parts under a fresh upload id, and then
// commits that id on the subject's home server. Parts never change, so whoever reads the parts of
// one upload sees one version. An upload that is superseded but must be kept, as EarlierVersions
// explains, leaves memory as soon as it is in this server's newest checkpoint. Thread-safe.
//
// Call the Prepare methods, Commit and Clear through the commit point, with Extent::kNames or more.
// Hold its lock for those that only free what nobody can read.
class Uploads {
 public:
  using Parts = std::map<std::string, PartPtr>;
  using Outcomes = google::protobuf::RepeatedPtrField<v1::Settle::Outcome>;
  using Listed = google::protobuf::RepeatedPtrField<v1::Review::Upload>;

  struct Part {
    // It may have to go to the disk.
    absl::StatusOr<Variable> Value(const PartResources& resources) const;

    // Null once it is only in the checkpoint.
    PartPtr staged;
    uint64_t changed = 0;
    SavedPart saved;
  };

  Uploads(const PartResources& resources, uint64_t instance)
      : resources_(resources), instance_(instance) {}

  absl::StatusOr<Change> PrepareStage(const StageCommand& stage, uint64_t client, bool at_home,
                                      Parts parts);
  // At the home: fails if the upload has been given up, and else Commit may follow.
  absl::Status CheckCommit(uint64_t id) const;
  void Commit(uint64_t id, uint64_t commit);
  // The change frees the uploads that no reader can ask for any more. It sets `changed_a_part` if
  // the news is of a commit that another server made.
  Change PrepareSettle(const SettleCommand& settle, bool& changed_a_part);

  // Neither `staged` nor `saved` is set if there is no such part.
  Part Find(uint64_t upload, const std::string& name) const;
  std::optional<std::vector<std::string>> NamesIn(uint64_t upload) const;
  // Whether reading its parts may take work on deltas, or go to the disk.
  bool IsSlowToRead(uint64_t upload) const;
  // The version that `base` has, if that has led to `upload`. For `upload` itself, the highest.
  std::optional<uint64_t> VersionOfBase(uint64_t upload, uint64_t base) const;
  // Whether a follower at that version holds values that a return to a checkpoint has undone.
  bool MayBeUndone(uint64_t upload, uint64_t version) const;

  // The client has closed, or has been silent for the heartbeat timeout. What it has staged and not
  // committed is given up here if this is its home, and is otherwise left to a Review. Returns
  // whether any upload remains that the client has not settled.
  bool Abandon(uint64_t client);
  // The client is gone for good, so a later Settle may free what it staged.
  void Orphan(uint64_t client);

  // The three rounds of a Review.
  Listed List() const;
  // At the home: that upload will never be committed.
  void GiveUp(uint64_t id);
  void Free(const Listed& judged, const Outcomes& outcomes);
  // 0 if this server does not know that the upload was committed.
  uint64_t CommitOf(uint64_t id) const;

  // A save has taken that snapshot, or a restore of it has ended.
  void BeginSave(const ServerImage& image);
  // `saved` is empty if the save failed.
  void EndSave(std::optional<SavedUploads> saved);
  // All of it but the server's index. With no subject, it lists no uploads.
  v1::SavedUploads Report(const std::string& subject) const;
  // At the home: whether a kill could bring this server back to a time when the subject had an
  // upload.
  bool IsSavedAsSplit(const std::string& subject) const;

  bool empty() const;
  // Counts the saves and restores after which a Review might free something.
  uint64_t reasons_to_review() const;

  std::vector<UploadImage> Export() const;
  absl::StatusOr<Change> PrepareImport(const ServerImage& image);
  void Clear();
  // For a backup: what an image does not have.
  void ExportLive(v1::CopyState& state) const;
  void ImportLive(const v1::CopyState& state);

 private:
  // Only at the home is an upload saved as current.
  enum class Saved : uint8_t { kNot, kAsEarlier, kAsCurrent };

  struct Upload {
    std::string subject;
    uint64_t client = 0;
    uint64_t version = 0;
    // The uploads of the versions before, the newest first.
    std::vector<uint64_t> bases;
    // The instance of the subject's home, and whether that is known to be this server.
    uint64_t home = 0;
    bool at_home = false;
    // 0 until this server hears that the upload was committed.
    uint64_t commit = 0;
    bool superseded = false;
    bool abandoned = false;
    // When its client was found to be gone for good.
    std::optional<Clock::time_point> orphaned;
    // What it was at the last good save, and at the one under way.
    Saved in_last_save = Saved::kNot;
    Saved in_this_save = Saved::kNot;
    std::map<std::string, Part> parts;
    MemoryBudget::Lease description;
  };
  using Map = std::map<uint64_t, Upload>;

  static bool IsUseless(uint64_t id, const Upload& upload, const v1::Settle::Outcome& outcome,
                        Clock::time_point began);
  // Keeps the upload as an earlier version if the outcome asks for that, and returns whether it
  // does.
  static bool KeepAsEarlier(uint64_t id, Upload& upload, const v1::Settle::Outcome& outcome);
  static void LeaveMemoryIfSaved(Upload& upload);

  void Insert(uint64_t id, Upload upload) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Moves it to `freed`, which the caller destroys after the lock.
  void Remove(uint64_t id, Map& freed) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void GiveUpLocked(uint64_t id, Map& freed) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RememberGivenUp(uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<uint64_t> IdsOf(const std::string& subject) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  static Part FindIn(const Map& uploads, uint64_t upload, const std::string& name);
  // `id` and its own bases, for the upload that follows it.
  static std::vector<uint64_t> BasesAfter(uint64_t id, const Map& uploads);
  UploadImage ImageOf(uint64_t id, const Upload& upload) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<PartPtr> ImportPart(const UploadImage& upload, const UploadImage::Part& saved,
                                     const Map& earlier) const;

  const PartResources resources_;
  const uint64_t instance_;

  mutable Mutex mutex_;
  Map uploads_ ABSL_GUARDED_BY(mutex_);
  std::set<std::pair<std::string, uint64_t>> by_subject_ ABSL_GUARDED_BY(mutex_);
  // The last few thousand uploads that must not be committed any more.
  std::deque<uint64_t> given_up_ ABSL_GUARDED_BY(mutex_);
  // Counts the beginnings and ends of saves.
  uint64_t save_events_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t reasons_to_review_ ABSL_GUARDED_BY(mutex_) = 0;
  // By subject: the highest version before any Clear.
  std::map<std::string, uint64_t> undone_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
