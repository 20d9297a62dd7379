// The client's calls that read the store: Get, Follow and List.

#include "client/store/reads.h"

#include <map>
#include <set>

#include "client/call/whole_step.h"
#include "client/store/part_assembler.h"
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

constexpr absl::Duration kPauseForFollowers = absl::Milliseconds(20);

// What the caller of Follow already has of a published scope. `scope` is empty for a Get.
struct FollowState {
  std::string scope;
  uint64_t have = 0;
  // The version that changes count from: `have`, or 0 if this client did not fetch that itself.
  uint64_t since = 0;
  uint64_t instance = 0;
};

// Reads variables in two rounds. The first asks their home servers, which answer with the value of
// a small variable, and with the placement of a split one. The second fetches the parts. If a
// writer replaced those in between, the reader starts again. If a server has lost a part, because
// it was killed before it saved that, the reader asks the home for an earlier version.
class VariableReader : public std::enable_shared_from_this<VariableReader> {
 public:
  VariableReader(OperationPtr operation, Destination destination, std::vector<Exchange> requests,
                 FollowState follow_state)
      : operation_(std::move(operation)),
        destination_(std::move(destination)),
        requests_(std::move(requests)),
        follow_state_(std::move(follow_state)) {}

  void Locate() {
    std::vector<Exchange> requests = requests_;
    for (Exchange& exchange : requests) {
      v1::Request& request = exchange.request;
      (request.has_get() ? request.mutable_get()->mutable_lost()
                         : request.mutable_follow()->mutable_lost())
          ->Assign(lost_.begin(), lost_.end());
      exchange.memory_for = [destination = destination_](const v1::Value& value, int, size_t) {
        return destination.For(value.name(), value);
      };
    }
    operation_->Round(std::move(requests), [self = shared_from_this()](auto& answers) {
      const absl::Status status = self->Fetch(std::move(answers));
      if (!status.ok()) self->operation_->Fail(status);
    });
  }

 private:
  absl::Status Fetch(std::vector<Answer> answers) {
    answers_ = std::move(answers);
    auto assembler =
        std::make_shared<PartAssembler>(operation_->client(), destination_, follow_state_.since);
    uint64_t uploads = 1;
    for (const Answer& answer : answers_) {
      for (const v1::Placement& placement : answer.response.placements()) {
        const std::string& asked = placement.asked();
        RETURN_IF_ERROR(
            assembler->Add(asked.empty() ? placement.shape().name() : asked, placement));
        uploads += placement.upload();
      }
    }
    const bool same_as_before = std::exchange(last_uploads_, uploads) == uploads;
    auto self = shared_from_this();
    std::vector<Exchange> fetches = assembler->Requests();
    for (Exchange& exchange : fetches) exchange.request.set_at_step(at_step_);
    operation_->Round(
        std::move(fetches),
        [self, assembler](std::vector<Answer>& parts) {
          const auto steps = assembler->Take(parts);
          if (!steps.ok()) return self->operation_->Fail(steps.status());
          if (steps->first == steps->second) return self->Deliver(*assembler);
          if (self->torn_ == nullptr) self->torn_ = std::make_shared<WholeStepReader>();
          self->torn_->Retry(self->operation_, steps->first, steps->second, [self](uint64_t step) {
            self->at_step_ = step;
            self->Locate();
          });
        },
        [self, same_as_before](const Answer& failed, const std::vector<Answer>&) {
          const bool missing = absl::IsNotFound(failed.status);
          if (!same_as_before && (missing || absl::IsAborted(failed.status))) return self->Locate();
          if (!missing) return self->operation_->Fail(failed.status);
          // Servers that follow checkpoints reach the next one at slightly different times.
          if (self->operation_->client().job.follows_checkpoints() &&
              self->operation_->remaining() > 2 * kPauseForFollowers) {
            return self->operation_->Later(kPauseForFollowers, [self] { self->Locate(); });
          }
          const uint64_t lost = failed.response.lost();
          if (lost != 0 && self->lost_.insert(lost).second) return self->Locate();
          self->operation_->Fail(DataLoss(
              failed.status.message(),
              "; it restarted empty, or this client lists other servers than the writer did"));
        });
    return absl::OkStatus();
  }

