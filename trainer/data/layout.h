#pragma once

#include <optional>
#include <string>
#include <vector>

#include "trainer/data/dataset.h"
#include "trainer/data/records.h"
#include "trainer/data/values.h"

namespace sluice::data {

// How one file is written, whereas a Schema says what its values mean.
struct Layout {
  Format format = Format::kCsv;
  char delimiter = kNoDelimiter;
  // The first data row.
  Position start;
  // The number of lines before `start` that are neither blank nor the header.
  int64_t title_lines = 0;
  bool has_labels = true;

  // The rest is for CSV. A row has from `least_cells` to `cells` cells, and then only empty ones.
  size_t least_cells = 0;
  size_t cells = 0;
  bool has_header = false;
  // These are indexed by cell. The names are empty without a header.
  std::vector<std::string> names;
  std::vector<Notation> notations;
  // For each column of the schema, its cell, or -1 if it is not read.
  std::vector<int> cell_of;
};

// Detects the layout from the first rows. For a test file, `schema` is the training file's.
absl::StatusOr<Layout> DetectLayout(const TextFile& file, const ReadOptions& options,
                                    const Schema* schema);

// Splits a data row into exactly layout.cells cells.
absl::Status SplitRow(const Layout& layout, std::string_view record, CellSplitter& splitter);

// Names a cell's column for errors: `column "age"`, or `column 3` without a header.
std::string DescribeCell(const Layout& layout, size_t cell);

// The cell that the value of `flag` names, by name or by index.
absl::StatusOr<size_t> FindCell(const Layout& layout, std::string_view flag,
                                const std::string& value);

// Sets `cell_of` and `has_labels` of a CSV test file: by name if it and the schema both have names,
// and otherwise by position.
absl::Status MatchColumns(const Schema& schema, Labels labels, Layout& layout);

}  // namespace sluice::data
