#include "trainer/data/statistics.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/hash.h"

namespace sluice::data {
namespace {

constexpr size_t kSampleBudget = 4 << 20;
constexpr size_t kMaxBuckets = 32;
constexpr size_t kLeastBucketSize = 8;

// Buckets of about equal size. A common value gets a bucket to itself, and the remaining buckets
// divide what is left, so a column of mostly zeros still tells its other values apart.
std::vector<double> BucketBounds(const std::vector<double>& sorted) {
  std::vector<double> bounds;
  auto bucket = sorted.begin();
  for (auto at = bucket; at != sorted.end() && bounds.size() + 1 < kMaxBuckets;) {
    at = std::upper_bound(at, sorted.end(), *at);
    if (at == sorted.end()) break;
    const size_t left = sorted.end() - bucket;
    const size_t fair = std::max(left / (kMaxBuckets - bounds.size()), kLeastBucketSize);
    const size_t next_run = std::upper_bound(at, sorted.end(), *at) - at;
    if (at - bucket < fair && next_run < fair) continue;
    bounds.push_back(at[-1]);
    bucket = at;
  }
  return bounds;
}

}  // namespace

NumberStatistics::NumberStatistics(size_t columns)
    : capacity_(std::clamp<size_t>(kSampleBudget / columns, 32, 16384)) {}

void NumberStatistics::Add(double value) {
  ++count_;
  const long double step = value - mean_;
  mean_ += step / count_;
  squares_ += step * (value - mean_);
  if (sample_.size() < capacity_) {
    sample_.push_back(value);
  } else if (const uint64_t place = Mix(count_) % count_; place < capacity_) {
    sample_[place] = value;
  }
}

Column NumberStatistics::ToColumn(int64_t zeros) {
  const long double all = std::max<int64_t>(count_ + zeros, 1);
  const long double variance = (squares_ + mean_ * mean_ * count_ * zeros / all) / all;
  const auto deviation = static_cast<double>(std::sqrt(variance));
  std::sort(sample_.begin(), sample_.end());
  return {.kind = ColumnKind::kNumber,
          .mean = static_cast<double>(mean_ * count_ / all),
          .deviation = std::isnormal(deviation) ? deviation : 1,
          .bounds = BucketBounds(sample_)};
}

}  // namespace sluice::data
