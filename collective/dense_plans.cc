#include <array>
#include <utility>

#include "collective/backend/arithmetic.h"
#include "collective/plans.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice::collective {
namespace {

std::string ShapeText(const LoDTensor& tensor) {
  return FormatShape(tensor.dtype(), tensor.dims());
}

std::string PlaceText(Place place) {
  return place.is_cuda() ? Cat("GPU ", place.device) : "the CPU";
}

// An input and an output may be the same bytes. If their sizes differ, the smaller must then be
// this replica's own part of the larger. Any other overlap is refused.
absl::Status CheckOverlap(const Buffer& in, const Buffer& out, size_t replica) {
  const auto [small, large] = in.size() < out.size() ? std::pair(&in, &out) : std::pair(&out, &in);
  const auto begin = reinterpret_cast<uintptr_t>(small->data());
  const auto base = reinterpret_cast<uintptr_t>(large->data());
  const size_t own = in.size() == out.size() ? 0 : replica * small->size();
  if (begin == base + own || begin >= base + large->size() || begin + small->size() <= base) {
    return absl::OkStatus();
  }
  return InvalidArgument("the input and the output overlap, but not at this replica's own part");
}

absl::Status PrepareOutput(const CallRunner& runner, size_t index, const LoDTensor& input,
                           const Dims& dims, LoDTensor& output) {
  const CommunicatorOptions& options = runner.options();
  ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(input.dtype(), dims));
  if (output.dtype() == DType::kFloat32 && output.dims() == Dims{0}) {
    ASSIGN_OR_RETURN(output, LoDTensor::Allocate(input.dtype(), dims, options.places[index]));
  }
  if (output.dtype() != input.dtype() || output.buffer().size() != bytes) {
    return InvalidArgument("the output is ", ShapeText(output), " but must hold ",
                           FormatShape(input.dtype(), dims));
  }
  RETURN_IF_ERROR(CheckPlace(runner, index, output, "output"));
  RETURN_IF_ERROR(
      CheckOverlap(input.buffer(), output.buffer(), options.rank * options.places.size() + index));
  const bool keeps_lod = output.dims() == input.dims() && output.lod() != input.lod();
  return keeps_lod ? output.SetLoD(input.lod()) : absl::OkStatus();
}

// Plans a collective on dense tensors whose outputs have `dims`. CheckCounts must have passed.
absl::StatusOr<Plan> PlanDense(const CallRunner& runner, const std::string& name, Inputs inputs,
                               Outputs outputs, const Dims& dims,
                               std::function<absl::Status(Backend&, const Operation&)> run) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].dtype() != inputs[0].dtype() || inputs[i].dims() != inputs[0].dims()) {
      return InvalidArgument("the input for place ", i, " is ", ShapeText(inputs[i]),
                             ", but that for place 0 is ", ShapeText(inputs[0]));
    }
    RETURN_IF_ERROR(CheckPlace(runner, i, inputs[i], "input"));
    RETURN_IF_ERROR(PrepareOutput(runner, i, inputs[i], dims, outputs[i]));
  }
  Plan plan{name + " of " + ShapeText(inputs[0])};
  if (inputs[0].numel() == 0) return plan;
  plan.run = [inputs, outputs, run = std::move(run)](Backend& backend, Operation operation) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      operation.operands[i].in = inputs[i].buffer();
      operation.operands[i].out = outputs[i].buffer();
    }
    return run(backend, operation);
  };
  return plan;
}

// Checks that the reduction is possible, and returns a name such as "allreduce (sum)".
absl::StatusOr<std::string> NameReduction(const CallRunner& runner, const std::string& collective,
                                          Reduction reduction) {
  constexpr std::array<const char*, 4> kNames = {"sum", "mean", "min", "max"};
  if (reduction.dtype == DType::kBool && reduction.op == ReduceOp::kMean) {
    return InvalidArgument("bool has no mean");
  }
  RETURN_IF_ERROR(CheckArithmetic(reduction.dtype));
  RETURN_IF_ERROR(runner.ring().backend->CheckReduces(reduction.dtype));
  return collective + " (" + kNames[static_cast<size_t>(reduction.op)] + ")";
}

}  // namespace

