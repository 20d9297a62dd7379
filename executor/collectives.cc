#include "executor/collectives.h"

#include <algorithm>
#include <functional>
#include <optional>

#include "core/status.h"
#include "core/text.h"
#include "sluice/communicator.h"

namespace sluice::executor {
namespace {

template <typename T>
void AddElements(const LoDTensor& sum, const LoDTensor& term) {
  const std::span<T> to = sum.span<T>();
  std::transform(to.begin(), to.end(), term.span<T>().begin(), to.begin(), std::plus<T>());
}

absl::Status PlacesDisagree(const LoDTensor& first, const LoDTensor& other) {
  return InvalidArgument("one place has ", FormatShape(first.dtype(), first.dims()),
                         " and another ", FormatShape(other.dtype(), other.dims()));
}

class CommunicatorCollectives : public Collectives {
 public:
  explicit CommunicatorCollectives(Communicator* borrowed) : communicator_(*borrowed) {}
  explicit CommunicatorCollectives(Communicator owned)
      : owned_(std::move(owned)), communicator_(*owned_) {}

  int world() const override { return communicator_.world(); }

  absl::Status Sum(const std::vector<LoDTensor>& tensors,
                   const std::vector<Stream>& streams) override {
    return communicator_.AllReduce(tensors, ReduceOp::kSum, {.streams = streams});
  }

  absl::Status Gather(std::vector<SelectedRows>& rows,
                      const std::vector<Stream>& streams) override {
    return communicator_.AllReduceSparse(rows, rows, {}, {.streams = streams});
  }

  absl::Status Broadcast(const std::vector<LoDTensor>& tensors) override {
    return communicator_.Broadcast(tensors);
  }

  absl::Status Synchronize() override { return communicator_.Synchronize(); }

 private:
  std::optional<Communicator> owned_;
  Communicator& communicator_;
};

}  // namespace

absl::Status AddToFirst(const std::vector<LoDTensor>& tensors) {
  const LoDTensor& sum = tensors.front();
  for (const LoDTensor& term : std::span(tensors).subspan(1)) {
    if (term.dtype() != sum.dtype() || term.dims() != sum.dims()) return PlacesDisagree(sum, term);
    switch (sum.dtype()) {
      case DType::kFloat32:
        AddElements<float>(sum, term);
        break;
      case DType::kFloat64:
        AddElements<double>(sum, term);
        break;
      case DType::kInt64:
        AddElements<int64_t>(sum, term);
        break;
      default:
        return Unimplemented("summing ", NameOf(sum.dtype()), " over places needs a communicator");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<SelectedRows> JoinRows(const std::vector<SelectedRows>& parts) {
  const SelectedRows& first = parts.front();
  Dims dims = first.value().dims();
  std::vector<int64_t> rows;
  for (const SelectedRows& part : parts) {
    dims[0] = static_cast<int64_t>(part.rows().size());
    if (part.value().dtype() != first.value().dtype() || part.value().dims() != dims) {
      return PlacesDisagree(first.value(), part.value());
    }
    rows.insert(rows.end(), part.rows().begin(), part.rows().end());
  }
  dims[0] = static_cast<int64_t>(rows.size());
  ASSIGN_OR_RETURN(LoDTensor value, LoDTensor::Allocate(first.value().dtype(), std::move(dims)));
  std::byte* next = value.buffer().data();
  for (const SelectedRows& part : parts) {
    next = std::copy_n(part.value().buffer().data(), part.value().buffer().size(), next);
  }
  return SelectedRows::Create(std::move(rows), first.height(), std::move(value));
}

absl::Status HostCollectives::Sum(const std::vector<LoDTensor>& tensors,
                                  const std::vector<Stream>&) {
  RETURN_IF_ERROR(AddToFirst(tensors));
  const Buffer& sum = tensors.front().buffer();
  for (const LoDTensor& other : std::span(tensors).subspan(1)) {
    std::copy_n(sum.data(), sum.size(), other.buffer().data());
  }
  return absl::OkStatus();
}

// Each place gets memory of its own, since a later op may change its gradient in place.
absl::Status HostCollectives::Gather(std::vector<SelectedRows>& rows, const std::vector<Stream>&) {
  const std::vector<SelectedRows> parts = rows;
  for (SelectedRows& joined : rows) {
    ASSIGN_OR_RETURN(joined, JoinRows(parts));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Collectives>> MakeCollectives(const ExecutorOptions& options) {
  if (Communicator* given = options.communicator) {
    const int places = given->replicas() / given->world();
    if (places != options.places.size()) {
      return InvalidArgument("the communicator has ", places, " places but the executor has ",
                             options.places.size());
    }
    return std::make_unique<CommunicatorCollectives>(given);
  }
  const bool sums_nothing = options.parameters.empty() && options.tables.empty();
  if (options.places.size() == 1 || sums_nothing) return nullptr;
  if (!options.places.front().is_cuda()) return std::make_unique<HostCollectives>();
  ASSIGN_OR_RETURN(Communicator own, Communicator::Create({.places = options.places}));
  return std::make_unique<CommunicatorCollectives>(std::move(own));
}

}  // namespace sluice::executor
