#include "trainer/data/values.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"
#include "trainer/data/records.h"

namespace sluice::data {
namespace {

constexpr auto kMissingWords = std::to_array<std::string_view>(
    {"?",         "-",    "--",      ".",       "na",    "n/a",   "<na>",   "nan",
     "-nan",      "null", "none",    "\\n",     "inf",   "+inf",  "-inf",   "infinity",
     "-infinity", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"});
constexpr std::array<std::string_view, 5> kCurrencies = {"$", "€", "£", "¥", "₹"};

bool DropPrefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text = Trim(text.substr(prefix.size()));
  return true;
}

bool DropSuffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text = Trim(text.substr(0, text.size() - suffix.size()));
  return true;
}

void DropCurrency(std::string_view& text) {
  for (const std::string_view sign : kCurrencies) {
    if (DropPrefix(text, sign) || DropSuffix(text, sign)) return;
  }
}

// Takes a currency sign and any one way of writing a sign off `text`. Returns 1 or -1.
double DropSign(std::string_view& text) {
  DropCurrency(text);
  const bool bracketed = text.ends_with(')') && DropPrefix(text, "(") && DropSuffix(text, ")");
  const bool negative =
      bracketed || DropPrefix(text, "-") || DropPrefix(text, "−") || DropSuffix(text, "-");
  if (!negative) DropPrefix(text, "+");
  DropCurrency(text);
  return negative ? -1 : 1;
}

// Reads digits that may be grouped in threes before the decimal mark.
std::optional<double> ParseGrouped(std::string_view text, char decimal) {
  const char grouping = decimal == '.' ? ',' : '.';
  const size_t whole = std::min({text.find(decimal), text.find_first_of("eE"), text.size()});
  std::string plain;
  size_t last_mark = 0;
  for (size_t i = 0; i < whole; ++i) {
    if (absl::ascii_isdigit(text[i])) {
      plain += text[i];
      continue;
    }
    const bool is_mark = text[i] == grouping || text[i] == ' ' || text[i] == '\'';
    const bool placed = last_mark == 0 ? i >= 1 && i <= 3 && text[0] != '0' : i == last_mark + 4;
    if (!is_mark || !placed) return std::nullopt;
    last_mark = i;
  }
  if (last_mark != 0 && whole != last_mark + 4) return std::nullopt;
  for (const char c : text.substr(whole)) plain += c == decimal ? '.' : c;
  return ParsePlainNumber(plain);
}

}  // namespace

bool IsMissing(std::string_view cell) {
  if (cell.empty()) return true;
  const auto same = [](char a, char b) { return absl::ascii_tolower(a) == b; };
  constexpr std::string_view kInitials = "?-.nN<\\iI+#";
  if (std::find(kInitials.begin(), kInitials.end(), cell[0]) == kInitials.end()) return false;
  return std::any_of(kMissingWords.begin(), kMissingWords.end(), [&](std::string_view word) {
    return std::equal(cell.begin(), cell.end(), word.begin(), word.end(), same);
  });
}

std::optional<double> ParsePlainNumber(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  double value = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end || !std::isfinite(value)) return std::nullopt;
  return value;
}

std::optional<double> ParseNumber(std::string_view cell, char decimal) {
  if (cell.empty() || absl::ascii_isalpha(cell[0])) return std::nullopt;
  if (decimal == '.') {
    if (const std::optional<double> plain = ParsePlainNumber(cell)) return plain;
  }
  const double sign = DropSign(cell);
  const double divisor = DropSuffix(cell, "%") ? 100 : 1;
  const std::optional<double> magnitude = ParseGrouped(cell, decimal);
  if (!magnitude) return std::nullopt;
  return sign * *magnitude / divisor;
}

std::optional<double> ParseDate(std::string_view cell, const std::string& format) {
  constexpr double kUnixEpochDay = 25569;
  absl::Time time;
  if (!absl::ParseTime(format, {cell.data(), cell.size()}, &time, nullptr)) return std::nullopt;
  const double day = absl::FDivDuration(time - absl::UnixEpoch(), absl::Hours(24)) + kUnixEpochDay;
  // Codes such as 1-2-3 also parse, as dates in years far from now.
  return std::abs(day) < 200'000 ? std::optional(day) : std::nullopt;
}

std::string CanonicalLabel(std::string_view cell) {
  cell = Trim(cell);
  if (cell.size() > 1) DropSuffix(cell, ".");
  std::optional<double> number = ParseNumber(cell, '.');
  if (!number) number = ParseNumber(cell, ',');
  if (!number) return NameKey(cell);
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), *number + 0.0).ptr};
}

std::vector<std::string> SplitLabels(const std::string& list) {
  const std::vector<std::string> parts = absl::StrSplit(list, ',');
  std::set<std::string> labels;
  for (const std::string& part : parts) labels.insert(CanonicalLabel(part));
  labels.erase("");
  return {labels.begin(), labels.end()};
}

std::optional<bool> UsualMeaning(std::string_view label) {
  for (const std::string_view yes : {"1", "yes", "y", "true", "t", "positive", "pos"}) {
    if (label == yes) return true;
  }
  for (const std::string_view no : {"0", "-1", "no", "n", "false", "f", "negative", "neg"}) {
    if (label == no) return false;
  }
  return std::nullopt;
}

std::string NameKey(std::string_view name) {
  std::string key = Normalize(Trim(name));
  absl::AsciiStrToLower(&key);
  return key;
}

}  // namespace sluice::data