absl::Status CheckCounts(const CallRunner& runner, size_t inputs, size_t outputs) {
  const size_t places = runner.options().places.size();
  if (inputs == places && outputs == places) return absl::OkStatus();
  return InvalidArgument(inputs, " inputs and ", outputs, " outputs were given for ", places,
                         " places");
}

absl::Status CheckPlace(const CallRunner& runner, size_t index, const LoDTensor& tensor,
                        const char* role) {
  const Place wanted = runner.options().places[index];
  if (tensor.numel() == 0 ||
      (wanted.is_cuda() ? tensor.place() == wanted : !tensor.place().is_cuda())) {
    return absl::OkStatus();
  }
  return InvalidArgument("the ", role, " is on ", PlaceText(tensor.place()), ", but place ", index,
                         " of the communicator is ", PlaceText(wanted));
}

absl::StatusOr<Plan> PlanAllReduce(const CallRunner& runner, Inputs inputs, Outputs outputs,
                                   ReduceOp op) {
  RETURN_IF_ERROR(CheckCounts(runner, inputs.size(), outputs.size()));
  const Reduction reduction = {inputs[0].dtype(), op};
  ASSIGN_OR_RETURN(const std::string name, NameReduction(runner, "allreduce", reduction));
  return PlanDense(runner, name, inputs, outputs, inputs[0].dims(),
                   [reduction](Backend& backend, const Operation& operation) {
                     return backend.AllReduce(operation, reduction);
                   });
}

absl::StatusOr<Plan> PlanBroadcast(const CallRunner& runner, Inputs inputs, Outputs outputs,
                                   int root) {
  RETURN_IF_ERROR(CheckCounts(runner, inputs.size(), outputs.size()));
  if (root < 0 || root >= ReplicaCount(runner)) {
    return InvalidArgument("root ", root, " is outside the ", ReplicaCount(runner), " replicas");
  }
  return PlanDense(runner, "broadcast from " + std::to_string(root), inputs, outputs,
                   inputs[0].dims(), [root](Backend& backend, const Operation& operation) {
                     return backend.Broadcast(operation, root);
                   });
}

absl::StatusOr<Plan> PlanAllGather(const CallRunner& runner, Inputs inputs, Outputs outputs) {
  RETURN_IF_ERROR(CheckCounts(runner, inputs.size(), outputs.size()));
  const int replicas = ReplicaCount(runner);
  Dims dims = inputs[0].dims().empty() ? Dims{1} : inputs[0].dims();
  if (__builtin_mul_overflow(dims[0], replicas, dims.data())) {
    return InvalidArgument("gathering ", ShapeText(inputs[0]), " overflows a 64-bit size");
  }
  return PlanDense(runner, "allgather", inputs, outputs, dims,
                   [replicas](Backend& backend, const Operation& operation) {
                     return backend.AllGather(
                         operation, std::vector<size_t>(replicas, operation.operands[0].in.size()));
                   });
}

absl::StatusOr<Plan> PlanReduceScatter(const CallRunner& runner, Inputs inputs, Outputs outputs,
                                       ReduceOp op) {
  RETURN_IF_ERROR(CheckCounts(runner, inputs.size(), outputs.size()));
  const Reduction reduction = {inputs[0].dtype(), op};
  ASSIGN_OR_RETURN(const std::string name, NameReduction(runner, "reduce-scatter", reduction));
  Dims dims = inputs[0].dims();
  if (dims.empty() || dims[0] % ReplicaCount(runner) != 0) {
    return InvalidArgument("the rows of ", ShapeText(inputs[0]), " do not split evenly over ",
                           ReplicaCount(runner), " replicas");
  }
  dims[0] /= ReplicaCount(runner);
  return PlanDense(runner, name, inputs, outputs, dims,
                   [reduction](Backend& backend, const Operation& operation) {
                     return backend.ReduceScatter(operation, reduction);
                   });
}

}  // namespace sluice::collective
