#include "trainer/learn/model.h"

#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "core/hash.h"
#include "core/status.h"
#include "executor/ops/layers.h"
#include "executor/ops/row_initializer.h"

namespace sluice::trainer {
namespace {

ops::Embedding EmbeddingLayer(int64_t slots) {
  return {.table = kTable,
          .slots = static_cast<int>(slots),
          .ids = kIds,
          .rows = kRows,
          .index = "index",
          .offsets = "offsets",
          .dense = "dense",
          .features = "features",
          .wide = "wide"};
}

ops::LogLoss LossLayer() {
  return {.deep = "deep", .wide = "wide", .labels = "labels", .logits = kLogits, .loss = kLoss};
}

std::vector<ops::Linear> LinearLayers(const Architecture& architecture) {
  std::vector<ops::Linear> layers;
  std::string input = EmbeddingLayer(1).features;
  for (size_t i = 0; i <= architecture.hidden.size(); ++i) {
    const bool hidden = i < architecture.hidden.size();
    layers.push_back({.input = input,
                      .weight = Cat("layer", i, ".weight"),
                      .bias = Cat("layer", i, ".bias"),
                      .output = hidden ? Cat("hidden", i) : LossLayer().deep,
                      .relu = hidden});
    input = layers.back().output;
  }
  return layers;
}

// Glorot's uniform distribution.
absl::StatusOr<LoDTensor> RandomWeight(int64_t inputs, int64_t outputs, uint64_t seed) {
  ASSIGN_OR_RETURN(LoDTensor weight, LoDTensor::Allocate(DType::kFloat32, {inputs, outputs}));
  const double bound = std::sqrt(6 / static_cast<double>(inputs + outputs));
  for (float& value : weight.span<float>()) {
    value = static_cast<float>((static_cast<double>(Mix(seed++) >> 11) * 0x1p-52 - 1) * bound);
  }
  return weight;
}

// Replaces the feed's sequences of ids with the distinct ids and the sequences of their positions.
absl::Status IndexIds(Feed& feed) {
  const auto sequences = std::get<LoDTensor>(std::move(feed.variables.front().value));
  if (sequences.numel() > INT32_MAX) return InvalidArgument("too many ids; lower --batch");
  thread_local absl::flat_hash_map<int64_t, int32_t> positions;
  positions.erase(positions.begin(), positions.end());  // Unlike clear(), keeps the memory.
  std::vector<int64_t> distinct;
  std::vector<int32_t> index;
  index.reserve(sequences.numel());
  for (const int64_t id : sequences.span<int64_t>()) {
    const auto [entry, added] = positions.try_emplace(id, distinct.size());
    if (added) distinct.push_back(id);
    index.push_back(entry->second);
  }
  const std::vector<uint64_t>& ends = sequences.lod().back();
  const ops::Embedding names = EmbeddingLayer(1);
  feed.variables.front().value = LoDTensor::FromVector(std::move(distinct));
  feed.variables.push_back({names.index, LoDTensor::FromVector(std::move(index))});
  feed.variables.push_back(
      {names.offsets, LoDTensor::FromVector(std::vector<int32_t>(ends.begin(), ends.end()))});
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Model> InitialModel(const Architecture& architecture) {
  constexpr int64_t kMaxWidth = 1 << 16;
  std::vector<int64_t> widths = architecture.hidden;
  widths.push_back(architecture.embedding_dim);
  for (const int64_t width : widths) {
    if (width < 1 || width > kMaxWidth) {
      return InvalidArgument("a layer or embedding width of ", width, " is not from 1 to ",
                             kMaxWidth);
    }
  }
  widths.back() = 1;

  Model model{architecture};
  int64_t inputs =
      architecture.schema.slots() * architecture.embedding_dim + architecture.schema.dense_width();
  const std::vector<ops::Linear> layers = LinearLayers(architecture);
  for (size_t i = 0; i < layers.size(); ++i) {
    const uint64_t seed = HashBytes(layers[i].weight, architecture.seed);
    ASSIGN_OR_RETURN(LoDTensor weight, RandomWeight(inputs, widths[i], seed));
    ASSIGN_OR_RETURN(LoDTensor bias, LoDTensor::Zeros(DType::kFloat32, {1, widths[i]}));
    model.dense.push_back({layers[i].weight, std::move(weight)});
    model.dense.push_back({layers[i].bias, std::move(bias)});
    inputs = widths[i];
  }
  ASSIGN_OR_RETURN(LoDTensor no_rows,
                   LoDTensor::Allocate(DType::kFloat32, {0, 1 + architecture.embedding_dim}));
  ASSIGN_OR_RETURN(model.table, SelectedRows::Create({}, 0, std::move(no_rows)));
  return model;
}

std::vector<std::string> DenseNames(const Model& model) {
  std::vector<std::string> names;
  names.reserve(model.dense.size());
  for (const Parameter& parameter : model.dense) names.push_back(parameter.name);
  return names;
}

TableOptions ServerTableOptions(const Architecture& architecture, const Optimizer& optimizer) {
  return {
      .width = 1 + architecture.embedding_dim, .optimizer = optimizer, .seed = architecture.seed};
}

ops::LocalTable::Options LocalTableOptions(const Architecture& architecture,
                                           const Optimizer& optimizer) {
  const TableOptions table = ServerTableOptions(architecture, optimizer);
  return {kTable, table.width, optimizer, ops::ServerRowInitializer(table)};
}

Program StartupProgram(const Model& model) {
  Program program;
  for (const Parameter& parameter : model.dense) {
    program.push_back(ops::Constant(parameter.name, parameter.value));
  }
  return program;
}

Program ForwardProgram(const Architecture& architecture) {
  Program program = EmbeddingLayer(architecture.schema.slots()).Forward();
  for (const ops::Linear& layer : LinearLayers(architecture)) Append(program, layer.Forward());
  Append(program, LossLayer().Forward());
  return program;
}

Program BackwardProgram(const Architecture& architecture) {
  Program program = LossLayer().Backward();
  const std::vector<ops::Linear> layers = LinearLayers(architecture);
  for (size_t i = layers.size(); i > 0; --i) Append(program, layers[i - 1].Backward());
  Append(program,
         EmbeddingLayer(architecture.schema.slots()).Backward(GradientOf(LossLayer().deep)));
  return program;
}

absl::StatusOr<StepInput> MakeInput(const data::Batch& batch, int places) {
  StepInput input{.global_rows = batch.global_rows};
  ASSIGN_OR_RETURN(input.feeds, SplitBatch({{kIds, batch.ids},
                                            {EmbeddingLayer(1).dense, batch.dense},
                                            {LossLayer().labels, batch.labels}},
                                           places));
  for (Feed& feed : input.feeds) RETURN_IF_ERROR(IndexIds(feed));
  return input;
}

}  // namespace sluice::trainer
