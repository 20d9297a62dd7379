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

constexpr const char* kNewJob = "new servers and an empty --checkpoint-dir";

SettingWords SplitSettings(const std::string& text) {
  SettingWords words = absl::StrSplit(text, absl::ByAnyChar(" ="));
  words.try_emplace("--start-from", "none");
  return words;
}

std::string DescribeDifference(const std::string& key, const std::string& theirs,
                               const std::string& own) {
  if (key == "data") return "the training data, or the flags that read it";
  return Cat(key == "--start-from" ? "the weights of " : "", key, " (", theirs, " and ", own, ")");
}

// Returns the first setting that differs, such as "--batch (16 and 8)", or "" if none does.
std::string FirstDifference(const std::string& other, const std::string& own) {
  SettingWords theirs = SplitSettings(other);
  SettingWords ours = SplitSettings(own);
  // The default rate follows from the optimizer, which is then the real difference.
  if (theirs["--optimizer"] != ours["--optimizer"]) ours.erase("--lr");
  for (const auto& [key, value] : ours) {
    if (theirs[key] != value) return DescribeDifference(key, theirs[key], value);
  }
  return "";
}

std::string RefuseDifference(const std::string& difference) {
  return Cat("the job so far and this trainer differ in ", difference,
             "; run it as before, or start a job with ", kNewJob,
             ", where --start-from can name the old folder to keep its weights");
}

}  // namespace

std::string DescribeSettings(const Options& options, Strategy strategy, int world,
                             const StartingPoint& start) {
  constexpr std::array kStrategies = {"ps", "allreduce", "hybrid"};
  constexpr std::array kOptimizers = {"sgd", "adagrad", "adam"};
  const Architecture& architecture = start.model.architecture;
  return Cat("data=", HashBytes(architecture.schema.ToJson(), start.train.hash()),
             " --strategy=", kStrategies.at(static_cast<size_t>(strategy)), " --world=", world,
             " --batch=", options.batch, " --seed=", options.seed,
             " --embedding-dim=", architecture.embedding_dim,
             " --hidden=", absl::StrJoin(architecture.hidden, ","),
             " --optimizer=", kOptimizers.at(static_cast<size_t>(options.optimizer)),
             " --lr=", options.LearningRate(),
             start.earlier_digest.empty() ? "" : " --start-from=", start.earlier_digest);
}

absl::Status CheckSameSettings(const std::string& of_first, const std::string& own, int rank) {
  const std::string difference = FirstDifference(of_first, own);
  if (difference.empty()) return absl::OkStatus();
  return FailedPrecondition("trainers 0 and ", rank, " differ in ", difference,
                            "; give each the same flags and all the data, and it takes its own ",
                            "share");
}

std::string EncodePosition(int64_t steps, const std::string& settings) {
  return "steps=" + std::to_string(steps) + " " + settings;
}

absl::StatusOr<int64_t> DecodePosition(const std::string& position, const std::string& settings) {
  int64_t steps = 0;
  if (!absl::SimpleAtoi(SplitSettings(position)["steps"], &steps) || steps < 0) {
    return FailedPrecondition("cannot resume: another program or strategy began this job; ",
                              "start anew, with ", kNewJob);
  }
  const std::string difference = FirstDifference(position, settings);
  if (difference.empty()) return steps;
  return FailedPrecondition("cannot resume after step ", steps, ": ", RefuseDifference(difference));
}

absl::Status CheckJoiningWith(const std::string& flag, const std::string& of_job,
                              const std::string& own) {
  const std::string theirs = SplitSettings(of_job)[flag];
  const std::string ours = SplitSettings(own)[flag];
  if (theirs == ours) return absl::OkStatus();
  return FailedPrecondition("cannot join: ",
                            RefuseDifference(DescribeDifference(flag, theirs, ours)));
}

LoDTensor TensorOfText(const std::string& text) {
  return LoDTensor::FromVector(std::vector<uint8_t>(text.begin(), text.end()));
}

std::string TextOfTensor(const LoDTensor& tensor) {
  const std::span<const char> text = tensor.span<char>();
  return {text.begin(), text.end()};
}

}  // namespace sluice::trainer
