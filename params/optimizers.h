#pragma once

#include <cstdint>

#include "params/rule.h"
#include "sluice/optimizer.h"

// What each optimizer of sluice/optimizer.h means to the kernels. A new optimizer gets its
// settings, state layout and rule in optimizers.cc, a Formula in rule.h, its arithmetic in
// formulas.inc, and a case in step_lanes-inl.h and in the two switches of kernels.cc.
namespace sluice::params {

// `step` counts from 1.
Rule RuleFor(const Optimizer& optimizer, uint64_t step);

// value += gradient
inline constexpr Rule kAddRule = {.lr = -1};

// What an optimizer keeps beside each row.
struct StateLayout {
  int arrays = 0;
  // Floats that each array has for a row.
  int64_t width = 0;
  float initial = 0;
};

StateLayout LayoutFor(const Optimizer& optimizer, int64_t row_width);

// Whether the state that `before` has built up serves `after` too.
bool KeepsState(const Optimizer& before, const Optimizer& after);

void SetRate(Optimizer& optimizer, double lr);

}  // namespace sluice::params
