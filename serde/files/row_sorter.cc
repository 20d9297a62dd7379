#include "serde/files/row_sorter.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "serde/files/file_io.h"

namespace sluice {
namespace {

// How much of each run a merge holds at a time.
constexpr size_t kRunBatchBytes = 32 * kKiB;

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

// Finds the run whose next id is the lowest. Unlike a heap it takes no branch that depends on the
// ids, which a processor would guess wrong half of the time.
class Tournament {
 public:
  explicit Tournament(size_t runs) : runs_(runs), keys_(2 * runs, kRetired) {}

  void Set(size_t run, int64_t id) { Play(run, static_cast<Key>(id) * kRuns + run); }
  void Retire(size_t run) { Play(run, kRetired); }
  // Requires a run that is not retired.
  size_t winner() const { return static_cast<size_t>(keys_[1] & (kRuns - 1)); }

 private:
  // An id, followed by the number of its run.
  using Key = __int128_t;
  static constexpr Key kRuns = Key{1} << 32;
  static constexpr Key kRetired = kRuns << 64;

  void Play(size_t run, Key key) {
    size_t node = runs_ + run;
    for (keys_[node] = key; node > 1; node /= 2) {
      const Key other = keys_[node ^ 1];
      key += (other - key) & ((other - key) >> 127);
      keys_[node / 2] = key;
    }
  }

  const size_t runs_;
  // A binary tree whose root is element 1. Each node has the lower key of its two children.
  std::vector<Key> keys_;
};

}  // namespace

// Walks through one run, and reads it in batches.
class SortedRows::RunReader {
 public:
  // With a `row_bytes` of 0, it reads only the ids.
  RunReader(const File& scratch, const Run& run, size_t row_bytes)
      : scratch_(scratch), run_(run), row_bytes_(row_bytes) {}

  bool has_next() const { return next_ < run_.rows; }

  // Moves to the next row, which at first is row 0. Requires has_next().
  absl::Status Advance() {
    if (++in_batch_ >= ids_.size()) RETURN_IF_ERROR(ReadBatch());
    ++next_;
    // A merge reads from more places than the processor follows by itself.
    if (const size_t ahead = in_batch_ + 2; ahead < ids_.size()) {
      __builtin_prefetch(&ids_[std::min(ahead + 8, ids_.size() - 1)]);
      __builtin_prefetch(values_.data() + ahead * row_bytes_);
    }
    return absl::OkStatus();
  }

  int64_t id() const { return ids_[in_batch_]; }
  std::span<const std::byte> values() const {
    return std::span(values_).subspan(in_batch_ * row_bytes_, row_bytes_);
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

absl::Status SortedRows::ReadIds(const ByteSink& sink) const {
  return Merge(/*values=*/false, [&](int64_t id, std::span<const std::byte>) {
    return sink(std::as_bytes(std::span(&id, 1)));
  });
}

absl::Status SortedRows::ReadValues(const ByteSink& sink) const {
  return ReadRows([&](int64_t, std::span<const std::byte> values) { return sink(values); });
}

absl::Status SortedRows::Merge(bool values, RowSink sink) const {
  if (runs_.empty()) return absl::OkStatus();
  Tournament heads(runs_.size());
  std::vector<RunReader> readers;
  readers.reserve(runs_.size());
  for (const Run& run : runs_) {
    RunReader& reader = readers.emplace_back(*scratch_, run, values ? width_ * sizeof(float) : 0);
    RETURN_IF_ERROR(reader.Advance());
    heads.Set(readers.size() - 1, reader.id());
  }
  for (int64_t row = 0; row < rows_; ++row) {
    const size_t run = heads.winner();
    RunReader& reader = readers[run];
    RETURN_IF_ERROR(sink(reader.id(), reader.values()));
    if (reader.has_next()) {
      RETURN_IF_ERROR(reader.Advance());
      heads.Set(run, reader.id());
    } else {
      heads.Retire(run);
    }
  }
  return absl::OkStatus();
}

void RowSorter::Begin(int64_t width, int64_t height) {
  table_ = SortedRows();
  table_.width_ = width;
  table_.height_ = height;
  order_.clear();
  values_.clear();
}

absl::Status RowSorter::Add(std::span<const int64_t> ids, const float* values, int64_t stride) {
  const size_t row_bytes = sizeof(order_[0]) + table_.width_ * sizeof(float);
  const size_t rows_of_run = std::max<size_t>(1, run_bytes_ / row_bytes);
  order_.reserve(rows_of_run);
  values_.reserve(rows_of_run * table_.width_);
  for (const int64_t id : ids) {
    order_.emplace_back(id, order_.size());
    values_.insert(values_.end(), values, values + table_.width_);
    values += stride;
    if (order_.size() == rows_of_run) RETURN_IF_ERROR(SpillRun());
  }
  return absl::OkStatus();
}

absl::Status RowSorter::SpillRun() {
  if (order_.empty()) return absl::OkStatus();
  std::ranges::sort(order_, {}, &std::pair<int64_t, size_t>::first);
  table_.runs_.push_back({scratch_size_, order_.size()});
  table_.rows_ += std::ssize(order_);
  for (const auto& [id, row] : order_) RETURN_IF_ERROR(Spill(std::as_bytes(std::span(&id, 1))));
  const size_t width = table_.width_;
  for (const auto& [id, row] : order_) {
    RETURN_IF_ERROR(Spill(std::as_bytes(std::span(values_).subspan(row * width, width))));
  }
  order_.clear();
  values_.clear();
  return absl::OkStatus();
}

absl::StatusOr<SortedRows> RowSorter::Finish() {
  RETURN_IF_ERROR(SpillRun());
  if (table_.runs_.empty()) return table_;
  RETURN_IF_ERROR(AsScratchError(writer_->Flush()));
  table_.scratch_ = scratch_;

  std::optional<int64_t> last;
  RETURN_IF_ERROR(table_.Merge(/*values=*/false, [&](int64_t id, std::span<const std::byte>) {
    return std::exchange(last, id) == id ? DataLoss("id ", id, " is there twice")
                                         : absl::OkStatus();
  }));
  return table_;
}

absl::Status RowSorter::Spill(std::span<const std::byte> bytes) {
  if (scratch_ == nullptr) {
    absl::StatusOr<File> opened = files::OpenScratchFile(output_);
    RETURN_IF_ERROR(AsScratchError(opened.status()));
    scratch_ = std::make_shared<const File>(*std::move(opened));
    writer_ = std::make_unique<BufferedWriter>(*scratch_);
  }
  scratch_size_ += bytes.size();
  return AsScratchError(writer_->Append(bytes));
}

}  // namespace sluice
