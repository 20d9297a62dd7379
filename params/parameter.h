#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "core/thread/thread_pool.h"
#include "params/gradient.h"

namespace sluice {

// One server's part of a dense parameter or of a table. Thread-safe.
//
// No result depends on the processor, the number of threads or the split over servers. Errors do
// not name the variable.
class Parameter {
 public:
  virtual ~Parameter() = default;

  // Checks dtype, shape, row range and finiteness, and in a table that refuses when full, room.
  // Changes nothing.
  absl::Status Check(const Variable& gradient) const { return CheckOn(gradient, nullptr); }
  // The same, with a large dense gradient read across `pool` if that is not null.
  virtual absl::Status CheckOn(const Variable& gradient, ThreadPool* pool) const = 0;

  // One optimizer step on sum(weight * gradient), summed in the order of the gradients and then of
  // their rows. Without a dense gradient only the listed rows move. Every call counts as a step,
  // even with no rows. Requires that Check passed. Fails only for memory, changing nothing.
  virtual absl::Status Apply(std::span<const Gradient> gradients, ThreadPool& pool) = 0;

  // As Apply, but value += sum(weight * delta) with no optimizer.
  virtual absl::Status Add(std::span<const Gradient> deltas, ThreadPool& pool) = 0;

  // float32 [ids, width] in the order of `ids`, which may repeat. In a table, `training` creates
  // rows and counts as a sighting and a use. Absent rows read as their first value.
  virtual absl::StatusOr<LoDTensor> Lookup(std::span<const int64_t> ids, bool training,
                                           ThreadPool& pool) = 0;

  // Requires a finite rate that is not negative.
  virtual void SetLearningRate(double lr) = 0;

  virtual uint64_t steps() const = 0;
  virtual int64_t rows() const = 0;
  // Values, optimizer state and index.
  virtual uint64_t bytes() const = 0;
};

}  // namespace sluice
