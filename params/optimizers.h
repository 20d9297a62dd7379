#pragma once

#include <cstdint>
#include <optional>

#include "core/status.h"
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
// Array 0 is a parameter's values, and those of its optimizer's state follow.
inline absl::Status CheckArray(const StateLayout& layout, uint32_t array) {
  if (array <= layout.arrays) return absl::OkStatus();
  return FailedPrecondition("its optimizer keeps ", layout.arrays, " arrays of state, not ", array);
}

// Whether the state that `before` has built up serves `after` too.
bool KeepsState(const Optimizer& before, const Optimizer& after);
// The same if a restart at that step may be asked for, which changes nothing where there is no
// state.
inline bool KeepsStateAt(const Optimizer& before, const Optimizer& after,
                         std::optional<uint64_t> restart_at) {
  return KeepsState(before, after) && (!restart_at || LayoutFor(after, 1).arrays == 0);
}

void SetRate(Optimizer& optimizer, double lr);

}  // namespace sluice::params
