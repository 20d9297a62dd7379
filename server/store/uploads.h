#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/thread/mutex.h"
#include "server/call.h"
#include "server/image.h"

namespace sluice {

// Parts of variables that span servers. A writer stages parts under a fresh upload id, and then
// commits that id on one server. Parts never change, so whoever reads the parts of one upload sees
// one version. Thread-safe.
class Uploads {
 public:
  absl::Status Stage(Call& call);
  // Appends the part to `reply`, or only what changed after version `since`, if that is not 0.
  absl::Status Read(const v1::Fetch::Part& wanted, uint64_t since, Reply& reply) const;
  void Settle(const v1::Settle& settle);
  // That client will commit nothing more.
  void Orphan(uint64_t client);

  std::vector<UploadImage> Export() const;
  void Import(const std::vector<UploadImage>& images);
  void Clear();

 private:
  struct Part {
    Variable value;
    // The published version in which any of it last changed.
    uint64_t changed = 0;
    // The same for each row. Empty if all rows count as changed together.
    std::vector<uint64_t> row_changed;
  };
  using PartPtr = std::shared_ptr<const Part>;

  struct Upload {
    std::string subject;
    uint64_t client = 0;
    uint64_t version = 0;
    // 0 until this server hears that the upload was committed.
    uint64_t commit = 0;
    std::optional<Clock::time_point> orphaned;
    std::map<std::string, PartPtr> parts;
  };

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
