#pragma once

#include <cstdint>
#include <vector>

#include "trainer/data/schema.h"

// The statistics that the first pass over the training files gathers, in bounded memory.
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

}  // namespace sluice::data
