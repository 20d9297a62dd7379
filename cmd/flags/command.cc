// The only file that includes CLI11, which is slow to compile.
#include "cmd/flags/command.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <iostream>
#include <mutex>
#include <sstream>

#include "absl/strings/str_replace.h"
#include "core/log.h"

namespace sluice {
namespace {

constexpr int kUsageStatus = 2;

bool TakesTheRest(const Flag& flag) {
  return flag.arity == Flag::Arity::kMany && !flag.name.starts_with('-');
}

void SetOrThrow(FlagSet& flags, const Flag& flag, const std::string& value) {
  const absl::Status status = flags.Set(flag.name, value);
  if (!status.ok()) throw CLI::ValidationError(Cat(status.message()));
}

void BindFlag(CLI::App& app, FlagSet& flags, const Flag& flag) {
  const auto set = [&flags, &flag](const CLI::results_t& values) {
    for (const std::string& value : values) SetOrThrow(flags, flag, value);
    return true;
  };
  if (flag.arity == Flag::Arity::kSwitch) {
    const std::string negation = flag.initial.empty() ? "" : ",!--no-" + flag.name.substr(2);
    CLI::Option* option = app.add_flag_function(
        flag.name + negation, [set](int64_t count) { set({count > 0 ? "true" : "false"}); },
        flag.help);
    if (flag.hidden) option->group("");
    return;
  }
  CLI::Option* option = app.add_option(flag.name, CLI::callback_t(set), flag.help);
  option->type_name(flag.type)->default_str(flag.initial);
  if (flag.hidden) option->group("");
  option->required(flag.required && !TakesTheRest(flag));
  if (flag.arity == Flag::Arity::kOne) {
    option->take_last();
  } else if (flag.name.starts_with('-')) {
    option->take_all();
  } else {
    option->expected(1, -1)->allow_extra_args()->take_all();
  }
}

int RefuseUsage(const std::string& program, const std::string& cause) {
  std::cerr << program << ": " << cause << "\nRun with --help for the usage.\n";
  return kUsageStatus;
}

// Reports an unknown flag in preference to CLI11's error, which often only follows from the
// misspelling.
std::string ExplainParseError(const CLI::App& app, const CLI::ParseError& error) {
  for (const std::string& word : app.remaining(true)) {
    if (word.starts_with('-') && word != "--") return "unknown flag " + word;
  }
  return error.what();
}

// Throws CLI::ParseError. The words after -- go to a list positional untouched, whereas CLI11 would
// read "[a,b]" as two.
void ParseWords(CLI::App& app, FlagSet& flags, int argc, const char* const* argv) {
  const auto rest = std::find_if(flags.all().begin(), flags.all().end(), TakesTheRest);
  const char* const* end = argv + argc;
  const char* const* dashes = std::find(argv, end, std::string_view("--"));
  app.parse(rest == flags.all().end() ? argc : static_cast<int>(dashes - argv), argv);
  if (rest == flags.all().end()) return;
  for (const char* const* word = dashes; word != end && ++word != end;) {
    SetOrThrow(flags, *rest, *word);
  }
  if (rest->required && rest->given.empty()) throw CLI::RequiredError(rest->name);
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
  Command* command = program.command.get();
  CLI::App* owner = &app;
  for (const NamedCommand& named : subcommands) {
    CLI::App* subcommand = app.add_subcommand(named.name, named.summary);
    if (argc < 2 || named.name != argv[1]) continue;
    command = named.command.get();
    owner = subcommand;
  }
  if (command == nullptr && argc > 1 && argv[1][0] != '-') {
    return RefuseUsage(program.name, Cat("unknown command ", argv[1]));
  }
  FlagSet flags;
  if (command != nullptr) command->Define(flags);
  for (const Flag& flag : flags.all()) BindFlag(*owner, flags, flag);
  try {
    ParseWords(app, flags, argc, argv);
  } catch (const CLI::Success& done) {
    std::ostringstream text;
    const int status = app.exit(done, text);
    // CLI11 prints "{false}" after a negated switch, which would only confuse.
    std::cout << absl::StrReplaceAll(text.str(), {{"{false}", ""}});
    return status;
  } catch (const CLI::ParseError& error) {
    return RefuseUsage(program.name, ExplainParseError(app, error));
  }
  if (command == nullptr) {
    std::cerr << app.help();
    return kUsageStatus;
  }
  const absl::Status status = command->Run(flags);
  if (status.ok()) return 0;
  std::cout.flush();
  std::cerr << Cat(program.name, ": ", status.message(), "\n");
  return command->FailureStatus();
}

}  // namespace sluice
