#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "sluice/tensor.h"
#include "trainer/data/dataset.h"

namespace sluice::data {

struct BatchOptions {
  // Rows for each rank at each step.
  int64_t batch = 128;
  int rank = 0;
  int world = 1;
  // False keeps the files' order, for scoring.
  bool shuffle = true;
  uint64_t seed = 0;
  // Ids fall in [0, id_space). 0 allows any non-negative int64.
  int64_t id_space = 0;
  // About this many rows, from all over the files, are held and shuffled at a time. Fewer if they
  // would pass 64 MiB.
  int64_t window_rows = 65536;
};

// Fresh host tensors, which the caller may keep.
struct Batch {
  // Fewer than BatchOptions::batch, even 0, only at an epoch's last step.
  int64_t rows = 0;
  // The rows of all ranks at this step.
  int64_t global_rows = 0;
  // float32 [rows, dense_width], standardised. A missing number is 0.
  LoDTensor dense;
  // int64 [n], with two levels of LoD: lod[0] cuts the sequences into rows, `slots` each, and
  // lod[1] cuts the ids into rows * slots sequences. A CSV cell is a sequence of one id. A LIBSVM
  // row is one sequence of any length, even 0. Each slot hashes with its own seed, so all can
  // share a table.
  LoDTensor ids;
  // float32 [rows, 1], 0 or 1. All 0 if the dataset has no labels.
  LoDTensor labels;
};

// Streams one rank's batches in bounded memory. Not thread-safe.
//
// An epoch is an order of all rows that depends only on the seed, the epoch and the data. Step s
// takes the next batch * world of them, and rank r the r-th `batch` of those. So two ranks with
// batch b see together what one sees with batch 2b.
class BatchReader {
 public:
  static absl::StatusOr<BatchReader> Create(Dataset dataset, BatchOptions options);

  BatchReader(BatchReader&&) noexcept;
  BatchReader& operator=(BatchReader&&) noexcept;
  ~BatchReader();

  // The number of steps is the same on every rank.
  int64_t steps_per_epoch() const;

  // `epoch` and `step` count from 0, and `step` is within the epoch. Steps may be read in any
  // order, but ascending is fastest.
  absl::StatusOr<Batch> Read(int64_t epoch, int64_t step);

 private:
  struct State;

  explicit BatchReader(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace sluice::data
