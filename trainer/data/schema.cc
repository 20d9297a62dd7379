#include "trainer/data/schema.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/status.h"

namespace sluice::data {

// An unknown name reads as the first of its list.
// NOLINTBEGIN(performance-unnecessary-value-param)
NLOHMANN_JSON_SERIALIZE_ENUM(Format, {{Format::kAuto, nullptr},
                                      {Format::kCsv, "csv"},
                                      {Format::kLibsvm, "libsvm"}})
NLOHMANN_JSON_SERIALIZE_ENUM(ColumnKind, {{ColumnKind::kIgnored, "ignored"},
                                          {ColumnKind::kCategory, "category"},
                                          {ColumnKind::kNumber, "number"},
                                          {ColumnKind::kLabel, "label"}})
// NOLINTEND(performance-unnecessary-value-param)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Column, name, kind, mean, deviation, bounds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Schema, format, columns, negatives)

namespace {

// Goes up whenever the same row would get other features.
constexpr int kSchemaVersion = 1;

int64_t CountKind(const Schema& schema, ColumnKind kind) {
  return std::count_if(schema.columns.begin(), schema.columns.end(),
                       [kind](const Column& column) { return column.kind == kind; });
}

bool IsUsable(const Schema& schema) {
  for (const Column& column : schema.columns) {
    if (column.deviation <= 0 || !std::is_sorted(column.bounds.begin(), column.bounds.end())) {
      return false;
    }
  }
  if (schema.positives.front().empty() || schema.negatives.empty()) return false;
  if (schema.format == Format::kLibsvm) {
    return CountKind(schema, ColumnKind::kNumber) == schema.columns.size();
  }
  return schema.format == Format::kCsv && CountKind(schema, ColumnKind::kLabel) == 1 &&
         schema.slots() > 0;
}

}  // namespace

int64_t Schema::dense_width() const {
  return std::max<int64_t>(CountKind(*this, ColumnKind::kNumber), 1);
}

int64_t Schema::slots() const {
  if (format == Format::kLibsvm) return 1;
  return CountKind(*this, ColumnKind::kNumber) + CountKind(*this, ColumnKind::kCategory);
}

size_t Schema::label_column() const {
  const auto is_label = [](const Column& column) { return column.kind == ColumnKind::kLabel; };
  return std::find_if(columns.begin(), columns.end(), is_label) - columns.begin();
}

std::string Schema::Describe() const {
  if (format == Format::kLibsvm) {
    return columns.empty() ? "sparse LIBSVM features"
                           : Cat("LIBSVM features up to index ", columns.size() - 1);
  }
  const int64_t ignored = CountKind(*this, ColumnKind::kIgnored);
  return Cat(CountKind(*this, ColumnKind::kNumber), " numeric and ",
             CountKind(*this, ColumnKind::kCategory), " categorical columns",
             ignored > 0 ? Cat(", ", ignored, " left out") : "");
}

// Checkpoints hold a hash of this text, so a key that release 1 lacks is written only where needed.
std::string Schema::ToJson() const {
  nlohmann::json json = *this;
  json["positive"] = positives.front();
  if (positives.size() > 1) {
    json["other_positives"] = std::vector(positives.begin() + 1, positives.end());
  }
  json["version"] = kSchemaVersion;
  return json.dump();
}

absl::StatusOr<Schema> Schema::FromJson(std::string_view json) {
  try {
    const nlohmann::json parsed = nlohmann::json::parse(json);
    if (const int version = parsed.at("version"); version != kSchemaVersion) {
      return FailedPrecondition("the data schema has version ", version, ", but this build reads ",
                                kSchemaVersion);
    }
    Schema schema = parsed.get<Schema>();
    schema.positives = parsed.value("other_positives", std::vector<std::string>());
    schema.positives.insert(schema.positives.begin(), parsed.at("positive").get<std::string>());
    if (IsUsable(schema)) return schema;
    return DataLoss("the data schema is damaged: its columns and labels do not fit together");
  } catch (const nlohmann::json::exception& error) {
    return DataLoss("the data schema is damaged: ", error.what());
  }
}

}  // namespace sluice::data
