#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/file.h"
#include "serde/files/safetensors_writer.h"
#include "server/checkpoint/loader.h"

// Puts the rows of saved tables in the order of their ids, without holding a table in memory. Each
// shard is sorted on its own and appended to a scratch file as a run: its ids, then its values
// without optimizer state. Reading a table merges its runs.
namespace sluice::checkpoint {

// A table's runs. It keeps the scratch file open. Thread-safe.
class SortedTable {
 public:
  int64_t rows() const { return rows_; }
  int64_t width() const { return width_; }
  int64_t height() const { return height_; }

  // Passes the int64 ids to `sink`, in ascending order.
  absl::Status ReadIds(const ByteSink& sink) const { return Merge(/*values=*/false, sink); }
  // Passes the float32 rows to `sink`, in the same order.
  absl::Status ReadValues(const ByteSink& sink) const { return Merge(/*values=*/true, sink); }

 private:
  friend class TableSorter;
  class RunReader;

  struct Run {
    int shard;
    uint64_t offset;
    size_t rows;
  };

  absl::Status Merge(bool values, const ByteSink& sink) const;

  int64_t rows_ = 0;
  int64_t width_ = 0;
  int64_t height_ = 0;
  std::vector<Run> runs_;
  // Null if there are no runs.
  std::shared_ptr<const File> scratch_;
};

// Makes a SortedTable of each table that it is given. A failure of the scratch file is
// FAILED_PRECONDITION, so that no checkpoint is blamed for it. Not thread-safe.
class TableSorter : public TableSink {
 public:
  // The first shard opens a scratch file, as files::OpenScratchFile does for `output`.
  explicit TableSorter(std::string output) : output_(std::move(output)) {}

  absl::Status AddShard(const std::string& name, const ShardImage& shard) override;
  void AddTable(const std::string& name, const TableOptions& options) override;

  // By name.
  const std::map<std::string, SortedTable>& tables() const { return tables_; }

 private:
  // Refuses `ids`, which are sorted, if one is repeated or is already in `table`.
  static absl::Status CheckDistinct(const SortedTable& table, const std::vector<int64_t>& ids);
  absl::Status Spill(std::span<const std::byte> bytes);

  const std::string output_;
  std::shared_ptr<const File> scratch_;
  uint64_t scratch_size_ = 0;
  std::map<std::string, SortedTable> tables_;
};

}  // namespace sluice::checkpoint
