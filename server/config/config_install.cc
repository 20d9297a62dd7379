#include <algorithm>
#include <future>

#include "core/status.h"
#include "core/text.h"
#include "server/config/config.h"
#include "server/engine.h"
#include "transport/messages/declarations.h"

namespace sluice {
namespace {

// Copies `tensor` to memory that counts against the budget.
absl::StatusOr<LoDTensor> ChargedCopy(const LoDTensor& tensor, const MemoryBudget& budget) {
  ASSIGN_OR_RETURN(const Buffer memory, budget.Allocate(tensor.buffer().size()));
  std::copy_n(tensor.buffer().data(), memory.size(), memory.data());
  ASSIGN_OR_RETURN(LoDTensor copy, LoDTensor::Wrap(tensor.dtype(), tensor.dims(), memory));
  RETURN_IF_ERROR(copy.SetLoD(tensor.lod()));
  return copy;
}

absl::Status AskEngine(Engine& engine, v1::Request request, std::vector<NamedVariable> values) {
  const auto answered = std::make_shared<std::promise<absl::Status>>();
  engine.Handle({.own = true, .blocking = true}, std::move(request), std::move(values),
                [answered](const Reply& reply) { answered->set_value(reply.status); });
  return answered->get_future().get();
}

absl::Status InstallVariable(Engine& engine, ServerConfig::VariableEntry entry) {
  if (const auto* sparse = std::get_if<SelectedRows>(&entry.value)) {
    ASSIGN_OR_RETURN(LoDTensor value, ChargedCopy(sparse->value(), engine.budget()));
    ASSIGN_OR_RETURN(entry.value,
                     SelectedRows::Wrap(sparse->rows_buffer(), sparse->height(), std::move(value)));
  } else {
    ASSIGN_OR_RETURN(entry.value, ChargedCopy(std::get<LoDTensor>(entry.value), engine.budget()));
  }
  v1::Request request;
  if (entry.optimizer) {
    const Dims& dims = std::get<LoDTensor>(entry.value).dims();
    v1::Declare& declare = *request.mutable_declare();
    declare.set_name(entry.name);
    declare.mutable_dims()->Add(dims.begin(), dims.end());
    *declare.mutable_optimizer() = EncodeOptimizer(*entry.optimizer);
  } else {
    request.mutable_put();
  }
  std::vector<NamedVariable> values;
  values.push_back({entry.name, std::move(entry.value)});
  return AskEngine(engine, std::move(request), std::move(values));
}

}  // namespace

absl::Status InstallServerConfig(const std::string& path, Engine& engine) {
  ASSIGN_OR_RETURN(ServerConfig config, ReadServerConfig(path, engine.budget().limit()));
  for (ServerConfig::VariableEntry& entry : config.variables) {
    const std::string name = Quote(entry.name);
    RETURN_IF_ERROR(
        Annotate(InstallVariable(engine, std::move(entry)), "config ", Quote(path), ": ", name));
  }
  for (const ServerConfig::TableEntry& entry : config.tables) {
    v1::Request request;
    *request.mutable_declare() = EncodeTable(entry.name, entry.options);
    RETURN_IF_ERROR(Annotate(AskEngine(engine, std::move(request), {}), "config ", Quote(path),
                             ": ", Quote(entry.name)));
  }
  return absl::OkStatus();
}

}  // namespace sluice
