#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "client/call/client_session.h"
#include "client/call/cluster_follower.h"
#include "client/store/followed_versions.h"
#include "client/store/write_order.h"
#include "client/training/granted_room.h"
#include "cluster/shard_map.h"
#include "core/thread/thread_pool.h"
#include "sluice/client.h"

namespace sluice {
class GeoWorker;
}

namespace sluice::internal {

// What a Client's calls share. Thread-safe.
struct ClientState {
  using Layout = std::shared_ptr<const v1::Placement>;
  using NewDialer = std::function<absl::StatusOr<std::unique_ptr<Dialer>>(const Credentials&)>;

  // Client::Connect, over the lanes of any dialer.
  static absl::StatusOr<Client> Connect(const ClientOptions& options, const NewDialer& new_dialer);
  // To one server, even if that is in a cluster. It can then only be asked about itself.
  static absl::StatusOr<Client> ConnectAlone(const ClientOptions& options);
  static ClientState& Of(Client& client) { return *client.state_; }

  explicit ClientState(ClientOptions chosen) : options(std::move(chosen)) {}
  ~ClientState();

  // In a cluster, each partition counts as a server.
  int servers() const { return map.servers(); }
  Mode mode() const { return static_cast<Mode>(job.mode()); }
  bool has_checkpoints() const { return job.checkpoint_folder() != 0; }
  // Call it before a change. The first call sends every server an empty write, so that each learns
  // its place in the list and takes part in checkpoints even if it gets no data. With `wait`, it
  // waits for their answers. It fails once a server has said that the job lists them differently.
  absl::Status EnlistServers(bool wait);
  // How many parts, each on another server, a variable of this size is cut into.
  uint32_t PartsFor(const LoDTensor& tensor) const;
  uint32_t PartsFor(uint64_t bytes, int64_t rows) const {
    return bytes < options.split_bytes ? 1 : map.PartsFor(rows);
  }
  bool AllServersHave(std::string_view capability) const;
  // A little longer than the servers' step timeout, so that their error, which names the missing
  // trainer, arrives first.
  absl::Duration StepTimeout() const;
  // For a training call that sets none. Only a trainer has to wait for other trainers.
  absl::Duration TrainingTimeout() const { return options.rank ? StepTimeout() : options.timeout; }

  // The threads that share work on this many bytes, or null if it is too little to share. They
  // start on first use.
  ThreadPool* PoolFor(uint64_t bytes);

  // Lists a running operation, for the destructor to cancel. Returns false once that has begun.
  bool Register(const OperationPtr& operation);
  void Unregister(const OperationPtr& operation);

  // A parameter's shape and placement. Null if this client has not learned them yet.
  Layout FindLayout(const std::string& name);
  void AddLayout(const v1::Placement& placement);
  // A parameter may be dropped, and declared again in another shape. After a sign of that, no
  // layout is sure until it has been added again. FindLayout still gives it, for the calls in
  // flight.
  void DoubtLayouts();
  bool IsSureOfLayout(const std::string& name);

  // After this, the servers may disagree on this trainer's step, and it must not push again.
  void LoseStep(const absl::Status& why);
  absl::Status lost_step();

  const ClientOptions options;
  ShardMap map{static_cast<int>(options.servers.size())};  // Set by Connect.
  v1::Welcome job;                                         // Likewise.
  std::atomic<int> cores = 1;                              // Likewise. See ShareOfCores.
  // A test may change this, to give an operation a capability to need.
  OperationTraits (*traits_of)(const v1::Request&) = TraitsOf;
  ClientTrace trace;
  Timer timer;
  std::vector<std::unique_ptr<ClientSession>> sessions;
  std::unique_ptr<ClusterFollower> cluster;  // Null outside one.
  std::unique_ptr<Dialer> dialer;
  WriteOrder store_order;
  FollowedVersions followed;
  Sequencer training_order;
  std::shared_ptr<GrantedRoom> room;  // Set by Connect.
  // The last call was so short that the next waiter should poll the network itself.
  std::atomic<bool> calls_are_quick = false;
  // A call was aborted, so this trainer is likely to connect anew.
  std::atomic<bool> returning = false;
  // It has connected, and leads no Review now.
  std::atomic<bool> may_review = false;
  // The oldest step at which a server that follows checkpoints was found to stay behind, plus 1.
  std::atomic<uint64_t> lagging_at = 0;
  std::shared_ptr<GeoWorker> geo;  // Set by Connect, for a trainer in geo mode.

 private:
  struct KnownLayout {
    Layout layout;
    bool sure = false;
  };

  std::once_flag starting_pool_;
  std::unique_ptr<ThreadPool> pool_;
  std::once_flag enlisting_;
  OperationPtr enlistment_;
  Mutex mutex_;
  CondVar idle_;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  absl::flat_hash_set<OperationPtr> operations_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, KnownLayout> layouts_ ABSL_GUARDED_BY(mutex_);
  absl::Status wrong_server_list_ ABSL_GUARDED_BY(mutex_);
  absl::Status lost_step_ ABSL_GUARDED_BY(mutex_);
};

// Sends the exchanges as an operation of their own, and waits for the answers.
absl::StatusOr<std::vector<Answer>> RunRound(ClientState& client, const char* verb,
                                             absl::Duration timeout,
                                             std::vector<Exchange> exchanges);

// `request` for every server.
std::vector<Exchange> ToAll(const ClientState& client, const v1::Request& request);

// Gathers what goes to each server into one exchange.
class ByServer {
 public:
  explicit ByServer(const ClientState& client) : index_(client.servers(), -1) {}

  // The position of that server's exchange, which is added on first use.
  size_t IndexOf(int server);
  Exchange& operator[](int server) { return exchanges_[IndexOf(server)]; }
  std::vector<Exchange>& exchanges() { return exchanges_; }

 private:
  std::vector<int> index_;
  std::vector<Exchange> exchanges_;
};

}  // namespace sluice::internal
