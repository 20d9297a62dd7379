#include "cmd/flags/flags.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/text.h"

namespace sluice {
namespace {

template <typename T>
absl::StatusOr<T> ParseRealFlag(const std::string& text) {
  double value = 0;
  if (!absl::SimpleAtod(text, &value) || !(std::abs(value) <= std::numeric_limits<T>::max())) {
    return InvalidArgument(Quote(text), " is not a number");
  }
  return static_cast<T>(value);
}

absl::StatusOr<bool> ParseBoolFlag(const std::string& text) {
  bool value = false;
  if (!absl::SimpleAtob(text, &value)) return InvalidArgument(Quote(text), " is not true or false");
  return value;
}

template <typename T>
decltype(Flag::set) SetParsed(T* value, absl::StatusOr<T> (*parse)(const std::string&)) {
  return [value, parse](const Flag&, const std::string& text) -> absl::Status {
    ASSIGN_OR_RETURN(*value, parse(text));
    return absl::OkStatus();
  };
}

// The first value given replaces the default list, and later ones add to it.
template <typename T, typename Parse>
decltype(Flag::set) SetList(std::vector<T>* list, Parse parse) {
  return [list, parse](const Flag& flag, const std::string& text) -> absl::Status {
    if (flag.given.empty()) list->clear();
    std::vector<std::string> parts = {text};
    if (flag.name.starts_with('-')) {
      parts = absl::StrSplit(text, absl::ByAnyChar(", "), absl::SkipEmpty());
    }
    for (const std::string& part : parts) {
      ASSIGN_OR_RETURN(list->emplace_back(), parse(flag, part));
    }
    return absl::OkStatus();
  };
}

// Returns the word that --help shows for a text value. A positional gets none, since its name is
// shown instead.
const char* TextFlagType(std::string_view name) {
  if (!name.starts_with('-')) return "";
  if (name.ends_with("-file")) return "FILE";
  if (name.ends_with("-dir")) return "DIR";
  return name.ends_with("-listen") ? "HOST:PORT" : "TEXT";
}

}  // namespace

absl::StatusOr<absl::Duration> ParseDurationFlag(const std::string& text) {
  absl::Duration duration;
  const bool parsed =
      absl::ParseDuration(text, &duration) || absl::ParseDuration(text + "s", &duration);
  if (!parsed || duration < absl::ZeroDuration()) {
    return InvalidArgument(Quote(text), " is not a duration such as 60, 1.5s, 250ms or 2m");
  }
  return duration;
}

absl::StatusOr<uint64_t> ParseBytesFlag(const std::string& text) {
  const std::map<std::string, double> units = {
      {"", 1},       {"b", 1},        {"k", 0x1p10},   {"kib", 0x1p10}, {"kb", 1e3},
      {"m", 0x1p20}, {"mib", 0x1p20}, {"mb", 1e6},     {"g", 0x1p30},   {"gib", 0x1p30},
      {"gb", 1e9},   {"t", 0x1p40},   {"tib", 0x1p40}, {"tb", 1e12}};
  const size_t split = std::min(text.find_first_not_of("0123456789. "), text.size());
  const auto unit = units.find(absl::AsciiStrToLower(text.substr(split)));
  double count = 0;
  if (unit == units.end() || !absl::SimpleAtod(text.substr(0, split), &count) ||
      count * unit->second >= 0x1p63) {
    return InvalidArgument(Quote(text), " is not a size such as 4096, 64MiB or 1.5GiB");
  }
  return static_cast<uint64_t>(count * unit->second);
}

absl::StatusOr<int64_t> ParseIntegerFlag(const std::string& text, int64_t least, int64_t most) {
  int64_t value = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (text.empty() || result.ptr != end) {
    return InvalidArgument(Quote(text), " is not a whole number");
  }
  if (result.ec != std::errc()) return InvalidArgument(text, " is out of range");
  if (value < least) return InvalidArgument(text, " is below the least value, ", least);
  if (value > most) return InvalidArgument(text, " is above the greatest value, ", most);
  return value;
}

Flag& FlagSet::Custom(std::string name, std::string type, std::string initial, std::string help,
                      decltype(Flag::set) set) {
  return flags_.emplace_back(Flag{.name = std::move(name),
                                  .help = std::move(help),
                                  .type = std::move(type),
                                  .initial = std::move(initial),
                                  .set = std::move(set)});
}

Flag& FlagSet::Add(std::string name, std::string* value, std::string help) {
  const char* type = TextFlagType(name);
  return Custom(std::move(name), type, *value, std::move(help),
                [value](const Flag&, const std::string& text) {
                  *value = text;
                  return absl::OkStatus();
                });
}

Flag& FlagSet::Add(std::string name, double* value, std::string help) {
  return Custom(std::move(name), "X", Cat(*value), std::move(help),
                SetParsed(value, ParseRealFlag<double>));
}

Flag& FlagSet::Add(std::string name, float* value, std::string help) {
  return Custom(std::move(name), "X", Cat(*value), std::move(help),
                SetParsed(value, ParseRealFlag<float>));
}

Flag& FlagSet::Add(std::string name, absl::Duration* value, std::string help) {
  return Custom(std::move(name), "TIME", absl::FormatDuration(*value), std::move(help),
                SetParsed(value, ParseDurationFlag));
}

Flag& FlagSet::Add(std::string name, bool* value, std::string help) {
  Flag& flag = Custom(std::move(name), "", *value ? "true" : "", std::move(help),
                      SetParsed(value, ParseBoolFlag));
  flag.arity = Flag::Arity::kSwitch;
  return flag;
}

Flag& FlagSet::Add(std::string name, std::vector<std::string>* value, std::string help) {
  const auto parse = [](const Flag&, const std::string& text) {
    return absl::StatusOr<std::string>(text);
  };
  const char* type = name.starts_with('-') ? "A,B" : "";
  Flag& flag = Custom(std::move(name), type, absl::StrJoin(*value, ","), std::move(help),
                      SetList(value, parse));
  flag.arity = Flag::Arity::kMany;
  return flag;
}

Flag& FlagSet::Add(std::string name, std::vector<int64_t>* value, std::string help) {
  const auto parse = [](const Flag& flag, const std::string& text) {
    return ParseIntegerFlag(text, flag.least, INT64_MAX);
  };
  Flag& flag = Custom(std::move(name), "N,N", absl::StrJoin(*value, ","), std::move(help),
                      SetList(value, parse));
  flag.arity = Flag::Arity::kMany;
  return flag;
}

Flag& FlagSet::Bytes(std::string name, uint64_t* value, std::string help) {
  return Custom(std::move(name), "SIZE", *value == 0 ? "" : FormatBytes(*value), std::move(help),
                SetParsed(value, ParseBytesFlag));
}

absl::Status FlagSet::Set(const std::string& name, const std::string& text) {
  for (Flag& flag : flags_) {
    if (flag.name != name) continue;
    RETURN_IF_ERROR(Annotate(flag.set(flag, text), name));
    flag.given.push_back(text);
    return absl::OkStatus();
  }
  return InvalidArgument("there is no flag ", Quote(name));
}

bool FlagSet::Given(const std::string& name) const {
  return std::any_of(flags_.begin(), flags_.end(),
                     [&](const Flag& flag) { return flag.name == name && !flag.given.empty(); });
}

}  // namespace sluice
