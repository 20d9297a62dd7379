#pragma once

#include <deque>
#include <future>
#include <list>
#include <memory>
#include <optional>

#include "client/call/client_state.h"
#include "server/rpc/sessions.h"
#include "tests/support/testing.h"
#include "tests/transport/fake_clock.h"
#include "tests/transport/memory_network.h"

namespace sluice::test {

// A server's real engine and sessions, behind routes of a MemoryNetwork.
class MemoryServer {
 public:
  MemoryServer(MemoryNetwork& network, const ServerOptions& options, Version version)
      : engine_(options),
        sessions_(engine_, std::move(version)),
        host_(std::make_unique<MemoryHost>(network, 2)) {
    EXPECT_OK(engine_.Open());
    sessions_.WatchHeartbeats(host_->loop);
  }

  // As in a crash, clients get no last word.
  ~MemoryServer() {
    for (MemoryRoute* route : routes_) route->StopListening();
    engine_.Drain();
    sessions_.Drain(Clock::now());
    EXPECT_OK(engine_.Close());
    engine_.timer().Stop();
    host_.reset();
    engine_.StopThreads();
  }

  void Serve(MemoryRoute& route) {
    routes_.push_back(&route);
    route.Listen(*host_, [this](const auto& lane) { sessions_.Accept(lane, Access::kWrite); });
  }

  Engine& engine() { return engine_; }

 private:
  Engine engine_;
  Sessions sessions_;
  std::unique_ptr<MemoryHost> host_;
  std::vector<MemoryRoute*> routes_;
};

// Real clients and servers, with in-memory lanes between them and a clock that only the test moves.
class MemoryCluster : public ::testing::Test {
 protected:
  ~MemoryCluster() override {
    // A client waits for its goodbye to be heard, by a clock that stands still.
    for (MemoryRoute* route : routes_) {
      for (const Direction way : {kToServer, kToClient}) route->Stall(way, false);
      route->StallChunks(false);
    }
  }

  MemoryServer& StartServer(ServerOptions options = {}, Version version = Version::Current()) {
    options.threads = 2;
    return servers_.emplace_back(network_, std::move(options), std::move(version));
  }
  void KillServer(const MemoryServer& server) {
    servers_.remove_if([&](const MemoryServer& other) { return &other == &server; });
  }

  // Each client that is to have faults of its own needs its own route.
  MemoryRoute& RouteTo(MemoryServer& server) {
    MemoryRoute& route = *routes_.emplace_back(&network_.AddRoute());
    server.Serve(route);
    return route;
  }

  absl::StatusOr<Client> TryConnect(const std::vector<MemoryRoute*>& routes,
                                    ClientOptions options) {
    for (const MemoryRoute* route : routes) options.servers.push_back(route->address());
    return internal::ClientState::Connect(
        options, [this](const Credentials&) { return network_.NewDialer(); });
  }
  Client& Connect(const std::vector<MemoryRoute*>& routes, ClientOptions options = {}) {
    return clients_.emplace_back(Must(TryConnect(routes, std::move(options))));
  }

  // Waits until the lanes and the timers have nothing left to do at the present time.
  void Settle() {
    uint64_t events = 0;
    do {
      events = network_.events();
      network_.AwaitIdle();
      for (MemoryServer& server : servers_) RunDueCallbacks(server.engine().timer());
      for (Client& client : clients_) RunDueCallbacks(internal::ClientState::Of(client).timer);
    } while (events != network_.events());
  }

  // Moves the clock in steps so short that no timer takes its process for having been stopped.
  void Advance(absl::Duration time) {
    constexpr absl::Duration kStep = absl::Milliseconds(125);
    for (Settle(); time > absl::ZeroDuration(); time -= kStep) {
      clock_.Advance(std::min(time, kStep));
      Settle();
    }
  }

  FakeClock clock_;
  MemoryNetwork network_;

 private:
  static void RunDueCallbacks(Timer& timer) {
    const auto ran = std::make_shared<std::promise<void>>();
    std::future<void> done = ran->get_future();
    timer.Schedule(Clock::now(), [ran] { ran->set_value(); });
    done.wait();
  }

  std::vector<MemoryRoute*> routes_;
  std::list<MemoryServer> servers_;
  std::deque<Client> clients_;
};

inline bool HasFinished(const Pending& call) { return call.WaitFor(absl::ZeroDuration()); }

inline absl::StatusOr<Variable> Read(Client& client, const std::string& name,
                                     const GetOptions& options = {}) {
  const Scope scope;
  RETURN_IF_ERROR(client.Get({name}, scope, options).Wait());
  return scope.Find(name);
}

}  // namespace sluice::test
