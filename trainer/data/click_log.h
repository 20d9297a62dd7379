#pragma once

#include <cstdint>
#include <string>

#include "trainer/data/dataset.h"

namespace sluice::data {

// CSV text with a header: rows `first` to `first + rows` of an endless made-up click log. Clicks
// depend on the user, the item, the site and some numbers, and on pairs of them.
std::string GenerateClickLog(int64_t first, int64_t rows);

struct ClickLog {
  Dataset train;
  Dataset test;
};

// The data of a trainer that is given no file. The same in every process.
absl::StatusOr<ClickLog> OpenClickLog(int64_t train_rows = 40'000, int64_t test_rows = 10'000);

}  // namespace sluice::data
