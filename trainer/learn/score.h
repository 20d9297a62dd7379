#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/learn/model.h"

namespace sluice::trainer {

struct Prediction {
  float logit;
  bool positive;  // The label, if the file has them.
};

// One for each row, in the file's order.
absl::StatusOr<std::vector<Prediction>> Predict(const Model& model, const data::Dataset& dataset,
                                                Place place);

double ProbabilityOf(const Prediction& prediction);

struct Metrics {
  double accuracy = 0;
  // None unless both labels occur. A tie counts as half.
  std::optional<double> auc;
  double logloss = 0;
};

// Requires at least one prediction, and no NaN.
Metrics Measure(std::vector<Prediction> predictions);

}  // namespace sluice::trainer
