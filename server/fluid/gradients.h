#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "proto/sluice.pb.h"
#include "sluice/variable.h"

namespace sluice::fluid {

struct GradientName {
  std::string parameter;
  // From a ".trainer_N" suffix.
  std::optional<int64_t> trainer;
  // A ".pserver_N" suffix marks the gradient of a distributed table.
  bool summed = false;
};

// "w@GRAD.block0.trainer_1" is a gradient of "w.block0". In geo mode, so is "w.block0.delta" alone.
std::optional<GradientName> ParseGradientName(std::string_view name, bool geo);

// Refuses what the engine would, while the sender is still there to be told.
absl::Status CheckGradient(const v1::Placement& parameter, const Variable& gradient);

}  // namespace sluice::fluid
