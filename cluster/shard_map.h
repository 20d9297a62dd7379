#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/hash.h"
#include "core/tensor/box.h"
#include "sluice/variable.h"

namespace sluice {

// As ClientOptions::split_bytes, unless that is set.
inline constexpr size_t kDefaultSplitBytes = 4 * kMiB;

// Says which of a job's servers holds what. Clients route by it, and a restoring server picks its
// share of a checkpoint by it. A server is known by its position in the job's list. Immutable.
//
// Checkpoints and released clients rely on the answers of epoch 0, so those never change.
class ShardMap {
 public:
  // The map of epoch 0. Requires 1 to kShards servers.
  explicit ShardMap(int servers);

  uint64_t epoch() const { return epoch_; }
  int servers() const { return servers_; }

  // A table's rows fall into shards by ShardOf(id).
  int ServerOfShard(int shard) const { return server_of_shard_[shard]; }
  int ServerOfId(int64_t id) const { return ServerOfShard(ShardOf(id)); }

  // The server that answers for `path`. Only the leaf counts, so that a lookup finds a parent
  // scope's variable on the same server.
  int HomeOf(std::string_view path) const;
  // The same for what an upload replaces: a variable's path, or a published scope's path and a
  // slash.
  int HomeOfSubject(std::string_view subject) const {
    return HomeOf(subject.substr(0, subject.size() - subject.ends_with('/')));
  }

  // A variable that is split has this many parts, each a range of its rows.
  uint32_t PartsFor(int64_t rows) const { return std::clamp<int64_t>(rows, 1, servers_); }
  // Part 0 is at the variable's home, and no server has two parts.
  int ServerOfPart(std::string_view path, uint32_t part) const;
  // Which of the variable's `parts` that server holds, if any.
  std::optional<uint32_t> PartOn(int server, std::string_view path, uint32_t parts) const;

 private:
  uint64_t epoch_ = 0;
  int servers_;
  std::array<uint8_t, kShards> server_of_shard_;
};

// The first row of `part` when `rows` are cut into `parts`. Part `parts` begins at `rows`.
inline int64_t FirstRowOfPart(int64_t rows, int64_t parts, int64_t part) {
  return rows / parts * part + std::min(part, rows % parts);
}

// Those rows of `tensor`, sharing its memory.
LoDTensor PartOfTensor(const LoDTensor& tensor, int64_t parts, int64_t part);

// What one part of a tensor has of a box.
struct BoxInPart {
  uint32_t part;
  Dims dims_of_part;
  // Its offsets count from the part's first row.
  Box box;
};

// In the order of the rows, and without the parts that have no element of `box`.
std::vector<BoxInPart> CutBoxByParts(const Box& box, const Dims& whole, uint32_t parts);

// Those of a table's rows that `server` holds, in order. Requires host memory, which the result
// shares if they are all.
absl::StatusOr<SelectedRows> RowsOnServer(const ShardMap& map, int server,
                                          const SelectedRows& rows);

}  // namespace sluice
