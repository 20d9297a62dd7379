#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/server_index.h"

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

// How the names of a server's lock and notes begin, such as ".server3.".
std::string HiddenPrefix(int server_index);

}  // namespace sluice::checkpoint
