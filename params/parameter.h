#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/thread/thread_pool.h"
#include "params/gradient.h"
#include "sluice/optimizer.h"

namespace sluice {

// A change to one parameter that has passed every check, and holds all the memory and locks that it
// needs. Dropping it uncommitted changes nothing that a reader, a snapshot or rows() can see. It
// may be committed or dropped on another thread, and must not outlive its parameter.
//
// Other calls on the parameter may wait for its locks. So a thread that holds a change makes no
// call on that parameter that locks, and only one caller at a time prepares changes to several
// parameters.
class PreparedChange {
 public:
  PreparedChange() = default;
  PreparedChange(const PreparedChange&) = delete;
  PreparedChange& operator=(const PreparedChange&) = delete;
  virtual ~PreparedChange() = default;

  // Makes the change and releases the locks. Cannot fail, and allocates nothing from the memory
  // budget. Call it at most once.
  virtual void Commit(ThreadPool& pool) = 0;
};

enum class UpdateKind {
  // One step of the parameter's optimizer on the sum of the gradients.
  kOptimizerStep,
  // The sum is added to the values, and the optimizer's state stays as it is.
  kAddDeltas,
};

// How a gradient's elements are checked for NaN and infinity.
struct ElementCheck {
  // If not null, it shares the reading of many.
  ThreadPool* pool = nullptr;
  // They were read as they arrived, and need not be again.
  bool known_finite = false;
};

// One training lookup. Both spans must outlive the change that is prepared from them.
struct RowUse {
  std::span<const int64_t> ids;
  // Those of `ids` for which ReadRows found no row.
  std::span<const int64_t> absent;
};

// Where the rows of some ids are. They stay as they are for as long as this lives, which may keep
// updates waiting, so its thread makes no other call on the parameter meanwhile.
struct RowPointers {
  std::span<const float* const> rows() const {
    return {reinterpret_cast<const float* const*>(list.data()), list.size() / sizeof(float*)};
  }

  Buffer list;
  int64_t width = 0;
  // Holds the rows that are not the parameter's own memory.
  LoDTensor copies;
  std::shared_ptr<void> lock;
};

// Keeps a table's room for the rows that a gradient will create, until it is dropped. It must not
// outlive the table.
using RowPromise = std::shared_ptr<void>;

// Upper bounds on the memory that an update charges to the budget.
struct UpdateCost {
  // For as long as the update runs.
  uint64_t scratch = 0;
  // For the rows that it may create.
  uint64_t growth = 0;
  // For a copy of the values, because a reader holds them at this moment.
  uint64_t copy = 0;
};

// How many steps an optimizer's state has taken. `start` wraps around if that is more than the
// parameter has, and a negative result means that the two do not belong together.
inline int64_t StepsOfOptimizer(uint64_t steps, uint64_t start) {
  return static_cast<int64_t>(steps - start);
}

// One server's part of a dense parameter or of a table. Thread-safe.
//
// No result depends on the processor, the number of threads or the split over servers. Errors do
// not name the variable.
class Parameter {
 public:
  virtual ~Parameter() = default;

  // Checks dtype, shape, row range and finiteness, and in a table that refuses when full, room.
  // Changes nothing.
  absl::Status Check(const Variable& gradient) const { return CheckOn(gradient, {}); }
  virtual absl::Status CheckOn(const Variable& gradient, ElementCheck elements) const = 0;

  // These two let a server promise an update long before it is prepared. They require that Check
  // passed.

  virtual UpdateCost CostOfUpdate(const Variable& gradient) const = 0;
  // Sees to it that no limit on rows refuses the update. With `grow`, it also allocates the rows of
  // all promises so made, which then need no UpdateCost::growth. The result may be null.
  virtual absl::StatusOr<RowPromise> PromiseRows(const Variable& gradient, bool grow,
                                                 ThreadPool& pool) = 0;

  // Prepares an update by sum(weight * gradient), summed in the order of the gradients and then of
  // their rows. Without a dense gradient only the listed rows move. Every update counts as a step,
  // even with no rows. Requires that Check passed, and fails only for memory or room. The change
  // keeps its own references to the gradients.
  virtual absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareUpdate(
      UpdateKind kind, std::span<const Gradient> gradients, ThreadPool& pool) = 0;

  // Returns float32 [ids, width] in the order of `ids`, which may repeat, and changes nothing. An
  // id that has no row reads as the row's first value. Unless `absent` is null, it is set to those
  // ids, in order and with their repeats. Unless `steps` is null, it is set to the number of steps
  // that the rows have taken.
  absl::StatusOr<LoDTensor> ReadRows(std::span<const int64_t> ids, ThreadPool& pool,
                                     std::vector<int64_t>* absent, uint64_t* steps = nullptr) {
    uint64_t unwanted = 0;
    return GatherRows(ids, pool, absent, steps != nullptr ? *steps : unwanted);
  }

  // As ReadRows, for a reader that needs no copy of them all.
  virtual absl::StatusOr<RowPointers> PointAtRows(std::span<const int64_t> ids, ThreadPool& pool,
                                                  std::vector<int64_t>* absent,
                                                  uint64_t& steps) = 0;

  // Prepares the sightings, new rows and use marks of these lookups, as if they were made one after
  // another. Returns null if there is nothing to record, as a dense block always does.
  virtual absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareUse(std::span<const RowUse> uses,
                                                                     ThreadPool& pool) = 0;

  // PrepareUpdate with kOptimizerStep, and Commit.
  absl::Status Apply(std::span<const Gradient> gradients, ThreadPool& pool);
  // PrepareUpdate with kAddDeltas, and Commit.
  absl::Status Add(std::span<const Gradient> deltas, ThreadPool& pool);
  // ReadRows, and with `training` also PrepareUse and Commit.
  absl::StatusOr<LoDTensor> Lookup(std::span<const int64_t> ids, bool training, ThreadPool& pool);

  // Requires a finite rate that is not negative.
  virtual void SetLearningRate(double lr) = 0;
  // With the current learning rate.
  virtual Optimizer optimizer() const = 0;
  virtual int64_t optimizer_steps() const = 0;
  // Requires one that keeps the state, and that no change is being prepared meanwhile.
  virtual void SetOptimizer(const Optimizer& optimizer) = 0;

  // The calls below take no lock, so they answer while a change is prepared or being committed.

  // A cheap upper estimate of the memory that an update by `gradient` reads and writes, including a
  // possible copy of a dense block or a scan for rows to evict.
  virtual uint64_t BytesTouchedByUpdate(const Variable& gradient) const = 0;
  virtual uint64_t steps() const = 0;
  virtual int64_t rows() const = 0;
  // Values, optimizer state and index.
  virtual uint64_t bytes() const = 0;

 private:
  virtual absl::StatusOr<LoDTensor> GatherRows(std::span<const int64_t> ids, ThreadPool& pool,
                                               std::vector<int64_t>* absent, uint64_t& steps) = 0;
};

}  // namespace sluice
