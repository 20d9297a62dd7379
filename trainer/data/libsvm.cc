#include "trainer/data/libsvm.h"

#include <bit>
#include <charconv>

#include "core/status.h"
#include "core/text.h"
#include "trainer/data/values.h"

namespace sluice::data {
namespace {

// A file whose indices all lie below this also gets a dense feature and buckets for each.
constexpr uint64_t kMaxDenseIndices = 1024;

struct SparsePair {
  uint64_t index = 0;
  double value = 0;
};

std::string_view TakeWord(std::string_view& text) {
  const auto is_space = [](char c) { return static_cast<unsigned char>(c) <= ' '; };
  const auto begin = std::find_if_not(text.begin(), text.end(), is_space);
  const auto end = std::find_if(begin, text.end(), is_space);
  const std::string_view word(begin, end);
  text = {end, text.end()};
  return word;
}

bool IsTwoNumbers(std::string_view word) {
  const size_t colon = word.find(':');
  return colon != std::string_view::npos && ParsePlainNumber(word.substr(0, colon)) &&
         ParsePlainNumber(word.substr(colon + 1));
}

struct SparseRow {
  absl::Status Parse(std::string_view text) {
    text = text.substr(0, text.find('#'));
    first_word = TakeWord(text);
    label = first_word.find(':') == std::string_view::npos ? first_word : "";
    pairs.clear();
    if (label.empty() && IsTwoNumbers(first_word)) return ParseUnlabelled(text);
    if (label.empty()) RETURN_IF_ERROR(AddPairs(first_word));
    RETURN_IF_ERROR(AddPairs(text));
    return SortPairs();
  }

  absl::Status RequireLabel() const {
    if (!label.empty()) return absl::OkStatus();
    return InvalidArgument("the label is missing", WeightAdvice());
  }

  // Some programs begin a row with LABEL:WEIGHT, which looks like a pair.
  std::string WeightAdvice() const {
    if (!IsTwoNumbers(first_word)) return "";
    return Cat("; if ", Quote(first_word),
               " is LABEL:WEIGHT, remove the weights, because every row counts the same");
  }

  // The first word is read last, so that a row that begins with -1:0.5 still shows its pairs to
  // LooksLikeLibsvm.
  absl::Status ParseUnlabelled(std::string_view rest) {
    RETURN_IF_ERROR(AddPairs(rest));
    absl::Status status = AddPair(first_word);
    if (status.ok()) status = SortPairs();
    return status.ok() ? status : InvalidArgument(status.message(), WeightAdvice());
  }

  absl::Status AddPairs(std::string_view text) {
    for (std::string_view word = TakeWord(text); !word.empty(); word = TakeWord(text)) {
      if (!word.starts_with("qid:")) RETURN_IF_ERROR(AddPair(word));
    }
    return absl::OkStatus();
  }

  absl::Status SortPairs() {
    const auto before = [](SparsePair a, SparsePair b) { return a.index < b.index; };
    if (!std::is_sorted(pairs.begin(), pairs.end(), before)) {
      std::sort(pairs.begin(), pairs.end(), before);
    }
    for (size_t i = 1; i < pairs.size(); ++i) {
      if (pairs[i].index != pairs[i - 1].index) continue;
      return InvalidArgument("index ", pairs[i].index, " appears twice");
    }
    return absl::OkStatus();
  }

  absl::Status AddPair(std::string_view word) {
    uint64_t index = 0;
    const char* end = word.data() + word.size();
    const auto result = std::from_chars(word.data(), end, index);
    if (result.ec == std::errc() && result.ptr != end && *result.ptr == ':') {
      const std::string_view text(result.ptr + 1, end);
      const std::optional<double> value = ParsePlainNumber(text);
      if (value && *value != 0) pairs.push_back({index, *value});
      if (value || (!text.empty() && IsMissing(text))) return absl::OkStatus();
    }
    return InvalidArgument(Quote(word), " is not INDEX:VALUE");
  }

  std::string_view first_word;
  // Empty if the row has none.
  std::string_view label;
  // Ascending, without zeros.
  std::vector<SparsePair> pairs;
};

class LibsvmLearner final : public SchemaLearner {
 public:
  absl::Status StartFile(const TextFile& file, Layout& /*layout*/) override {
    file_ = &file;
    return absl::OkStatus();
  }

  absl::Status Add(const Record& record, LabelTally& labels) override {
    RETURN_IF_ERROR(row_.Parse(record.text));
    RETURN_IF_ERROR(row_.RequireLabel());
    ++rows_;
    if (!row_.pairs.empty()) {
      has_pairs_ = true;
      few_indices_ &= row_.pairs.back().index < kMaxDenseIndices;
    }
    for (size_t i = 0; few_indices_ && i < row_.pairs.size(); ++i) {
      const SparsePair pair = row_.pairs[i];
      while (numbers_.size() <= pair.index) numbers_.emplace_back(kMaxDenseIndices);
      numbers_[pair.index].Add(pair.value);
    }
    return labels.Add(row_.label, *file_, record.at.line);
  }

