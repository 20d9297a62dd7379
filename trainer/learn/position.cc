#include "trainer/learn/position.h"

#include <array>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/hash.h"
#include "core/status.h"

namespace sluice::trainer {
namespace {

using SettingWords = std::map<std::string, std::string>;

SettingWords SplitSettings(const std::string& text) {
  return absl::StrSplit(text, absl::ByAnyChar(" ="));
}

// Returns the first setting that differs, such as "--batch (16 and 8)", or "" if none does.
std::string FirstDifference(const std::string& other, const std::string& own) {
  SettingWords theirs = SplitSettings(other);
  for (const auto& [key, value] : SplitSettings(own)) {
    if (theirs[key] == value) continue;
    if (key == "data") return "the training data, or the flags that read it";
    return Cat(key, " (", theirs[key], " and ", value, ")");
  }
  return "";
}

}  // namespace

std::string DescribeSettings(const Options& options, Strategy strategy, int world,
                             const data::Dataset& train) {
  constexpr std::array kStrategies = {"ps", "allreduce", "hybrid"};
  constexpr std::array kOptimizers = {"sgd", "adagrad", "adam"};
  return Cat("data=", HashBytes(train.schema().ToJson(), train.hash()),
             " --strategy=", kStrategies.at(static_cast<size_t>(strategy)), " --world=", world,
             " --batch=", options.batch, " --seed=", options.seed,
             " --embedding-dim=", options.embedding_dim,
             " --hidden=", absl::StrJoin(options.hidden, ","),
             " --optimizer=", kOptimizers.at(static_cast<size_t>(options.optimizer)),
             " --lr=", options.LearningRate());
}

absl::Status CheckSameSettings(const std::string& of_first, const std::string& own, int rank) {
  const std::string difference = FirstDifference(of_first, own);
  if (difference.empty()) return absl::OkStatus();
  return FailedPrecondition("trainers 0 and ", rank, " differ in ", difference,
                            "; give each the same flags and the whole file, and it takes its own ",
                            "share");
}

std::string EncodePosition(int64_t steps, const std::string& settings) {
  return "steps=" + std::to_string(steps) + " " + settings;
}

absl::StatusOr<int64_t> DecodePosition(const std::string& position, const std::string& settings) {
  constexpr const char* kStartAnew = "start anew, with new servers and an empty --checkpoint-dir";
  int64_t steps = 0;
  if (!absl::SimpleAtoi(SplitSettings(position)["steps"], &steps) || steps < 0) {
    return FailedPrecondition("cannot resume: another program or strategy began this job; ",
                              kStartAnew);
  }
  const std::string difference = FirstDifference(position, settings);
  if (difference.empty()) return steps;
  return FailedPrecondition("cannot resume after step ", steps,
                            ": the job so far and this trainer differ in ", difference,
                            "; run it as before, or ", kStartAnew);
}

LoDTensor TensorOfText(const std::string& text) {
  return LoDTensor::FromVector(std::vector<uint8_t>(text.begin(), text.end()));
}

std::string TextOfTensor(const LoDTensor& tensor) {
  const std::span<const char> text = tensor.span<char>();
  return {text.begin(), text.end()};
}

}  // namespace sluice::trainer
