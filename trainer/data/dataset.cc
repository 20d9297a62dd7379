#include "trainer/data/dataset.h"

#include <set>

#include "absl/strings/str_join.h"
#include "core/hash.h"
#include "core/status.h"
#include "core/text.h"
#include "trainer/data/csv.h"
#include "trainer/data/dataset_state.h"
#include "trainer/data/fixed_schema.h"
#include "trainer/data/libsvm.h"

namespace sluice::data {
namespace {

// Indexes the data rows of a file, and shows each to `visit`.
template <typename Visit>
absl::Status ScanRows(SourceFile& file, DatasetState& state, Visit visit) {
  RecordReader reader(file.text, file.layout.delimiter, file.layout.start, file.text.end());
  for (Record record;;) {
    ASSIGN_OR_RETURN(const bool found, reader.Next(record));
    if (!found) return absl::OkStatus();
    RETURN_IF_ERROR(AtLine(visit(record), file.text, record.at.line));
    ++file.rows;
    state.index.AddRow(file.base + record.at.offset);
    state.hash = HashBytes(record.text, state.hash);
  }
}

// What the first file's layout says of the schema, which helps to find the headers of the others.
Schema OutlineOf(const Layout& layout) {
  Schema outline{.format = layout.format};
  for (size_t cell = 0; cell < layout.least_cells; ++cell) {
    outline.columns.push_back({.name = layout.names[cell]});
  }
  return outline;
}

absl::Status LearnSchema(const ReadOptions& options, DatasetState& state) {
  SourceFile& first = state.files.front();
  ASSIGN_OR_RETURN(first.layout, DetectLayout(first.text, options, nullptr));
  const auto made = first.layout.format == Format::kLibsvm ? MakeLibsvmLearner(options)
                                                           : MakeCsvLearner(first.layout, options);
  RETURN_IF_ERROR(Annotate(made.status(), first.text.name()));
  SchemaLearner& learner = **made;
  LabelTally labels(learner.DescribeLabel());
  const Schema outline = OutlineOf(first.layout);
  for (SourceFile& file : state.files) {
    if (&file != &first) {
      ASSIGN_OR_RETURN(file.layout, DetectLayout(file.text, options, &outline));
    }
    RETURN_IF_ERROR(Annotate(learner.StartFile(file.text, file.layout), file.text.name()));
    RETURN_IF_ERROR(
        ScanRows(file, state, [&](const Record& record) { return learner.Add(record, labels); }));
  }
  state.schema.format = outline.format;
  ASSIGN_OR_RETURN(state.schema.columns, learner.Finish(state.name));
  ASSIGN_OR_RETURN(state.positive_rows, labels.Resolve(state.name, options, state.schema));
  for (SourceFile& file : state.files) file.layout.cell_of.resize(state.schema.columns.size());
  return absl::OkStatus();
}

// A file to be scored may keep its label column and leave it empty.
absl::StatusOr<bool> FirstLabelIsEmpty(const Schema& schema, const SourceFile& file) {
  const Layout& layout = file.layout;
  RecordReader reader(file.text, layout.delimiter, layout.start, file.text.end());
  Record record;
  RETURN_IF_ERROR(reader.Next(record).status());
  CellSplitter splitter(layout.delimiter);
  RETURN_IF_ERROR(AtLine(SplitRow(layout, record.text, splitter), file.text, record.at.line));
  const std::string_view label = splitter.cells()[layout.cell_of[schema.label_column()]];
  return label.empty() || label == "?";
}

absl::Status CheckRows(const ReadOptions& options, Labels labels, SourceFile& file,
                       DatasetState& state) {
  Layout& layout = file.layout;
  ASSIGN_OR_RETURN(layout, DetectLayout(file.text, options, &state.schema));
  if (layout.format == Format::kCsv) {
    RETURN_IF_ERROR(Annotate(MatchColumns(state.schema, labels, layout), file.text.name()));
    if (layout.has_labels && labels == Labels::kOptional) {
      ASSIGN_OR_RETURN(const bool empty, FirstLabelIsEmpty(state.schema, file));
      layout.has_labels = !empty;
    }
  }
  layout.has_labels |= labels == Labels::kRequired;
  if (const SourceFile& first = state.files.front(); layout.has_labels != first.layout.has_labels) {
    return InvalidArgument("only one of ", first.text.name(), " and ", file.text.name(),
                           " has labels; score them apart");
  }
  const std::unique_ptr<RowEncoder> encoder = MakeEncoder(state.schema, layout);
  Features row;
  return ScanRows(file, state, [&](const Record& record) {
    row.dense.clear();
    row.ids.clear();
    row.sequence_ends.clear();
    row.labels.clear();
    RETURN_IF_ERROR(encoder->Encode(record.text, row));
    state.positive_rows += row.labels[0] > 0;
    return absl::OkStatus();
  });
}

absl::StatusOr<std::vector<TextFile>> OpenTexts(const std::vector<std::string>& paths,
                                                const ReadOptions& options) {
  std::vector<TextFile> texts;
  for (const std::string& path : paths) {
    ASSIGN_OR_RETURN(texts.emplace_back(), TextFile::Open(path, options.encoding));
  }
  return texts;
}

std::string NameOfAll(const std::vector<TextFile>& texts) {
  const std::string& first = texts.front().name();
  if (texts.size() == 1) return first;
  return Cat(first, " and ",
             texts.size() == 2 ? texts[1].name() : Cat(texts.size() - 1, " more files"));
}

// What was found in one file, with "; " before each remark.
std::string DescribeLayout(const Layout& layout) {
  std::string text = layout.has_header ? "; a header" : "";
  if (layout.title_lines > 0) {
    text += Cat("; skipped ", layout.title_lines, " title line", layout.title_lines > 1 ? "s" : "");
  }
  const std::set<int> read(layout.cell_of.begin(), layout.cell_of.end());
  std::vector<std::string> extra;
  for (int cell = 0; cell < layout.names.size(); ++cell) {
    if (!layout.names[cell].empty() && !read.contains(cell)) extra.push_back(layout.names[cell]);
  }
  if (!extra.empty()) text += Cat("; the model has no column ", Quote(absl::StrJoin(extra, ", ")));
  return text;
}

}  // namespace

absl::StatusOr<Dataset> Dataset::Load(std::vector<TextFile> texts, const Schema* schema,
                                      const ReadOptions& options, Labels labels) {
  if (texts.empty()) return InvalidArgument("a dataset needs a file");
  auto state = std::make_shared<DatasetState>();
  state->name = NameOfAll(texts);
  for (TextFile& text : texts) {
    const uint64_t base = state->files.empty() ? 0 : state->bytes();
    state->files.push_back({.text = std::move(text), .base = base});
  }
  if (schema == nullptr) {
    RETURN_IF_ERROR(LearnSchema(options, *state));
  } else {
    state->schema = *schema;
    for (SourceFile& file : state->files) RETURN_IF_ERROR(CheckRows(options, labels, file, *state));
  }
  return Dataset(std::move(state));
}

absl::StatusOr<Dataset> Dataset::Open(const std::vector<std::string>& paths,
                                      const ReadOptions& options) {
  ASSIGN_OR_RETURN(std::vector<TextFile> texts, OpenTexts(paths, options));
  return Load(std::move(texts), nullptr, options, Labels::kRequired);
}

absl::StatusOr<Dataset> Dataset::OpenLike(const Schema& schema,
                                          const std::vector<std::string>& paths,
                                          const ReadOptions& options, Labels labels) {
  ASSIGN_OR_RETURN(std::vector<TextFile> texts, OpenTexts(paths, options));
  return Load(std::move(texts), &schema, options, labels);
}

absl::StatusOr<Dataset> Dataset::ParseAll(std::vector<Text> texts, const ReadOptions& options) {
  std::vector<TextFile> files;
  for (Text& text : texts) {
    ASSIGN_OR_RETURN(
        files.emplace_back(),
        TextFile::FromBytes(std::move(text.name), std::move(text.bytes), options.encoding));
  }
  return Load(std::move(files), nullptr, options, Labels::kRequired);
}

absl::StatusOr<Dataset> Dataset::Parse(std::string name, std::string bytes,
                                       const ReadOptions& options) {
  std::vector<Text> texts;
  texts.push_back({std::move(name), std::move(bytes)});
  return ParseAll(std::move(texts), options);
}

absl::StatusOr<Dataset> Dataset::ParseLike(const Schema& schema, std::string name,
                                           std::string bytes, const ReadOptions& options,
                                           Labels labels) {
  std::vector<TextFile> files(1);
  ASSIGN_OR_RETURN(files[0],
                   TextFile::FromBytes(std::move(name), std::move(bytes), options.encoding));
  return Load(std::move(files), &schema, options, labels);
}

absl::Status Dataset::CheckFlagsFitSchema(const ReadOptions& options) const {
  return CheckFlagsFit(schema(), state_->files.front().layout, options);
}

const std::string& Dataset::name() const { return state_->name; }

const Schema& Dataset::schema() const { return state_->schema; }

int64_t Dataset::rows() const { return state_->index.rows(); }

bool Dataset::has_labels() const { return state_->files.front().layout.has_labels; }

int64_t Dataset::positive_rows() const { return state_->positive_rows; }

uint64_t Dataset::hash() const { return state_->hash; }

std::string Dataset::Describe() const {
  const std::vector<SourceFile>& files = state_->files;
  const Layout& first = files.front().layout;
  std::string text = Cat(name(), ": ", rows(), " rows, ");
  if (has_labels()) {
    text += Cat(positive_rows(), " labelled ", Quote(absl::StrJoin(schema().positives, ", ")));
    if (first.format == Format::kCsv) {
      text += " in " + DescribeCell(first, first.cell_of[schema().label_column()]);
    }
  } else {
    text += "no labels";
  }
  text += "; " + schema().Describe();
  if (files.size() == 1) return text + DescribeLayout(first);
  for (const SourceFile& file : files) {
    text += Cat("\n  ", file.text.name(), ": ", file.rows, " rows", DescribeLayout(file.layout));
  }
  return text;
}

}  // namespace sluice::data
