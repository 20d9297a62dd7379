#include "trainer/data/csv.h"

#include <numeric>

#include "core/status.h"
#include "core/text.h"
#include "trainer/data/values.h"

namespace sluice::data {
namespace {

// The value that a missing cell hashes, in any column.
constexpr uint64_t kMissingValue = 0;

// `column` counts in the first training file, as --categorical does.
absl::Status NotANumber(const Layout& layout, size_t cell, size_t column, std::string_view text) {
  return InvalidArgument(
      DescribeCell(layout, cell),
      layout.notations[cell].date_format.empty() ? " holds numbers" : " holds dates",
      ", but here it has ", Quote(text),
      "; correct or empty the cell, or train with --categorical ", column);
}

struct ColumnProfile {
  // Set by a flag; otherwise the values decide.
  std::optional<ColumnKind> kind;
  NumberStatistics numbers;
  bool ever_filled = false;
  int64_t texts = 0;
  // The error to give if the first cell with text turns out to be a mistake.
  absl::Status first_text;
};

class CsvLearner final : public SchemaLearner {
 public:
  explicit CsvLearner(const Layout& first)
      : first_(first), profiles_(first.cells, {.numbers = NumberStatistics(first.cells)}) {}

  absl::Status ApplyFlags(const ReadOptions& options) {
    // pandas and R write row numbers under an empty first name.
    if (first_.has_header && first_.names[0].empty()) profiles_[0].kind = ColumnKind::kIgnored;
    RETURN_IF_ERROR(SetKind("--categorical", options.categorical, ColumnKind::kCategory));
    RETURN_IF_ERROR(SetKind("--ignore", options.ignore, ColumnKind::kIgnored));
    label_ = first_.least_cells - 1;
    if (!options.label.empty()) {
      ASSIGN_OR_RETURN(label_, FindCell(first_, "--label", options.label));
    }
    while (options.label.empty() && label_ > 0 && profiles_[label_].kind == ColumnKind::kIgnored) {
      --label_;
    }
    profiles_[label_].kind = ColumnKind::kLabel;
    return absl::OkStatus();
  }

  absl::Status StartFile(const TextFile& file, Layout& layout) override {
    file_ = &file;
    layout_ = &layout;
    splitter_ = std::make_unique<CellSplitter>(layout.delimiter);
    const bool by_name = &layout != &first_ && first_.has_header && layout.has_header;
    return by_name ? MatchNames(layout) : MatchPositions(layout);
  }

  absl::Status Add(const Record& record, LabelTally& labels) override {
    RETURN_IF_ERROR(SplitRow(*layout_, record.text, *splitter_));
    const std::vector<std::string_view>& cells = splitter_->cells();
    for (size_t column = 0; column < profiles_.size(); ++column) {
      const int cell = layout_->cell_of[column];
      if (cell < 0) continue;
      ColumnProfile& profile = profiles_[column];
      profile.ever_filled |= !cells[cell].empty();
      if (profile.kind) continue;
      if (const std::optional<double> number = layout_->notations[cell].Parse(cells[cell])) {
        profile.numbers.Add(*number);
      } else if (!IsMissing(cells[cell]) && profile.texts++ == 0) {
        profile.first_text =
            AtLine(NotANumber(*layout_, cell, column, cells[cell]), *file_, record.at.line);
      }
    }
    return labels.Add(cells[layout_->cell_of[label_]], *file_, record.at.line);
  }

  absl::StatusOr<std::vector<Column>> Finish(const std::string& name) override {
    size_t width = first_.cells;
    while (width > first_.least_cells && !profiles_[width - 1].ever_filled) --width;
    std::vector<Column> columns;
    bool has_features = false;
    for (size_t cell = 0; cell < width; ++cell) {
      ASSIGN_OR_RETURN(Column column, Decide(profiles_[cell]));
      column.name = first_.names[cell];
      has_features |= column.kind == ColumnKind::kNumber || column.kind == ColumnKind::kCategory;
      columns.push_back(std::move(column));
    }
    if (has_features) return columns;
    return InvalidArgument(name, " has no column besides the label");
  }

  std::string DescribeLabel() const override {
    return Cat("the label is ", DescribeCell(first_, label_), "; --label names another");
  }

 private:
  absl::Status MatchNames(Layout& layout) {
    Schema wanted;
    for (size_t column = 0; column < profiles_.size(); ++column) {
      ColumnProfile& profile = profiles_[column];
      // Delimiters at the end of the first file's lines make no columns that others must have.
      const bool padding = column >= first_.least_cells && !profile.ever_filled;
      if (padding && column != label_) profile.kind = ColumnKind::kIgnored;
      wanted.columns.push_back(
          {first_.names[column], profile.kind.value_or(ColumnKind::kCategory)});
    }
    return MatchColumns(wanted, Labels::kRequired, layout);
  }

