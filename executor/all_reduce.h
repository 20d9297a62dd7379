#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "executor/collectives.h"
#include "sluice/program.h"

namespace sluice::executor {

// Maps the name of each gradient to the bytes of its parameter. A table has no size.
using GradientSizes = absl::flat_hash_map<std::string, std::optional<size_t>>;

// Sums each gradient over the replicas once, after its last write and before any later read.
//
// Gradients join a bucket in the order of their last writes, and the bucket's op follows its last
// member. All these ops write one token, so every rank issues them in the same order.
Program InsertAllReduces(Program program, const GradientSizes& sizes, size_t bucket_bytes,
                         Collectives& collectives);

}  // namespace sluice::executor
