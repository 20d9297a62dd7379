#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "server/engine.h"

namespace sluice::fluid {

using StatusCallback = std::function<void(absl::Status)>;

// The engine's requests that Fluid's service needs, as functions. Thread-safe. Those that return
// their result do their work on the calling thread, which should be one of the engine's workers.
class EngineAdapter {
 public:
  explicit EngineAdapter(Engine& engine) : engine_(engine) {}

  const ServerOptions& options() const { return engine_.options(); }

  absl::StatusOr<v1::Placement> Locate(const std::string& name);
  // Waits for the variable to exist.
  void Await(const std::string& name, Deadline deadline, StatusCallback done);
  // The name of the server's only table.
  absl::StatusOr<std::string> OnlyTable();
  absl::StatusOr<std::vector<std::string>> Parameters() { return List("", true); }

  // Both refuse a variable of which other servers hold parts.
  absl::Status Put(const std::string& name, Variable value);
  absl::StatusOr<Variable> Get(const std::string& name);
  // As Get, but a table gives the rows that this server holds.
  absl::StatusOr<Variable> GetLocal(const std::string& name);
  // The names in `scope` and below it.
  absl::StatusOr<std::vector<std::string>> Names(const std::string& scope) {
    return List(scope, false);
  }
  absl::StatusOr<DenseSnapshot> Snapshot(const std::string& parameter);
  // Rows of a parameter, a table or a stored tensor. `training` creates a table's missing rows.
  absl::StatusOr<LoDTensor> Lookup(const std::string& name, const LoDTensor& ids, bool training);

  // With `end_step`, `done` runs when the synchronous step has applied.
  void Push(int rank, std::vector<NamedVariable> gradients, bool end_step, StatusCallback done);
  absl::Status SetLearningRate(const std::string& name, double lr);
  absl::Status Finish(int rank);

 private:
  absl::StatusOr<std::vector<std::string>> List(const std::string& scope, bool only_trainable);
  absl::StatusOr<Reply> Ask(v1::Request request, std::vector<NamedVariable> values = {},
                            int rank = -1);

  Engine& engine_;
};

}  // namespace sluice::fluid
