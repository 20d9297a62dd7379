#include <numeric>
#include <utility>

#include "collective/backend/arithmetic.h"
#include "collective/backend/backend.h"
#include "collective/backend/gloo_link.h"
#include "collective/backend/staging.h"
#include "collective/failure/watchdog.h"
#include "core/status.h"

namespace sluice::collective {
namespace {

// Combines this process's lanes, runs the collective between processes on the result, and hands
// that to every lane. With one lane in host memory, only the middle step is left.
class HostBackend final : public Backend {
 public:
  HostBackend(std::shared_ptr<GlooLink> link, int rank, int world)
      : link_(std::move(link)), rank_(rank), world_(world) {}

  absl::Status AllReduce(const Operation& operation, Reduction reduction) override {
    return ReduceWith(&GlooLink::AllReduce, operation, reduction);
  }

  absl::Status Reduce(const Operation& operation, Reduction reduction) override {
    return ReduceWith(&GlooLink::Reduce, operation, reduction);
  }

  absl::Status Broadcast(const Operation& operation, int root) override {
    const std::vector<Lane>& lanes = operation.lanes;
    const int places = static_cast<int>(lanes.size());
    const Lane& source = lanes[root % places];
    ASSIGN_OR_RETURN(const Buffer data, HostSpaceFor(source.out));
    if (root / places == rank_) RETURN_IF_ERROR(Transfer(data, source.in, source.stream));
    if (link_) RETURN_IF_ERROR(link_->Broadcast(operation.fingerprint, data, root / places));
    return Deliver(data, lanes);
  }

  absl::Status AllGather(const Operation& operation, const std::vector<size_t>& sizes) override {
    const std::vector<Lane>& lanes = operation.lanes;
    std::vector<size_t> by_rank(world_);
    for (size_t i = 0; i < sizes.size(); ++i) by_rank[i / lanes.size()] += sizes[i];
    ASSIGN_OR_RETURN(const Buffer data, HostSpaceFor(lanes[0].out));
    size_t offset = std::accumulate(by_rank.begin(), by_rank.begin() + rank_, size_t{0});
    for (const Lane& lane : lanes) {
      RETURN_IF_ERROR(Transfer(data.Slice(offset, lane.in.size()), lane.in, lane.stream));
      offset += lane.in.size();
    }
    if (link_) RETURN_IF_ERROR(link_->AllGather(operation.fingerprint, data, by_rank));
    return Deliver(data, lanes);
  }

  absl::Status ReduceScatter(const Operation& operation, Reduction reduction) override {
    const std::vector<Lane>& lanes = operation.lanes;
    const size_t part = lanes[0].out.size();
    ASSIGN_OR_RETURN(const Buffer in, CombineLanes(lanes, reduction));
    Buffer own = in;
    if (link_) {
      ASSIGN_OR_RETURN(own, lanes.size() == 1 ? HostSpaceFor(lanes[0].out)
                                              : Buffer::Allocate(part * lanes.size()));
      RETURN_IF_ERROR(link_->ReduceScatter(operation.fingerprint, in, own, reduction));
    }
    FinishMean(own, reduction, Replicas(lanes));
    for (size_t i = 0; i < lanes.size(); ++i) {
      RETURN_IF_ERROR(Transfer(lanes[i].out, own.Slice(i * part, part), lanes[i].stream));
    }
    return absl::OkStatus();
  }

 private:
  int Replicas(const std::vector<Lane>& lanes) const {
    return world_ * static_cast<int>(lanes.size());
  }

  absl::Status ReduceWith(decltype(&GlooLink::Reduce) collective, const Operation& operation,
                          Reduction reduction) {
    const std::vector<Lane>& lanes = operation.lanes;
    ASSIGN_OR_RETURN(const Buffer in, CombineLanes(lanes, reduction));
    // Anything but the caller's own input is ours to overwrite.
    const Buffer& out = link_ && in.data() == lanes[0].in.data() && !lanes[0].out.place().is_cuda()
                            ? lanes[0].out
                            : in;
    if (link_) RETURN_IF_ERROR(((*link_).*collective)(operation.fingerprint, in, out, reduction));
    FinishMean(out, reduction, Replicas(lanes));
    return Deliver(out, lanes);
  }

  // The only lane's input if that is in host memory, and otherwise a new buffer.
  static absl::StatusOr<Buffer> CombineLanes(const std::vector<Lane>& lanes, Reduction reduction) {
    ASSIGN_OR_RETURN(Buffer total, StageOnHost(lanes[0].in, lanes[0].stream));
    for (size_t i = 1; i < lanes.size(); ++i) {
      ASSIGN_OR_RETURN(const Buffer next, StageOnHost(lanes[i].in, lanes[i].stream));
      const Buffer before = total;
      if (total.data() == lanes[0].in.data()) {
        ASSIGN_OR_RETURN(total, Buffer::Allocate(total.size()));
      }
      CombineFor(reduction)(total.data(), before.data(), next.data(),
                            total.size() / SizeOf(reduction.dtype));
    }
    return total;
  }

  static absl::Status Deliver(const Buffer& data, const std::vector<Lane>& lanes) {
    for (const Lane& lane : lanes) RETURN_IF_ERROR(Transfer(lane.out, data, lane.stream));
    return absl::OkStatus();
  }

  const std::shared_ptr<GlooLink> link_;
  const int rank_;
  const int world_;
};

}  // namespace

void Backend::EndCall(uint64_t call, Watchdog& watchdog) { watchdog.Finish(call); }

absl::StatusOr<ncclComm*> Backend::nccl_comm(int /*place*/) const {
  return FailedPrecondition("this ring is not one NCCL communicator");
}

std::unique_ptr<Backend> NewHostBackend(std::shared_ptr<GlooLink> link, int rank, int world) {
  return std::make_unique<HostBackend>(std::move(link), rank, world);
}

}  // namespace sluice::collective
