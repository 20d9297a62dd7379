#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "executor/ops/local_table.h"
#include "sluice/executor.h"
#include "trainer/data/batch_reader.h"

// A wide-and-deep binary classifier. Every sparse id has a row in one table: a wide weight, which
// adds straight to the logit, and a vector. The vectors of each slot are summed, and feed an MLP
// together with the numeric features.
namespace sluice::trainer {

// The names of variables.
inline constexpr const char* kTable = "embedding";
inline constexpr const char* kTableIds = "embedding.ids";  // In files.
inline constexpr const char* kIds = "ids";                 // A batch's distinct ids. On the host.
inline constexpr const char* kRows = "rows";               // Their rows.
inline constexpr const char* kLogits = "logits";
inline constexpr const char* kLoss = "loss";

struct Architecture {
  data::Schema schema;
  int64_t embedding_dim = 0;
  std::vector<int64_t> hidden;
  uint64_t seed = 0;
};

struct Parameter {
  std::string name;
  LoDTensor value;
};

// A model's weights, in host memory.
struct Model {
  Architecture architecture;
  // Each layer's weight and bias, from the input on.
  std::vector<Parameter> dense;
  // The rows that training touched, sorted by id. Any other id has its initial value.
  SelectedRows table;
};

// Returns the untrained model. The same architecture gives the same bits on every machine.
absl::StatusOr<Model> InitialModel(const Architecture& architecture);
std::vector<std::string> DenseNames(const Model& model);

TableOptions ServerTableOptions(const Architecture& architecture, const Optimizer& optimizer);
// Describes a local table whose rows get the same initial values as on a server.
ops::LocalTable::Options LocalTableOptions(const Architecture& architecture,
                                           const Optimizer& optimizer);

// Sets the dense parameters.
Program StartupProgram(const Model& model);
// Computes kLogits and kLoss from a feed, kRows and the dense parameters.
Program ForwardProgram(const Architecture& architecture);
// Follows ForwardProgram, and computes the gradients of the dense parameters and of kTable.
Program BackwardProgram(const Architecture& architecture);

// What the ops need of one batch.
struct StepInput {
  // One for each place. The first variable is kIds.
  std::vector<Feed> feeds;
  int64_t global_rows = 0;
};

absl::StatusOr<StepInput> MakeInput(const data::Batch& batch, int places);

inline void Append(Program& program, const Program& more) {
  program.insert(program.end(), more.begin(), more.end());
}

}  // namespace sluice::trainer
