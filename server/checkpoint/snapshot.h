#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/file.h"
#include "server/image.h"
#include "server/server_index.h"

namespace sluice::checkpoint {

// A server's state at one moment. It copies no tensor: while it lives, training moves on to new
// memory. Not thread-safe.
class Snapshot {
 public:
  // Requires that no step is applying.
  explicit Snapshot(ServerImage image);

  uint64_t step() const { return image_.job.step; }
  // The most that training can copy because of the snapshot.
  uint64_t ParameterBytes() const;
  // What one trainer's dense gradients take at most.
  uint64_t DenseValueBytes() const;

  // Writes the server's file, and returns its size. Lets go of each parameter as soon as it is
  // written.
  absl::StatusOr<uint64_t> Write(ServerIndex server, const File& file) &&;

 private:
  ServerImage image_;
  // For each of the image's parameters, one of the two is set.
  std::vector<DenseSnapshot> dense_;
  std::vector<std::unique_ptr<TableSnapshot>> tables_;
};

}  // namespace sluice::checkpoint
