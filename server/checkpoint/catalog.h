#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/file_name.h"

namespace sluice::checkpoint {

// What a file's preamble says.
struct Lineage {
  uint64_t job = 0;
  // The newest first.
  FileNames bases;
};
// By the text of a file's name. A file that is not listed builds on no other.
using Lineages = std::map<std::string, Lineage>;

// Which of a folder's files make a checkpoint. A file whose base is missing makes none.
class Catalog {
 public:
  struct Orphan {
    FileName file;
    FileName lost_base;
  };

  explicit Catalog(FileNames files, Lineages lineages = {});

  Catalog Without(const FileNames& unusable) const;

  // The newest checkpoint: a file from each server that wrote it, in their order, or only the
  // server's own if the files stand alone and the number of servers is the same. Empty if there is
  // none. Fails if a file that `server` would need is missing.
  absl::StatusOr<FileNames> Newest(ServerIndex server) const;

  // The job that wrote these files of a synchronous checkpoint, or 0 if they do not say. Fails if
  // they are from two.
  absl::StatusOr<uint64_t> JobOf(const FileNames& files) const;

  // The files that lack a base, and that no complete checkpoint is newer than.
  std::vector<Orphan> NewerOrphans() const;
  // A file that each incomplete checkpoint newer than that one lacks.
  FileNames MissingFromNewer() const;
  // A file that the newest save lacks, if none is complete.
  std::optional<FileName> MissingFromAll() const;
  bool empty() const { return files_.empty(); }
  bool HasComplete() const { return !empty() && !MissingFromAll(); }
  // Any file of the last save of the step of `like`.
  std::optional<FileName> NewestOfStep(const FileName& like) const;
  // The same among the files of the server of `like`.
  std::optional<FileName> NewestOfServer(const FileName& like) const;
  // How many servers wrote the newest checkpoint; 0 if there is none.
  int NewestServerCount() const;
  uint64_t LastRun() const { return files_.empty() ? 0 : files_[0].run; }
  bool Has(const FileName& file) const;
  // The name for the next file of `server` that stands alone.
  FileName NextSave(ServerIndex server) const;

  // What none of the newest `keep` checkpoints needs, and what can no longer become one. A `keep`
  // above 1 also keeps a checkpoint that shares no file with the newest. Each file comes before its
  // bases.
  FileNames Obsolete(int keep) const;

 private:
  // The files of one step, or all of one run that stand alone: by server, the newest first.
  struct Group {
    const FileName& any() const;

    // Complete checkpoints.
    size_t depth() const;
    // Requires a depth of 0.
    FileName Missing() const;

    std::vector<FileNames> by_server;
  };

  const Lineage& LineageOf(const FileName& file) const;
  // The complete checkpoints that have a newer file of that server.
  size_t CountNewer(const FileName& file) const;
  size_t CountToKeep(int keep) const;
  FileNames Kept(size_t keep) const;

  Lineages lineages_;
  // These have the newest first. The groups have all files but the orphans.
  FileNames files_;
  std::vector<Orphan> orphans_;
  std::vector<Group> groups_;
};

}  // namespace sluice::checkpoint
