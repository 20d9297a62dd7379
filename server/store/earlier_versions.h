#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/server_index.h"
#include "server/store/uploads.h"

namespace sluice {

// What the split variables and published scopes of this home server read as if a server loses a
// part of them. Thread-safe.
//
// Servers save at different moments, so one that is killed may come back without the current upload
// of a subject. Each server therefore reports the uploads that it would come back with. For each,
// all keep the newest of those that is still whole, in memory and in their own checkpoints.
// Whichever servers are killed, the one with the oldest checkpoint then has a version that the
// others have too.
class EarlierVersions {
 public:
  // It keeps nothing unless the server takes checkpoints and is one of several.
  EarlierVersions(bool checkpoints, const SettledIndex& index, const Uploads& uploads)
      : checkpoints_(checkpoints), index_(index), uploads_(uploads) {}

  // For a commit that replaces `replaced` by `upload`, which is 0 for a version that needs none.
  // Adds what the servers must keep to `response`. Reports on other subjects are ignored.
  void Replace(const std::string& subject, StoredVersion replaced, MemoryBudget::Lease lease,
               uint64_t upload, const SaveReports& reports, v1::Response& response);
  // Drops the versions that no server needs by these reports, and returns the uploads that remain.
  std::vector<uint64_t> Review(const std::string& subject, uint64_t upload,
                               std::span<const v1::SavedUploads* const> reports);

  // The newest that needs none of the `lost` uploads.
  std::optional<StoredVersion> Find(const std::string& subject,
                                    std::span<const uint64_t> lost) const;
  bool Has(const std::string& subject) const;

  void Export(ServerImage& image) const;
  void Import(const ServerImage& image);
  void Clear();

 private:
  struct Kept {
    StoredVersion version;
    // For its description. A restored one has none.
    MemoryBudget::Lease lease;
  };
  struct History {
    // The newest first.
    std::vector<Kept> versions;
    // The newest from each server.
    std::map<int, v1::SavedUploads> reports;
  };

  bool enabled() const { return checkpoints_ && index_.get().count > 1; }
  void AddReport(History& history, const v1::SavedUploads& report) const;
  // `just_replaced` says that the first version is new here, and so is not kept out of doubt.
  std::vector<uint64_t> Prune(const std::string& subject, uint64_t upload, bool just_replaced)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const bool checkpoints_;
  const SettledIndex& index_;
  const Uploads& uploads_;

  mutable Mutex mutex_;
  std::map<std::string, History> histories_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
