#include "trainer/learn/report.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "core/status.h"

namespace sluice::trainer {

std::string ToJson(const Report& report) {
  nlohmann::json json = {{"accuracy", nullptr},
                         {"auc", nullptr},
                         {"logloss", nullptr},
                         {"scored_file", report.scored_file},
                         {"train_rows", report.train_rows},
                         {"test_rows", report.test_rows},
                         {"steps", report.steps},
                         {"samples_per_second", report.samples_per_second},
                         {"weights_digest", report.weights_digest}};
  if (const std::optional<Metrics>& metrics = report.metrics) {
    json["accuracy"] = metrics->accuracy;
    json["logloss"] = metrics->logloss;
    if (metrics->auc) json["auc"] = *metrics->auc;
  }
  return json.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

std::string Summarize(const Report& report) {
  std::string scores = "no labels to score against";
  if (const std::optional<Metrics>& metrics = report.metrics) {
    const std::string auc =
        metrics->auc ? absl::StrFormat("%.4f", *metrics->auc) : "undefined (one label only)";
    scores = absl::StrFormat("accuracy %.4f  AUC %s  log loss %.4f", metrics->accuracy, auc,
                             metrics->logloss);
  }
  return Cat(report.scored_file, ": ", scores, "  weights ", report.weights_digest);
}

}  // namespace sluice::trainer
