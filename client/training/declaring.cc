// Client::Declare and Client::DeclareTable.

#include "client/training/declaring.h"

#include "client/tables/edit_rounds.h"
#include "client/training/geo_worker.h"
#include "client/training/step.h"
#include "core/path.h"
#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/text.h"
#include "params/table.h"
#include "transport/messages/declarations.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

using internal::ClientState;

absl::Status CheckDeclaration(const std::string& name, const LoDTensor& initial,
                              const Optimizer& optimizer) {
  RETURN_IF_ERROR(CheckPath(name));
  RETURN_IF_ERROR(CheckOptimizer(optimizer));
  if (initial.dtype() != DType::kFloat32) {
    return InvalidArgument("parameters are float32, not ", NameOf(initial.dtype()));
  }
  if (!AllFinite(initial)) return InvalidArgument("its first values hold NaN or infinity");
  return absl::OkStatus();
}

// A parameter that was restored or imported takes other settings on all of its servers, or on none.
absl::Status TakeSettingsTogether(ClientState& client, const ClientState::Layout& existing,
                                  const std::vector<Exchange>& declarations) {
  if (existing == nullptr || !existing->awaits_declaration() || declarations.size() == 1)
    return absl::OkStatus();
  std::vector<Exchange> edits;
  for (const Exchange& declaration : declarations) {
    v1::Edit& edit = *edits.emplace_back(Exchange{declaration.server}).request.mutable_edit();
    edit.set_kind(v1::Edit::DECLARE);
    edit.add_names(declaration.request.declare().name());
    *edit.mutable_declaration() = declaration.request.declare();
  }
  return RunEdit(client, "declare", edits);
}

absl::StatusOr<ClientState::Layout> LocateAmongSeveral(ClientState& client,
                                                       const std::string& name) {
  return client.servers() > 1 ? LocateParameter(client, name) : nullptr;
}

}  // namespace

absl::StatusOr<std::vector<Exchange>> DeclareParts(ClientState& client, v1::Declare declare,
                                                   const LoDTensor& values, bool gives_values) {
  const std::string& name = declare.name();
  declare.set_parts(client.PartsFor(values));
  declare.set_splits(values.buffer().size() >= client.options.split_bytes);
  ASSIGN_OR_RETURN(const ClientState::Layout existing, LocateAmongSeveral(client, name));
  if (existing != nullptr && existing->inherited() && !existing->table()) {
    // The home alone refuses other dims, so that no other server is left with a part.
    declare.set_parts(DimsOf(existing->shape()) == values.dims() ? existing->parts() : 1);
  }
  std::vector<Exchange> exchanges;
  for (uint32_t part = 0; part < declare.parts(); ++part) {
    declare.set_part(part);
    Exchange& exchange = exchanges.emplace_back(Exchange{client.map.ServerOfPart(name, part)});
    *exchange.request.mutable_declare() = declare;
    if (gives_values)
      exchange.values.push_back({name, PartOfTensor(values, declare.parts(), part)});
  }
  if (!declare.imported()) RETURN_IF_ERROR(TakeSettingsTogether(client, existing, exchanges));
  return exchanges;
}

absl::Status SendDeclaration(ClientState& client, std::vector<Exchange> exchanges,
                             uint64_t elements) {
  RETURN_IF_ERROR(client.EnlistServers(/*wait=*/true));
  // With room from the start, even the first push takes one round trip.
  std::vector<std::pair<int, uint64_t>> marks;
  for (size_t i = 0; i < exchanges.size() && client.options.rank && client.servers() > 1; ++i) {
    const GrantedRoom::Spent expected =
        client.room->Expect(exchanges[i].server, ExpectedPushBytes(elements));
    exchanges[i].request.set_room(expected.wanted);
    marks.emplace_back(exchanges[i].server, expected.mark);
  }
  ASSIGN_OR_RETURN(const std::vector<Answer> answers,
                   RunRound(client, "declare", client.TrainingTimeout(), std::move(exchanges)));
  for (size_t i = 0; i < marks.size(); ++i) {
    client.room->Renew(marks[i].first, marks[i].second, answers[i].response.room());
  }
  if (answers[0].response.placements().empty())
    return Internal("the server did not say where the parameter is");
  client.AddLayout(answers[0].response.placements(0));
  return absl::OkStatus();
}

absl::Status Client::Declare(const std::string& name, const LoDTensor& initial,
                             const Optimizer& optimizer) {
  ASSIGN_OR_RETURN(const LoDTensor values, ToHost(initial));
  RETURN_IF_ERROR(Annotate(CheckDeclaration(name, values, optimizer), "declare ", Quote(name)));
  const bool gives_values = mode() != Mode::kSync || state_->options.rank.value_or(0) == 0;
  ASSIGN_OR_RETURN(
      std::vector<Exchange> parts,
      DeclareParts(*state_, EncodeDense(name, values.dims(), optimizer), values, gives_values));
  const uint64_t elements = PartOfTensor(values, std::ssize(parts), 0).numel();
  RETURN_IF_ERROR(SendDeclaration(*state_, std::move(parts), elements));
  return IfGeo(
      *state_, "declare",
      [name, dims = values.dims(), optimizer, layout = state_->FindLayout(name)](GeoTrainer& geo) {
        geo.Declare(name, dims, optimizer);
        return geo.AdoptOptimizer(*layout);
      });
}

absl::Status Client::DeclareTable(const std::string& name, const TableOptions& options) {
  RETURN_IF_ERROR(CheckPath(name));
  RETURN_IF_ERROR(Annotate(CheckTableOptions(options), "declare ", Quote(name)));
  v1::Request request;
  *request.mutable_declare() = EncodeTable(name, options);
  ASSIGN_OR_RETURN(const ClientState::Layout existing, LocateAmongSeveral(*state_, name));
  RETURN_IF_ERROR(TakeSettingsTogether(*state_, existing, ToAll(*state_, request)));
  RETURN_IF_ERROR(SendDeclaration(*state_, ToAll(*state_, request), 0));
  return IfGeo(*state_, "declare",
               [name, options, layout = state_->FindLayout(name)](GeoTrainer& geo) {
                 RETURN_IF_ERROR(geo.DeclareTable(name, options));
                 return geo.AdoptOptimizer(*layout);
               });
}

}  // namespace sluice
