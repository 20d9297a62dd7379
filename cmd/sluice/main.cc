#include <algorithm>

#include "cmd/sluice/subcommand.h"

int main(int argc, char** argv) {
  std::vector<sluice::NamedCommand>& commands = sluice::Subcommands();
  std::sort(commands.begin(), commands.end(),
            [](const auto& a, const auto& b) { return a.name < b.name; });
  return sluice::RunProgram({"sluice", "Launches Sluice jobs, and looks inside servers and files."},
                            argc, argv, commands);
}
