#include "sluice/server.h"

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <thread>

#include "core/endpoint.h"
#include "core/status.h"
#include "server/cluster/node.h"
#include "server/fluid/service.h"
#include "server/rpc/acceptor.h"
#include "server/rpc/connection_table.h"
#include "server/rpc/fluid_call.h"
#include "server/rpc/health.h"
#include "server/rpc/listener.h"
#include "server/rpc/metrics.h"
#include "server/rpc/metrics_server.h"
#include "server/rpc/sessions.h"
#include "transport/grpc_settings.h"

namespace sluice {
namespace {

constexpr char kSluiceService[] = "sluice.v1.ParameterServer";
constexpr char kFluidService[] = "sendrecv.SendRecvService";
// A short heartbeat timeout is meant for trainers, and must not cut a client that pauses a moment.
constexpr absl::Duration kShortestPingTimeout = absl::Seconds(2);
constexpr absl::Duration kShortestSendTimeout = absl::Seconds(20);

// In a cluster the partitions have engines of their own, and the server's holds nothing.
ServerOptions OptionsOfOwnEngine(ServerOptions options) {
  if (options.cluster.empty()) return options;
  options.trainers = options.server_index = options.server_count = 0;
  options.checkpoint_dir = options.config_file = "";
  options.checkpoint_every = 0;
  options.serve = false;
  return options;
}

// Each may have to wait for a step or a disk.
void ForEachAtOnce(const std::vector<std::shared_ptr<Engine>>& engines,
                   const std::function<void(size_t)>& task) {
  std::vector<std::jthread> threads;
  for (size_t i = 1; i < engines.size(); ++i) threads.emplace_back(task, i);
  if (!engines.empty()) task(0);
}

// An engine that is closed already is left as it is.
absl::Status CloseAll(const std::vector<std::shared_ptr<Engine>>& engines) {
  std::vector<absl::Status> saves(engines.size());
  ForEachAtOnce(engines, [&](size_t i) {
    engines[i]->Drain();
    saves[i] = engines[i]->Close();
  });
  absl::Status status;
  for (const absl::Status& save : saves) status.Update(save);
  return status;
}

}  // namespace

struct Server::State {
  explicit State(ServerOptions chosen)
      : options(std::move(chosen)),
        resources(std::make_shared<ServerResources>(options)),
        engine(OptionsOfOwnEngine(options), resources),
        sessions(engine),
        connections(engine.budget(), sessions.evictor()),
        fluid(engine),
        health({kSluiceService, kFluidService}, [this] { return engine.can_serve(); }) {}
  ~State() { Stop(absl::Seconds(1)); }

  absl::Status Listen();
  // Checks the call's token, and that there is room for another call.
  absl::StatusOr<Access> Admit(GrpcServerLane& lane);
  void AcceptSession(const std::shared_ptr<GrpcServerLane>& lane);
  void AcceptFluid(const std::string& method, const std::shared_ptr<GrpcServerLane>& lane);
  void Stop(absl::Duration grace);

  const ServerOptions options;
  const std::shared_ptr<ServerResources> resources;
  Engine engine;
  SocketThreads sockets;
  SocketDoor door{sockets};
  Sessions sessions;
  ConnectionTable connections;
  FluidService fluid;
  Health health;
  std::unique_ptr<ServerRole> role = std::make_unique<LoneServer>(engine);
  std::unique_ptr<MetricsServer> metrics;

  HostPort endpoint;
  int metrics_port = 0;
  std::deque<Listener> listeners;
  std::unique_ptr<EventQueue> queue;
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<EventLoop> loop;
  std::unique_ptr<Acceptor> acceptor;
  std::once_flag stopped;
  absl::Status last_save;
};

absl::Status Server::State::Listen() {
  if (!options.cluster.empty()) {
    ASSIGN_OR_RETURN(std::unique_ptr<ClusterNode> node,
                     ClusterNode::Create(options, resources, engine, sessions.links()));
    sessions.ServeCluster(*node);
    role = std::move(node);
  }
  ASSIGN_OR_RETURN(endpoint, ParseHostPort(options.listen));
  ASSIGN_OR_RETURN(const auto credentials, ServerCredentials(options.credentials));
  if (!options.metrics_listen.empty()) {
    ASSIGN_OR_RETURN(
        metrics, MetricsServer::Start(options.metrics_listen,
                                      MetricsOf(*resources, [this] { return role->Status(); })));
    metrics_port = metrics->port();
  }
  auto listening =
      Acceptor::Listen(endpoint, std::max(options.heartbeat_timeout, kShortestSendTimeout));
  if (!listening.ok()) {
    return Unavailable("cannot listen on ", options.listen,
                       ": the port is in use, or the address is not this machine's (",
                       listening.status().message(), ")");
  }
  acceptor = *std::move(listening);
  endpoint.port = acceptor->port();
  using Lane = std::shared_ptr<GrpcServerLane>;
  listeners.emplace_back(kSluiceService, std::vector<std::string>{"Session"},
                         [this](const std::string&, const Lane& lane) { AcceptSession(lane); });
  listeners.emplace_back(
      kFluidService, FluidService::Methods(),
      [this](const std::string& method, const Lane& lane) { AcceptFluid(method, lane); });
  listeners.emplace_back(Health::kService, std::vector<std::string>{"Check", "Watch"},
                         [this](const std::string& method, const Lane& lane) {
                           lane->Attach(connections.Find(lane->peer()));
                           health.Accept(method, lane);
                         });

  grpc::ServerBuilder builder;
  const absl::Duration ping_timeout = std::max(options.heartbeat_timeout, kShortestPingTimeout);
  ConfigureServer(builder, ping_timeout);
  // A socket would carry the data past TLS.
  if (options.credentials.cert_file.empty()) sessions.OfferSockets(door, ping_timeout);
  sockets.Grow(ThreadsOfEachKind(options));
  const std::shared_ptr<grpc::experimental::ExternalConnectionAcceptor> grpc_door =
      builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials);
  for (Listener& listener : listeners) builder.RegisterService(&listener);
  std::unique_ptr<grpc::ServerCompletionQueue> owned = builder.AddCompletionQueue();
  grpc::ServerCompletionQueue& completions = *owned;
  queue = std::make_unique<GrpcEventQueue>(std::move(owned));
  loop = std::make_unique<EventLoop>(*queue);
  server = builder.BuildAndStart();
  if (server == nullptr) return Unavailable("cannot start gRPC's server on ", options.listen);
  for (Listener& listener : listeners) listener.Start(*loop, completions);
  loop->Grow(ThreadsOfEachKind(options));
  sessions.WatchHeartbeats(*loop);
  acceptor->Start([this, grpc_door](int listener, int socket) {
    if (door.Take(socket)) return true;
    if (!connections.Add(socket)) return false;
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters accepted;
    accepted.listener_fd = listener;
    accepted.fd = socket;
    grpc_door->HandleNewConnection(&accepted);
    return true;
  });
  return role->Join(endpoint.port);
}

