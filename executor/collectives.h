#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/executor.h"

namespace sluice::executor {

// The collectives that an executor needs. Every vector has one entry for each of this process's
// places, and results replace the inputs. Called from one thread at a time.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // The number of processes.
  virtual int world() const = 0;

  virtual absl::Status Sum(const std::vector<LoDTensor>& tensors,
                           const std::vector<Stream>& streams) = 0;
  // Rows may repeat in the result.
  virtual absl::Status Gather(std::vector<SelectedRows>& rows,
                              const std::vector<Stream>& streams) = 0;
  // From rank 0. The places of one process hold equal values already.
  virtual absl::Status Broadcast(const std::vector<LoDTensor>& tensors) = 0;
  // Waits for the calls so far, within a deadline.
  virtual absl::Status Synchronize() = 0;
};

// The CPU places of one process.
class HostCollectives : public Collectives {
 public:
  int world() const override { return 1; }
  absl::Status Sum(const std::vector<LoDTensor>& tensors, const std::vector<Stream>&) override;
  absl::Status Gather(std::vector<SelectedRows>& rows, const std::vector<Stream>&) override;
  absl::Status Broadcast(const std::vector<LoDTensor>&) override { return absl::OkStatus(); }
  absl::Status Synchronize() override { return absl::OkStatus(); }
};

// Adds the other host tensors to the first, in order.
absl::Status AddToFirst(const std::vector<LoDTensor>& tensors);
// The rows of all `parts`, which are on the host, in new memory.
absl::StatusOr<SelectedRows> JoinRows(const std::vector<SelectedRows>& parts);

// Null when there is nothing to sum.
absl::StatusOr<std::unique_ptr<Collectives>> MakeCollectives(const ExecutorOptions& options);

// ParallelExecutor::Create over a given ring.
absl::StatusOr<ParallelExecutor> CreateWithCollectives(ExecutorOptions options,
                                                       std::unique_ptr<Collectives> collectives);

}  // namespace sluice::executor
