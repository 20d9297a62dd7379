#include <algorithm>
#include <future>

#include "core/status.h"
#include "core/text.h"
#include "server/config/installing.h"
#include "transport/messages/declarations.h"

namespace sluice {
namespace {

absl::StatusOr<LoDTensor> ChargedTensor(const LoDTensor& tensor, const MemoryBudget& budget) {
  ASSIGN_OR_RETURN(const Buffer memory, budget.Allocate(tensor.buffer().size()));
  std::copy_n(tensor.buffer().data(), memory.size(), memory.data());
  ASSIGN_OR_RETURN(LoDTensor copy, LoDTensor::Wrap(tensor.dtype(), tensor.dims(), memory));
  RETURN_IF_ERROR(copy.SetLoD(tensor.lod()));
  return copy;
}

absl::Status InstallVariable(Engine& engine, ServerConfig::VariableEntry entry) {
  ASSIGN_OR_RETURN(entry.value, ChargedCopy(entry.value, engine.budget()));
  v1::Request request;
  if (entry.optimizer) {
    const Dims& dims = std::get<LoDTensor>(entry.value).dims();
    *request.mutable_declare() = EncodeDense(entry.name, dims, *entry.optimizer);
  } else {
    request.mutable_put();
  }
  std::vector<NamedVariable> values;
  values.push_back({entry.name, std::move(entry.value)});
  return AskEngine(engine, std::move(request), std::move(values));
}

}  // namespace

absl::StatusOr<Variable> ChargedCopy(const Variable& value, const MemoryBudget& budget) {
  const auto* sparse = std::get_if<SelectedRows>(&value);
  if (sparse == nullptr) return ChargedTensor(std::get<LoDTensor>(value), budget);
  ASSIGN_OR_RETURN(LoDTensor values, ChargedTensor(sparse->value(), budget));
  return SelectedRows::Create({sparse->rows().begin(), sparse->rows().end()}, sparse->height(),
                              std::move(values));
}

absl::Status AskEngine(Engine& engine, v1::Request request, std::vector<NamedVariable> values) {
  const auto answered = std::make_shared<std::promise<absl::Status>>();
  engine.Handle({.own = true, .blocking = true}, std::move(request), std::move(values),
                [answered](const Reply& reply) { answered->set_value(reply.status); });
  return answered->get_future().get();
}

absl::Status InstallServerConfig(const std::string& path, Engine& engine, bool with_imports) {
  ASSIGN_OR_RETURN(ServerConfig config, ReadServerConfig(path, engine.budget().limit()));
  for (const ServerConfig::ImportEntry& entry : config.imports) {
    if (with_imports)
      RETURN_IF_ERROR(Annotate(InstallImport(engine, entry), "config ", Quote(path)));
  }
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
