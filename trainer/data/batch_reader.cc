#include "trainer/data/batch_reader.h"

#include <algorithm>
#include <numeric>

#include "core/status.h"
#include "trainer/data/dataset_state.h"
#include "trainer/data/row_format.h"

// An epoch's order comes from two shuffles. The blocks of rows are shuffled and dealt into windows
// of equal size, so that each window draws on all of every file. Then the rows of a window are
// shuffled in memory. Every rank reads every window, but parses only its own rows.
namespace sluice::data {
namespace {

constexpr uint64_t kMaxWindowBytes = 64 << 20;

// This stands in for std::shuffle, which gives a different order with each standard library.
template <typename T>
void ShuffleBySeed(std::vector<T>& items, uint64_t seed) {
  for (size_t left = items.size(); left > 1; --left) {
    std::swap(items[left - 1], items[Mix(Mix(seed) + left) % left]);
  }
}

int64_t CountWindows(const DatasetState& data, int64_t window_rows) {
  const uint64_t row_bytes = data.bytes() / data.index.rows() + 1;
  while (window_rows > 1 && window_rows > kMaxWindowBytes / row_bytes) window_rows /= 2;
  const int64_t window_blocks = std::max<int64_t>(window_rows / data.index.block_rows(), 1);
  return (static_cast<int64_t>(data.index.offsets().size()) - 1) / window_blocks + 1;
}

absl::StatusOr<Batch> ToBatch(Features features, const Schema& schema, int64_t id_space) {
  Batch batch;
  batch.rows = static_cast<int64_t>(features.labels.size());
  if (id_space > 0) {
    for (int64_t& id : features.ids) id %= id_space;
  }
  const int64_t slots = schema.slots();
  LoD lod(2);
  for (int64_t row = 0; row <= batch.rows; ++row) lod[0].push_back(row * slots);
  lod[1] = std::move(features.sequence_ends);
  batch.ids = LoDTensor::FromVector(std::move(features.ids));
  RETURN_IF_ERROR(batch.ids.SetLoD(std::move(lod)));
  ASSIGN_OR_RETURN(
      batch.dense,
      LoDTensor::FromVector(std::move(features.dense)).Reshape({batch.rows, schema.dense_width()}));
  ASSIGN_OR_RETURN(batch.labels,
                   LoDTensor::FromVector(std::move(features.labels)).Reshape({batch.rows, 1}));
  return batch;
}

}  // namespace

struct BatchReader::State {
  struct Extent {
    size_t offset;
    uint32_t size;
    uint32_t file;
  };

  int64_t FirstBlockOf(int64_t number) const {
    return number * static_cast<int64_t>(blocks.size()) / windows;
  }
  uint64_t EpochSeed() const { return Mix(Mix(options.seed) + *epoch); }
  absl::Status Changed(size_t file) const {
    return DataLoss(data->files[file].text.name(), ": changed while in use");
  }

  void StartEpoch(int64_t number) {
    epoch = number;
    window = -1;
    blocks.resize(data->index.offsets().size());
    std::iota(blocks.begin(), blocks.end(), 0);
    if (options.shuffle) ShuffleBySeed(blocks, EpochSeed());
    window_starts = {0};
    for (int64_t i = 0; i < windows; ++i) {
      const auto first = blocks.begin() + FirstBlockOf(i);
      const auto last = blocks.begin() + FirstBlockOf(i + 1);
      // Disks prefer ascending reads.
      std::sort(first, last);
      window_starts.push_back(window_starts.back() + (last - first - 1) * data->index.block_rows() +
                              data->index.RowsIn(last[-1]));
    }
  }

  // Appends the rows of one file that lie between two offsets of the index.
  absl::Status AppendRows(uint32_t number, uint64_t begin, uint64_t end) {
    const SourceFile& file = data->files[number];
    const uint64_t from = std::max(begin, file.base + file.layout.start.offset) - file.base;
    RecordReader reader(file.text, file.layout.delimiter, {from},
                        std::min(end - file.base, file.text.end()));
    for (Record record;;) {
      const absl::StatusOr<bool> found = reader.Next(record);
      if (!found.ok()) return absl::IsDataLoss(found.status()) ? found.status() : Changed(number);
      if (!*found) return absl::OkStatus();
      rows.push_back({text.size(), static_cast<uint32_t>(record.text.size()), number});
      text += record.text;
    }
  }

