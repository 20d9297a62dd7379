#include "trainer/data/fixed_schema.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/status.h"
#include "core/text.h"
#include "trainer/data/libsvm.h"

namespace sluice::data {
namespace {

absl::Status Misfit(std::string_view flag, const std::string& value, const std::string& fact) {
  return FailedPrecondition(flag, " ", Quote(value), " does not fit the model, where ", fact,
                            "; leave the flag out, or train a new model");
}

absl::Status CheckLabelValues(const Schema& schema, const ReadOptions& options) {
  const std::string fact = Cat("positive is ", Quote(absl::StrJoin(schema.positives, ", ")),
                               " and negative is ", Quote(absl::StrJoin(schema.negatives, ", ")));
  if (!options.positive.empty() && SplitLabels(options.positive) != schema.positives &&
      std::vector{CanonicalLabel(options.positive)} != schema.positives) {
    return Misfit("--positive", options.positive, fact);
  }
  for (const std::string& given : options.negatives) {
    if (std::count(schema.negatives.begin(), schema.negatives.end(), CanonicalLabel(given)) == 0) {
      return Misfit("--negative", given, fact);
    }
  }
  return absl::OkStatus();
}

// What the schema makes of the column that the value of `flag` names.
absl::StatusOr<ColumnKind> KindOf(const Schema& schema, const Layout& layout, std::string_view flag,
                                  const std::string& value) {
  ASSIGN_OR_RETURN(const size_t cell, FindCell(layout, flag, value));
  const auto found = std::find(layout.cell_of.begin(), layout.cell_of.end(), cell);
  if (found == layout.cell_of.end()) return ColumnKind::kIgnored;
  return schema.columns[found - layout.cell_of.begin()].kind;
}

absl::Status CheckColumns(const Schema& schema, const Layout& layout, const ReadOptions& options) {
  if (!options.label.empty()) {
    ASSIGN_OR_RETURN(const ColumnKind kind, KindOf(schema, layout, "--label", options.label));
    if (kind != ColumnKind::kLabel) {
      return Misfit("--label", options.label,
                    "the label is " + DescribeCell(layout, layout.cell_of[schema.label_column()]));
    }
  }
  for (const std::string& column : options.categorical) {
    ASSIGN_OR_RETURN(const ColumnKind kind, KindOf(schema, layout, "--categorical", column));
    if (kind == ColumnKind::kNumber) return Misfit("--categorical", column, "it holds numbers");
  }
  for (const std::string& column : options.ignore) {
    ASSIGN_OR_RETURN(const ColumnKind kind, KindOf(schema, layout, "--ignore", column));
    if (kind == ColumnKind::kNumber || kind == ColumnKind::kCategory) {
      return Misfit("--ignore", column, "it is a feature");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckFlagsFit(const Schema& schema, const Layout& layout, const ReadOptions& options) {
  RETURN_IF_ERROR(CheckLabelValues(schema, options));
  return schema.format == Format::kLibsvm ? CheckLibsvmFlags(options)
                                          : CheckColumns(schema, layout, options);
}

}  // namespace sluice::data
