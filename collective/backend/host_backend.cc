#include <numeric>
#include <utility>

#include "collective/backend/arithmetic.h"
#include "collective/backend/backend.h"
#include "collective/backend/gloo_comm.h"
#include "collective/backend/staging.h"
#include "core/status.h"

namespace sluice::collective {
namespace {

// Combines this process's operands, runs the collective between processes on the result, and copies
// that to every operand. With a single operand in host memory, only the middle step is left.
class HostBackend final : public Backend {
 public:
  HostBackend(std::shared_ptr<GlooComm> comm, int rank, int world)
      : gloo_(std::move(comm)), rank_(rank), world_(world) {}

  absl::Status AllReduce(const Operation& operation, Reduction reduction) override {
    return ReduceWith(&GlooComm::AllReduce, operation, reduction);
  }

  absl::Status Reduce(const Operation& operation, Reduction reduction) override {
    return ReduceWith(&GlooComm::Reduce, operation, reduction);
  }

  absl::Status Broadcast(const Operation& operation, int root) override {
    const std::vector<Operand>& operands = operation.operands;
    const int places = static_cast<int>(operands.size());
    const Operand& source = operands[root % places];
    ASSIGN_OR_RETURN(const Buffer data, HostSpaceFor(source.out));
    if (root / places == rank_) RETURN_IF_ERROR(Transfer(data, source.in, source.stream));
    if (gloo_) RETURN_IF_ERROR(gloo_->Broadcast(operation.fingerprint, data, root / places));
    return Deliver(data, operands);
  }

  absl::Status AllGather(const Operation& operation, const std::vector<size_t>& sizes) override {
    const std::vector<Operand>& operands = operation.operands;
    std::vector<size_t> by_rank(world_);
    for (size_t i = 0; i < sizes.size(); ++i) by_rank[i / operands.size()] += sizes[i];
    ASSIGN_OR_RETURN(const Buffer data, HostSpaceFor(operands[0].out));
    size_t offset = std::accumulate(by_rank.begin(), by_rank.begin() + rank_, size_t{0});
    for (const Operand& operand : operands) {
      RETURN_IF_ERROR(Transfer(data.Slice(offset, operand.in.size()), operand.in, operand.stream));
      offset += operand.in.size();
    }
    if (gloo_) RETURN_IF_ERROR(gloo_->AllGather(operation.fingerprint, data, by_rank));
    return Deliver(data, operands);
  }

  absl::Status ReduceScatter(const Operation& operation, Reduction reduction) override {
    const std::vector<Operand>& operands = operation.operands;
    const size_t part = operands[0].out.size();
    ASSIGN_OR_RETURN(const Buffer in, CombineOperands(operands, reduction));
    Buffer own = in;
    if (gloo_) {
      ASSIGN_OR_RETURN(own, operands.size() == 1 ? HostSpaceFor(operands[0].out)
                                                 : Buffer::Allocate(part * operands.size()));
      RETURN_IF_ERROR(gloo_->ReduceScatter(operation.fingerprint, in, own, reduction));
    }
    FinishMean(own, reduction, Replicas(operands));
    for (size_t i = 0; i < operands.size(); ++i) {
      RETURN_IF_ERROR(Transfer(operands[i].out, own.Slice(i * part, part), operands[i].stream));
    }
    return absl::OkStatus();
  }

 private:
  int Replicas(const std::vector<Operand>& operands) const {
    return world_ * static_cast<int>(operands.size());
  }

  absl::Status ReduceWith(decltype(&GlooComm::Reduce) collective, const Operation& operation,
                          Reduction reduction) {
    const std::vector<Operand>& operands = operation.operands;
    ASSIGN_OR_RETURN(const Buffer in, CombineOperands(operands, reduction));
    // The result may overwrite `in` if that is a temporary buffer, but not if it is the user's
    // input.
    const Buffer& out =
        gloo_ && in.data() == operands[0].in.data() && !operands[0].out.place().is_cuda()
            ? operands[0].out
            : in;
    if (gloo_) RETURN_IF_ERROR(((*gloo_).*collective)(operation.fingerprint, in, out, reduction));
    FinishMean(out, reduction, Replicas(operands));
    return Deliver(out, operands);
  }

  // Reduces the operands' inputs in host memory. The result is the input itself if there is only
  // one and it is on the host, and otherwise a new buffer.
  static absl::StatusOr<Buffer> CombineOperands(const std::vector<Operand>& operands,
                                                Reduction reduction) {
    ASSIGN_OR_RETURN(Buffer total, StageOnHost(operands[0].in, operands[0].stream));
    for (size_t i = 1; i < operands.size(); ++i) {
      ASSIGN_OR_RETURN(const Buffer next, StageOnHost(operands[i].in, operands[i].stream));
      const Buffer before = total;
      if (total.data() == operands[0].in.data()) {
        ASSIGN_OR_RETURN(total, Buffer::Allocate(total.size()));
      }
      CombineFor(reduction)(total.data(), before.data(), next.data(),
                            total.size() / SizeOf(reduction.dtype));
    }
    return total;
  }

  static absl::Status Deliver(const Buffer& data, const std::vector<Operand>& operands) {
    for (const Operand& operand : operands)
      RETURN_IF_ERROR(Transfer(operand.out, data, operand.stream));
    return absl::OkStatus();
  }

  const std::shared_ptr<GlooComm> gloo_;
  const int rank_;
  const int world_;
};

}  // namespace

std::unique_ptr<Backend> NewHostBackend(std::shared_ptr<GlooComm> comm, int rank, int world) {
  return std::make_unique<HostBackend>(std::move(comm), rank, world);
}

}  // namespace sluice::collective
