#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/file.h"
#include "serde/files/safetensors_writer.h"

// Puts a table's rows in the order of their ids, without holding it in memory. Batches of rows are
// sorted and appended to a scratch file as runs, each with its ids and then its values. Reading the
// table merges its runs.
namespace sluice {

// A table's runs. It keeps the scratch file open. Thread-safe.
class SortedRows {
 public:
  int64_t rows() const { return rows_; }
  int64_t width() const { return width_; }
  int64_t height() const { return height_; }

  // Passes the int64 ids to `sink`, in ascending order.
  absl::Status ReadIds(const ByteSink& sink) const;
  // Passes the float32 rows to `sink`, in the same order.
  absl::Status ReadValues(const ByteSink& sink) const;
  // Passes both, a row at a time.
  using RowSink = absl::FunctionRef<absl::Status(int64_t id, std::span<const std::byte> values)>;
  absl::Status ReadRows(RowSink sink) const { return Merge(/*values=*/true, sink); }

 private:
  friend class RowSorter;
  class RunReader;

  struct Run {
    uint64_t offset = 0;
    size_t rows = 0;
  };

  absl::Status Merge(bool values, RowSink sink) const;

  int64_t rows_ = 0;
  int64_t width_ = 0;
  int64_t height_ = 0;
  std::vector<Run> runs_;

  // Null if there are no runs.
  std::shared_ptr<const File> scratch_;
};

// Sorts one table after another. A failure of the scratch file is FAILED_PRECONDITION. Not
// thread-safe.
class RowSorter {
 public:
  // The first run opens a scratch file, as files::OpenScratchFile does for `output`.
  explicit RowSorter(std::string output, size_t run_bytes = 16 * kMiB)
      : output_(std::move(output)), run_bytes_(run_bytes) {}

  void Begin(int64_t width, int64_t height);
  // Row i is the first `width` floats from values[i * stride] on.
  absl::Status Add(std::span<const int64_t> ids, const float* values, int64_t stride);
  // An id that was added twice is DATA_LOSS.
  absl::StatusOr<SortedRows> Finish();

 private:
  absl::Status SpillRun();
  absl::Status Spill(std::span<const std::byte> bytes);

  const std::string output_;
  const size_t run_bytes_;
  std::shared_ptr<const File> scratch_;
  std::unique_ptr<BufferedWriter> writer_;
  uint64_t scratch_size_ = 0;
  SortedRows table_;
  // The run that is being gathered: each id with the number of its row in `values_`.
  std::vector<std::pair<int64_t, size_t>> order_;
  std::vector<float> values_;
};

}  // namespace sluice
