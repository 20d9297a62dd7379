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

  // Replaces each tensor with the sum over all replicas.
  virtual absl::Status Sum(const std::vector<LoDTensor>& tensors,
                           const std::vector<Stream>& streams) = 0;
  // Replaces each entry with the rows of all replicas. Rows may repeat in the result.
  virtual absl::Status Gather(std::vector<SelectedRows>& rows,
                              const std::vector<Stream>& streams) = 0;
  // Copies rank 0's values to every rank. The places of one process hold equal values already.
  virtual absl::Status Broadcast(const std::vector<LoDTensor>& tensors) = 0;
  // Waits for the calls so far, within a deadline.
  virtual absl::Status Synchronize() = 0;
};

// Sums over the CPU places of one process, without a Communicator.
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
// Concatenates the rows of all `parts`, which are on the host, into new memory.
absl::StatusOr<SelectedRows> JoinRows(const std::vector<SelectedRows>& parts);

// Chooses the collectives that `options` call for. Returns null when there is nothing to sum.
absl::StatusOr<std::unique_ptr<Collectives>> MakeCollectives(const ExecutorOptions& options);

// Does what ParallelExecutor::Create does, with the given collectives. Tests pass their own.
absl::StatusOr<ParallelExecutor> CreateWithCollectives(ExecutorOptions options,
                                                       std::unique_ptr<Collectives> collectives);

}  // namespace sluice::executor
