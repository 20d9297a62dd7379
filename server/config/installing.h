#pragma once

#include "server/config/config.h"
#include "server/engine.h"

// What the parts of InstallServerConfig share.
namespace sluice {

// Copies the values of a LoDTensor or of SelectedRows to memory that counts against the budget.
absl::StatusOr<Variable> ChargedCopy(const Variable& value, const MemoryBudget& budget);

// Runs the request as the server's own, and waits for it.
absl::Status AskEngine(Engine& engine, v1::Request request, std::vector<NamedVariable> values);

// Takes this server's share of the file, as Client::Import would have placed it.
absl::Status InstallImport(Engine& engine, const ServerConfig::ImportEntry& import);

}  // namespace sluice
