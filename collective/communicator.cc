#include "sluice/communicator.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "collective/call_runner.h"
#include "collective/plans.h"
#include "core/hash.h"
#include "core/status.h"

namespace sluice {

void PrepareProcessToShareGpu() {
  setenv("NCCL_HOSTID", Cat("sluice-", RandomId()).c_str(), /*overwrite=*/1);
}

CommunicatorOptions CommunicatorOptions::For(const Job& job, std::vector<Place> places) {
  CommunicatorOptions options;
  options.rank = job.rank;
  options.world = job.world;
  options.places = std::move(places);
  options.servers = job.servers;
  options.endpoints = job.endpoints;
  options.coordinator = job.coordinator;
  if (!job.id.empty()) options.job_id = job.id;
  options.generation = job.restart_is_per_host ? 0 : job.restart;
  return options;
}

struct Communicator::State {
  const CommunicatorOptions& options() const { return runner->options(); }
  const collective::Ring& ring() const { return runner->ring(); }

  std::unique_ptr<collective::CallRunner> runner;
};

absl::StatusOr<Communicator> Communicator::Create(CommunicatorOptions options) {
  ASSIGN_OR_RETURN(auto runner, collective::CallRunner::Create(std::move(options)));
  return Communicator(std::make_unique<State>(State{std::move(runner)}));
}

Communicator::Communicator(std::unique_ptr<State> state) : state_(std::move(state)) {}
Communicator::Communicator(Communicator&&) noexcept = default;
Communicator& Communicator::operator=(Communicator&&) noexcept = default;
Communicator::~Communicator() = default;

absl::Status Communicator::AllReduce(PerPlace<const LoDTensor> tensors, ReduceOp op,
                                     const CollectiveOptions& options) {
  std::vector<LoDTensor> same(tensors.begin(), tensors.end());
  return AllReduce(tensors, same, op, options);
}

absl::Status Communicator::AllReduce(PerPlace<const LoDTensor> inputs, PerPlace<LoDTensor> outputs,
                                     ReduceOp op, const CollectiveOptions& options) {
  return state_->runner->Call(PlanAllReduce(*state_->runner, inputs, outputs, op), options);
}

absl::Status Communicator::Broadcast(PerPlace<const LoDTensor> tensors, int root,
                                     const CollectiveOptions& options) {
  std::vector<LoDTensor> same(tensors.begin(), tensors.end());
  return Broadcast(tensors, same, root, options);
}

absl::Status Communicator::Broadcast(PerPlace<const LoDTensor> inputs, PerPlace<LoDTensor> outputs,
                                     int root, const CollectiveOptions& options) {
  return state_->runner->Call(PlanBroadcast(*state_->runner, inputs, outputs, root), options);
}

absl::Status Communicator::AllGather(PerPlace<const LoDTensor> inputs, PerPlace<LoDTensor> outputs,
                                     const CollectiveOptions& options) {
  return state_->runner->Call(PlanAllGather(*state_->runner, inputs, outputs), options);
}

absl::Status Communicator::ReduceScatter(PerPlace<const LoDTensor> inputs,
                                         PerPlace<LoDTensor> outputs, ReduceOp op,
                                         const CollectiveOptions& options) {
  return state_->runner->Call(PlanReduceScatter(*state_->runner, inputs, outputs, op), options);
}

absl::Status Communicator::AllReduceSparse(PerPlace<const SelectedRows> inputs,
                                           PerPlace<SelectedRows> outputs,
                                           const SparseOptions& sparse,
                                           const CollectiveOptions& options) {
  return state_->runner->Call(PlanSparseAllReduce(*state_->runner, inputs, outputs, sparse),
                              options);
}

absl::Status Communicator::Barrier(const CollectiveOptions& options) {
  RETURN_IF_ERROR(Synchronize());
  return state_->runner->Call(collective::Plan{"barrier"}, options);
}

absl::Status Communicator::Join(const std::vector<Stream>& streams) {
  return state_->runner->Join(streams);
}

absl::Status Communicator::Synchronize() { return state_->runner->Synchronize(); }

void Communicator::Abort(const std::string& reason) {
  state_->ring().watchdog->Fail(0, Cancelled("rank ", rank(), " aborted: ", reason)).IgnoreError();
}

absl::Status Communicator::status() const { return state_->ring().watchdog->status(); }

std::vector<int> Communicator::lost_ranks() const { return state_->ring().watchdog->lost_ranks(); }

absl::StatusOr<Communicator> Communicator::Reform() {
  if (status().ok()) return FailedPrecondition("the communicator has not failed; Abort it first");
  const std::vector<int> lost = lost_ranks();
  const auto is_lost = [&](int rank) { return std::count(lost.begin(), lost.end(), rank) > 0; };
  if (is_lost(rank())) {
    return FailedPrecondition("the other ranks go on without this one: ", status().message());
  }
  const CommunicatorOptions& old = state_->options();
  CommunicatorOptions next = old;
  ++next.generation;
  next.world = 0;
  next.endpoints.clear();
  for (int rank = 0; rank < old.world; ++rank) {
    if (is_lost(rank)) continue;
    if (rank == old.rank) next.rank = next.world;
    if (rank < old.endpoints.size()) next.endpoints.push_back(old.endpoints[rank]);
    ++next.world;
  }
  if (next.world > 1 && is_lost(0) && old.servers.empty() && old.endpoints.empty()) {
    return FailedPrecondition(
        "the coordinator was lost with rank 0; give servers or every rank's "
        "endpoint to survive that");
  }
  return Create(std::move(next));
}

int Communicator::rank() const { return state_->options().rank; }

int Communicator::world() const { return state_->options().world; }

int Communicator::replicas() const { return ReplicaCount(*state_->runner); }

int Communicator::generation() const { return state_->options().generation; }

Communicator::Backend Communicator::backend() const { return state_->ring().kind; }

std::string Communicator::description() const { return state_->ring().description; }

absl::StatusOr<NcclId> Communicator::nccl_id() const {
  if (const std::optional<NcclId>& id = state_->ring().nccl_id) return *id;
  return FailedPrecondition("this ring is not one NCCL communicator");
}

absl::StatusOr<ncclComm*> Communicator::nccl_comm(int place_index) const {
  RETURN_IF_ERROR(status());
  return state_->ring().backend->nccl_comm(place_index);
}

}  // namespace sluice
