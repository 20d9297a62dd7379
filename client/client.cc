#include "sluice/client.h"

#include <algorithm>
#include <set>

#include "client/call/bulk_settings.h"
#include "client/call/client_state.h"
#include "client/meet.h"
#include "client/recovery/recovery.h"
#include "client/store/review.h"
#include "client/training/geo_worker.h"
#include "core/endpoint.h"
#include "core/status.h"
#include "core/text.h"
#include "core/thread/thread_pool.h"
#include "params/sum.h"
#include "transport/link.h"

namespace sluice {
namespace {

absl::Status CheckClientOptions(const ClientOptions& options) {
  if (options.servers.empty()) return InvalidArgument("no server was given");
  if (options.servers.size() > kShards) {
    return InvalidArgument(options.servers.size(), " servers are more than the limit of ", kShards);
  }
  std::set<std::string> seen;
  for (const std::string& server : options.servers) {
    ASSIGN_OR_RETURN(const HostPort endpoint, ParseHostPort(server));
    if (endpoint.port == 0) return InvalidArgument("server ", Quote(server), " has port 0");
    if (!seen.insert(server).second) return InvalidArgument("server ", server, " is listed twice");
  }
  if (options.rank && *options.rank < 0) {
    return InvalidArgument("rank ", *options.rank, " is negative");
  }
  if (options.timeout <= absl::ZeroDuration()) return InvalidArgument("timeout must be positive");
  if (options.connections < 0 || options.connections > Link::kMaxChannels) {
    return InvalidArgument("connections must be between 0 and ", Link::kMaxChannels);
  }
  if (options.chunk_bytes != 0 &&
      (options.chunk_bytes < kMinChunkBytes || options.chunk_bytes > kMaxChunkBytes)) {
    return InvalidArgument("chunk_bytes must be between ", kMinChunkBytes, " and ", kMaxChunkBytes);
  }
  const DType wire = options.wire_dtype;
  if (!params::IsTrainingFloat(wire)) {
    return InvalidArgument("wire_dtype must be float32, float16 or bfloat16, not ", NameOf(wire));
  }
  return absl::OkStatus();
}

// Requires that every server has answered.
absl::Status CheckOneJob(const internal::ClientState& state,
                         const std::vector<v1::Welcome>& welcomes) {
  const auto server = [&](size_t index) { return state.sessions[index]->address(); };
  for (size_t i = 0; i < welcomes.size(); ++i) {
    if (welcomes[i].mode() != welcomes[0].mode() ||
        welcomes[i].trainers() != welcomes[0].trainers()) {
      return FailedPrecondition("servers ", server(0), " and ", server(i),
                                " were started with different --mode or --trainers");
    }
    if (welcomes[i].checkpoint_folder() != welcomes[0].checkpoint_folder()) {
      return FailedPrecondition("servers ", server(0), " and ", server(i),
                                " do not share one --checkpoint-dir; across hosts, it must be on ",
                                "a file system that all of them mount");
    }
    for (size_t k = 0; k < i; ++k) {
      if (welcomes[k].instance() != welcomes[i].instance()) continue;
      return InvalidArgument(server(k), " and ", server(i), " are the same server");
    }
  }
  return absl::OkStatus();
}

void AddSession(internal::ClientState& state, std::string address) {
  const ClientSession::Peer peer = {std::move(address), static_cast<int>(state.sessions.size()),
                                    state.servers(), state.cluster != nullptr};
  state.sessions.push_back(std::make_unique<ClientSession>(state.options, peer, *state.dialer,
                                                           state.timer, state.trace,
                                                           [&state] { StartReview(state); }));
}

void DialListedServers(internal::ClientState& state) {
  for (const std::string& address : state.options.servers) AddSession(state, address);
}

// One server's word is enough, since a cluster works without some of those that are listed.
bool IsCluster(const internal::ClientState& state, Deadline deadline) {
  constexpr absl::Duration kLookEvery = absl::Milliseconds(20);
  while (Clock::now() < deadline) {
    for (const auto& session : state.sessions) {
      const absl::StatusOr<v1::Welcome> welcome = session->AwaitWelcome(After(kLookEvery));
      if (!absl::IsUnavailable(welcome.status())) return welcome.ok() && welcome->server_id() != 0;
    }
  }
  return false;
}

absl::Status DialPartitions(internal::ClientState& state, Deadline deadline) {
  state.cluster = std::make_unique<ClusterFollower>(state.options, *state.dialer, state.timer);
  ASSIGN_OR_RETURN(const MapPtr map, state.cluster->AwaitPartitions(deadline));
  if (map->partitions_size() > kShards) return DataLoss("the cluster has too many partitions");
  state.map = ShardMap(map->partitions_size());
  for (int i = 0; i < state.servers(); ++i) AddSession(state, AddressOfPrimary(*map, i));
  state.cluster->Direct(state.sessions);
  return absl::OkStatus();
}

absl::Status JoinServers(internal::ClientState& state, Deadline deadline) {
  std::vector<v1::Welcome> welcomes;
  for (const auto& session : state.sessions) {
    ASSIGN_OR_RETURN(welcomes.emplace_back(), session->AwaitWelcome(deadline));
    if ((welcomes.back().server_id() == 0) == (welcomes[0].server_id() == 0)) continue;
    return FailedPrecondition("server ", session->address(), " was started with --cluster, and ",
                              state.sessions[0]->address(), " without");
  }
  if (state.cluster != nullptr) RETURN_IF_ERROR(state.cluster->CheckOneCluster());
  RETURN_IF_ERROR(CheckOneJob(state, welcomes));
  state.job = welcomes[0];
  state.room = std::make_shared<GrantedRoom>(state.servers());
  state.cores = ShareOfCores(state.options, CoreCount(), static_cast<int>(state.job.trainers()));
  if (state.options.rank && state.job.trainers() > 0) {
    if (state.mode() == Mode::kGeo) state.geo = std::make_shared<GeoWorker>(state);
    if (state.mode() == Mode::kSync) RETURN_IF_ERROR(EnterRun(state));
  }
  state.may_review = true;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Client> internal::ClientState::Connect(const ClientOptions& options,
                                                      const NewDialer& new_dialer) {
  RETURN_IF_ERROR(CheckClientOptions(options));
  const Deadline deadline = After(options.timeout);
  for (bool in_cluster = false;;) {
    auto state = std::make_unique<internal::ClientState>(options);
    ASSIGN_OR_RETURN(state->dialer, new_dialer(options.credentials));
    if (in_cluster) {
      RETURN_IF_ERROR(DialPartitions(*state, deadline));
    } else {
      DialListedServers(*state);
      in_cluster = IsCluster(*state, deadline);
      if (in_cluster) continue;
    }
    const absl::Status status = JoinServers(*state, deadline);
    if (status.ok()) return Client(std::move(state));
    // A server stopped or restarted meanwhile.
    if (!absl::IsAborted(status) || Clock::now() > deadline) return status;
  }
}

absl::StatusOr<Client> internal::ClientState::ConnectAlone(const ClientOptions& options) {
  RETURN_IF_ERROR(CheckClientOptions(options));
  auto state = std::make_unique<internal::ClientState>(options);
  ASSIGN_OR_RETURN(state->dialer, NewGrpcDialer(options.credentials));
  DialListedServers(*state);
  RETURN_IF_ERROR(JoinServers(*state, After(options.timeout)));
  return Client(std::move(state));
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): this signature is released.
absl::StatusOr<Client> Client::Connect(ClientOptions options) {
  return internal::ClientState::Connect(options, NewGrpcDialer);
}

Client::Client(std::unique_ptr<internal::ClientState> state) : state_(std::move(state)) {}
Client::Client(Client&&) noexcept = default;
Client& Client::operator=(Client&&) noexcept = default;
Client::~Client() = default;

Mode Client::mode() const { return state_->mode(); }

int Client::trainers() const { return static_cast<int>(state_->job.trainers()); }

void Meet(Client& client, v1::MeetRequest request, absl::Duration timeout,
          std::function<void(absl::StatusOr<v1::MeetResponse>)> done) {
  const OperationPtr operation =
      Operation::Start(internal::ClientState::Of(client), "the rendezvous", timeout);
  std::vector<Exchange> exchanges(1);
  *exchanges[0].request.mutable_meet() = std::move(request);
  auto result = std::make_shared<v1::MeetResponse>();
  operation->Round(std::move(exchanges), [operation, result](std::vector<Answer>& answers) {
    *result = std::move(*answers[0].response.mutable_meet());
    operation->Succeed();
  });
  Pending(operation).Then([result, done = std::move(done)](const absl::Status& status) {
    status.ok() ? done(std::move(*result)) : done(status);
  });
}

}  // namespace sluice
