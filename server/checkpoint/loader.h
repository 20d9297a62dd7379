#pragma once

#include <vector>

#include "cluster/shard_map.h"
#include "params/table_shard.h"
#include "server/checkpoint/file_format.h"
#include "server/image.h"
#include "server/server_index.h"

namespace sluice::checkpoint {

// Receives a checkpoint's tables, one shard at a time.
class TableSink {
 public:
  virtual ~TableSink() = default;

  // Comes before the shards of that table.
  virtual void AddTable(const std::string& name, const TableOptions& options) = 0;
  // The shard's tensors fit the table's options. DATA_LOSS means that its file is damaged.
  virtual absl::Status AddShard(const std::string& name, const ShardImage& shard) = 0;
};

// The files of a checkpoint, and the server whose share is to be taken from them. Not thread-safe.
struct LoadSource {
  // `readers` is either the one file that `target` wrote, which is taken as it is, or those of all
  // the servers that wrote the checkpoint, in order.
  LoadSource(const std::vector<FileReader>& readers, ServerIndex target, MemoryBudget memory);

  // Whether this server answers for `name`, given that it is in one of the files.
  bool IsHome(const std::string& name) const {
    return !resharding || map.HomeOf(name) == server.index;
  }
  // Notes that what follows reads this file, so that it is the one to blame for damage.
  const FileReader& Use(size_t file) { return files[last_used = file]; }

  const std::vector<FileReader>& files;
  const ServerIndex server;
  const MemoryBudget budget;
  // The number of servers has changed, so shards and parts move from `old_map` to `map`.
  const bool resharding;
  const ShardMap old_map;
  const ShardMap map;
  size_t last_used = 0;
  // If set, only weights are loaded: tables go here and not into the image, and dense parameters
  // get plain SGD in place of their optimizer. What is left out is still checked for damage.
  TableSink* table_sink = nullptr;
};

// Builds the server's state. Damage is DATA_LOSS, and is in the file `source.last_used`.
absl::StatusOr<ServerImage> LoadImage(LoadSource& source);

// Keeps the file open, so that its uploads can be read later.
absl::StatusOr<SavedUploads> IndexUploads(const std::string& path);

// The two halves of LoadImage, each of which adds to `image`.
absl::Status LoadParameters(LoadSource& source, ServerImage& image);
absl::Status LoadStore(LoadSource& source, ServerImage& image);

}  // namespace sluice::checkpoint
