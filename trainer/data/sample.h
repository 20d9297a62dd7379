#pragma once

#include <span>
#include <string>
#include <vector>

#include "trainer/data/layout.h"

// What DetectLayout learns from the first rows of a table.
namespace sluice::data {

struct SampleRow {
  // The number of cells up to the last that is not empty.
  size_t FilledWidth() const;

  std::vector<std::string> cells;
  Position at;
};

using Sample = std::span<const SampleRow>;

// Whether the cell is a number with either decimal mark.
bool LooksNumeric(std::string_view cell);
// Whether most of the column's values in `rows` are numbers.
bool IsNumberColumn(Sample rows, size_t cell);
// Whether a later row has the first row's value in that column.
bool FirstValueRecurs(Sample rows, size_t cell);

// Whether the first of `rows` holds column names. An error if it could be either.
absl::StatusOr<bool> DetectHeader(Sample rows, const ReadOptions& options, const Schema* schema);

// Sets the decimal marks from the data rows. A column that does not show its mark follows the rest.
absl::Status DetectDecimals(const TextFile& file, Sample rows, Layout& layout);

// Sets the date formats from the data rows.
absl::Status DetectDates(const TextFile& file, Sample rows, DateOrder order, Layout& layout);

}  // namespace sluice::data
