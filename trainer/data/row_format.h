#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/hash.h"
#include "trainer/data/label_tally.h"
#include "trainer/data/layout.h"
#include "trainer/data/statistics.h"

// Each file format has two classes: one learns the schema, and one encodes rows. Their errors leave
// out the file and the line, which callers add.
namespace sluice::data {

// Learns a schema by seeing every row of the training files once.
class SchemaLearner {
 public:
  virtual ~SchemaLearner() = default;

  // Comes before the rows of each file, and sets the layout's `cell_of`. The first file decides
  // which columns there are. Both arguments must outlive the learner.
  virtual absl::Status StartFile(const TextFile& file, Layout& layout) = 0;
  virtual absl::Status Add(const Record& record, LabelTally& labels) = 0;
  // Returns the columns. Unlike other errors here, its errors already name a file, or else `name`.
  virtual absl::StatusOr<std::vector<Column>> Finish(const std::string& name) = 0;

  // Tells the user where the labels were looked for. Empty if there was no choice.
  virtual std::string DescribeLabel() const = 0;
};

// The contents of a Batch, as they grow.
struct Features {
  std::vector<float> dense;
  std::vector<int64_t> ids;
  std::vector<uint64_t> sequence_ends = {0};
  std::vector<float> labels;
};

class RowEncoder {
 public:
  virtual ~RowEncoder() = default;

  // Appends one row. After an error, `out` holds part of it.
  virtual absl::Status Encode(std::string_view record, Features& out) = 0;
};

// `schema` and `layout` must outlive the encoder.
std::unique_ptr<RowEncoder> MakeEncoder(const Schema& schema, const Layout& layout);

// Returns 1 or 0. A value that the training file lacked is an error.
absl::StatusOr<float> EncodeLabel(const Schema& schema, std::string_view cell);

// Scales `value` by the column's mean and deviation. The result is clipped, so that one outlier
// cannot wreck a step.
inline float Standardize(const Column& column, double value) {
  return static_cast<float>(std::clamp((value - column.mean) / column.deviation, -16.0, 16.0));
}

// Returns the bucket that `value` falls in. Buckets count from 1, since 0 stands for a missing
// value.
inline uint64_t BucketOf(const Column& column, double value) {
  const std::vector<double>& bounds = column.bounds;
  return 1 + (std::lower_bound(bounds.begin(), bounds.end(), value) - bounds.begin());
}

// Saved models hold rows by these ids, so they never change.
inline int64_t FeatureId(uint64_t slot, uint64_t value) {
  return static_cast<int64_t>(Mix(Mix(slot + 1) + value) >> 1);
}

}  // namespace sluice::data