absl::StatusOr<Access> Server::State::Admit(GrpcServerLane& lane) {
  lane.Attach(connections.Find(lane.peer()));
  ASSIGN_OR_RETURN(const Access access, Authenticate(engine.options(), lane.context()));
  const bool may_write = access == Access::kWrite;
  lane.connection().OnAuthenticated(may_write);
  // The lane is charged already. Whoever may write can evict readers to get in, but not during an
  // eviction, since it may be one of those readers coming back for the same room.
  const MemoryBudget::Spending spending({.yields = !may_write || sessions.evictor().reclaiming()});
  if (engine.budget().ChargeOverhead(0, may_write ? kOverdraftOfLanes : kOverdraftOfReaders).ok()) {
    return access;
  }
  return ResourceExhausted(
      "the server has no memory for another client; raise --max-memory or add servers");
}

void Server::State::AcceptSession(const std::shared_ptr<GrpcServerLane>& lane) {
  const absl::StatusOr<Access> access = Admit(*lane);
  if (!access.ok()) return lane->Finish(access.status());
  // The link's own account says when such a client may be evicted.
  if (*access == Access::kWrite)
    lane->Keep(lane->connection().account().NewEntry(/*protects=*/true));
  sessions.Accept(lane, *access);
}

void Server::State::AcceptFluid(const std::string& method,
                                const std::shared_ptr<GrpcServerLane>& lane) {
  const absl::StatusOr<Access> access = Admit(*lane);
  if (!access.ok()) return lane->Finish(access.status());
  if (!options.cluster.empty()) {
    return lane->Finish(Unimplemented("this server is in a cluster, whose map a client of Fluid ",
                                      "cannot follow; start it without --cluster and --backups"));
  }
  ServeFluidCall(engine, fluid, method, lane, *access);
}

void Server::State::Stop(absl::Duration grace) {
  std::call_once(stopped, [&] {
    const Deadline deadline = After(grace);
    health.Drain();
    std::vector<std::shared_ptr<Engine>> engines = role->HandOver(After(grace * 0.4));
    engines.emplace_back(std::shared_ptr<Engine>(), &engine);
    const Deadline step_ends = deadline - absl::ToChronoNanoseconds(grace * 0.2);
    ForEachAtOnce(engines, [&](size_t i) { engines[i]->ReachCommonStep(step_ends); });
    role->HangUpWhereBackupsWait();
    fluid.Drain();
    for (const std::shared_ptr<Engine>& one : engines) one->Drain();
    sessions.Drain(deadline);
    // While the port is still taken, so that no successor starts from an older checkpoint.
    last_save = CloseAll(engines);
    last_save.Update(CloseAll(role->FinishTakeovers()));
    role->Leave();
    acceptor.reset();
    if (server != nullptr) server->Shutdown(absl::ToChronoTime(absl::Now() + Until(deadline)));
    engine.timer().Stop();
    sockets.Stop();
    loop.reset();
    engine.StopThreads();
    metrics.reset();
  });
}

absl::StatusOr<Server> Server::Start(ServerOptions options) {
  RETURN_IF_ERROR(CheckServerOptions(options));
  RETURN_IF_ERROR(CheckAccessOptions(options));
  RETURN_IF_ERROR(CheckClusterOptions(options));
  auto state = std::make_unique<State>(std::move(options));
  RETURN_IF_ERROR(state->engine.Open());
  RETURN_IF_ERROR(state->Listen());
  return Server(std::move(state));
}

Server::Server(std::unique_ptr<State> state) : state_(std::move(state)) {}
Server::Server(Server&&) noexcept = default;
Server& Server::operator=(Server&&) noexcept = default;
Server::~Server() = default;

int Server::port() const { return state_->endpoint.port; }

std::string Server::address() const { return state_->endpoint.ToString(); }

int Server::metrics_port() const { return state_->metrics_port; }

bool Server::WaitForJob(absl::Duration timeout) { return state_->role->WaitForJob(After(timeout)); }

absl::Status Server::JobStatus() const { return state_->role->job_failure(); }

absl::Status Server::Stop(absl::Duration grace) {
  state_->Stop(grace);
  absl::Status status = JobStatus();
  status.Update(state_->last_save);
  return status;
}

}  // namespace sluice
