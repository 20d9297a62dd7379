// Client::ImportWeights.

#include <algorithm>
#include <map>

#include "client/status.h"
#include "client/training/declaring.h"
#include "core/log.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "serde/files/weights_reader.h"
#include "serde/files/weights_writer.h"
#include "transport/messages/declarations.h"

namespace sluice {
namespace {

using ImportedEntry = WeightsReader::Entry;
using ImportedRole = ImportedEntry::Role;

VariableInfo InfoOfEntry(const ImportedEntry& entry) {
  return {.name = entry.name,
          .kind = entry.ids ? VariableKind::kSelectedRows : VariableKind::kLoDTensor,
          .dtype = entry.values.dtype,
          .dims = entry.values.dims,
          .trainable = entry.role != ImportedRole::kStored};
}

std::string DescribeShape(const VariableInfo& info) {
  if (info.trainable && info.kind == VariableKind::kSelectedRows) {
    return Cat("a table of width ", RowWidth(info.dims));
  }
  return FormatShape(info.dtype, info.dims);
}

absl::Status CheckFitsParameter(const VariableInfo& imported, const VariableInfo& existing) {
  if (imported.dtype != DType::kFloat32) {
    return InvalidArgument("it is ", NameOf(imported.dtype),
                           " in the file, and a parameter needs float32");
  }
  if (existing.kind == VariableKind::kSelectedRows && imported.kind != existing.kind) {
    return InvalidArgument("it is a table, so the file needs its int64 ids as ",
                           Quote(NameOfIds(imported.name)));
  }
  const std::string shape = DescribeShape(existing);
  if (DescribeShape(imported) != shape) {
    return InvalidArgument("it is ", DescribeShape(imported), " in the file but ", shape,
                           " on the servers; drop it there, or leave it out");
  }
  return imported.trainable
             ? absl::OkStatus()
             : InvalidArgument("a parameter needs plain values without NaN or infinity");
}

absl::Status ImportTable(Client& client, const WeightsReader& reader, const ImportedEntry& table) {
  internal::ClientState& state = internal::ClientState::Of(client);
  v1::Request request;
  *request.mutable_declare() = EncodeTable(table.name, {.width = table.values.dims[1]});
  request.mutable_declare()->set_imported(true);
  RETURN_IF_ERROR(SendDeclaration(state, ToAll(state, request), 0));
  return reader.ReadBatches(table, [&](const SelectedRows& rows) {
    ASSIGN_OR_RETURN(const LoDTensor ids,
                     LoDTensor::Wrap(DType::kInt64, {std::ssize(rows.rows())}, rows.rows_buffer()));
    return client.SetRows(table.name, ids, rows.value());
  });
}

// `existing` is null if the servers do not have the name.
absl::Status ImportEntry(Client& client, const WeightsReader& reader, const ImportedEntry& entry,
                         const VariableInfo* existing) {
  const bool stays_stored = existing != nullptr && !existing->trainable;
  if (entry.role == ImportedRole::kTable && !stays_stored)
    return ImportTable(client, reader, entry);
  ASSIGN_OR_RETURN(const Variable whole, reader.ReadWhole(entry));
  if (entry.role == ImportedRole::kStored || stays_stored)
    return client.Put({{entry.name, whole}}).Wait();
  const auto& value = std::get<LoDTensor>(whole);
  if (existing == nullptr) {
    internal::ClientState& state = internal::ClientState::Of(client);
    v1::Declare declare = EncodeDense(entry.name, value.dims(), Sgd());
    declare.set_imported(true);
    ASSIGN_OR_RETURN(std::vector<Exchange> parts,
                     DeclareParts(state, declare, value, /*gives_values=*/true));
    return SendDeclaration(state, std::move(parts), value.numel());
  }
  return client.SetParameter(entry.name, value);
}

// A server that restarts before the job's first save would otherwise come back without the import.
// A job that is under way saves it as it does any edit.
absl::Status SaveUnlessTraining(Client& client) {
  if (!internal::ClientState::Of(client).has_checkpoints()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<v1::ServerStatus> statuses, FetchStatus(client));
  using Trainer = v1::ServerStatus::Trainer;
  const bool training = std::ranges::any_of(statuses[0].trainers(), [](const Trainer& trainer) {
    return trainer.state() == Trainer::WORKING || trainer.state() == Trainer::WAITING;
  });
  return training ? absl::OkStatus() : client.Checkpoint().Wait();
}

}  // namespace

absl::StatusOr<std::vector<VariableInfo>> Client::ImportWeights(
    const std::string& path, const std::vector<std::string>& names) {
  ASSIGN_OR_RETURN(const WeightsReader reader, WeightsReader::Open(path, names));
  ASSIGN_OR_RETURN(const std::vector<VariableInfo> listed, List());
  std::map<std::string_view, const VariableInfo*> existing;
  for (const VariableInfo& info : listed) existing[info.name] = &info;
  int other_floats = 0;
  std::vector<VariableInfo> imported;
  for (const ImportedEntry& entry : reader.entries()) {
    VariableInfo& info = imported.emplace_back(InfoOfEntry(entry));
    if (info.dtype == DType::kFloat64 || info.dtype == DType::kFloat16 ||
        info.dtype == DType::kBFloat16)
      ++other_floats;
    const VariableInfo* other = existing[entry.name];
    if (other == nullptr) continue;
    if (other->trainable)
      RETURN_IF_ERROR(Annotate(CheckFitsParameter(info, *other), "import ", Quote(entry.name)));
    info.trainable = other->trainable;
  }
  for (const ImportedEntry& entry : reader.entries()) {
    const absl::Status status = ImportEntry(*this, reader, entry, existing[entry.name]);
    RETURN_IF_ERROR(Annotate(status, "the import of ", path, " stopped at ", Quote(entry.name)));
  }
  if (const std::optional<LoDTensor> metadata = reader.metadata(); metadata && names.empty())
    RETURN_IF_ERROR(Put({{kMetadataVariable, *metadata}}).Wait());
  if (other_floats > 0) {
    LogWarning(Cat(other_floats, " tensors of ", path,
                   " are only stored, since a job can train on nothing but float32"));
  }
  RETURN_IF_ERROR(Annotate(SaveUnlessTraining(*this), path, " was imported, but not saved"));
  return imported;
}

}  // namespace sluice
