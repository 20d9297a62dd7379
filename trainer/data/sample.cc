#include "trainer/data/sample.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "core/status.h"
#include "core/text.h"
#include "trainer/data/values.h"

namespace sluice::data {
namespace {

std::string_view CellAt(const SampleRow& row, size_t cell) {
  return cell < row.cells.size() ? std::string_view{row.cells[cell]} : std::string_view();
}

// Whether the row holds the name given to --label, or mostly the training file's names.
bool HasKnownNames(const SampleRow& row, const ReadOptions& options, const Schema* schema) {
  std::set<std::string> keys;
  for (const std::string& cell : row.cells) keys.insert(NameKey(cell));
  keys.erase("");
  if (!LooksNumeric(options.label) && keys.contains(NameKey(options.label))) return true;
  if (schema == nullptr) return false;
  const size_t known =
      std::count_if(schema->columns.begin(), schema->columns.end(),
                    [&](const Column& column) { return keys.contains(NameKey(column.name)); });
  return 2 * known > schema->columns.size();
}

// pandas writes 0, 1, 2... above columns that have no names.
bool CountsFromZero(const SampleRow& row) {
  const size_t width = row.FilledWidth();
  const size_t first = row.cells[0].empty() ? 1 : 0;
  for (size_t cell = first; cell < width; ++cell) {
    if (row.cells[cell] != std::to_string(cell - first)) return false;
  }
  return width >= first + 3;
}

bool IsKnownLabel(std::string_view cell, const ReadOptions& options, const Schema* schema) {
  const std::string label = CanonicalLabel(cell);
  // A single letter, such as "y", is as likely to be a column's name as a label.
  if (label.size() > 1 && UsualMeaning(label).has_value()) return true;
  const auto among = [&](const std::vector<std::string>& labels) {
    return std::find(labels.begin(), labels.end(), label) != labels.end();
  };
  if (label == CanonicalLabel(options.positive) || among(SplitLabels(options.positive)))
    return true;
  return schema != nullptr && (among(schema->positives) || among(schema->negatives));
}

bool HasTwoValues(Sample rows, size_t cell) {
  std::set<std::string> values;
  for (size_t i = 0; i < rows.size() && values.size() <= 2; ++i) {
    values.insert(CanonicalLabel(CellAt(rows[i], cell)));
  }
  return values.size() == 2 || (values.size() == 1 && rows.size() > 2);
}

// The cells of a first row, counted by what they suggest.
struct HeaderVotes {
  // Cells that hold text above a column of numbers.
  int names = 0;
  // Cells whose value occurs again below, or is a usual label.
  int values = 0;
  int numbers = 0;
  // Cells that hold a third value above a column of only two, as the name of a label column does.
  int odd = 0;
};

HeaderVotes CountHeaderVotes(Sample rows, const ReadOptions& options, const Schema* schema) {
  HeaderVotes votes;
  const Sample below = rows.subspan(1);
  for (size_t cell = 0; cell < rows[0].cells.size(); ++cell) {
    const std::string& text = rows[0].cells[cell];
    if (IsMissing(text)) continue;
    if (FirstValueRecurs(rows, cell) || IsKnownLabel(text, options, schema)) {
      ++votes.values;
    } else if (LooksNumeric(text)) {
      ++votes.numbers;
    } else if (IsNumberColumn(below, cell)) {
      ++votes.names;
    } else if (HasTwoValues(below, cell)) {
      ++votes.odd;
    }
  }
  return votes;
}

struct DecimalVotes {
  char Winner() const { return point + comma == 0 ? '\0' : comma > point ? ',' : '.'; }