  absl::StatusOr<std::vector<Column>> Finish(const std::string& name) override {
    if (!has_pairs_) return InvalidArgument(name, " has no INDEX:VALUE pairs");
    std::vector<Column> columns;
    for (size_t i = 0; few_indices_ && i < numbers_.size(); ++i) {
      columns.push_back(numbers_[i].ToColumn(rows_ - numbers_[i].count()));
    }
    return columns;
  }

  std::string DescribeLabel() const override { return ""; }

 private:
  const TextFile* file_ = nullptr;
  SparseRow row_;
  int64_t rows_ = 0;
  bool has_pairs_ = false;
  bool few_indices_ = true;
  std::vector<NumberStatistics> numbers_;
};

class LibsvmEncoder final : public RowEncoder {
 public:
  LibsvmEncoder(const Schema& schema, const Layout& layout)
      : schema_(schema), has_labels_(layout.has_labels), zeros_(schema.dense_width()) {
    for (size_t i = 0; i < schema.columns.size(); ++i)
      zeros_[i] = Standardize(schema.columns[i], 0);
  }

  absl::Status Encode(std::string_view record, Features& out) override {
    RETURN_IF_ERROR(row_.Parse(record));
    float label = 0;
    if (has_labels_) {
      RETURN_IF_ERROR(row_.RequireLabel());
      ASSIGN_OR_RETURN(label, EncodeLabel(schema_, row_.label));
    } else if (!row_.label.empty()) {
      return InvalidArgument("this row has a label, but the first has none");
    }
    out.labels.push_back(label);
    const auto dense = out.dense.insert(out.dense.end(), zeros_.begin(), zeros_.end());
    for (const SparsePair& pair : row_.pairs) {
      if (pair.index < schema_.columns.size()) {
        const Column& column = schema_.columns[pair.index];
        dense[static_cast<int>(pair.index)] = Standardize(column, pair.value);
        out.ids.push_back(FeatureId(pair.index, BucketOf(column, pair.value)));
        continue;
      }
      // With no statistics, one id says that the index is there, and one gives the value's sign
      // and power of two.
      out.ids.push_back(FeatureId(pair.index, 0));
      const uint64_t magnitude = std::bit_cast<uint64_t>(pair.value) >> 52;
      if (pair.value != 1) out.ids.push_back(FeatureId(pair.index, 1 + magnitude));
    }
    out.sequence_ends.push_back(out.ids.size());
    return absl::OkStatus();
  }

 private:
  const Schema& schema_;
  const bool has_labels_;
  // The dense features of a row with no pairs.
  std::vector<float> zeros_;
  SparseRow row_;
};

}  // namespace

bool LooksLikeLibsvm(const TextFile& file) {
  RecordReader reader(file, kNoDelimiter, {file.begin()}, file.end());
  SparseRow row;
  Record record;
  int lead = 0;
  for (int i = 0; i < 100 && reader.Next(record).value_or(false); ++i) {
    const bool parsed = row.Parse(record.text).ok();
    if (!row.pairs.empty() && row.label.find_first_of(",;") == std::string_view::npos) {
      ++lead;
    } else if (!parsed || !ParsePlainNumber(row.label)) {
      --lead;
    }
  }
  return lead > 0;
}

absl::StatusOr<Layout> DetectLibsvm(const TextFile& file) {
  RecordReader reader(file, kNoDelimiter, {file.begin()}, file.end());
  Record record;
  ASSIGN_OR_RETURN(const bool found, reader.Next(record));
  if (!found) return InvalidArgument(file.name(), " is empty");
  SparseRow row;
  RETURN_IF_ERROR(AtLine(row.Parse(record.text), file, record.at.line));
  return Layout{.format = Format::kLibsvm, .start = record.at, .has_labels = !row.label.empty()};
}

absl::Status CheckLibsvmFlags(const ReadOptions& options) {
  if ((!options.label.empty() && options.label != "0") || !options.categorical.empty() ||
      !options.ignore.empty()) {
    return InvalidArgument("a LIBSVM file has no columns for --label, --categorical or --ignore");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<SchemaLearner>> MakeLibsvmLearner(const ReadOptions& options) {
  RETURN_IF_ERROR(CheckLibsvmFlags(options));
  return std::unique_ptr<SchemaLearner>(std::make_unique<LibsvmLearner>());
}

std::unique_ptr<RowEncoder> MakeLibsvmEncoder(const Schema& schema, const Layout& layout) {
  return std::make_unique<LibsvmEncoder>(schema, layout);
}

}  // namespace sluice::data
