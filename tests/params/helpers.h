#pragma once

#include <vector>

#include "core/hash.h"
#include "core/tensor/shape.h"
#include "params/dense.h"
#include "params/table.h"
#include "tests/support/testing.h"

namespace sluice::test {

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