  // A block may begin in one file and end in another.
  absl::Status AppendBlock(uint32_t block) {
    const std::vector<uint64_t>& offsets = data->index.offsets();
    const std::vector<SourceFile>& files = data->files;
    const uint64_t begin = offsets[block];
    const uint64_t end = block + 1 < offsets.size() ? offsets[block + 1] : data->bytes();
    const auto after = std::partition_point(
        files.begin(), files.end(), [&](const SourceFile& file) { return file.base <= begin; });
    const auto first = static_cast<uint32_t>(after - files.begin() - 1);
    const size_t expected = rows.size() + data->index.RowsIn(block);
    for (uint32_t file = first; file < files.size() && files[file].base < end; ++file) {
      RETURN_IF_ERROR(AppendRows(file, begin, end));
    }
    return rows.size() == expected ? absl::OkStatus() : Changed(first);
  }

  absl::Status LoadWindow(int64_t number) {
    window = -1;
    text.clear();
    rows.clear();
    for (int64_t i = FirstBlockOf(number); i < FirstBlockOf(number + 1); ++i) {
      RETURN_IF_ERROR(AppendBlock(blocks[i]));
    }
    if (options.shuffle) ShuffleBySeed(rows, EpochSeed() + number + 1);
    window = number;
    return absl::OkStatus();
  }

  // Appends the row at `place` in the epoch's order.
  absl::Status Encode(int64_t place, Features& out) {
    if (window < 0 || place < window_starts[window] || place >= window_starts[window + 1]) {
      const auto after = std::upper_bound(window_starts.begin(), window_starts.end(), place);
      RETURN_IF_ERROR(LoadWindow(after - window_starts.begin() - 1));
    }
    const Extent row = rows[place - window_starts[window]];
    const bool encoded = encoders[row.file]->Encode({text.data() + row.offset, row.size}, out).ok();
    return encoded ? absl::OkStatus() : Changed(row.file);
  }

  std::shared_ptr<const DatasetState> data;
  BatchOptions options;
  int64_t windows = 0;
  // One for each file.
  std::vector<std::unique_ptr<RowEncoder>> encoders;

  std::optional<int64_t> epoch;
  // The epoch's blocks, window by window, and the place of each window's first row.
  std::vector<uint32_t> blocks;
  std::vector<int64_t> window_starts;

  // The window in memory, or -1, with its rows in shuffled order.
  int64_t window = -1;
  std::string text;
  std::vector<Extent> rows;
};

absl::StatusOr<BatchReader> BatchReader::Create(Dataset dataset, BatchOptions options) {
  if (options.batch < 1 || options.batch > INT32_MAX) {
    return InvalidArgument("the batch size ", options.batch, " is not from 1 to ", INT32_MAX);
  }
  if (options.rank < 0 || options.rank >= options.world) {
    return InvalidArgument("rank ", options.rank, " is outside a world of ", options.world);
  }
  auto state = std::make_unique<State>();
  state->data = std::move(dataset.state_);
  state->options = options;
  state->windows = CountWindows(*state->data, options.window_rows);
  for (const SourceFile& file : state->data->files) {
    state->encoders.push_back(MakeEncoder(state->data->schema, file.layout));
  }
  return BatchReader(std::move(state));
}

BatchReader::BatchReader(std::unique_ptr<State> state) : state_(std::move(state)) {}
BatchReader::BatchReader(BatchReader&&) noexcept = default;
BatchReader& BatchReader::operator=(BatchReader&&) noexcept = default;
BatchReader::~BatchReader() = default;

int64_t BatchReader::steps_per_epoch() const {
  return (state_->data->index.rows() - 1) / (state_->options.batch * state_->options.world) + 1;
}

absl::StatusOr<Batch> BatchReader::Read(int64_t epoch, int64_t step) {
  if (step < 0 || step >= steps_per_epoch()) {
    return OutOfRange("step ", step, " is outside an epoch of ", steps_per_epoch(), " steps");
  }
  if (state_->epoch != epoch) state_->StartEpoch(epoch);
  const BatchOptions& options = state_->options;
  const int64_t step_begin = step * options.batch * options.world;
  const int64_t step_end =
      std::min(step_begin + options.batch * options.world, state_->data->index.rows());
  const int64_t begin = step_begin + options.rank * options.batch;
  Features features;
  for (int64_t place = begin; place < std::min(begin + options.batch, step_end); ++place) {
    RETURN_IF_ERROR(state_->Encode(place, features));
  }
  ASSIGN_OR_RETURN(Batch batch,
                   ToBatch(std::move(features), state_->data->schema, options.id_space));
  batch.global_rows = step_end - step_begin;
  return batch;
}

}  // namespace sluice::data
