#include <optional>

#include "core/status.h"
#include "executor/ring.h"
#include "sluice/communicator.h"

namespace sluice::executor {
namespace {

class CommunicatorRing : public Ring {
 public:
  explicit CommunicatorRing(Communicator* borrowed) : communicator_(*borrowed) {}
  explicit CommunicatorRing(Communicator owned)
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

absl::StatusOr<std::unique_ptr<Ring>> MakeRing(const ExecutorOptions& options) {
  if (Communicator* given = options.communicator) {
    const int places = given->replicas() / given->world();
    if (places != options.places.size()) {
      return InvalidArgument("the communicator has ", places, " places but the executor has ",
                             options.places.size());
    }
    return std::make_unique<CommunicatorRing>(given);
  }
  const bool sums_nothing = options.parameters.empty() && options.tables.empty();
  if (options.places.size() == 1 || sums_nothing) return nullptr;
  if (!options.places.front().is_cuda()) return std::make_unique<HostRing>();
  ASSIGN_OR_RETURN(Communicator own, Communicator::Create({.places = options.places}));
  return std::make_unique<CommunicatorRing>(std::move(own));
}

}  // namespace sluice::executor
