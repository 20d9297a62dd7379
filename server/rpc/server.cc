#include "sluice/server.h"

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "core/endpoint.h"
#include "core/status.h"
#include "server/fluid/service.h"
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

}  // namespace

struct Server::State {
  explicit State(ServerOptions options)
      : engine(std::move(options)),
        sessions(engine),
        fluid(engine),
        health({kSluiceService, kFluidService}, [this] { return engine.can_serve(); }) {}
  ~State() { Stop(absl::Seconds(1)); }

  absl::Status Listen();
  void AcceptSession(const std::shared_ptr<GrpcServerLane>& lane);
  void AcceptFluid(const std::string& method, const std::shared_ptr<GrpcServerLane>& lane);
  void Stop(absl::Duration grace);

  Engine engine;
  Sessions sessions;
  FluidService fluid;
  Health health;
  std::unique_ptr<MetricsServer> metrics;

  HostPort endpoint;
  int metrics_port = 0;
  std::deque<Listener> listeners;
  std::unique_ptr<EventQueue> queue;
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<EventLoop> loop;
  std::once_flag stopped;
  absl::Status last_save;
};

absl::Status Server::State::Listen() {
  const ServerOptions& options = engine.options();
  ASSIGN_OR_RETURN(endpoint, ParseHostPort(options.listen));
  ASSIGN_OR_RETURN(const auto credentials, ServerCredentials(options.credentials));
  if (!options.metrics_listen.empty()) {
    ASSIGN_OR_RETURN(metrics, MetricsServer::Start(options.metrics_listen, MetricsOf(engine)));
    metrics_port = metrics->port();
  }
  using Lane = std::shared_ptr<GrpcServerLane>;
  listeners.emplace_back(kSluiceService, std::vector<std::string>{"Session"},
                         [this](const std::string&, const Lane& lane) { AcceptSession(lane); });
  listeners.emplace_back(
      kFluidService, FluidService::Methods(),
      [this](const std::string& method, const Lane& lane) { AcceptFluid(method, lane); });
  listeners.emplace_back(
      Health::kService, std::vector<std::string>{"Check", "Watch"},
      [this](const std::string& method, const Lane& lane) { health.Accept(method, lane); });

  grpc::ServerBuilder builder;
  ConfigureServer(builder);
  builder.AddListeningPort(options.listen, credentials, &endpoint.port);
  for (Listener& listener : listeners) builder.RegisterService(&listener);
  std::unique_ptr<grpc::ServerCompletionQueue> owned = builder.AddCompletionQueue();
  grpc::ServerCompletionQueue& completions = *owned;
  queue = std::make_unique<GrpcEventQueue>(std::move(owned));
  loop = std::make_unique<EventLoop>(*queue);
  server = builder.BuildAndStart();
  if (server == nullptr) {
    return Unavailable("cannot listen on ", options.listen,
                       ": the port is in use, the address is not this machine's, or the TLS key "
                       "does not fit its certificate");
  }
  for (Listener& listener : listeners) listener.Start(*loop, completions);
  loop->Grow(ThreadsOfEachKind(options));
  sessions.WatchHeartbeats(*loop);
  return absl::OkStatus();
}

void Server::State::AcceptSession(const std::shared_ptr<GrpcServerLane>& lane) {
  const absl::StatusOr<Access> access = Authenticate(engine.options(), lane->context());
  if (!access.ok()) return lane->Finish(access.status());
  sessions.Accept(lane, *access);
}

void Server::State::AcceptFluid(const std::string& method,
                                const std::shared_ptr<GrpcServerLane>& lane) {
  const absl::StatusOr<Access> access = Authenticate(engine.options(), lane->context());
  if (!access.ok()) return lane->Finish(access.status());
  lane->Read(
      [this, method, lane, read_only = *access == Access::kRead, began = Clock::now()](bool ok) {
        if (!ok) return lane->Finish(InvalidArgument("no request came"));
        grpc::ByteBuffer request;
        request.Swap(&lane->received());
        Telemetry::Requests& counts = engine.telemetry().requests(Telemetry::kFluidKind);
        counts.received_bytes += request.Length();
        const absl::Duration left = absl::FromChrono(lane->context().deadline()) - absl::Now();
        const Deadline deadline = After(std::min(left, engine.options().step_timeout));
        fluid.Handle(method, request, {.read_only = read_only}, deadline,
                     [lane, &counts, began](const absl::StatusOr<grpc::ByteBuffer>& reply) {
                       counts.Count(began, reply.ok(), reply.ok() ? reply->Length() : 0);
                       reply.ok() ? lane->Finish(*reply) : lane->Finish(reply.status());
                     });
      });
}

void Server::State::Stop(absl::Duration grace) {
  std::call_once(stopped, [&] {
    const Deadline deadline = After(grace);
    health.Drain();
    engine.ReachCommonStep(After(grace * 0.8));
    fluid.Drain();
    engine.Drain();
    sessions.Drain(deadline);
    // While the port is still taken, so that no successor starts from an older checkpoint.
    last_save = engine.Close();
    if (server != nullptr) server->Shutdown(absl::ToChronoTime(absl::Now() + Until(deadline)));
    engine.timer().Stop();
    loop.reset();
    engine.StopThreads();
    metrics.reset();
  });
}

absl::StatusOr<Server> Server::Start(ServerOptions options) {
  RETURN_IF_ERROR(Engine::CheckOptions(options));
  RETURN_IF_ERROR(CheckAccessOptions(options));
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

bool Server::WaitForJob(absl::Duration timeout) { return state_->engine.WaitForJob(timeout); }

absl::Status Server::Stop(absl::Duration grace) {
  state_->Stop(grace);
  absl::Status status = state_->engine.job_failure();
  status.Update(state_->last_save);
  return status;
}

}  // namespace sluice
