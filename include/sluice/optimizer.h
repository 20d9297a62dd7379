#pragma once

#include <cstdint>
#include <optional>
#include <variant>

namespace sluice {

// Formulas and defaults follow torch.optim. A sparse gradient moves only the rows that it lists.

struct Sgd {
  bool operator==(const Sgd&) const = default;

  double lr = 0.01;
  double momentum = 0;
  bool nesterov = false;
  double weight_decay = 0;
};

struct Adagrad {
  bool operator==(const Adagrad&) const = default;

  double lr = 0.01;
  double eps = 1e-10;
  double initial_accumulator = 0;
  // Keeps one accumulator a row, fed with the mean of the row's squared gradient.
  bool row_wise = false;
};

struct Adam {
  bool operator==(const Adam&) const = default;

  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  // Adds eps before the bias correction, as Paddle Fluid and torch.optim.SparseAdam do.
  bool fluid_epsilon = false;
};

// Adam whose weight decay shrinks the weights directly.
struct AdamW {
  bool operator==(const AdamW&) const = default;

  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
};

// Follow the regularised leader, with Paddle Fluid's formula.
struct Ftrl {
  bool operator==(const Ftrl&) const = default;

  double lr = 0.01;
  double l1 = 0;
  double l2 = 0;
  double lr_power = -0.5;
};

using Optimizer = std::variant<Sgd, Adagrad, Adam, AdamW, Ftrl>;

// An embedding table: float32 rows that appear on first use.
struct TableOptions {
  enum class WhenFull { kRefuse, kEvict };

  bool operator==(const TableOptions&) const = default;

  int64_t width = 0;
  // Ids must be in [0, height). 0 accepts any 64-bit id.
  int64_t height = 0;
  Optimizer optimizer;
  // A new row is uniform in [-init_scale, init_scale], and depends on the seed and its id alone.
  double init_scale = 0.01;
  uint64_t seed = 0;
  // A row is created by the training lookup that sees its id for this time. Until then it reads
  // as its first value, and its gradients are dropped.
  int admit_after = 1;
  // Rows unused for this many steps are removed. 0 keeps them.
  int64_t evict_after_idle_steps = 0;
  // The budget over all servers. 0 leaves only each server's own memory limit.
  uint64_t max_bytes = 0;
  WhenFull when_full = WhenFull::kRefuse;
  // The row of this id starts as zeros.
  std::optional<int64_t> padding_id;
};

}  // namespace sluice
