#include "server/checkpoint/table_sorter.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

#include "core/hash.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "serde/files/file_io.h"

namespace sluice::checkpoint {
namespace {

// How much of each run a merge holds at a time.
constexpr size_t kRunBatchBytes = 64 * kKiB;

absl::Status AsScratchError(const absl::Status& status) {
  if (status.ok()) return status;
  return FailedPrecondition(
      "the temporary file that sorts tables failed: ", status.message(),
      "; it needs room for the tables in the output's folder, or in $TMPDIR for a pipe");
}

template <typename T>
absl::Status ReadScratch(const File& scratch, uint64_t offset, std::vector<T>& out) {
  return AsScratchError(scratch.ReadAt(offset, std::as_writable_bytes(std::span(out))));
}

}  // namespace

// Walks through one run, and reads it in batches.
class SortedTable::RunReader {
 public:
  // With a `row_bytes` of 0, it reads only the ids.
  RunReader(const File& scratch, const Run& run, size_t row_bytes)
      : scratch_(scratch), run_(run), row_bytes_(row_bytes) {}

  bool has_next() const { return next_ < run_.rows; }

  // Moves to the next row, which at first is row 0. Requires has_next().
  absl::Status Advance() {
    if (++in_batch_ >= ids_.size()) RETURN_IF_ERROR(ReadBatch());
    ++next_;
    return absl::OkStatus();
  }

  int64_t id() const { return ids_[in_batch_]; }
  std::span<const std::byte> values() const {
    return {&values_[in_batch_ * row_bytes_], row_bytes_};
  }

 private:
  absl::Status ReadBatch() {
    const size_t rows =
        std::clamp<size_t>(kRunBatchBytes / (sizeof(int64_t) + row_bytes_), 1, run_.rows - next_);
    ids_.resize(rows);
    values_.resize(rows * row_bytes_);
    in_batch_ = 0;
    RETURN_IF_ERROR(ReadScratch(scratch_, run_.offset + next_ * sizeof(int64_t), ids_));
    const uint64_t first_value = run_.offset + run_.rows * sizeof(int64_t);
    return ReadScratch(scratch_, first_value + next_ * row_bytes_, values_);
  }

  const File& scratch_;
  const Run run_;
  const size_t row_bytes_;
  size_t next_ = 0;
  size_t in_batch_ = 0;
  std::vector<int64_t> ids_;
  std::vector<std::byte> values_;
};

absl::Status SortedTable::Merge(bool values, const ByteSink& sink) const {
  // The id at which a reader stands, and that reader's index.
  using Head = std::pair<int64_t, size_t>;
  std::priority_queue<Head, std::vector<Head>, std::greater<>> heads;
  std::vector<RunReader> readers;
  readers.reserve(runs_.size());
  for (const Run& run : runs_) {
    RunReader& reader = readers.emplace_back(*scratch_, run, values ? width_ * sizeof(float) : 0);
    RETURN_IF_ERROR(reader.Advance());
    heads.emplace(reader.id(), readers.size() - 1);
  }
  while (!heads.empty()) {
    const Head head = heads.top();
    heads.pop();
    RunReader& reader = readers[head.second];
    RETURN_IF_ERROR(sink(values ? reader.values() : std::as_bytes(std::span(&head.first, 1))));
    if (!reader.has_next()) continue;
    RETURN_IF_ERROR(reader.Advance());
    heads.emplace(reader.id(), head.second);
  }
  return absl::OkStatus();
}

void TableSorter::AddTable(const std::string& name, const TableOptions& options) {
  SortedTable& table = tables_[name];
  table.width_ = options.width;
  table.height_ = options.height;
}

absl::Status TableSorter::AddShard(const std::string& name, const ShardImage& shard) {
  const auto saved_ids = shard.ids.span<const int64_t>();
  if (saved_ids.empty()) return absl::OkStatus();
  const int number = ShardOf(saved_ids[0]);
  std::vector<std::pair<int64_t, const float*>> rows;
  rows.reserve(saved_ids.size());
  const float* row = shard.rows.span<const float>().data();
  const int64_t stride = RowWidth(shard.rows.dims());
  for (const int64_t id : saved_ids) {
    if (ShardOf(id) != number) return DataLoss("id ", id, " is not in shard ", number);
    rows.emplace_back(id, std::exchange(row, row + stride));
  }
  std::sort(rows.begin(), rows.end(),
            [](const auto& a, const auto& b) { return a.first < b.first; });

  SortedTable& table = tables_.at(name);
  std::vector<int64_t> ids(rows.size());
  std::vector<float> values(rows.size() * table.width_);
  for (size_t i = 0; i < rows.size(); ++i) {
    ids[i] = rows[i].first;
    std::copy_n(rows[i].second, table.width_, &values[i * table.width_]);
  }
  RETURN_IF_ERROR(CheckDistinct(table, ids));
  const SortedTable::Run run{number, scratch_size_, ids.size()};
  RETURN_IF_ERROR(AsScratchError(Spill(std::as_bytes(std::span(ids)))));
  RETURN_IF_ERROR(AsScratchError(Spill(std::as_bytes(std::span(values)))));
  table.runs_.push_back(run);
  table.rows_ += std::ssize(ids);
  table.scratch_ = scratch_;
  return absl::OkStatus();
}

absl::Status TableSorter::CheckDistinct(const SortedTable& table, const std::vector<int64_t>& ids) {
  const auto repeated = [](int64_t id) { return DataLoss("id ", id, " is saved twice"); };
  if (const auto twice = std::adjacent_find(ids.begin(), ids.end()); twice != ids.end()) {
    return repeated(*twice);
  }
  // Two files hold the same shard only if clients disagreed about the list of servers.
  const int shard = ShardOf(ids[0]);
  for (const SortedTable::Run& run : table.runs_) {
    if (run.shard != shard) continue;
    std::vector<int64_t> earlier(run.rows);
    RETURN_IF_ERROR(ReadScratch(*table.scratch_, run.offset, earlier));
    for (const int64_t id : earlier) {
      if (std::binary_search(ids.begin(), ids.end(), id)) return repeated(id);
    }
  }
  return absl::OkStatus();
}

absl::Status TableSorter::Spill(std::span<const std::byte> bytes) {
  if (scratch_ == nullptr) {
    ASSIGN_OR_RETURN(File opened, files::OpenScratchFile(output_));
    scratch_ = std::make_shared<const File>(std::move(opened));
  }
  scratch_size_ += bytes.size();
  return scratch_->Append(bytes);
}

}  // namespace sluice::checkpoint
