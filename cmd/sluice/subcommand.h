#pragma once

#include <memory>
#include <vector>

#include "cmd/flags/command.h"

namespace sluice {

inline std::vector<NamedCommand>& Subcommands() {
  static std::vector<NamedCommand> all;
  return all;
}

// Adds a Command to `sluice`. Define one beside the class:
//
//   const Subcommand<LsCommand> kLs("ls", "List the variables on the servers");
template <typename T>
struct Subcommand {
  Subcommand(const char* name, const char* summary) {
    Subcommands().push_back({name, summary, std::make_shared<T>()});
  }
};

}  // namespace sluice
