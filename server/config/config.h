#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/optimizer.h"
#include "sluice/variable.h"

namespace sluice {

class Engine;

// What one server holds from its start, for clients that cannot declare it. docs/training.md
// describes the file.
struct ServerConfig {
  struct VariableEntry {
    std::string name;
    Variable value;
    // Makes it a parameter, whose value is a float32 LoDTensor. Without one it is only stored.
    std::optional<Optimizer> optimizer;
  };

  struct TableEntry {
    std::string name;
    TableOptions options;
  };

  struct ImportEntry {
    std::string file;
    std::vector<std::string> names;
  };

  std::vector<ImportEntry> imports;
  std::vector<VariableEntry> variables;
  std::vector<TableEntry> tables;
};

// Reads a TOML file and the tensor files that it names, whose paths count from its folder. An error
// names the file, the line and the key. `max_bytes` bounds the constants together.
absl::StatusOr<ServerConfig> ReadServerConfig(const std::string& path, uint64_t max_bytes);

// An optimizer from its type and KEY=VALUE settings, which are those of the file.
absl::StatusOr<Optimizer> ParseOptimizerWords(const std::string& type,
                                              const std::vector<std::string>& settings);

// Reads the file, and puts or declares all of it in `engine`. Only with `with_imports` are the
// imported files opened.
absl::Status InstallServerConfig(const std::string& path, Engine& engine, bool with_imports);

}  // namespace sluice
