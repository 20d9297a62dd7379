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
  // Names everything that the ranks must agree on, such as "allreduce (sum) of float32 [3]".
  std::string description;
  // Moves the data. Its operation has an operand for each place, with only the stream set. Empty if
  // the call moves no data.
  std::function<absl::Status(Backend&, Operation)> run;
};

// Runs a Communicator's calls. It does what all collectives have in common: it numbers the call,
// sets its deadline, picks its streams, and makes sure that every rank makes the same call.
//
// The first call with a given description waits until rank 0's failure detector confirms that all
// ranks make it. Later calls with that description go straight to the back end, which saves a round
// trip. If ranks then disagree, Gloo stalls because their fingerprints differ, and the detector
// finds the reason in their heartbeats. NCCL has no such guard, so a ring that may use it announces
// each call to the detector, without waiting for the answer. Ranks that have agreed so far have
// seen the same descriptions, so they also agree on which calls are first.
class CallRunner {
 public:
  static absl::StatusOr<std::unique_ptr<CallRunner>> Create(CommunicatorOptions options);
  ~CallRunner();

  // Runs `plan`. If the arguments were bad, `plan` is an error, and the ring still hears of it as a
  // call. A rank that skipped a call by itself would pair its next call with the others' current
  // one.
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
  absl::Status CheckNotCaptured(const std::vector<Stream>& streams) const;
  bool IsFirst(uint64_t description_hash);
  absl::Status Run(const Plan& plan, Operation operation, const CollectiveOptions& options);

  const CommunicatorOptions options_;
  const Ring ring_;
  const std::vector<OwnStream> own_;
  absl::flat_hash_set<uint64_t> agreed_;
};

}  // namespace sluice::collective
