#pragma once

#include <vector>

#include "cluster/shard_map.h"
#include "params/table_shard.h"
#include "server/checkpoint/file_format.h"
#include "server/image.h"
#include "server/server_index.h"

namespace sluice::checkpoint {

// Receives a checkpoint's tables, in pieces that each belong to one shard.
class TableSink {
 public:
  virtual ~TableSink() = default;

  // Comes before the shards of that table, and returns whether they are wanted.
  virtual bool BeginTable(const std::string& name, const TableOptions& options) = 0;
  // The shard's tensors fit the table's options. DATA_LOSS means that its file is damaged.
  virtual absl::Status AddShard(const ShardImage& shard) = 0;
  virtual absl::Status EndTable(const std::string& name) = 0;
};

// A server's file, and then its bases.
using FileChain = std::vector<FileReader>;

// The files of a checkpoint, and the server whose share is to be taken from them. Not thread-safe.
struct LoadSource {
  // `readers` is either the one file that `target` wrote, which is taken as it is, or those of all
  // the servers that wrote the checkpoint, in order.
  LoadSource(const std::vector<FileChain>& readers, ServerIndex target, MemoryBudget memory);

  // Whether this server answers for `name`, given that it is in one of the files.
  bool IsHome(const std::string& name) const {
    return !resharding || map.HomeOf(name) == server.index;
  }
  // Notes that what follows reads this file, so that it is the one to blame for damage.
  const FileReader& Use(size_t file, size_t depth = 0) {
    return files[last_used = file][last_depth = depth];
  }

  const std::vector<FileChain>& files;
  const ServerIndex server;
  const MemoryBudget budget;
  // The number of servers has changed, so shards and parts move from `old_map` to `map`.
  const bool resharding;
  const ShardMap old_map;
  const ShardMap map;
  size_t last_used = 0;
  size_t last_depth = 0;
  // Parameters get plain SGD in place of their optimizer. Its state is still checked for damage.
  bool weights_only = false;
  // Only the newest version of what is stored or published is loaded, and none of it as a delta.
  bool newest_only = false;
  // If set, tables go here and not into the image.
  TableSink* table_sink = nullptr;
};

// Builds the server's state. Damage is DATA_LOSS, and is in the file that was used last.
absl::StatusOr<ServerImage> LoadImage(LoadSource& source);
inline absl::StatusOr<ServerImage> LoadWeightsOnly(LoadSource& source) {
  source.weights_only = true;
  return LoadImage(source);
}

// Keeps the file open, so that its uploads can be read later.
absl::StatusOr<SavedUploads> IndexUploads(const std::string& path);

// The parts of LoadImage, each of which adds to `image`.
absl::Status LoadDenseBlocks(LoadSource& source, ServerImage& image);
absl::Status LoadTables(LoadSource& source, ServerImage& image);
absl::Status LoadStore(LoadSource& source, ServerImage& image);

}  // namespace sluice::checkpoint
