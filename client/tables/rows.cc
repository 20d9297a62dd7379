// The client's calls on a table's rows: SetRows, DeleteRows, HasRows and ScanRows.

#include <algorithm>

#include "client/tables/edit_rounds.h"
#include "client/tables/optimizer_state.h"
#include "client/training/geo_worker.h"
#include "client/training/row_routing.h"
#include "core/path.h"
#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice {
namespace {

using internal::ClientState;

absl::StatusOr<LoDTensor> IdsOnHost(const std::string& table, const LoDTensor& ids) {
  RETURN_IF_ERROR(CheckPath(table));
  if (ids.dtype() != DType::kInt64) {
    return InvalidArgument("the ids are ", NameOf(ids.dtype()), " but must be int64");
  }
  return ToHost(ids);
}

// The servers check the ids against the table's height.
absl::StatusOr<RoutedIds> RouteToAnyTable(ClientState& client, const LoDTensor& ids) {
  v1::Placement layout;
  layout.set_table(true);
  return RouteIds(client, layout, ids.buffer());
}

// Whether a server that has none of the ids gets the request all the same. The table's home checks
// the name if there are no ids at all, and only all servers together can tell whether a synchronous
// job is about to return to a checkpoint.
bool AsksWithoutIds(const ClientState& client, const std::string& table, int server,
                    const v1::Request& request, int64_t all_ids) {
  const bool has_runs =
      client.job.trainers() > 0 && client.mode() == Mode::kSync && client.has_checkpoints();
  return (has_runs && request.has_edit()) || (all_ids == 0 && server == client.map.HomeOf(table));
}

// `request` for each server that has some of the ids, with those.
std::vector<Exchange> WithIds(const ClientState& client, const std::string& table,
                              const RoutedIds& routed, const v1::Request& request) {
  std::vector<Exchange> exchanges;
  for (int server = 0; server < client.servers(); ++server) {
    LoDTensor ids = SliceRows(routed.ids, routed.starts[server], routed.starts[server + 1]);
    if (ids.numel() > 0 || AsksWithoutIds(client, table, server, request, routed.ids.numel())) {
      exchanges.push_back({server, request, {{table, std::move(ids)}}});
    }
  }
  return exchanges;
}

v1::Request EditOfRows(v1::Edit::Kind kind, const std::string& table) {
  v1::Request request;
  request.mutable_edit()->set_kind(kind);
  request.mutable_edit()->add_names(table);
  return request;
}

absl::StatusOr<std::vector<Exchange>> PlanSetRows(const ClientState& client,
                                                  const std::string& table, const LoDTensor& ids,
                                                  const LoDTensor& values,
                                                  std::optional<uint32_t> array) {
  if (values.dtype() != DType::kFloat32 || values.dims().size() != 2 ||
      values.dims()[0] != ids.numel()) {
    return InvalidArgument("the values are ", FormatShape(values.dtype(), values.dims()),
                           " but must be float32 [", ids.numel(), ", width]");
  }
  ASSIGN_OR_RETURN(LoDTensor on_host, ToHost(values));
  RETURN_IF_ERROR(on_host.SetLoD({}));
  ASSIGN_OR_RETURN(const SelectedRows rows,
                   SelectedRows::Wrap(ids.buffer(), 0, std::move(on_host)));
  v1::Request request = EditOfRows(v1::Edit::SET_ROWS, table);
  if (array) request.mutable_edit()->set_array(*array);
  std::vector<Exchange> exchanges;
  for (int server = 0; server < client.servers(); ++server) {
    ASSIGN_OR_RETURN(SelectedRows share, RowsOnServer(client.map, server, rows));
    if (!share.rows().empty() || AsksWithoutIds(client, table, server, request, ids.numel())) {
      exchanges.push_back({server, request, {{table, std::move(share)}}});
    }
  }
  return exchanges;
}

absl::Status RunEditOfRows(ClientState& client, const char* verb, const std::string& table,
                           const LoDTensor& ids, const std::vector<Exchange>& exchanges) {
  const bool keeps_state = exchanges[0].request.edit().has_array();
  RETURN_IF_ERROR(IfGeo(client, verb, &GeoTrainer::Flush));
  RETURN_IF_ERROR(RunEdit(client, verb, exchanges));
  if (client.geo == nullptr || keeps_state) return absl::OkStatus();
  const auto edited = ids.span<const int64_t>();
  return client.geo->Run(verb, [table, own = std::vector(edited.begin(), edited.end())](
                                   GeoTrainer& geo) { return geo.ForgetRows(table, own); });
}

// Sends the reads after this client's earlier training calls, which they see.
absl::StatusOr<std::vector<Answer>> ReadInOrder(ClientState& client, const char* verb,
                                                std::vector<Exchange> exchanges) {
  const OperationPtr operation = Operation::Start(client, verb, client.TrainingTimeout());
  const auto result = std::make_shared<std::vector<Answer>>();
  for (Exchange& exchange : exchanges) exchange.request.set_ordered(true);
  client.training_order.Run(
      operation, Fence(nullptr), false, [operation, result, exchanges = std::move(exchanges)] {
        operation->Round(exchanges, [operation, result](std::vector<Answer>& answers) {
          *result = std::move(answers);
          operation->Succeed();
        });
        return absl::OkStatus();
      });
  RETURN_IF_ERROR(Pending(operation).Wait());
  return std::move(*result);
}

template <typename T>
T* OnlyValue(Answer& answer) {
  return answer.values.size() == 1 ? std::get_if<T>(&answer.values[0].value) : nullptr;
}

}  // namespace

