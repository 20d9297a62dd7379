#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "core/gpu/gpu.h"
#include "executor/graph.h"
#include "sluice/executor.h"

namespace sluice::executor {

// Returns a finished copy of `variable` in `place`, made after the work queued on `stream`.
absl::StatusOr<Variable> CopyVariable(const Variable& variable, Place place, Stream stream);

// Copies between buffers of equal size. When a GPU takes part, only queues the copy; pageable host
// memory that is its source may be reused at once.
absl::Status QueueCopy(const Buffer& to, const Buffer& from, Stream stream);

// Allocates tensors from a few blocks, and reuses a block once nothing else refers to it.
// Allocating on a GPU waits for the whole device, so a run in a steady state must not allocate.
class Recycler {
 public:
  absl::StatusOr<LoDTensor> Allocate(DType dtype, Dims dims, Place place);

 private:
  absl::InlinedVector<Buffer, 1> blocks_;
};

// One place's variables and streams.
//
// During a run, variables live in slots that are indexed as in the graph. They have no lock,
// because the graph's edges order every access. The scope is read before the first op and written
// after the last.
class Replica {
 public:
  struct Slot {
    std::optional<Variable> value;
    Recycler memory;
    Place place;
  };

  static absl::StatusOr<Replica> Create(const Graph& graph, Place place, Scope scope,
                                        const std::vector<std::string>& host_variables);

  Place place() const { return place_; }
  int64_t samples() const { return samples_; }
  Slot& slot(int variable) { return slots_[variable]; }
  // Returns the stream that the op runs on, which is null on the CPU.
  Stream stream(int op) const {
    return place_.is_cuda() ? streams_[StreamIndexOf(op)].get() : nullptr;
  }

  // Gives a value to every variable that is read before it is written.
  absl::Status Load(const Feed& feed);
  // Makes the op's stream wait for the ops before it on other streams.
  absl::Status BeforeOp(int op) const;
  absl::Status AfterOp(int op) const;
  // Waits for this replica's streams.
  absl::Status Synchronize() const;
  // Puts into the scope what the next run will read, or all that was written.
  void Store(bool everything) const;

  bool CanFetch(const std::string& name) const;
  absl::StatusOr<Variable> Fetch(const std::string& name) const;

 private:
  Replica(const Graph& graph, Place place, Scope scope)
      : graph_(&graph), place_(place), scope_(std::move(scope)) {}

  int StreamIndexOf(int op) const;
  absl::Status CreateStreams();
  absl::Status LoadFromScope(int variable);
  absl::Status Import(int variable, const Variable& value);

  const Graph* graph_;
  Place place_;
  Scope scope_;
  std::vector<Slot> slots_;
  std::vector<int> initial_;  // The variables that are read before they are written.
  int64_t samples_ = 1;

  // The members below are used only on a GPU.
  // Indexed by StreamIndexOf. A stream that no op uses is null.
  std::vector<std::shared_ptr<CUstream_st>> streams_;
  // Indexed by op. An op has an event only if an op on another stream waits for it.
  std::vector<std::optional<gpu::Event>> done_;
  gpu::Event loaded_;
};

}  // namespace sluice::executor
