#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/communicator.h"

namespace sluice::collective {

class GlooComm;
class Watchdog;

// What one of this process's replicas gives to an operation and gets from it. `in` may be `out`, or
// this replica's part of `out`.
struct Operand {
  Buffer in;
  Buffer out;
  Stream stream = nullptr;
};

// One collective that a back end runs. A call of the Communicator makes one or several.
struct Operation {
  uint64_t call = 0;
  // A hash of the call's number and description, which Gloo takes as its tag.
  uint64_t fingerprint = 0;
  std::vector<Operand> operands;
};

struct Reduction {
  DType dtype;
  ReduceOp op;
};

// Moves bytes between replicas, through Gloo, NCCL or both. The arguments have been checked, and
// some replica has bytes to move. An operation may return once it is queued on the operands'
// streams. It fails soon after the ring does, however the other ranks behave.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual absl::Status CheckReduces(DType /*dtype*/) const { return absl::OkStatus(); }

  virtual absl::Status AllReduce(const Operation& operation, Reduction reduction) = 0;
  // Leaves the result with replica 0. The other replicas' outputs become undefined.
  virtual absl::Status Reduce(const Operation& operation, Reduction reduction) = 0;
  virtual absl::Status Broadcast(const Operation& operation, int root) = 0;
  // Replica i gives sizes[i] bytes.
  virtual absl::Status AllGather(const Operation& operation, const std::vector<size_t>& sizes) = 0;
  virtual absl::Status ReduceScatter(const Operation& operation, Reduction reduction) = 0;

  // Waits for the operations that are queued.
  virtual absl::Status Wait() { return absl::OkStatus(); }
  // Says that `call` has no more operations. The back end tells `watchdog` once they have finished.
  virtual void EndCall(uint64_t call, Watchdog& watchdog);

  virtual absl::StatusOr<ncclComm*> nccl_comm(int place) const;
};

// Returns a back end that works in host memory, and copies GPU buffers there and back. `comm` is
// null in a ring of one rank.
std::unique_ptr<Backend> NewHostBackend(std::shared_ptr<GlooComm> comm, int rank, int world);

struct HeterogeneousParts {
  // `group` joins the ranks of this node that use one kind of back end. `everyone` joins all ranks.
  std::unique_ptr<Backend> group;
  std::unique_ptr<Backend> everyone;
  // Joins rank 0 of each group, which is called its leader. Null on the other ranks.
  std::unique_ptr<Backend> leaders;
  int replicas = 1;
};

std::unique_ptr<Backend> NewHeterogeneousBackend(HeterogeneousParts parts);

}  // namespace sluice::collective