absl::Status SetArrayOfRows(ClientState& client, const std::string& table, const LoDTensor& ids,
                            const LoDTensor& values, std::optional<uint32_t> array) {
  const absl::StatusOr<LoDTensor> listed = IdsOnHost(table, ids);
  auto exchanges =
      listed.ok() ? PlanSetRows(client, table, *listed, values, array) : listed.status();
  RETURN_IF_ERROR(Annotate(exchanges.status(), "set rows of ", Quote(table)));
  return RunEditOfRows(client, "setting rows", table, *listed, *exchanges);
}

absl::StatusOr<StateArray> ReadStateArray(ClientState& client, const std::string& name,
                                          uint32_t array) {
  ASSIGN_OR_RETURN(const ClientState::Layout layout, LocateParameter(client, name));
  if (layout == nullptr) return NotFound("there is no parameter or table ", Quote(name));
  StateArray state;
  for (uint32_t part = 0; part < (layout->table() ? client.servers() : layout->parts()); ++part) {
    for (std::optional<v1::Scan> next = v1::Scan(); next;) {
      std::vector<Exchange> ask = {{client.map.ServerOfPart(name, part)}};
      v1::Scan& scan = *ask[0].request.mutable_scan() = *next;
      scan.set_name(name);
      scan.set_array(array);
      ASSIGN_OR_RETURN(std::vector<Answer> answers,
                       ReadInOrder(client, "the scan", std::move(ask)));
      for (NamedVariable& piece : answers[0].values) state.pieces.push_back(std::move(piece.value));
      const v1::Response& response = answers[0].response;
      state.steps = std::max(state.steps, response.step());
      next = response.has_next() ? std::optional(response.next()) : std::nullopt;
    }
  }
  return state;
}

absl::Status Client::SetRows(const std::string& table, const LoDTensor& ids,
                             const LoDTensor& values) {
  return SetArrayOfRows(*state_, table, ids, values, std::nullopt);
}

absl::Status Client::DeleteRows(const std::string& table, const LoDTensor& ids) {
  const absl::StatusOr<LoDTensor> listed = IdsOnHost(table, ids);
  RETURN_IF_ERROR(Annotate(listed.status(), "delete rows of ", Quote(table)));
  ASSIGN_OR_RETURN(const RoutedIds routed, RouteToAnyTable(*state_, *listed));
  return RunEditOfRows(*state_, "deleting rows", table, routed.ids,
                       WithIds(*state_, table, routed, EditOfRows(v1::Edit::DELETE_ROWS, table)));
}

absl::StatusOr<LoDTensor> Client::HasRows(const std::string& table, const LoDTensor& ids) {
  const absl::StatusOr<LoDTensor> listed = IdsOnHost(table, ids);
  RETURN_IF_ERROR(Annotate(listed.status(), "find rows of ", Quote(table)));
  ASSIGN_OR_RETURN(const RoutedIds routed, RouteToAnyTable(*state_, *listed));
  v1::Request request;
  request.mutable_find_rows()->set_name(table);
  ASSIGN_OR_RETURN(std::vector<Answer> answers,
                   ReadInOrder(*state_, "finding rows", WithIds(*state_, table, routed, request)));
  std::vector<std::byte> found;
  for (Answer& answer : answers) {
    const LoDTensor* part = OnlyValue<LoDTensor>(answer);
    if (part != nullptr)
      std::copy_n(part->buffer().data(), part->buffer().size(), std::back_inserter(found));
  }
  if (std::ssize(found) != routed.ids.numel())
    return Internal("the servers answered for other ids");
  ASSIGN_OR_RETURN(LoDTensor result, LoDTensor::Allocate(DType::kBool, ids.dims()));
  for (int64_t i = 0; i < result.numel(); ++i) {
    result.buffer().data()[i] = found[routed.positions.empty() ? i : routed.positions[i]];
  }
  return result;
}

absl::StatusOr<SelectedRows> Client::ScanRows(const std::string& table, ScanCursor& cursor) {
  RETURN_IF_ERROR(CheckPath(table));
  if (cursor.done() || cursor.server_ >= state_->servers()) {
    return FailedPrecondition("the scan of ", Quote(table),
                              " is done; a new cursor begins another");
  }
  std::vector<Exchange> ask = {{cursor.server_}};
  v1::Scan& scan = *ask[0].request.mutable_scan();
  scan.set_name(table);
  scan.set_shard(cursor.shard_);
  if (cursor.after_) scan.set_after(*cursor.after_);
  ASSIGN_OR_RETURN(std::vector<Answer> answers, ReadInOrder(*state_, "the scan", std::move(ask)));
  SelectedRows* rows = OnlyValue<SelectedRows>(answers[0]);
  if (rows == nullptr) return Internal("the server answered the scan without rows");
  const v1::Scan& next = answers[0].response.next();
  cursor.shard_ = next.shard();
  cursor.after_ = next.has_after() ? std::optional(next.after()) : std::nullopt;
  if (!answers[0].response.has_next()) cursor.done_ = ++cursor.server_ == state_->servers();
  return std::move(*rows);
}

}  // namespace sluice
