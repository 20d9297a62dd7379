#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "trainer/data/dataset.h"
#include "trainer/learn/model.h"
#include "trainer/learn/options.h"

namespace sluice::trainer {

// The data and the model with which a job takes its first step. The data has the model's schema.
struct StartingPoint {
  // With --start-from, the earlier model decides how the files are read. Otherwise the files decide
  // the model's shape. Only a rank that `scores` opens the test files.
  static absl::StatusOr<StartingPoint> Open(const Options& options, bool scores);

  data::Dataset train;
  std::optional<data::Dataset> test;
  Model model;
  // The digest of the model of --start-from. Empty without that flag.
  std::string earlier_digest;
};

}  // namespace sluice::trainer
