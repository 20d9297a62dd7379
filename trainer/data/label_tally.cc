#include "trainer/data/label_tally.h"

#include <algorithm>

#include "core/status.h"
#include "core/text.h"
#include "trainer/data/records.h"
#include "trainer/data/values.h"

namespace sluice::data {

absl::Status LabelTally::Add(std::string_view cell, const TextFile& file, int64_t line) {
  constexpr size_t kMaxValues = 100;
  auto found = std::find_if(values_.begin(), values_.end(),
                            [&](const Value& value) { return value.text == cell; });
  if (found == values_.end()) {
    if (cell.empty()) return Refuse("the label is missing");
    if (!IsUtf8(cell)) return Refuse(Cat("the label ", Quote(cell), " is not UTF-8"));
    std::string label = CanonicalLabel(cell);
    found = std::find_if(values_.begin(), values_.end(),
                         [&](const Value& value) { return value.label == label; });
    if (found == values_.end()) {
      found = values_.insert(found, {std::move(label), std::string(cell), &file, line});
    }
  }
  ++found->rows;
  if (values_.size() <= kMaxValues) return absl::OkStatus();
  return Refuse(Cat("the labels have over ", kMaxValues, " values, such as ", Quote(cell)));
}

absl::StatusOr<int64_t> LabelTally::Resolve(const std::string& name, const ReadOptions& options,
                                            Schema& schema) const {
  if (!options.negatives.empty() && options.positive.empty()) {
    return InvalidArgument("--negative needs --positive");
  }
  const LabelSet listed = ListedPositives(options.positive);
  LabelSet negatives;
  for (const std::string& given : options.negatives) {
    const std::string& label = *negatives.insert(CanonicalLabel(given)).first;
    if (listed.contains(label)) {
      return InvalidArgument(Quote(label), " is both --positive and --negative");
    }
  }
  RETURN_IF_ERROR(CheckAllListed(listed, negatives));
  const absl::StatusOr<LabelSet> positives = ChoosePositives(listed, options.positive);
  RETURN_IF_ERROR(Annotate(positives.status(), name));
  int64_t positive_rows = 0;
  for (const Value& value : values_) {
    if (positives->contains(value.label)) {
      positive_rows += value.rows;
    } else {
      negatives.insert(value.label);
    }
  }
  schema.positives.assign(positives->begin(), positives->end());
  schema.negatives.assign(negatives.begin(), negatives.end());
  return positive_rows;
}

bool LabelTally::Has(const std::string& label) const {
  return std::any_of(values_.begin(), values_.end(),
                     [&](const Value& value) { return value.label == label; });
}

// A comma may also be part of one label, as in "yes, twice" or "1,0". The flag is read that way if
// the files have that label and lack one of its parts.
LabelTally::LabelSet LabelTally::ListedPositives(const std::string& flag) const {
  const std::vector<std::string> parts = SplitLabels(flag);
  const bool has_parts =
      !parts.empty() && std::all_of(parts.begin(), parts.end(),
                                    [this](const std::string& part) { return Has(part); });
  const std::string whole = CanonicalLabel(flag);
  if (!flag.empty() && Has(whole) && !has_parts) return {whole};
  return {parts.begin(), parts.end()};
}

// A stray value is more often a typo than a class, so several negatives must be listed.
absl::Status LabelTally::CheckAllListed(const LabelSet& positives,
                                        const LabelSet& negatives) const {
  const Value* rarest = nullptr;
  int unlisted = 0;
  for (const Value& value : values_) {
    if (positives.contains(value.label) || negatives.contains(value.label)) continue;
    ++unlisted;
    if (rarest == nullptr || value.rows <= rarest->rows) rarest = &value;
  }
  if (rarest == nullptr || (negatives.empty() && (unlisted == 1 || values_.size() <= 2))) {
    return absl::OkStatus();
  }
  return AtLine(Refuse(Cat("the label ", Quote(rarest->text), " is one of ", values_.size(),
                           " values: ", ListValues(),
                           "; correct it, or list every value in --positive or --negative")),
                *rarest->file, rarest->line);
}

absl::StatusOr<LabelTally::LabelSet> LabelTally::ChoosePositives(LabelSet listed,
                                                                 const std::string& flag) const {
  if (values_.size() < 2) {
    return Refuse(Cat("the only label is ", ListValues(), ", but training needs both classes"));
  }
  if (flag.empty()) {
    const std::optional<bool> first = UsualMeaning(values_[0].label);
    const std::optional<bool> second = UsualMeaning(values_[1].label);
    if (first && second && *first != *second) return LabelSet{values_[*first ? 0 : 1].label};
    return Refuse(Cat("the labels are ", ListValues(), "; say which counts as 1 with --positive"));
  }
  const size_t found = std::count_if(listed.begin(), listed.end(),
                                     [this](const std::string& label) { return Has(label); });
  if (found == 0) {
    return Refuse(
        Cat("no row has the --positive label ", Quote(flag), "; the labels are ", ListValues()));
  }
  if (found < values_.size()) return listed;
  return Refuse(
      Cat("--positive ", Quote(flag), " lists every label, but training needs both classes"));
}

std::string LabelTally::ListValues() const {
  constexpr size_t kShown = 6;
  std::string list;
  for (size_t i = 0; i < std::min(values_.size(), kShown); ++i) {
    list += Cat(i > 0 ? ", " : "", Quote(values_[i].text), " (", values_[i].rows,
                values_[i].rows == 1 ? " row)" : " rows)");
  }
  return values_.size() > kShown ? list + ", ..." : list;
}

absl::Status LabelTally::Refuse(const std::string& cause) const {
  return InvalidArgument(cause, source_.empty() ? "" : Cat(" (", source_, ")"));
}

}  // namespace sluice::data
