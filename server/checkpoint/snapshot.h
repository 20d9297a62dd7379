#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "server/checkpoint/file_format.h"
#include "server/image.h"
#include "server/server_index.h"

namespace sluice::checkpoint {

// A server's state at one moment. It copies no tensor: while it lives, training moves on to new
// memory. Not thread-safe.
class Snapshot {
 public:
  // The bytes of the tables that are worth saving as changes since the snapshot before.
  struct Increment {
    uint64_t all_rows = 0;
    uint64_t changes = 0;
  };

  // Only the snapshots of checkpoints know what has changed from one to the next.
  enum class Purpose { kCheckpoint, kCopy };

  // Requires that no step is applying.
  explicit Snapshot(ServerImage image, Purpose purpose = Purpose::kCheckpoint);

  uint64_t step() const { return image_.job.step; }
  // The most that training can copy because of the snapshot.
  uint64_t ParameterBytes() const;
  // What one trainer's dense gradients take at most.
  uint64_t DenseValueBytes() const;
  // The stored values and parts that it keeps in memory.
  uint64_t StoredBytes() const;

  Increment MeasureIncrement() const;

  // Writes the server's file. If the preamble has bases, the first must be the file of the snapshot
  // before. Lets go of each parameter as soon as it is written.
  absl::StatusOr<WrittenFile> Write(ServerIndex server, const v1::Preamble& preamble,
                                    BufferedWriter out) &&;

 private:
  ServerImage image_;
  // For each of the image's parameters: its declaration, and one of the other two.
  std::vector<sluice::v1::Declare> declarations_;
  std::vector<DenseSnapshot> dense_;
  std::vector<std::unique_ptr<TableSnapshot>> tables_;
};

}  // namespace sluice::checkpoint
