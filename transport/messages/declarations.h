#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "proto/sluice.pb.h"
#include "sluice/optimizer.h"
#include "sluice/tensor.h"

// Optimizers and tables as sluice.v1 carries them.
namespace sluice {

// The limit of StepOptions::position.
inline constexpr size_t kMaxPositionBytes = 4096;

v1::Optimizer EncodeOptimizer(const Optimizer& optimizer);
absl::StatusOr<Optimizer> DecodeOptimizer(const v1::Optimizer& message);

v1::Declare EncodeDense(const std::string& name, const Dims& dims, const Optimizer& optimizer);
v1::Declare EncodeTable(const std::string& name, const TableOptions& options);
absl::StatusOr<TableOptions> DecodeTable(const v1::Declare& message);

}  // namespace sluice
