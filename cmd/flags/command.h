#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "cmd/flags/flags.h"

namespace sluice {

// A program, or one subcommand of a program.
class Command {
 public:
  virtual ~Command() = default;

  // Binds the flags to members. Runs for --help too, so it does nothing else.
  virtual void Define(FlagSet& flags) = 0;
  // `flags` has been set from the command line. An error goes to standard error.
  virtual absl::Status Run(FlagSet& flags) = 0;
  // The exit status when Run has failed.
  virtual int FailureStatus() const { return 1; }
};

struct NamedCommand {
  std::string name;
  std::string summary;
  std::shared_ptr<Command> command;
};

// The whole of main(): starts logging, answers --help and --version, parses and runs. Returns the
// exit status, which is 2 for a bad command line.
//
//   return RunProgram({"pserver", "Serves ...", std::make_shared<Pserver>()}, argc, argv);
//
// A program has either a command of its own or subcommands.
int RunProgram(const NamedCommand& program, int argc, const char* const* argv,
               const std::vector<NamedCommand>& subcommands = {});

}  // namespace sluice
