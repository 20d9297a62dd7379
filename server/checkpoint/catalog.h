#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/server_index.h"

// Which of a folder's files make a checkpoint, by their names alone.
namespace sluice::checkpoint {

// "run3-step412-server0of2.ckpt" is one server's file of a synchronous job's checkpoint, which
// counts once all its files exist. "run3-save17-server0of2.ckpt" stands alone, as that server's
// 17th save.
struct FileName {
  // Accepts only what ToString gives, so a name that a client sends cannot lead to another path.
  static std::optional<FileName> Parse(const std::string& text);
  std::string ToString() const;

  bool operator==(const FileName&) const = default;
  // Whether both are saves of one step in one run of a synchronous job.
  bool IsSameStep(const FileName& other) const {
    return synchronous && other.synchronous && run == other.run && number == other.number &&
           server.count == other.server.count;
  }

  uint64_t run = 0;
  bool synchronous = false;
  // The step, or the save.
  uint64_t number = 0;
  // A step that is saved once more gets new files: "run3-step412-again1-server...".
  uint64_t again = 0;
  ServerIndex server;
};

using FileNames = std::vector<FileName>;

class Catalog {
 public:
  explicit Catalog(FileNames files);

  Catalog Without(const FileNames& unusable) const;

  // The newest checkpoint: a file from each server that wrote it, in their order, or only the
  // server's own if the files stand alone and the number of servers is the same. Empty if there is
  // none. Fails if a file that `server` would need is missing.
  absl::StatusOr<FileNames> Newest(ServerIndex server) const;

  // A file that each incomplete checkpoint newer than that one lacks.
  FileNames MissingFromNewer() const;
  // A file that the newest save lacks, if none is complete.
  std::optional<FileName> MissingFromAll() const;
  bool empty() const { return files_.empty(); }
  bool HasComplete() const { return !empty() && !MissingFromAll(); }
  // Any file of the last save of the step of `like`.
  std::optional<FileName> NewestOfStep(const FileName& like) const;
  // How many servers wrote the newest checkpoint; 0 if there is none.
  int NewestServerCount() const;
  uint64_t LastRun() const { return files_.empty() ? 0 : files_[0].run; }
  bool Has(const FileName& file) const;
  // The name for the next file of `server` that stands alone.
  FileName NextSave(ServerIndex server) const;

  // What is older than the newest `keep` checkpoints, or can no longer become one.
  FileNames Obsolete(int keep) const;

 private:
  // The files of one step, or all of one run that stand alone: by server, the newest first.
  struct Group {
    const FileName& any() const;
    uint64_t step() const { return any().synchronous ? any().number : 0; }
    // Complete checkpoints.
    size_t depth() const;
    // Requires a depth of 0.
    FileName Missing() const;

    std::vector<FileNames> by_server;
  };

  // Both have the newest first.
  FileNames files_;
  std::vector<Group> groups_;
};

}  // namespace sluice::checkpoint
