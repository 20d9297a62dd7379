#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/server_index.h"

// Which of a folder's files make a checkpoint, by their names alone.
namespace sluice::checkpoint {

// "run3-step412-server0of2.ckpt" is part of a synchronous job's checkpoint, which counts once all
// its parts exist. "run3-save17-server0of2.ckpt" stands alone, as that server's 17th save.
struct PartName {
  // Nothing else that it accepts can name a path.
  static std::optional<PartName> Parse(const std::string& text);
  std::string ToString() const;

  bool operator==(const PartName&) const = default;

  uint64_t run = 0;
  bool in_step = false;
  // The step, or the save.
  uint64_t number = 0;
  // A step that is saved once more, on request, gets new files: "run3-step412-again1-server...".
  uint64_t again = 0;
  ServerIndex seat;
};

using PartNames = std::vector<PartName>;

class Catalog {
 public:
  explicit Catalog(PartNames parts);

  Catalog Without(const PartNames& unusable) const;

  // The newest checkpoint: a part from each server that wrote it, in their order, or only the
  // server's own if the parts stand alone and the number of servers is the same. Empty if there is
  // none. Fails if a part that `seat` would need is missing.
  absl::StatusOr<PartNames> Newest(ServerIndex seat) const;

  // A file that each incomplete checkpoint newer than that one lacks.
  PartNames MissingFromNewer() const;
  // How many servers wrote the newest checkpoint; 0 if there is none.
  int NewestServerCount() const;
  uint64_t LastRun() const { return parts_.empty() ? 0 : parts_[0].run; }
  bool Has(const PartName& part) const;
  // The name for the next part of `seat` that stands alone.
  PartName NextSave(ServerIndex seat) const;

  // What is older than the newest `keep` checkpoints, or can no longer become one.
  PartNames Obsolete(int keep) const;

 private:
  // The parts of one step, or all of one run that stand alone: by server, the newest first.
  struct Group {
    const PartName& any() const;
    uint64_t step() const { return any().in_step ? any().number : 0; }
    // Complete checkpoints.
    size_t depth() const;

    std::vector<PartNames> by_server;
  };

  // Both have the newest first.
  PartNames parts_;
  std::vector<Group> groups_;
};

}  // namespace sluice::checkpoint