  void Deliver(PartAssembler& assembler) {
    operation_->Succeed([&](Operation::Versions& versions) {
      RETURN_IF_ERROR(assembler.Deliver(versions));
      if (!follow_state_.scope.empty()) EndFollow(versions);
      for (Answer& answer : answers_) {
        for (int k = 0; k < answer.values.size() && k < answer.response.versions_size(); ++k) {
          destination_.scope.Set(answer.values[k].name, std::move(answer.values[k].value));
          versions.emplace_back(std::move(answer.values[k].name), answer.response.versions(k));
        }
      }
      return absl::OkStatus();
    });
  }

  // Erases the variables that the new version no longer has. `versions` comes in as the variables
  // that were delivered, and leaves as the scope's version.
  void EndFollow(Operation::Versions& versions) const {
    std::map<std::string, uint64_t> delivered(versions.begin(), versions.end());
    for (const std::string& name : destination_.scope.Names()) {
      if (follow_state_.have != 0 && !delivered.contains(name)) destination_.scope.Erase(name);
    }
    operation_->client().SetFollowedInstance(follow_state_.scope, follow_state_.instance);
    versions = {{follow_state_.scope, answers_[0].response.step()}};
  }

  const OperationPtr operation_;
  const Destination destination_;
  const std::vector<Exchange> requests_;
  const FollowState follow_state_;
  std::shared_ptr<WholeStepReader> torn_;
  uint64_t at_step_ = 0;
  std::vector<Answer> answers_;
  uint64_t last_uploads_ = 0;
  std::set<uint64_t> lost_;
};

Sequencer::Task ReadTask(const OperationPtr& operation, const Destination& destination,
                         std::vector<Exchange> requests, const FollowState& follow_state) {
  return [reader = std::make_shared<VariableReader>(operation, destination, std::move(requests),
                                                    follow_state)] {
    reader->Locate();
    return absl::OkStatus();
  };
}

}  // namespace

Pending StartGet(internal::ClientState& client, std::vector<std::string> names, const Scope& into,
                 const GetOptions& options) {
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
  client.store_order.Run(operation, std::move(keys), false, std::move(fence),
                         ReadTask(operation, destination, std::move(homes.exchanges()), {}));
  return Pending(operation);
}

Pending Client::Get(std::vector<std::string> names, const Scope& into, const GetOptions& options) {
  return StartGet(*state_, std::move(names), into, options);
}

Pending Client::Follow(const std::string& scope, uint64_t have, const Scope& into,
                       const GetOptions& options) {
  if (absl::Status status = CheckPath(scope); !status.ok()) return internal::Finished(status);
  Fence fence(options.stream);
  // What the scope holds is read as the base for changes, even when it is not written.
  const Destination held = {into, {}, options.in_place || have != 0};
  for (const std::string& name : into.Names()) held.Protect(name, fence);
  std::vector<Exchange> requests = {{state_->map.HomeOf(scope)}};
  v1::Follow& follow = *requests[0].request.mutable_follow();
  follow.set_scope(scope);
  const uint64_t instance = state_->sessions[requests[0].server]->instance();
  const uint64_t followed = state_->FollowedInstance(scope);
  const bool restarted = followed != 0 && followed != instance;
  follow.set_min_version(std::max(restarted ? 1 : have + 1, options.min_version));
  const FollowState follow_state = {scope, have, followed == instance ? have : 0, instance};
  const OperationPtr operation =
      Operation::Start(*state_, "follow", options.timeout.value_or(state_->options.timeout));
  state_->store_order.Run(operation, {}, false, std::move(fence),
                          ReadTask(operation, {into, options.place, options.in_place},
                                   std::move(requests), follow_state));
  return Pending(operation);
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