  // Cells that are numbers with only that mark.
  int point = 0;
  int comma = 0;
  bool has_integers = false;
  // A row whose cell, such as 1.234, is a different number with each mark.
  const SampleRow* unclear = nullptr;
};

DecimalVotes CountDecimalVotes(Sample rows, size_t cell) {
  DecimalVotes votes;
  if (!IsNumberColumn(rows, cell)) return votes;
  for (const SampleRow& row : rows) {
    const std::optional<double> point = ParseNumber(CellAt(row, cell), '.');
    const std::optional<double> comma = ParseNumber(CellAt(row, cell), ',');
    votes.point += point && !comma;
    votes.comma += comma && !point;
    if (!point || !comma) continue;
    votes.has_integers |= *point == *comma;
    if (*point != *comma && votes.unclear == nullptr) votes.unclear = &row;
  }
  return votes;
}

// The formats that fit the most values of a column, if that is over half of them.
std::vector<std::string> BestDateFormats(Sample rows, size_t cell, DateOrder order) {
  std::vector<std::string_view> values;
  for (const SampleRow& row : rows) {
    if (!IsMissing(CellAt(row, cell))) values.push_back(CellAt(row, cell));
  }
  const size_t candidates = std::count_if(values.begin(), values.end(), [](std::string_view text) {
    return text.size() >= 8 && absl::ascii_isdigit(text[0]) && !LooksNumeric(text);
  });
  if (2 * candidates <= values.size()) return {};
  std::vector<std::string> days = {"%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d-%b-%Y"};
  if (order != DateOrder::kMonthFirst) days.insert(days.end(), {"%d/%m/%Y", "%d-%m-%Y"});
  if (order != DateOrder::kDayFirst) days.insert(days.end(), {"%m/%d/%Y", "%m-%d-%Y"});
  std::vector<std::string> best;
  size_t most = values.size() / 2 + 1;
  for (const std::string& day : days) {
    for (const char* time : {"", " %H:%M", " %H:%M:%E*S", "T%H:%M:%E*S", "T%H:%M:%E*S%Ez"}) {
      const std::string format = day + time;
      const size_t fits = std::count_if(values.begin(), values.end(), [&](std::string_view text) {
        return ParseDate(text, format).has_value();
      });
      if (fits > most) best.clear();
      if (fits >= most) best.push_back(format);
      most = std::max(most, fits);
    }
  }
  return best;
}

}  // namespace

size_t SampleRow::FilledWidth() const {
  size_t width = cells.size();
  while (width > 0 && cells[width - 1].empty()) --width;
  return width;
}

bool LooksNumeric(std::string_view cell) {
  return ParseNumber(cell, '.') || ParseNumber(cell, ',');
}

bool IsNumberColumn(Sample rows, size_t cell) {
  int lead = 0;
  for (const SampleRow& row : rows) {
    if (!IsMissing(CellAt(row, cell))) lead += LooksNumeric(CellAt(row, cell)) ? 1 : -1;
  }
  return lead > 0;
}

bool FirstValueRecurs(Sample rows, size_t cell) {
  const std::string_view first = CellAt(rows[0], cell);
  return !first.empty() && std::any_of(rows.begin() + 1, rows.end(), [&](const SampleRow& row) {
    return CellAt(row, cell) == first && row.cells != rows[0].cells;
  });
}

absl::StatusOr<bool> DetectHeader(Sample rows, const ReadOptions& options, const Schema* schema) {
  if (options.header) return *options.header;
  if (HasKnownNames(rows[0], options, schema) || CountsFromZero(rows[0])) return true;
  const HeaderVotes votes = CountHeaderVotes(rows, options, schema);
  if (votes.numbers == 0 && votes.names > votes.values) return true;
  if (votes.names <= votes.values && votes.values + votes.numbers > 0) return false;
  if (votes.names == 0 && rows.size() == 1) return schema == nullptr;
  if (votes.names == 0 && votes.odd > 0) return true;
  return InvalidArgument("this row could hold column names or values; pass --header yes or no");
}

absl::Status DetectDecimals(const TextFile& file, Sample rows, Layout& layout) {
  std::vector<DecimalVotes> columns;
  DecimalVotes all;
  for (size_t cell = 0; cell < layout.cells; ++cell) {
    columns.push_back(CountDecimalVotes(rows, cell));
    all.point += columns.back().point;
    all.comma += columns.back().comma;
  }
  for (size_t cell = 0; cell < layout.cells; ++cell) {
    const DecimalVotes& votes = columns[cell];
    const char mark = votes.Winner() != '\0' ? votes.Winner() : all.Winner();
    layout.notations[cell].decimal = mark != '\0' ? mark : '.';
    if (mark != '\0' || votes.unclear == nullptr || layout.delimiter == ',') continue;
    // Points group thousands only where commas are decimal marks, and there files have semicolons.
    const std::string& text = votes.unclear->cells[cell];
    if (text.find(',') != std::string::npos || (layout.delimiter == ';' && votes.has_integers)) {
      return AtLine(InvalidArgument(Quote(text), " in ", DescribeCell(layout, cell),
                                    " could have a decimal mark or a thousands mark; pass "
                                    "--decimal . or --decimal ,"),
                    file, votes.unclear->at.line);
    }
  }
  return absl::OkStatus();
}

absl::Status DetectDates(const TextFile& file, Sample rows, DateOrder order, Layout& layout) {
  for (size_t cell = 0; cell < layout.cells; ++cell) {
    const std::vector<std::string> formats = BestDateFormats(rows, cell, order);
    if (formats.empty()) continue;
    layout.notations[cell].date_format = formats[0];
    if (formats.size() == 1) continue;
    const SampleRow& row = *std::find_if(rows.begin(), rows.end(), [&](const SampleRow& other) {
      return ParseDate(CellAt(other, cell), formats[0]).has_value();
    });
    return AtLine(
        InvalidArgument(Quote(row.cells[cell]), " in ", DescribeCell(layout, cell),
                        " could start with the day or the month; pass --dates dmy or mdy"),
        file, row.at.line);
  }
  return absl::OkStatus();
}

}  // namespace sluice::data
