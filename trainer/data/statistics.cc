#include "trainer/data/statistics.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "core/hash.h"
#include "core/status.h"
#include "core/text.h"
#include "trainer/data/records.h"
#include "trainer/data/values.h"

namespace sluice::data {
namespace {

constexpr size_t kSampleBudget = 4 << 20;
constexpr size_t kMaxBuckets = 32;
constexpr size_t kLeastBucketSize = 8;
constexpr size_t kMaxLabelValues = 100;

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

absl::Status LabelTally::Add(std::string_view cell, int64_t line) {
  auto found = std::find_if(values_.begin(), values_.end(),
                            [&](const Value& value) { return value.text == cell; });
  if (found == values_.end()) {
    if (cell.empty()) return InvalidArgument("the label is missing");
    if (!IsUtf8(cell)) return InvalidArgument("the label ", Quote(cell), " is not UTF-8");
    std::string label = CanonicalLabel(cell);
    found = std::find_if(values_.begin(), values_.end(),
                         [&](const Value& value) { return value.label == label; });
    if (found == values_.end()) {
      found = values_.insert(found, {std::move(label), std::string(cell), line});
    }
  }
  ++found->rows;
  if (values_.size() <= kMaxLabelValues) return absl::OkStatus();
  return InvalidArgument("the labels have over ", kMaxLabelValues, " values, such as ", Quote(cell),
                         "; name the label's column with --label");
}

absl::StatusOr<int64_t> LabelTally::Resolve(const TextFile& file, const ReadOptions& options,
                                            Schema& schema) const {
  RETURN_IF_ERROR(CheckNegatives(file, options));
  const absl::StatusOr<const Value*> positive = FindPositive(options.positive);
  RETURN_IF_ERROR(Annotate(positive.status(), file.name()));
  schema.positive = (*positive)->label;
  std::set<std::string> negatives;
  for (const std::string& given : options.negatives) negatives.insert(CanonicalLabel(given));
  if (negatives.contains(schema.positive)) {
    return InvalidArgument(Quote(schema.positive), " is both --positive and --negative");
  }
  for (const Value& value : values_) {
    if (&value != *positive) negatives.insert(value.label);
  }
  schema.negatives.assign(negatives.begin(), negatives.end());
  return (*positive)->rows;
}

// A stray value is more often a typo than a class, so several negatives must be listed.
absl::Status LabelTally::CheckNegatives(const TextFile& file, const ReadOptions& options) const {
  if (options.negatives.empty() && values_.size() <= 2) return absl::OkStatus();
  if (!options.negatives.empty() && options.positive.empty()) {
    return InvalidArgument("--negative needs --positive");
  }
  std::set<std::string> listed = {CanonicalLabel(options.positive)};
  for (const std::string& given : options.negatives) listed.insert(CanonicalLabel(given));
  const Value* rarest = nullptr;
  for (const Value& value : values_) {
    if (listed.contains(value.label)) continue;
    if (rarest == nullptr || value.rows <= rarest->rows) rarest = &value;
  }
  if (rarest == nullptr) return absl::OkStatus();
  return AtLine(InvalidArgument("the label ", Quote(rarest->text), " is one of ", values_.size(),
                                " values: ", ListValues(),
                                "; correct it, name another column with --label, or give "
                                "--positive and list all the rest in --negative"),
                file, rarest->line);
}

absl::StatusOr<const LabelTally::Value*> LabelTally::FindPositive(const std::string& given) const {
  if (values_.size() < 2) {
    return InvalidArgument("the only label is ", ListValues(),
                           "; training needs both classes, so check the file and --label");
  }
  if (given.empty()) {
    const std::optional<bool> first = UsualMeaning(values_[0].label);
    const std::optional<bool> second = UsualMeaning(values_[1].label);
    if (first && second && *first != *second) return &values_[*first ? 0 : 1];
    return InvalidArgument("the labels are ", ListValues(),
                           "; say which counts as 1 with --positive");
  }
  for (const Value& value : values_) {
    if (value.label == CanonicalLabel(given)) return &value;
  }
  return InvalidArgument("no row has the --positive label ", Quote(given), "; the labels are ",
                         ListValues());
}

std::string LabelTally::ListValues() const {
  constexpr size_t kShown = 6;
  std::string list;
  for (size_t i = 0; i < std::min(values_.size(), kShown); ++i) {
    list += Cat(i > 0 ? ", " : "", Quote(values_[i].text), " (", values_[i].rows,
                values_[i].rows == 1 ? " row)" : " rows)");
  }
  return values_.size() > kShown ? list + ", ..." : list;
}

}  // namespace sluice::data
