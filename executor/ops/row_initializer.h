#pragma once

#include <cstdint>
#include <functional>

#include "sluice/optimizer.h"

namespace sluice::ops {

// Returns a function for LocalTable::Options::initialize that gives each id the initial row that it
// has in a server's table with `options`. A model then starts from the same bits wherever its table
// lives.
std::function<void(int64_t id, float* row)> ServerRowInitializer(const TableOptions& options);

}  // namespace sluice::ops
