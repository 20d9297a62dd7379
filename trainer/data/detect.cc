#include <algorithm>
#include <map>
#include <tuple>

#include "absl/strings/ascii.h"
#include "core/status.h"
#include "core/text.h"
#include "trainer/data/layout.h"
#include "trainer/data/libsvm.h"
#include "trainer/data/sample.h"

namespace sluice::data {
namespace {

constexpr size_t kSampleRows = 400;
constexpr size_t kSampleBytes = 4 << 20;
constexpr size_t kMaxCells = 100'000;

// The first rows as one delimiter cuts them.
struct Trial {
  char delimiter = kNoDelimiter;
  std::vector<SampleRow> rows;
  // The commonest number of cells above one, and the rows that have it.
  size_t cells = 0;
  size_t agreeing = 0;
  // What ended the sample early.
  absl::Status status;
};

Trial TryDelimiter(const TextFile& file, char delimiter) {
  Trial trial{.delimiter = delimiter};
  RecordReader reader(file, delimiter, {file.begin()}, file.end());
  CellSplitter splitter(delimiter);
  std::map<size_t, size_t> widths;
  for (Record record; trial.rows.size() < kSampleRows;) {
    const absl::StatusOr<bool> more = reader.Next(record);
    trial.status = more.status();
    if (!more.value_or(false) || (record.at.offset > kSampleBytes && trial.rows.size() > 3)) break;
    // Bad text is ignored here, because the pass over the whole file reports it with its line.
    splitter.Split(record.text).IgnoreError();
    const std::vector<std::string_view>& cells = splitter.cells();
    trial.rows.push_back({{cells.begin(), cells.end()}, record.at});
    if (cells.size() > 1 && ++widths[cells.size()] >= trial.agreeing) {
      trial.cells = cells.size();
      trial.agreeing = widths[cells.size()];
    }
  }
  return trial;
}

// Whether every cut lies between two digits, as it does if the commas are decimal marks.
bool CutsOnlyNumbers(const Trial& trial) {
  for (const SampleRow& row : trial.rows) {
    for (size_t i = 1; i < row.cells.size(); ++i) {
      const std::string& left = row.cells[i - 1];
      if (left.empty() || !absl::ascii_isdigit(left.back()) ||
          !absl::ascii_isdigit(row.cells[i][0])) {
        return false;
      }
    }
  }
  return true;
}

absl::StatusOr<Trial> ChooseDelimiter(const TextFile& file, const std::string& given) {
  if (given == "tab" || given == "\\t") return TryDelimiter(file, '\t');
  if (given == "space") return TryDelimiter(file, ' ');
  if (given.size() > 1 || given.find_first_of("\"\r\n") != std::string::npos) {
    return InvalidArgument("--delimiter ", Quote(given), " is not one character, tab or space");
  }
  if (!given.empty()) return TryDelimiter(file, given[0]);
  const auto merit = [](const Trial& trial) {
    const bool decimal_commas = trial.delimiter == ',' && CutsOnlyNumbers(trial);
    return std::tuple(trial.agreeing, trial.delimiter == '\t', !decimal_commas, trial.cells);
  };
  Trial best = TryDelimiter(file, ',');
  for (const char delimiter : {'\t', ';', '|'}) {
    Trial trial = TryDelimiter(file, delimiter);
    // The wrong delimiter may read past a broken quote that stops the right one.
    const bool fair = best.status.ok() || trial.cells > best.cells;
    if (fair && trial.agreeing > 0 && merit(trial) > merit(best)) best = std::move(trial);
  }
  if (!best.status.ok() || 2 * best.agreeing >= best.rows.size()) return best;
  Trial spaces = TryDelimiter(file, ' ');
  return spaces.agreeing > 2 * best.agreeing ? std::move(spaces) : std::move(best);
}

// Whether the first row is a title or a note: far from full, and unlike the rows below.
bool IsTitle(Sample rows, const Layout& layout) {
  const std::vector<std::string>& cells = rows[0].cells;
  if (cells[0].starts_with('#') && cells.size() != layout.cells) return true;
  const size_t filled = cells.size() - std::count(cells.begin(), cells.end(), "");
  return rows[0].FilledWidth() < layout.least_cells && 2 * filled <= layout.least_cells + 1 &&
         !LooksNumeric(cells[0]) && !FirstValueRecurs(rows, 0);
}

// The number of rows above the table.
size_t CountTitles(Sample rows, const Layout& layout, const ReadOptions& options,
                   const Schema* schema) {
  size_t titles = 0;
  while (titles + 1 < rows.size() && IsTitle(rows.subspan(titles), layout)) ++titles;
  // Nothing above a header is data, whatever it looks like.
  size_t full = titles;
  while (full + 1 < rows.size() && rows[full].cells.size() != layout.cells) ++full;
  const bool above_header = full > titles && rows[titles].cells.size() < layout.least_cells &&
                            DetectHeader(rows.subspan(full), options, schema).value_or(false);
  return above_header ? full : titles;
}

absl::StatusOr<Layout> MeasureTable(const TextFile& file, const Trial& trial) {
  if (trial.agreeing < 2) RETURN_IF_ERROR(trial.status);
  if (trial.rows.empty()) return InvalidArgument(file.name(), " is empty");
  Layout layout{.delimiter = trial.delimiter, .cells = std::max<size_t>(trial.cells, 1)};
  if (layout.cells > kMaxCells) {
    return InvalidArgument(file.name(), " has over ", kMaxCells, " columns; save it as LIBSVM");
  }
  layout.least_cells = 1;
  for (const SampleRow& row : trial.rows) {
    if (row.cells.size() != layout.cells) continue;
    layout.least_cells = std::max(layout.least_cells, row.FilledWidth());
  }
  layout.names.resize(layout.cells);
  return layout;
}

absl::Status TakeHeader(const SampleRow& row, Layout& layout) {
  if (row.FilledWidth() > layout.cells || row.cells.size() < layout.least_cells) {
    return InvalidArgument("the header has ", row.FilledWidth(), " names, but the rows have ",
                           layout.least_cells, " cells");
  }
  layout.least_cells = std::max(layout.least_cells, row.FilledWidth());
  for (size_t cell = 0; cell < row.FilledWidth(); ++cell) {
    if (!IsUtf8(row.cells[cell])) {
      return InvalidArgument("the header is not UTF-8; pass --encoding, such as WINDOWS-1252");
    }
    layout.names[cell] = row.cells[cell];
  }
  return absl::OkStatus();
}

absl::StatusOr<Layout> DetectTable(const TextFile& file, const ReadOptions& options,
                                   const Schema* schema) {
  ASSIGN_OR_RETURN(const Trial trial, ChooseDelimiter(file, options.delimiter));
  ASSIGN_OR_RETURN(Layout layout, MeasureTable(file, trial));
  Sample rows = trial.rows;
  layout.title_lines = static_cast<int64_t>(CountTitles(rows, layout, options, schema));
  rows = rows.subspan(layout.title_lines);
  const absl::StatusOr<bool> header = DetectHeader(rows, options, schema);
  // Doubt about the header is an error only if the first row has the right width. A row of another
  // width is refused later, with an error about its width.
  if (rows[0].cells.size() == layout.cells) {
    RETURN_IF_ERROR(AtLine(header.status(), file, rows[0].at.line));
  }
  layout.has_header = header.value_or(false);
  if (layout.has_header) {
    RETURN_IF_ERROR(AtLine(TakeHeader(rows[0], layout), file, rows[0].at.line));
    rows = rows.subspan(1);
  }
  if (rows.empty()) {
    RETURN_IF_ERROR(trial.status);
    return InvalidArgument(file.name(), " has a header but no data rows");
  }
  layout.start = rows[0].at;
  layout.notations.assign(layout.cells, {.decimal = options.decimal[0]});
  RETURN_IF_ERROR(DetectDates(file, rows, options.dates, layout));
  if (options.decimal.empty()) RETURN_IF_ERROR(DetectDecimals(file, rows, layout));
  return layout;
}

}  // namespace

absl::StatusOr<Layout> DetectLayout(const TextFile& file, const ReadOptions& options,
                                    const Schema* schema) {
  if (!options.decimal.empty() && options.decimal != "." && options.decimal != ",") {
    return InvalidArgument("--decimal ", Quote(options.decimal), " is neither . nor ,");
  }
  Format format = options.format;
  if (format == Format::kAuto && LooksLikeLibsvm(file)) format = Format::kLibsvm;
  if (schema != nullptr && schema->format == Format::kLibsvm) return DetectLibsvm(file);
  if (format != Format::kLibsvm) return DetectTable(file, options, schema);
  if (schema == nullptr) return DetectLibsvm(file);
  return InvalidArgument(file.name(), " is LIBSVM, but the training file was a table");
}

}  // namespace sluice::data
