#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/job.h"
#include "sluice/options.h"
#include "sluice/scope.h"

struct ncclComm;

namespace sluice {

// Sums keep the dtype, so integers wrap around, and their mean rounds towards zero. For bool, sum
// and max are "or", min is "and", and there is no mean.
enum class ReduceOp { kSum, kMean, kMin, kMax };

struct CommunicatorOptions {
  // Rank, world, addresses and job id from what FindJob found. The generation counts the job's
  // restarts, unless each host counts its own.
  static CommunicatorOptions For(const Job& job, std::vector<Place> places = {Place::Host()});

  // This process's number, and the number of processes.
  int rank = 0;
  int world = 1;
  // Where this process's tensors live: one entry for each replica that it drives. Every rank
  // lists the same number. Entry i is replica rank * places.size() + i.
  std::vector<Place> places = {Place::Host()};

  // The ranks meet through the first of these pservers.
  std::vector<std::string> servers;
  // Or, with no server, at their own HOST:PORT, listed by rank.
  std::vector<std::string> endpoints;
  // Or at rank 0's alone.
  std::string coordinator;
  // Where this rank listens, if that is not the endpoint that the others call.
  std::string listen;

  // Only ranks that agree on all three meet. Each attempt gets a fresh id.
  std::string job_id = "job";
  int ring = 0;
  int generation = 0;
  // Receives the id of a ring of GPUs, as "JOB_ID/ring_RING/generation_GENERATION/nccl_id".
  std::optional<Scope> scope;

  // For start-up, and for calls that set none.
  absl::Duration timeout = absl::Seconds(120);
  // How long a rank may be silent before it counts as dead. A killed one is noticed at once.
  absl::Duration heartbeat_timeout = absl::Seconds(30);

  // For the meeting. An empty token is taken from SLUICE_TOKEN or SLUICE_TOKEN_FILE.
  Credentials credentials;
  // Allows an endpoint beyond loopback with neither a token nor mutual TLS.
  bool insecure = false;
  // The interface name or address at which the other ranks reach this one. By default, the one
  // that leads to the meeting, or to the other hosts if the meeting is on this one. NCCL chooses
  // its own, by NCCL_SOCKET_IFNAME.
  std::string interface;

  // Reduces inside each node, then between the nodes' leaders on the CPU. A ring with both GPU
  // and CPU ranks always does.
  bool heterogeneous = false;
  // Ranks with one name are one node. By default, the host name.
  std::string node;
  // Lets replicas share a GPU, for trying things out. See PrepareProcessToShareGpu.
  bool share_gpu = false;
};

struct CollectiveOptions {
  std::optional<absl::Duration> timeout;
  // The caller's compute stream on each place; none means the default stream. The call follows the
  // work already queued there.
  std::vector<Stream> streams;
  // Runs on the ring's own stream, so that later work on `streams` overlaps with it. Call Join or
  // Synchronize before using the result.
  bool own_stream = false;
};

struct SparseOptions {
  // Adds up the values of equal rows, in replica order, and sorts the rows.
  bool merge = false;
};

// A view of one T for each of a communicator's places: a T alone, or a vector of them.
template <typename T>
class PerPlace : public std::span<T> {
 public:
  using Vector = std::conditional_t<std::is_const_v<T>, const std::vector<std::remove_const_t<T>>,
                                    std::vector<std::remove_const_t<T>>>;

  PerPlace(T& one) : std::span<T>(&one, 1) {}
  PerPlace(Vector& many) : std::span<T>(many) {}
};

// Collectives between processes: over NCCL for GPUs, over Gloo for CPUs, and over both for a mix.
//
// Every rank makes the same calls in the same order, from one thread at a time. A call on CPU
// tensors returns when it is done. One on GPU tensors may return once it is queued; it keeps its
// tensors alive, and Synchronize tells how it ended. It cannot be captured in a CUDA graph. If
// several communicators use one GPU, every rank must also keep one order among all their calls.
//
// A rank that dies, misses a deadline or disagrees about a call fails the communicator on every
// rank, for good, with an error that names it. Outputs are then undefined. A call that every rank
// gets wrong in the same way is only refused.
class Communicator {
 public:
  enum class Backend { kGloo, kNccl, kHeterogeneous };

