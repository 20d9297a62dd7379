#include "trainer/data/dataset.h"

#include <numeric>

#include "core/hash.h"
#include "core/status.h"
#include "core/text.h"
#include "trainer/data/csv.h"
#include "trainer/data/dataset_state.h"
#include "trainer/data/libsvm.h"

namespace sluice::data {
namespace {

// Indexes the data rows, and shows each to `visit`.
template <typename Visit>
absl::Status ScanRows(DatasetState& state, Visit visit) {
  RecordReader reader(state.file, state.layout.delimiter, state.layout.start, state.file.end());
  for (Record record;;) {
    ASSIGN_OR_RETURN(const bool found, reader.Next(record));
    if (!found) return absl::OkStatus();
    RETURN_IF_ERROR(AtLine(visit(record), state.file, record.at.line));
    state.index.AddRow(record.at.offset);
    state.hash = HashBytes(record.text, state.hash);
  }
}

absl::Status LearnSchema(const ReadOptions& options, DatasetState& state) {
  Layout& layout = state.layout;
  const auto learner = layout.format == Format::kLibsvm ? MakeLibsvmLearner(options)
                                                        : MakeCsvLearner(layout, options);
  RETURN_IF_ERROR(Annotate(learner.status(), state.file.name()));
  LabelTally labels;
  RETURN_IF_ERROR(
      ScanRows(state, [&](const Record& record) { return (*learner)->Add(record, labels); }));
  state.schema.format = layout.format;
  ASSIGN_OR_RETURN(state.schema.columns, (*learner)->Finish(state.file));
  ASSIGN_OR_RETURN(state.positive_rows, labels.Resolve(state.file, options, state.schema));
  layout.cell_of.resize(state.schema.columns.size());
  std::iota(layout.cell_of.begin(), layout.cell_of.end(), 0);
  return absl::OkStatus();
}

// A file to be scored may keep its label column and leave it empty.
absl::StatusOr<bool> FirstLabelIsEmpty(const DatasetState& state) {
  const Layout& layout = state.layout;
  RecordReader reader(state.file, layout.delimiter, layout.start, state.file.end());
  Record record;
  RETURN_IF_ERROR(reader.Next(record).status());
  CellSplitter splitter(layout.delimiter);
  RETURN_IF_ERROR(AtLine(SplitRow(layout, record.text, splitter), state.file, record.at.line));
  for (size_t i = 0; i < state.schema.columns.size(); ++i) {
    if (state.schema.columns[i].kind != ColumnKind::kLabel) continue;
    const std::string_view label = splitter.cells()[layout.cell_of[i]];
    return label.empty() || label == "?";
  }
  return false;
}

absl::Status CheckRows(Labels labels, DatasetState& state) {
  Layout& layout = state.layout;
  if (layout.format == Format::kCsv) {
    RETURN_IF_ERROR(Annotate(MatchColumns(state.schema, labels, layout), state.file.name()));
    if (layout.has_labels && labels == Labels::kOptional) {
      ASSIGN_OR_RETURN(const bool empty, FirstLabelIsEmpty(state));
      layout.has_labels = !empty;
    }
  }
  layout.has_labels |= labels == Labels::kRequired;
  const std::unique_ptr<RowEncoder> encoder = MakeEncoder(state.schema, layout);
  Features row;
  return ScanRows(state, [&](const Record& record) {
    row.dense.clear();
    row.ids.clear();
    row.sequence_ends.clear();
    row.labels.clear();
    RETURN_IF_ERROR(encoder->Encode(record.text, row));
    state.positive_rows += row.labels[0] > 0;
    return absl::OkStatus();
  });
}

}  // namespace

absl::StatusOr<Dataset> Dataset::Load(absl::StatusOr<TextFile> file, const Schema* schema,
                                      const ReadOptions& options, Labels labels) {
  auto state = std::make_shared<DatasetState>();
  ASSIGN_OR_RETURN(state->file, std::move(file));
  ASSIGN_OR_RETURN(state->layout, DetectLayout(state->file, options, schema));
  if (schema != nullptr) state->schema = *schema;
  RETURN_IF_ERROR(schema == nullptr ? LearnSchema(options, *state) : CheckRows(labels, *state));
  return Dataset(std::move(state));
}

absl::StatusOr<Dataset> Dataset::Open(const std::string& path, const ReadOptions& options) {
  return Load(TextFile::Open(path, options.encoding), nullptr, options, Labels::kRequired);
}

absl::StatusOr<Dataset> Dataset::OpenLike(const Schema& schema, const std::string& path,
                                          const ReadOptions& options, Labels labels) {
  return Load(TextFile::Open(path, options.encoding), &schema, options, labels);
}

absl::StatusOr<Dataset> Dataset::Parse(std::string name, std::string bytes,
                                       const ReadOptions& options) {
  return Load(TextFile::FromBytes(std::move(name), std::move(bytes), options.encoding), nullptr,
              options, Labels::kRequired);
}

absl::StatusOr<Dataset> Dataset::ParseLike(const Schema& schema, std::string name,
                                           std::string bytes, const ReadOptions& options,
                                           Labels labels) {
  return Load(TextFile::FromBytes(std::move(name), std::move(bytes), options.encoding), &schema,
              options, labels);
}

const std::string& Dataset::name() const { return state_->file.name(); }

const Schema& Dataset::schema() const { return state_->schema; }

int64_t Dataset::rows() const { return state_->index.rows(); }

bool Dataset::has_labels() const { return state_->layout.has_labels; }

int64_t Dataset::positive_rows() const { return state_->positive_rows; }

uint64_t Dataset::hash() const { return state_->hash; }

std::string Dataset::Describe() const {
  const Layout& layout = state_->layout;
  std::string text = Cat(name(), ": ", rows(), " rows, ");
  text += has_labels() ? Cat(positive_rows(), " labelled ", Quote(schema().positive)) : "no labels";
  text += "; " + schema().Describe();
  if (layout.has_header) text += "; a header";
  if (layout.title_lines > 0) {
    text += Cat("; skipped ", layout.title_lines, " title line", layout.title_lines > 1 ? "s" : "");
  }
  return text;
}

}  // namespace sluice::data
