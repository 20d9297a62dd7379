#include "trainer/data/layout.h"

#include <algorithm>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "core/status.h"
#include "core/text.h"
#include "trainer/data/values.h"

namespace sluice::data {
namespace {

std::vector<size_t> CellsNamed(const Layout& layout, const std::string& name) {
  const std::string key = NameKey(name);
  std::vector<size_t> cells;
  for (size_t cell = 0; cell < layout.cells; ++cell) {
    if (NameKey(layout.names[cell]) == key) cells.push_back(cell);
  }
  return cells;
}

std::string ListNames(const Layout& layout) {
  return Quote(
      absl::StrJoin(layout.names.begin(), layout.names.begin() + layout.least_cells, ", "));
}

absl::Status MatchByName(const Schema& schema, Labels labels, Layout& layout) {
  // Columns of one name are taken in order.
  std::multimap<std::string, int> unused;
  for (int cell = 0; cell < layout.cells; ++cell) unused.emplace(NameKey(layout.names[cell]), cell);
  for (const Column& column : schema.columns) {
    const std::string key = NameKey(column.name);
    const auto found = unused.lower_bound(key);
    if (found != unused.end() && found->first == key) {
      layout.cell_of.push_back(found->second);
      unused.erase(found);
      continue;
    }
    layout.cell_of.push_back(-1);
    if (column.kind == ColumnKind::kLabel && labels == Labels::kOptional) {
      layout.has_labels = false;
    } else if (column.kind != ColumnKind::kIgnored) {
      return InvalidArgument("the training file's column ", Quote(column.name),
                             " is missing; the header has ", ListNames(layout));
    }
  }
  return absl::OkStatus();
}

absl::Status MatchByPosition(const Schema& schema, Labels labels, Layout& layout) {
  const size_t wanted = schema.columns.size();
  const auto fits = [&](size_t count) {
    return layout.least_cells <= count && count <= layout.cells;
  };
  layout.has_labels = fits(wanted);
  if (!layout.has_labels && (labels == Labels::kRequired || !fits(wanted - 1))) {
    return InvalidArgument("rows have ", layout.least_cells,
                           " cells, but the training file's have ", wanted,
                           fits(wanted - 1) ? "; is the label missing?" : "");
  }
  int cell = 0;
  for (const Column& column : schema.columns) {
    layout.cell_of.push_back(column.kind == ColumnKind::kLabel && !layout.has_labels ? -1 : cell++);
  }
  // Rows may have no more cells than this, because a value beyond them would be dropped unnoticed.
  layout.cells = cell;
  return absl::OkStatus();
}

}  // namespace

absl::Status SplitRow(const Layout& layout, std::string_view record, CellSplitter& splitter) {
  RETURN_IF_ERROR(splitter.Split(record));
  std::vector<std::string_view>& cells = splitter.cells();
  while (cells.size() > layout.cells && cells.back().empty()) cells.pop_back();
  if (cells.size() < layout.least_cells || cells.size() > layout.cells) {
    return InvalidArgument("the row has ", cells.size(), cells.size() == 1 ? " cell" : " cells",
                           ", but the others have ", layout.least_cells,
                           cells.size() > layout.cells ? "; quote cells that hold the delimiter"
                                                       : "; complete it or remove it");
  }
  cells.resize(layout.cells);
  return absl::OkStatus();
}

std::string DescribeCell(const Layout& layout, size_t cell) {
  return "column " + (layout.names[cell].empty() ? Cat(cell) : Quote(layout.names[cell]));
}

absl::StatusOr<size_t> FindCell(const Layout& layout, std::string_view flag,
                                const std::string& value) {
  const std::vector<size_t> named = CellsNamed(layout, value);
  if (named.size() == 1) return named.front();
  const std::string asked = Cat(flag, " ", Quote(value));
  if (named.size() > 1) return InvalidArgument(asked, " names several columns; give an index");
  size_t index = 0;
  if (absl::SimpleAtoi(value, &index)) {
    if (index < layout.cells) return index;
    return InvalidArgument(asked, " is beyond the last column, ", layout.least_cells - 1,
                           " (an index counts from 0)");
  }
  if (layout.has_header) return InvalidArgument(asked, " is not among ", ListNames(layout));
  return InvalidArgument(asked, " is a name, but no header has it; give an index from 0");
}

absl::Status MatchColumns(const Schema& schema, Labels labels, Layout& layout) {
  const bool named = std::any_of(schema.columns.begin(), schema.columns.end(),
                                 [](const Column& column) { return !column.name.empty(); });
  return named && layout.has_header ? MatchByName(schema, labels, layout)
                                    : MatchByPosition(schema, labels, layout);
}

}  // namespace sluice::data