  // Waits for every rank.
  static absl::StatusOr<Communicator> Create(CommunicatorOptions options);

  Communicator(Communicator&&) noexcept;
  Communicator& operator=(Communicator&&) noexcept;
  // Waits, within the timeout, until every rank has finished the calls that this one made.
  ~Communicator();

  // An output must have the right dtype, size and place, or be LoDTensor(), which is allocated.
  // It may share the input's memory. The forms without outputs work in place.

  absl::Status AllReduce(PerPlace<const LoDTensor> tensors, ReduceOp op = ReduceOp::kSum,
                         const CollectiveOptions& options = {});
  // Outputs of the inputs' dims get their LoD, here and in Broadcast.
  absl::Status AllReduce(PerPlace<const LoDTensor> inputs, PerPlace<LoDTensor> outputs,
                         ReduceOp op = ReduceOp::kSum, const CollectiveOptions& options = {});

  // `root` is a replica.
  absl::Status Broadcast(PerPlace<const LoDTensor> tensors, int root = 0,
                         const CollectiveOptions& options = {});
  absl::Status Broadcast(PerPlace<const LoDTensor> inputs, PerPlace<LoDTensor> outputs,
                         int root = 0, const CollectiveOptions& options = {});

  // Joins the inputs along the first dimension, in replica order.
  absl::Status AllGather(PerPlace<const LoDTensor> inputs, PerPlace<LoDTensor> outputs,
                         const CollectiveOptions& options = {});
  // Replica i gets the i-th of replicas() equal parts of the reduced rows.
  absl::Status ReduceScatter(PerPlace<const LoDTensor> inputs, PerPlace<LoDTensor> outputs,
                             ReduceOp op = ReduceOp::kSum, const CollectiveOptions& options = {});

  // Replaces each output, which may be its input, with every replica's rows in replica order. Row
  // counts may differ. Waits for the other ranks, also on a GPU.
  absl::Status AllReduceSparse(PerPlace<const SelectedRows> inputs, PerPlace<SelectedRows> outputs,
                               const SparseOptions& sparse = {},
                               const CollectiveOptions& options = {});

  // Returns once every rank has called it and has finished its earlier calls.
  absl::Status Barrier(const CollectiveOptions& options = {});

  // Makes later work on `streams`, one for each place, wait for the calls made with own_stream.
  absl::Status Join(const std::vector<Stream>& streams = {});
  // Waits for the calls made so far.
  absl::Status Synchronize();

  // These three may be called from any thread.

  // Fails the communicator on every rank, and ends the calls that wait.
  void Abort(const std::string& reason);
  // OK until the communicator fails.
  absl::Status status() const;
  // The ranks that died, froze or left, if that is why it failed.
  std::vector<int> lost_ranks() const;

  // After a failure, forms the next generation from the ranks that were not lost, renumbered in
  // order. Each of them must call it.
  absl::StatusOr<Communicator> Reform();

  int rank() const;
  int world() const;
  // world() times the number of places.
  int replicas() const;
  int generation() const;
  Backend backend() const;
  // This rank's host, devices and interface, for people.
  std::string description() const;

  // The id and the ncclComm_t of one place, when backend() is kNccl. The communicator keeps owning
  // it, and frees it on failure. It is non-blocking, so NCCL calls may return ncclInProgress.
  // Finish your own calls on it before destroying the communicator.
  absl::StatusOr<NcclId> nccl_id() const;
  absl::StatusOr<ncclComm*> nccl_comm(int place_index = 0) const;

 private:
  struct State;

  explicit Communicator(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// NCCL refuses two processes on one GPU unless they seem to be on different hosts. This arranges
// that through the environment (NCCL_HOSTID), which belongs to the whole process, so the library
// never calls it: call it at the start of main() when you set share_gpu.
void PrepareProcessToShareGpu();

}  // namespace sluice
