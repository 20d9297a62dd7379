#include <utility>

#include "collective/backend/arithmetic.h"
#include "collective/backend/backend.h"
#include "collective/backend/staging.h"
#include "core/status.h"

namespace sluice::collective {
namespace {

// An allreduce reduces inside each group, allreduces between the groups' leaders on the CPU, and
// broadcasts inside each group. The other collectives go through every rank's host memory.
class HeterogeneousBackend final : public Backend {
 public:
  explicit HeterogeneousBackend(HeterogeneousParts parts) : parts_(std::move(parts)) {}

  absl::Status AllReduce(const Operation& operation, Reduction reduction) override {
    // NCCL has no int16, and CPU ranks must take the same path as the GPU ranks.
    if (reduction.dtype == DType::kInt16) return parts_.everyone->AllReduce(operation, reduction);
    const Reduction partial = {reduction.dtype,
                               reduction.op == ReduceOp::kMean ? ReduceOp::kSum : reduction.op};
    RETURN_IF_ERROR(parts_.group->Reduce(operation, partial));
    if (parts_.leaders != nullptr) {
      // Waiting also confirms that the group's ranks made the same call, before their result
      // reaches other groups.
      RETURN_IF_ERROR(parts_.group->Wait());
      const Operand& lead = operation.operands[0];
      ASSIGN_OR_RETURN(const Buffer total, StageOnHost(lead.out, lead.stream));
      RETURN_IF_ERROR(parts_.leaders->AllReduce(
          {operation.call, operation.fingerprint, {{total, total}}}, partial));
      FinishMean(total, reduction, parts_.replicas);
      RETURN_IF_ERROR(Transfer(lead.out, total, lead.stream));
    }
    Operation spread = operation;
    for (Operand& operand : spread.operands) operand.in = operand.out;
    return parts_.group->Broadcast(spread, 0);
  }

  absl::Status Reduce(const Operation& operation, Reduction reduction) override {
    return parts_.everyone->Reduce(operation, reduction);
  }
  absl::Status Broadcast(const Operation& operation, int root) override {
    return parts_.everyone->Broadcast(operation, root);
  }
  absl::Status AllGather(const Operation& operation, const std::vector<size_t>& sizes) override {
    return parts_.everyone->AllGather(operation, sizes);
  }
  absl::Status ReduceScatter(const Operation& operation, Reduction reduction) override {
    return parts_.everyone->ReduceScatter(operation, reduction);
  }

  absl::Status Wait() override { return parts_.group->Wait(); }
  void EndCall(uint64_t call, Watchdog& watchdog) override {
    parts_.group->EndCall(call, watchdog);
  }

 private:
  const HeterogeneousParts parts_;
};

}  // namespace

std::unique_ptr<Backend> NewHeterogeneousBackend(HeterogeneousParts parts) {
  return std::make_unique<HeterogeneousBackend>(std::move(parts));
}

}  // namespace sluice::collective
