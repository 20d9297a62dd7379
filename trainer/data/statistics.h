#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "trainer/data/dataset.h"

// The statistics that the first pass over a training file gathers, in bounded memory.
namespace sluice::data {

class NumberStatistics {
 public:
  // The columns of a file share a fixed budget for their samples.
  explicit NumberStatistics(size_t columns);

  void Add(double value);
  int64_t count() const { return count_; }

  // `zeros` more values of 0 count in the mean and the deviation, but get no bucket.
  Column ToColumn(int64_t zeros = 0);

 private:
  size_t capacity_;
  std::vector<double> sample_;
  int64_t count_ = 0;
  // The wider type holds the square of any double.
  long double mean_ = 0;
  long double squares_ = 0;
};

class LabelTally {
 public:
  // Fails on a missing label, and once there are more values than labels could have.
  absl::Status Add(std::string_view cell, int64_t line);

  // Sets the schema's positive and negatives. Returns the number of positive rows.
  absl::StatusOr<int64_t> Resolve(const TextFile& file, const ReadOptions& options,
                                  Schema& schema) const;

 private:
  struct Value {
    std::string label;
    // The label as it was spelled where it first occurred.
    std::string text;
    int64_t line = 0;
    int64_t rows = 0;
  };

  absl::StatusOr<const Value*> FindPositive(const std::string& given) const;
  absl::Status CheckNegatives(const TextFile& file, const ReadOptions& options) const;
  std::string ListValues() const;

  std::vector<Value> values_;
};

}  // namespace sluice::data
