// The only file that includes CLI11, which is slow to compile.
#include "cmd/flags/command.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <iostream>
#include <mutex>

#include "core/log.h"

namespace sluice {
namespace {

constexpr int kUsageStatus = 2;

void BindFlag(CLI::App& app, FlagSet& flags, const Flag& flag) {
  const auto set = [&flags, &flag](const CLI::results_t& values) {
    for (const std::string& value : values) {
      const absl::Status status = flags.Set(flag.name, value);
      if (!status.ok()) throw CLI::ValidationError(std::string(status.message()));
    }
    return true;
  };
  if (flag.arity == Flag::Arity::kSwitch) {
    const std::string negation = flag.initial.empty() ? "" : ",!--no-" + flag.name.substr(2);
    app.add_flag_function(
        flag.name + negation, [set](int64_t count) { set({count > 0 ? "true" : "false"}); },
        flag.help);
    return;
  }
  CLI::Option* option = app.add_option(flag.name, CLI::callback_t(set), flag.help);
  option->type_name(flag.type)->default_str(flag.initial)->required(flag.required);
  if (flag.arity == Flag::Arity::kOne) {
    option->take_last();
  } else if (flag.name.starts_with('-')) {
    option->take_all();
  } else {
    option->expected(1, -1)->allow_extra_args()->take_all();
  }
}

struct BoundCommand {
  void Bind(CLI::App& target) {
    app = &target;
    command->Define(flags);
    for (const Flag& flag : flags.all()) BindFlag(target, flags, flag);
  }

  Command* command = nullptr;
  CLI::App* app = nullptr;
  FlagSet flags;
};

int RefuseUsage(const std::string& program, const std::string& cause) {
  std::cerr << program << ": " << cause << "\nRun with --help for the usage.\n";
  return kUsageStatus;
}

}  // namespace

int RunProgram(const NamedCommand& program, int argc, const char* const* argv,
               const std::vector<NamedCommand>& subcommands) {
  static std::once_flag logging;
  std::call_once(logging, InitLogging, argv[0]);
  CLI::App app(program.summary, program.name);
  app.set_version_flag("--version", program.name + " " SLUICE_VERSION);
  app.get_formatter()->column_width(38);
  app.require_subcommand(0, 1);
  std::deque<BoundCommand> commands;
  if (program.command) commands.emplace_back(BoundCommand{program.command.get()}).Bind(app);
  for (const NamedCommand& named : subcommands) {
    commands.emplace_back(BoundCommand{named.command.get()})
        .Bind(*app.add_subcommand(named.name, named.summary));
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    // A misspelt flag explains more than the required one that it leaves missing.
    const std::vector<std::string> unknown = app.remaining(true);
    const auto flag = std::find_if(unknown.begin(), unknown.end(), [](const std::string& word) {
      return word.starts_with('-') && word != "--";
    });
    return RefuseUsage(program.name,
                       flag == unknown.end() ? error.what() : "unknown flag " + *flag);
  }
  for (BoundCommand& bound : commands) {
    if (!bound.app->parsed()) continue;
    const absl::Status status = bound.command->Run(bound.flags);
    if (status.ok()) return 0;
    std::cout.flush();
    std::cerr << Cat(program.name, ": ", status.message(), "\n");
    return bound.command->FailureStatus();
  }
  std::cerr << app.help();
  return kUsageStatus;
}

}  // namespace sluice
