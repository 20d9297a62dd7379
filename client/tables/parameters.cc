// The client's edits of whole parameters: SetParameter, SetOptimizer and Drop.

#include <algorithm>
#include <set>

#include "client/tables/edit_rounds.h"
#include "client/tables/optimizer_state.h"
#include "client/training/geo_worker.h"
#include "core/path.h"
#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/gradient.h"
#include "transport/messages/declarations.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

using internal::ClientState;

absl::Status NoParameter(const std::string& name) {
  return NotFound("there is no parameter or table ", Quote(name));
}

absl::StatusOr<std::vector<Exchange>> PlanSetParameter(ClientState& client, const std::string& name,
                                                       const LoDTensor& value, uint32_t array) {
  ASSIGN_OR_RETURN(const ClientState::Layout layout, LocateParameter(client, name));
  if (layout == nullptr) return NoParameter(name);
  if (layout->table()) return InvalidArgument("it is a table; set its rows");
  Dims dims = DimsOf(layout->shape());
  // The servers know how wide the optimizer's state is.
  if (array > 0) dims = {RowCount(dims), RowWidth(value.dims())};
  if (value.dtype() != DType::kFloat32 || value.dims() != dims) {
    return InvalidArgument("the value is ", FormatShape(value.dtype(), value.dims()),
                           " but must be ", FormatShape(DType::kFloat32, dims));
  }
  ASSIGN_OR_RETURN(const LoDTensor on_host, ToHost(value));
  v1::Request request;
  request.mutable_edit()->set_kind(v1::Edit::SET_VALUE);
  request.mutable_edit()->add_names(name);
  request.mutable_edit()->set_array(array);
  std::vector<Exchange> exchanges;
  for (uint32_t part = 0; part < layout->parts(); ++part) {
    exchanges.push_back({client.map.ServerOfPart(name, part),
                         request,
                         {{name, PartOfTensor(on_host, layout->parts(), part)}}});
  }
  return exchanges;
}

// Every server gets the edit, and applies it to those of the parameters that it has.
absl::Status EditOnAll(ClientState& client, const char* verb, v1::Edit edit,
                       const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    RETURN_IF_ERROR(CheckPath(name));
    edit.add_names(name);
  }
  v1::Request request;
  *request.mutable_edit() = std::move(edit);
  return RunEdit(client, verb, ToAll(client, request), [names](const std::vector<Answer>& answers) {
    const auto found_none = [](const Answer& answer) {
      return answer.response.placements().empty();
    };
    if (names.empty() && std::ranges::all_of(answers, found_none)) {
      return FailedPrecondition("no job has declared a parameter or a table on these servers");
    }
    std::set<std::string> missing(names.begin(), names.end());
    for (const Answer& answer : answers) {
      for (const v1::Placement& found : answer.response.placements())
        missing.erase(found.shape().name());
    }
    return missing.empty() ? absl::OkStatus() : NoParameter(*missing.begin());
  });
}

}  // namespace

absl::Status SetArrayOfParameter(ClientState& client, const std::string& name,
                                 const LoDTensor& value, uint32_t array) {
  constexpr const char* kVerb = "setting the parameter";
  RETURN_IF_ERROR(CheckPath(name));
  absl::StatusOr<std::vector<Exchange>> exchanges = PlanSetParameter(client, name, value, array);
  RETURN_IF_ERROR(Annotate(exchanges.status(), "set ", Quote(name)));
  RETURN_IF_ERROR(IfGeo(client, kVerb, &GeoTrainer::Flush));
  return RunEdit(client, kVerb, *exchanges);
}

absl::Status ChangeOptimizer(ClientState& client, const Optimizer& optimizer,
                             const std::vector<std::string>& names,
                             std::optional<uint64_t> restart_at) {
  constexpr const char* kVerb = "setting the optimizer";
  RETURN_IF_ERROR(CheckOptimizer(optimizer));
  v1::Edit edit;
  edit.set_kind(v1::Edit::SET_OPTIMIZER);
  *edit.mutable_optimizer() = EncodeOptimizer(optimizer);
  if (restart_at) edit.set_restart_at(*restart_at);
  RETURN_IF_ERROR(EditOnAll(client, kVerb, std::move(edit), names));
  return IfGeo(client, kVerb,
               [=](GeoTrainer& geo) { return geo.SetOptimizer(optimizer, names, restart_at); });
}

absl::Status Client::SetParameter(const std::string& name, const LoDTensor& value) {
  return SetArrayOfParameter(*state_, name, value, /*array=*/0);
}

absl::Status Client::SetOptimizer(const Optimizer& optimizer,
                                  const std::vector<std::string>& names) {
  return ChangeOptimizer(*state_, optimizer, names, std::nullopt);
}

absl::Status Client::Drop(const std::string& name) {
  constexpr const char* kVerb = "dropping the parameter";
  // Earlier steps in geo mode may still need it.
  RETURN_IF_ERROR(IfGeo(*state_, kVerb, [](GeoTrainer&) { return absl::OkStatus(); }));
  v1::Edit edit;
  edit.set_kind(v1::Edit::DROP);
  absl::Status status = EditOnAll(*state_, kVerb, std::move(edit), {name});
  if (!status.ok() && !absl::IsNotFound(status)) return status;
  state_->DoubtLayouts();
  status.Update(IfGeo(*state_, kVerb, [name](GeoTrainer& geo) {
    geo.Forget(name);
    return absl::OkStatus();
  }));
  return status;
}

}  // namespace sluice
