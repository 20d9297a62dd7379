// The client's calls that read the store: Get and List.

#include "client/store/reads.h"

#include <map>

#include "client/call/whole_step.h"
#include "client/store/part_assembler.h"
#include "client/store/two_round_read.h"
#include "core/path.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "serde/files/tensor_file.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

using internal::ByServer;
using internal::ClientState;

class VariableRead final : public TwoRoundRead {
 public:
  VariableRead(OperationPtr operation, std::vector<Exchange> gets, Destination destination)
      : TwoRoundRead(std::move(operation), std::move(gets)), destination_(std::move(destination)) {}

 private:
  absl::StatusOr<std::vector<Exchange>> Plan(std::vector<Answer> located) override {
    located_ = std::move(located);
    assembler_ = std::make_shared<PartAssembler>(operation()->client(), destination_);
    for (const Answer& answer : located_) {
      for (const v1::Placement& placement : answer.response.placements()) {
        const std::string& asked = placement.asked();
        RETURN_IF_ERROR(
            assembler_->Add(asked.empty() ? placement.shape().name() : asked, placement));
      }
    }
    std::vector<Exchange> fetches = assembler_->Requests();
    for (Exchange& exchange : fetches) exchange.request.set_at_step(at_step_);
    return fetches;
  }

  absl::Status Take(std::vector<Answer>& parts) override {
    ASSIGN_OR_RETURN(const auto steps, assembler_->Take(parts));
    if (steps.first == steps.second) {
      operation()->Succeed([this](Operation::Versions& versions) { return Deliver(versions); });
      return absl::OkStatus();
    }
    if (torn_ == nullptr) torn_ = std::make_shared<WholeStepReader>();
    torn_->Retry(operation(), steps.first, steps.second,
                 [this, self = shared_from_this()](uint64_t step) {
                   at_step_ = step;
                   Locate();
                 });
    return absl::OkStatus();
  }

  absl::Status Deliver(Operation::Versions& versions) {
    RETURN_IF_ERROR(assembler_->Deliver(versions));
    for (Answer& answer : located_) {
      for (int k = 0; k < answer.values.size() && k < answer.response.versions_size(); ++k) {
        destination_.scope.Set(answer.values[k].name, std::move(answer.values[k].value));
        versions.emplace_back(std::move(answer.values[k].name), answer.response.versions(k));
      }
    }
    return absl::OkStatus();
  }

  const Destination destination_;
  std::vector<Answer> located_;
  std::shared_ptr<PartAssembler> assembler_;
  std::shared_ptr<WholeStepReader> torn_;
  uint64_t at_step_ = 0;
};

}  // namespace

Pending StartGet(internal::ClientState& client, std::vector<std::string> names, const Scope& into,
                 const GetOptions& options) {
  if (options.version != 0)
    return internal::Finished(InvalidArgument("only a published scope has earlier versions"));
  const Destination destination = {into, options.place, options.in_place};
  Fence fence(options.stream);
  ByServer homes(client);
  std::vector<uint64_t> keys;
  for (std::string& name : names) {
    if (absl::Status status = CheckPath(name); !status.ok()) return internal::Finished(status);
    destination.Protect(name, fence);
    keys.push_back(WriteOrder::KeyOf(name));
    v1::Get& get = *homes[client.map.HomeOf(name)].request.mutable_get();
    get.set_min_version(options.min_version);
    get.add_names(std::move(name));
  }
  const OperationPtr operation =
      Operation::Start(client, "get", options.timeout.value_or(client.options.timeout));
  for (Exchange& get : homes.exchanges()) {
    get.memory_for = [destination](const v1::Value& value, int, size_t) {
      return destination.For(value.name(), value);
    };
  }
  client.store_order.Run(operation, std::move(keys), false, std::move(fence),
                         [read = std::make_shared<VariableRead>(
                              operation, std::move(homes.exchanges()), destination)] {
                           read->Locate();
                           return absl::OkStatus();
                         });
  return Pending(operation);
}

Pending Client::Get(std::vector<std::string> names, const Scope& into, const GetOptions& options) {
  return StartGet(*state_, std::move(names), into, options);
}

absl::StatusOr<std::vector<VariableInfo>> Client::List(const std::string& scope) {
  ASSIGN_OR_RETURN(std::vector<VariableInfo> listed, ListWithMetadata(*this, scope));
  std::erase_if(listed, [](const VariableInfo& info) { return IsMetadataName(info.name); });
  return listed;
}

absl::StatusOr<std::vector<VariableInfo>> ListWithMetadata(Client& client,
                                                           const std::string& scope) {
  internal::ClientState& state = internal::ClientState::Of(client);
  if (!scope.empty()) RETURN_IF_ERROR(CheckPath(scope));
  state.store_order.AwaitWrites();
  v1::Request request;
  request.mutable_list()->set_scope(scope);
  ASSIGN_OR_RETURN(const std::vector<Answer> answers,
                   RunRound(state, "list", state.options.timeout, ToAll(state, request)));
  std::map<std::string, VariableInfo> by_name;
  for (const Answer& answer : answers) {
    for (const v1::Placement& placement : answer.response.placements()) {
      const v1::Value& shape = placement.shape();
      RETURN_IF_ERROR(ElementBytes(shape).status());
      const auto [slot, added] = by_name.try_emplace(
          shape.name(), VariableInfo{shape.name(), static_cast<VariableKind>(shape.kind()),
                                     static_cast<DType>(shape.dtype()), DimsOf(shape),
                                     placement.version(), placement.trainable()});
      Dims& dims = slot->second.dims;
      if (!added && placement.table() && !dims.empty()) dims[0] += RowCount(DimsOf(shape));
    }
  }
  std::vector<VariableInfo> listed;
  listed.reserve(by_name.size());
  for (auto& [name, info] : by_name) listed.push_back(std::move(info));
  return listed;
}

}  // namespace sluice
