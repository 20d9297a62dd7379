#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/thread/mutex.h"
#include "server/call.h"
#include "server/commit_point.h"
#include "server/image.h"

namespace sluice {

// Parts of variables that span servers. A writer stages parts under a fresh upload id, and then
// commits that id on one server. Parts never change, so whoever reads the parts of one upload sees
// one version. Thread-safe.
//
// Call the Prepare methods, Import and Clear through the commit point, with Extent::kNames or more.
class Uploads {
 public:
  struct Part {
    Variable value;
    // The published version in which any of it last changed.
    uint64_t changed = 0;
    // The same for each row. Empty if all rows count as changed together.
    std::vector<uint64_t> row_changed;
  };
  using PartPtr = std::shared_ptr<const Part>;
  using Parts = std::map<std::string, PartPtr>;

  // Takes the command's parts, and finds the rows in which they differ from its base upload.
  Parts CompareWithBase(StageCommand& stage) const;
  absl::StatusOr<Change> PrepareStage(const StageCommand& stage, uint64_t client, Parts parts);
  // The change frees the uploads that no reader can ask for any more.
  Change PrepareSettle(const SettleCommand& settle);

  // Appends the part to `reply`, or only what changed after version `since`, if that is not 0.
  absl::Status Read(const FetchCommand::Part& wanted, uint64_t since, Reply& reply) const;
  // Notes that this client is gone for good, so that a later Settle may free what it staged.
  void Orphan(uint64_t client);

  std::vector<UploadImage> Export() const;
  void Import(const std::vector<UploadImage>& images);
  void Clear();

 private:
  struct Upload {
    std::string subject;
    uint64_t client = 0;
    uint64_t version = 0;
    // 0 until this server hears that the upload was committed.
    uint64_t commit = 0;
    // When its client was found to be gone.
    std::optional<Clock::time_point> orphaned;
    Parts parts;
  };

  static bool IsUseless(uint64_t id, const Upload& upload, const SettleCommand::Outcome& outcome,
                        Clock::time_point began);
  static PartPtr Compare(Variable value, uint64_t version, const PartPtr& before);
  PartPtr Find(uint64_t upload, const std::string& name) const;
  // Whether a follower at that version holds values that a return to a checkpoint has undone.
  bool MayBeUndone(uint64_t upload, uint64_t version) const;

  mutable Mutex mutex_;
  std::map<uint64_t, Upload> uploads_ ABSL_GUARDED_BY(mutex_);
  // By subject: the highest version before any Clear.
  std::map<std::string, uint64_t> undone_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
