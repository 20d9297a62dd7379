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

// Returns a prediction for each row, in the file's order.
absl::StatusOr<std::vector<Prediction>> Predict(const Model& model, const data::Dataset& dataset,
                                                Place place);

double ProbabilityOf(const Prediction& prediction);

struct Metrics {
  double accuracy = 0;
  // The area under the ROC curve, in which a tie counts as half. Absent unless both labels occur.
  std::optional<double> auc;
  double logloss = 0;
};

// Requires at least one prediction, and no NaN.
Metrics Measure(std::vector<Prediction> predictions);

}  // namespace sluice::trainer
