#include <cstring>
#include <numeric>
#include <utility>

#include "collective/backend/arithmetic.h"
#include "collective/merge_rows.h"
#include "collective/plans.h"
#include "core/hash.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice::collective {
namespace {

std::string SparseShapeText(const SelectedRows& rows) {
  const Dims& dims = rows.value().dims();
  return "rows of " + FormatShape(rows.value().dtype(), Dims(dims.begin() + 1, dims.end())) +
         " in height " + std::to_string(rows.height());
}

// Concatenates every replica's SelectedRows with three allgathers: of the row counts, then the row
// ids, then the values.
class SparseGather {
 public:
  SparseGather(const CallRunner& runner, Backend& backend, Operation operation,
               std::span<const SelectedRows> inputs)
      : places_(runner.options().places),
        backend_(backend),
        operation_(std::move(operation)),
        inputs_(inputs),
        counts_(ReplicaCount(runner), 1) {}

  absl::StatusOr<std::vector<SelectedRows>> Run(SparseOptions options) {
    RETURN_IF_ERROR(GatherCounts());
    ASSIGN_OR_RETURN(const Buffer ids,
                     GatherInt64([&](size_t place) { return inputs_[place].rows(); }));
    ASSIGN_OR_RETURN(const std::vector<LoDTensor> values, GatherValues());
    RETURN_IF_ERROR(backend_.Wait());
    std::vector<SelectedRows> results(places_.size());
    for (size_t i = 0; i < results.size(); ++i) {
      ASSIGN_OR_RETURN(results[i], SelectedRows::Wrap(ids, inputs_[0].height(), values[i]));
      if (!options.merge) continue;
      ASSIGN_OR_RETURN(results[i], SortAndMergeRows(results[i], operation_.operands[i].stream));
    }
    return results;
  }

 private:
  int64_t total() const { return std::accumulate(counts_.begin(), counts_.end(), int64_t{0}); }

  absl::Status Gather(size_t row_bytes) {
    if (total() == 0 || row_bytes == 0) return absl::OkStatus();
    std::vector<size_t> sizes;
    sizes.reserve(counts_.size());
    for (const int64_t count : counts_) sizes.push_back(count * row_bytes);
    operation_.fingerprint = Mix(operation_.fingerprint);
    return backend_.AllGather(operation_, sizes);
  }

  // Gathers the numbers that `own` gives for each place into host memory. GPU places use pinned
  // memory, which NCCL's kernels can reach directly.
  absl::StatusOr<Buffer> GatherInt64(const std::function<std::span<const int64_t>(size_t)>& own) {
    for (size_t i = 0; i < places_.size(); ++i) {
      const Place place = places_[i].is_cuda() ? Place::Pinned() : Place::Host();
      const std::span<const int64_t> numbers = own(i);
      Operand& operand = operation_.operands[i];
      ASSIGN_OR_RETURN(operand.in, Buffer::Allocate(numbers.size_bytes(), place));
      ASSIGN_OR_RETURN(operand.out, Buffer::Allocate(total() * sizeof(int64_t), place));
      if (!numbers.empty()) std::memcpy(operand.in.data(), numbers.data(), numbers.size_bytes());
    }
    RETURN_IF_ERROR(Gather(sizeof(int64_t)));
    return operation_.operands[0].out;
  }

  absl::Status GatherCounts() {
    ASSIGN_OR_RETURN(const Buffer counts, GatherInt64([&](size_t place) {
                       return std::span(inputs_[place].value().dims()).first(1);
                     }));
    RETURN_IF_ERROR(backend_.Wait());
    std::memcpy(counts_.data(), counts.data(), counts.size());
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<LoDTensor>> GatherValues() {
    const DType dtype = inputs_[0].value().dtype();
    Dims dims = inputs_[0].value().dims();
    dims[0] = total();
    std::vector<LoDTensor> values(places_.size());
    for (size_t i = 0; i < places_.size(); ++i) {
      ASSIGN_OR_RETURN(values[i], LoDTensor::Allocate(dtype, dims, places_[i]));
      operation_.operands[i].in = inputs_[i].value().buffer();
      operation_.operands[i].out = values[i].buffer();
    }
    RETURN_IF_ERROR(Gather(RowWidth(dims) * SizeOf(dtype)));
    return values;
  }

  const std::vector<Place>& places_;
  Backend& backend_;
  Operation operation_;
  const std::span<const SelectedRows> inputs_;
  // How many items each replica adds to the next allgather: 1 while the row counts are gathered,
  // and its row count after that.
  std::vector<int64_t> counts_;
};

}  // namespace

absl::StatusOr<Plan> PlanSparseAllReduce(const CallRunner& runner,
                                         std::span<const SelectedRows> inputs,
                                         std::span<SelectedRows> outputs, SparseOptions options) {
  RETURN_IF_ERROR(CheckCounts(runner, inputs.size(), outputs.size()));
  if (options.merge) RETURN_IF_ERROR(CheckArithmetic(inputs[0].value().dtype()));
  const std::string shape = SparseShapeText(inputs[0]);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (i > 0 && SparseShapeText(inputs[i]) != shape) {
      return InvalidArgument("the input for place ", i, " has ", SparseShapeText(inputs[i]),
                             ", but that for place 0 has ", shape);
    }
    RETURN_IF_ERROR(CheckPlace(runner, i, inputs[i].value(), "input"));
  }
  const auto run = [&runner, inputs, outputs, options](Backend& backend,
                                                       Operation operation) -> absl::Status {
    ASSIGN_OR_RETURN(std::vector<SelectedRows> results,
                     SparseGather(runner, backend, std::move(operation), inputs).Run(options));
    std::move(results.begin(), results.end(), outputs.begin());
    return absl::OkStatus();
  };
  return Plan{(options.merge ? "merging sparse allreduce of " : "sparse allreduce of ") + shape,
              run};
}

}  // namespace sluice::collective
