#pragma once

#include <concepts>
#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "core/status.h"

namespace sluice {

// Accepts "60", "1.5s", "250ms", "2m" and "1h30m". A bare number is seconds.
absl::StatusOr<absl::Duration> ParseDurationFlag(const std::string& text);
// Accepts "4096", "64KiB", "1.5GiB" and "2GB". K, M, G and T alone are powers of 1024.
absl::StatusOr<uint64_t> ParseBytesFlag(const std::string& text);
absl::StatusOr<int64_t> ParseIntegerFlag(const std::string& text, int64_t least, int64_t most);

// One option ("--name") or positional ("NAME").
struct Flag {
  enum class Arity { kSwitch, kOne, kMany };

  Flag& Required() {
    required = true;
    return *this;
  }
  // The word that --help shows for the value, such as FILE.
  Flag& Takes(std::string word) {
    type = std::move(word);
    return *this;
  }
  // Leaves a flag that is not meant for users out of --help.
  Flag& Hidden() {
    hidden = true;
    return *this;
  }
  // These limits apply only to integer flags.
  Flag& AtLeast(int64_t value) {
    least = value;
    return *this;
  }

  std::string name;
  std::string help;
  // What --help shows for the value, and for its default.
  std::string type;
  std::string initial;
  Arity arity = Arity::kOne;
  // Checks and stores one value.
  std::function<absl::Status(const Flag&, const std::string&)> set;
  bool required = false;
  bool hidden = false;
  int64_t least = std::numeric_limits<int64_t>::min();
  // The values that were set.
  std::vector<std::string> given;
};

// A command's flags, each bound to a variable whose first value is the default. A name with no
// dashes is a positional. The variables must outlive the set.
class FlagSet {
 public:
  Flag& Add(std::string name, std::string* value, std::string help);
  Flag& Add(std::string name, double* value, std::string help);
  Flag& Add(std::string name, float* value, std::string help);
  Flag& Add(std::string name, absl::Duration* value, std::string help);
  // --name, or --name=false. One that starts true also gets --no-name.
  Flag& Add(std::string name, bool* value, std::string help);
  // An option takes a comma list and may be repeated. A positional takes all remaining words.
  Flag& Add(std::string name, std::vector<std::string>* value, std::string help);
  Flag& Add(std::string name, std::vector<int64_t>* value, std::string help);

  template <std::integral T>
  Flag& Add(const std::string& name, T* value, const std::string& help) {
    return Custom(name, "N", std::to_string(*value), help, SetInteger<T>(value));
  }
  template <std::integral T>
  Flag& Add(const std::string& name, std::optional<T>* value, const std::string& help) {
    return Custom(name, "N", "", help, SetInteger<T>(value));
  }

  Flag& Bytes(std::string name, uint64_t* value, std::string help);

  // flags.Choice("--mode", &mode, {{"sync", Mode::kSync}, {"async", Mode::kAsync}}, "...");
  template <typename T>
  Flag& Choice(const std::string& name, T* value,
               std::vector<std::pair<std::string, std::type_identity_t<T>>> choices,
               const std::string& help) {
    std::string type;
    std::string initial;
    for (const auto& choice : choices) {
      type += (type.empty() ? "" : "|") + choice.first;
      if (initial.empty() && choice.second == *value) initial = choice.first;
    }
    auto set = [value, choices](const Flag& flag, const std::string& text) {
      for (const auto& choice : choices) {
        if (choice.first != text) continue;
        *value = choice.second;
        return absl::OkStatus();
      }
      return InvalidArgument("\"", text, "\" is not one of ", flag.type);
    };
    return Custom(name, type, initial, help, set);
  }

  Flag& Custom(std::string name, std::string type, std::string initial, std::string help,
               decltype(Flag::set) set);

  // Sets a flag as the command line does, for example from a configuration file.
  absl::Status Set(const std::string& name, const std::string& text);
  // Whether the flag was set.
  bool Given(const std::string& name) const;

  const std::deque<Flag>& all() const { return flags_; }

 private:
  template <typename T, typename Target>
  static decltype(Flag::set) SetInteger(Target* value) {
    return [value](const Flag& flag, const std::string& text) -> absl::Status {
      constexpr int64_t kLeast = std::numeric_limits<T>::min();
      constexpr int64_t kMost = std::min<uint64_t>(std::numeric_limits<T>::max(), INT64_MAX);
      ASSIGN_OR_RETURN(const int64_t parsed,
                       ParseIntegerFlag(text, std::max(kLeast, flag.least), kMost));
      *value = static_cast<T>(parsed);
      return absl::OkStatus();
    };
  }

  std::deque<Flag> flags_;
};

}  // namespace sluice
