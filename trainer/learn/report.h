#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "trainer/learn/score.h"

namespace sluice::trainer {

struct Report {
  // None when the scored file has no labels.
  std::optional<Metrics> metrics;
  std::string scored_file;
  int64_t train_rows = 0;
  int64_t test_rows = 0;
  int64_t steps = 0;
  double samples_per_second = 0;
  std::string weights_digest;
};

std::string ToJson(const Report& report);
// Returns the report as one line for the terminal.
std::string Summarize(const Report& report);

}  // namespace sluice::trainer
