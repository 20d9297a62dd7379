#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "sluice/tensor.h"
#include "trainer/learn/options.h"
#include "trainer/learn/starting_point.h"

// A step's input depends on its number and on the settings alone, so the two make up a trainer's
// position. Checkpoints hold it, as words of the form KEY=VALUE.
namespace sluice::trainer {

// Describes the settings that must be equal on all ranks of a job, and after every restart.
std::string DescribeSettings(const Options& options, Strategy strategy, int world,
                             const StartingPoint& start);
// Names the setting in which trainer `rank` differs from trainer 0.
absl::Status CheckSameSettings(const std::string& of_first, const std::string& own, int rank);

std::string EncodePosition(int64_t steps, const std::string& settings);
// Returns the steps, or names the setting that has changed since.
absl::StatusOr<int64_t> DecodePosition(const std::string& position, const std::string& settings);
// For a trainer that has no position: fails if it differs in `flag` from those that began the job.
absl::Status CheckJoiningWith(const std::string& flag, const std::string& of_job,
                              const std::string& own);

LoDTensor TensorOfText(const std::string& text);
std::string TextOfTensor(const LoDTensor& tensor);

}  // namespace sluice::trainer
