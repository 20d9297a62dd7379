#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "collective/bootstrap/ring.h"
#include "core/gpu/gpu.h"

namespace sluice::collective {

// A collective call whose arguments have been checked.
struct Plan {
  // Everything that the ranks must agree on.
  std::string description;
  // Gets one lane for each place, with only its stream set. Empty if no data moves.
  std::function<absl::Status(Backend&, Operation)> run;
};

// What every call on a ring has in common: its number, deadline, streams and agreement.
//
// The first call with a description waits for the judge to confirm that all ranks make it. Later
// ones go straight to the back end. Gloo stalls on unequal fingerprints, and the judge then finds
// the reason. NCCL has no such guard, so a ring that may use it announces each call to the judge,
// without waiting for the answer. Ranks that have agreed so far have seen the same descriptions, so
// they also agree on which calls are first.
class CallRunner {
 public:
  static absl::StatusOr<std::unique_ptr<CallRunner>> Create(CommunicatorOptions options);
  ~CallRunner();

  // An error in place of a plan is announced like a call, because a rank that skipped a call by
  // itself would pair its next one with the others' last.
  absl::Status Call(const absl::StatusOr<Plan>& plan, const CollectiveOptions& options);

  absl::Status Join(const std::vector<Stream>& streams);
  absl::Status Synchronize();

  const CommunicatorOptions& options() const { return options_; }
  const Ring& ring() const { return ring_; }

 private:
  struct OwnStream {
    std::shared_ptr<CUstream_st> stream;  // Null for a CPU place.
    gpu::Event event;
  };

  CallRunner(CommunicatorOptions options, Ring ring, std::vector<OwnStream> own)
      : options_(std::move(options)), ring_(std::move(ring)), own_(std::move(own)) {}

  absl::Status CheckStreams(const std::vector<Stream>& streams) const;
  bool IsFirst(uint64_t description_hash);
  absl::Status Run(const Plan& plan, Operation operation, const CollectiveOptions& options);

  const CommunicatorOptions options_;
  const Ring ring_;
  const std::vector<OwnStream> own_;
  absl::flat_hash_set<uint64_t> agreed_;
};

}  // namespace sluice::collective
