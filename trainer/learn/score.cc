#include "trainer/learn/score.h"

#include <algorithm>
#include <cmath>

#include "core/status.h"

namespace sluice::trainer {
namespace {

// The share of (positive, negative) pairs in which the positive has the higher logit.
std::optional<double> AreaUnderCurve(std::vector<Prediction> predictions) {
  std::sort(predictions.begin(), predictions.end(),
            [](const Prediction& a, const Prediction& b) { return a.logit < b.logit; });
  double negatives = 0;
  double positives = 0;
  double ordered_pairs = 0;
  for (auto tie = predictions.begin(); tie != predictions.end();) {
    const auto end = std::find_if(tie + 1, predictions.end(), [&](const Prediction& other) {
      return other.logit != tie->logit;
    });
    const auto tied_positives = static_cast<double>(
        std::count_if(tie, end, [](const Prediction& one) { return one.positive; }));
    const double tied_negatives = static_cast<double>(end - tie) - tied_positives;
    ordered_pairs += tied_positives * (negatives + tied_negatives / 2);
    positives += tied_positives;
    negatives += tied_negatives;
    tie = end;
  }
  if (positives == 0 || negatives == 0) return std::nullopt;
  return ordered_pairs / (positives * negatives);
}

}  // namespace

absl::StatusOr<std::vector<Prediction>> Predict(const Model& model, const data::Dataset& dataset,
                                                Place place) {
  constexpr int64_t kScoringBatch = 1024;
  ASSIGN_OR_RETURN(ops::LocalTable table,
                   ops::LocalTable::Create(LocalTableOptions(model.architecture, Sgd()), {place}));
  RETURN_IF_ERROR(table.Import(model.table));
  ExecutorOptions options{.places = {place},
                          .startup = StartupProgram(model),
                          .program = {table.Lookup(kIds, kRows, /*read_only=*/true)},
                          .host_variables = {kIds},
                          .threads = 1};
  Append(options.program, ForwardProgram(model.architecture));
  ASSIGN_OR_RETURN(ParallelExecutor executor, ParallelExecutor::Create(std::move(options)));
  ASSIGN_OR_RETURN(data::BatchReader reader,
                   data::BatchReader::Create(dataset, {.batch = kScoringBatch, .shuffle = false}));

  std::vector<Prediction> predictions;
  predictions.reserve(dataset.rows());
  for (int64_t step = 0; step < reader.steps_per_epoch(); ++step) {
    ASSIGN_OR_RETURN(const data::Batch batch, reader.Read(0, step));
    ASSIGN_OR_RETURN(const StepInput input, MakeInput(batch, 1));
    ASSIGN_OR_RETURN(const auto fetched, executor.Run(input.feeds, {kLogits}));
    const std::span<const float> logits = std::get<LoDTensor>(fetched[0][0]).span<float>();
    for (int64_t row = 0; row < batch.rows; ++row) {
      if (!std::isfinite(logits[row])) {
        return OutOfRange(dataset.name(), ": the model gives ", logits[row], " for row ",
                          predictions.size() + 1, "; train it with a lower --lr");
      }
      predictions.push_back({logits[row], batch.labels.span<float>()[row] != 0});
    }
  }
  return predictions;
}

double ProbabilityOf(const Prediction& prediction) {
  return 1 / (1 + std::exp(-double{prediction.logit}));
}

Metrics Measure(std::vector<Prediction> predictions) {
  Metrics metrics;
  for (const Prediction& prediction : predictions) {
    const double error = prediction.positive ? -prediction.logit : prediction.logit;
    metrics.accuracy += (prediction.logit > 0) == prediction.positive ? 1 : 0;
    metrics.logloss += std::max(error, 0.0) + std::log1p(std::exp(-std::abs(error)));
  }
  metrics.accuracy /= static_cast<double>(predictions.size());
  metrics.logloss /= static_cast<double>(predictions.size());
  metrics.auc = AreaUnderCurve(std::move(predictions));
  return metrics;
}

}  // namespace sluice::trainer
