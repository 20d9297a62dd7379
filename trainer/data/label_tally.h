#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "trainer/data/dataset.h"
#include "trainer/data/text_file.h"

namespace sluice::data {

// Counts the label values of the training files, and decides which of them count as 1.
class LabelTally {
 public:
  // `source` says where the labels come from. Unless it is empty, errors about them end with it.
  explicit LabelTally(std::string source) : source_(std::move(source)) {}

  // Fails on a missing label, and once there are more values than labels could have. `file` must
  // outlive the tally.
  absl::Status Add(std::string_view cell, const TextFile& file, int64_t line);

  // Sets the schema's positives and negatives. Returns the number of positive rows. `name` stands
  // for all the files in errors.
  absl::StatusOr<int64_t> Resolve(const std::string& name, const ReadOptions& options,
                                  Schema& schema) const;

 private:
  struct Value {
    std::string label;
    // The label as it was spelled where it first occurred.
    std::string text;
    const TextFile* file = nullptr;
    int64_t line = 0;
    int64_t rows = 0;
  };
  using LabelSet = std::set<std::string>;

  bool Has(const std::string& label) const;
  LabelSet ListedPositives(const std::string& flag) const;
  absl::Status CheckAllListed(const LabelSet& positives, const LabelSet& negatives) const;
  absl::StatusOr<LabelSet> ChoosePositives(LabelSet listed, const std::string& flag) const;
  std::string ListValues() const;
  absl::Status Refuse(const std::string& cause) const;

  std::string source_;
  std::vector<Value> values_;
};

}  // namespace sluice::data
