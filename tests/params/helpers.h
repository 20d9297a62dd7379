#pragma once

#include <map>
#include <numeric>
#include <vector>

#include "core/hash.h"
#include "core/tensor/shape.h"
#include "params/dense.h"
#include "params/table.h"
#include "tests/support/testing.h"

namespace sluice::test {

using Ids = std::vector<int64_t>;

// float32 that is uniform in [-1, 1).
inline LoDTensor Noise(Dims dims, uint64_t seed) {
  LoDTensor tensor = Must(LoDTensor::Allocate(DType::kFloat32, std::move(dims)));
  uint64_t counter = seed << 32;
  for (float& value : tensor.span<float>()) {
    value = static_cast<float>(Mix(++counter) >> 40) * 0x1p-23f - 1;
  }
  return tensor;
}

inline SelectedRows Rows(std::vector<int64_t> ids, LoDTensor values) {
  return Must(SelectedRows::Create(std::move(ids), 0, std::move(values)));
}

inline SelectedRows NoisyRows(const std::vector<int64_t>& ids, int64_t width, uint64_t seed) {
  return Rows(ids, Noise({std::ssize(ids), width}, seed));
}

inline ThreadPool& NoThreads() {
  static ThreadPool pool(0);
  return pool;
}

inline std::unique_ptr<DenseBlock> NewDense(LoDTensor initial, const Optimizer& optimizer) {
  const int64_t height = RowCount(initial.dims());
  return Must(DenseBlock::Create(std::move(initial), 0, height, optimizer, MemoryBudget()));
}

inline std::unique_ptr<Table> NewTable(const TableOptions& options,
                                       const MemoryBudget& budget = MemoryBudget()) {
  return Must(Table::Create(options, 1, budget));
}

inline Ids Sequence(int64_t begin, int64_t end) {
  Ids ids(end - begin);
  std::iota(ids.begin(), ids.end(), begin);
  return ids;
}

// Everything in a snapshot of a table, in a form that does not depend on the order of its entries.
struct Contents {
  bool operator==(const Contents&) const = default;

  uint64_t steps;
  std::vector<uint64_t> sequences;
  // The idle steps, and then the bits of the values and the optimizer's state.
  std::map<int64_t, std::vector<uint32_t>> rows;
  // The sightings and the idle steps.
  std::map<int64_t, std::pair<int64_t, int64_t>> candidates;
};

inline Contents ContentsOf(const TableSnapshot& snapshot) {
  Contents contents{snapshot.steps()};
  for (int shard = 0; shard < kShards; ++shard) {
    const ShardImage image = Must(snapshot.ReadShard(shard));
    contents.sequences.push_back(image.sequence);
    const int64_t stride = RowWidth(image.rows.dims());
    for (int64_t i = 0; i < image.ids.numel(); ++i) {
      const auto bits = image.rows.span<uint32_t>().subspan(i * stride, stride);
      std::vector<uint32_t>& row = contents.rows[image.ids.span<int64_t>()[i]];
      row.push_back(image.idle.span<uint32_t>()[i]);
      row.insert(row.end(), bits.begin(), bits.end());
    }
    for (auto rest = image.candidates.span<int64_t>(); !rest.empty(); rest = rest.subspan(3)) {
      contents.candidates[rest[0]] = {rest[1], rest[2]};
    }
  }
  return contents;
}

inline LoDTensor ValueOf(DenseBlock& parameter) { return Must(parameter.Read(DType::kFloat32)); }

inline absl::Status CheckAndApply(Parameter& parameter, const std::vector<Gradient>& gradients,
                                  ThreadPool& pool = NoThreads()) {
  for (const Gradient& gradient : gradients) RETURN_IF_ERROR(parameter.Check(gradient.value));
  return parameter.Apply(gradients, pool);
}

// Every formula and every branch in one.
inline std::vector<Optimizer> AllOptimizers() {
  return {Sgd{.lr = 0.1, .weight_decay = 0.01},
          Sgd{.lr = 0.1, .momentum = 0.9, .nesterov = true},
          Adagrad{.lr = 0.1, .initial_accumulator = 0.1},
          Adagrad{.lr = 0.1, .row_wise = true},
          Adam{.lr = 0.1},
          AdamW{.lr = 0.1},
          Ftrl{.lr = 0.1, .l1 = 0.1, .l2 = 0.2},
          Ftrl{.lr = 0.1, .lr_power = -0.3}};
}

}  // namespace sluice::test