  absl::Status MatchPositions(Layout& layout) {
    if (layout.has_header && &layout != &first_) {
      if (!later_header_.empty() && later_header_ != layout.names) {
        return InvalidArgument(
            "its header differs from an earlier file's, and the first training file has none to "
            "match them by; put a file with a header first");
      }
      later_header_ = layout.names;
    }
    if (layout.least_cells > first_.cells || layout.cells < first_.least_cells) {
      return InvalidArgument("rows have ", layout.least_cells,
                             " cells, but the first training file's have ", first_.least_cells);
    }
    layout.cells = first_.cells;
    layout.names.resize(layout.cells);
    layout.notations.resize(layout.cells);
    layout.cell_of.resize(layout.cells);
    std::iota(layout.cell_of.begin(), layout.cell_of.end(), 0);
    return absl::OkStatus();
  }

  absl::Status SetKind(std::string_view flag, const std::vector<std::string>& columns,
                       ColumnKind kind) {
    for (const std::string& column : columns) {
      ASSIGN_OR_RETURN(const size_t cell, FindCell(first_, flag, column));
      profiles_[cell].kind = kind;
    }
    return absl::OkStatus();
  }

  static absl::StatusOr<Column> Decide(ColumnProfile& profile) {
    const int64_t numbers = profile.numbers.count();
    if (profile.kind) return Column{.kind = *profile.kind};
    if (profile.texts == 0) {
      return numbers > 0 ? profile.numbers.ToColumn() : Column{.kind = ColumnKind::kIgnored};
    }
    // A few words among numbers are probably mistakes, and must not turn the numbers into names.
    if (numbers >= 9 * profile.texts || (profile.texts == 1 && numbers > 2)) {
      return profile.first_text;
    }
    return Column{.kind = ColumnKind::kCategory};
  }

  const Layout& first_;
  // One for each cell of the first file.
  std::vector<ColumnProfile> profiles_;
  size_t label_ = 0;

  std::vector<std::string> later_header_;

  // The file that is being read.
  const TextFile* file_ = nullptr;
  const Layout* layout_ = nullptr;
  std::unique_ptr<CellSplitter> splitter_;
};

class CsvEncoder final : public RowEncoder {
 public:
  CsvEncoder(const Schema& schema, const Layout& layout)
      : schema_(schema), layout_(layout), splitter_(layout.delimiter) {}

  absl::Status Encode(std::string_view record, Features& out) override {
    RETURN_IF_ERROR(SplitRow(layout_, record, splitter_));
    const size_t dense_before = out.dense.size();
    float label = 0;
    uint64_t slot = 0;
    for (size_t i = 0; i < schema_.columns.size(); ++i) {
      const Column& column = schema_.columns[i];
      const int cell = layout_.cell_of[i];
      if (cell < 0 || column.kind == ColumnKind::kIgnored) continue;
      const std::string_view text = splitter_.cells()[cell];
      if (column.kind == ColumnKind::kLabel) {
        if (!layout_.has_labels) continue;
        const absl::StatusOr<float> encoded = EncodeLabel(schema_, text);
        if (!encoded.ok()) return Annotate(encoded.status(), DescribeCell(layout_, cell));
        label = *encoded;
        continue;
      }
      uint64_t value = kMissingValue;
      if (column.kind == ColumnKind::kNumber) {
        const std::optional<double> number = layout_.notations[cell].Parse(text);
        if (!number && !IsMissing(text)) return NotANumber(layout_, cell, i, text);
        out.dense.push_back(number ? Standardize(column, *number) : 0);
        if (number) value = BucketOf(column, *number);
      } else if (!IsMissing(text)) {
        value = HashBytes(text);
      }
      out.ids.push_back(FeatureId(slot++, value));
      out.sequence_ends.push_back(out.ids.size());
    }
    if (out.dense.size() == dense_before) out.dense.push_back(0);
    out.labels.push_back(label);
    return absl::OkStatus();
  }

 private:
  const Schema& schema_;
  const Layout& layout_;
  CellSplitter splitter_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<SchemaLearner>> MakeCsvLearner(const Layout& layout,
                                                              const ReadOptions& options) {
  if (layout.cells < 2) {
    return InvalidArgument("no delimiter was found; pass --delimiter, or --format libsvm");
  }
  auto learner = std::make_unique<CsvLearner>(layout);
  RETURN_IF_ERROR(learner->ApplyFlags(options));
  return std::unique_ptr<SchemaLearner>(std::move(learner));
}

std::unique_ptr<RowEncoder> MakeCsvEncoder(const Schema& schema, const Layout& layout) {
  return std::make_unique<CsvEncoder>(schema, layout);
}

}  // namespace sluice::data
