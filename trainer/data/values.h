#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// What the text of one cell means.
namespace sluice::data {

// Empty, or a usual way to write "no value", such as ?, NA, null, NaN, inf or #DIV/0!.
bool IsMissing(std::string_view cell);

// A finite number as a program writes it: "-1.5e3", "+1".
std::optional<double> ParsePlainNumber(std::string_view text);
// Parses a number that may also be written as a spreadsheet shows it, with `decimal` as its decimal
// mark: "1,234.5", "(12)", "$3", "40%".
std::optional<double> ParseNumber(std::string_view cell, char decimal);

// Days since 30 December 1899, which is how spreadsheets count. `format` is absl::ParseTime's.
std::optional<double> ParseDate(std::string_view cell, const std::string& format);

// How a column writes its numbers.
struct Notation {
  std::optional<double> Parse(std::string_view cell) const {
    return date_format.empty() ? ParseNumber(cell, decimal) : ParseDate(cell, date_format);
  }

  char decimal = '.';
  // Set for a column of dates.
  std::string date_format;
};

// Returns one spelling for labels that mean the same, such as ">50K" and ">50k.", or "1", "+1" and
// "1.0".
std::string CanonicalLabel(std::string_view cell);
// Returns the canonical labels of a list with commas, sorted and without repeats.
std::vector<std::string> SplitLabels(const std::string& list);
// Whether a canonical label such as "1", "-1", "yes" or "false" means yes or no by itself.
std::optional<bool> UsualMeaning(std::string_view label);

// Column names are equal if their keys are.
std::string NameKey(std::string_view name);

}  // namespace sluice::data
