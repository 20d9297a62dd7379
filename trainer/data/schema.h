#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice::data {

// kCsv covers every delimiter, tabs included.
enum class Format { kAuto, kCsv, kLibsvm };

enum class ColumnKind { kCategory, kNumber, kLabel, kIgnored };

struct Column {
  bool operator==(const Column&) const = default;

  // From the header; empty without one.
  std::string name;
  ColumnKind kind = ColumnKind::kCategory;
  // For a number: the dense feature is (value - mean) / deviation, and the sparse id stands for
  // the first of the ascending `bounds` that is not below the value.
  double mean = 0;
  double deviation = 1;
  std::vector<double> bounds;
};

// How rows become features, learnt from the training files. A model is only good with its schema.
struct Schema {
  bool operator==(const Schema&) const = default;

  // The width of Batch::dense. At least 1: with no numbers it is a column of zeros.
  int64_t dense_width() const;
  // The id sequences in each row. At least 1.
  int64_t slots() const;
  // The index in `columns` of the label. Only for CSV.
  size_t label_column() const;
  // Such as "6 numeric and 8 categorical columns".
  std::string Describe() const;

  // FromJson reads this text back without any loss.
  std::string ToJson() const;
  static absl::StatusOr<Schema> FromJson(std::string_view json);

  Format format = Format::kCsv;
  // CSV: the file's columns. LIBSVM: a number column for each index from 0 if the indices are few,
  // and otherwise none.
  std::vector<Column> columns;
  // The label values of the training files, in the form that CanonicalLabel gives.
  std::vector<std::string> positives;
  std::vector<std::string> negatives;
};

}  // namespace sluice::data
