#include "collective/bootstrap/rendezvous_client.h"

#include <algorithm>
#include <future>
#include <map>
#include <thread>
#include <utility>

#include "client/meet.h"
#include "core/endpoint.h"
#include "core/hash.h"
#include "core/status.h"
#include "core/token.h"

namespace sluice::collective {
namespace {

constexpr std::chrono::milliseconds kCheckEvery{20};

// Rings that form at the same time on one endpoint share its server, and the last one stops it.
class EmbeddedServers {
 public:
  static EmbeddedServers& Get() {
    static auto* const kServers = new EmbeddedServers;
    return *kServers;
  }

  absl::StatusOr<std::shared_ptr<Server>> Borrow(ServerOptions options) {
    const MutexLock lock(mutex_);
    const std::string listen = options.listen;
    auto found = servers_.find(listen);
    if (found == servers_.end()) {
      ASSIGN_OR_RETURN(Server server, Server::Start(std::move(options)));
      found = servers_.emplace(listen, Lent{std::move(server)}).first;
    }
    ++found->second.borrowers;
    return std::shared_ptr<Server>(&found->second.server,
                                   [this, listen](Server*) { GiveBack(listen); });
  }

 private:
  struct Lent {
    Server server;
    int borrowers = 0;
  };

  void GiveBack(const std::string& listen) {
    const MutexLock lock(mutex_);
    Lent& lent = servers_.at(listen);
    if (--lent.borrowers > 0) return;
    // The second of grace lets the last replies, such as a refusal, reach their ranks.
    lent.server.Stop(absl::Seconds(1)).IgnoreError();
    servers_.erase(listen);
  }

  Mutex mutex_;
  std::map<std::string, Lent> servers_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<std::shared_ptr<Server>> StartOwnServer(const CommunicatorOptions& options,
                                                       const std::string& endpoint) {
  ServerOptions server;
  server.listen = options.listen.empty() ? ListenAddressFor(endpoint) : options.listen;
  server.threads = 1;
  server.max_memory_bytes = 16 * kMiB;
  server.shared_memory = false;
  server.insecure = options.insecure;
  server.credentials = options.credentials;
  if (server.credentials.token.empty()) {
    ASSIGN_OR_RETURN(server.credentials.token, TokenFromEnvironment());
  }
  absl::StatusOr<std::shared_ptr<Server>> started = EmbeddedServers::Get().Borrow(server);
  if (started.ok()) return started;
  return Annotate(started.status(), "rank ", options.rank,
                  " cannot serve its endpoint (is the "
                  "rank used twice, or the endpoint on another host?)");
}

}  // namespace

RendezvousClient::RendezvousClient(const CommunicatorOptions& options, Deadline deadline)
    : options_(options), deadline_(deadline), ticket_(RandomId()) {}

absl::StatusOr<std::unique_ptr<RendezvousClient>> RendezvousClient::Open(
    const CommunicatorOptions& options, Deadline deadline) {
  std::unique_ptr<RendezvousClient> rendezvous(new RendezvousClient(options, deadline));
  std::string own;
  if (!options.servers.empty()) {
    rendezvous->address_ = options.servers[0];
  } else if (!options.endpoints.empty()) {
    rendezvous->address_ = options.endpoints[0];
    own = options.endpoints[options.rank];
  } else {
    rendezvous->address_ = options.coordinator;
    if (options.rank == 0) own = options.coordinator;
  }
  if (!own.empty()) {
    ASSIGN_OR_RETURN(rendezvous->own_server_, StartOwnServer(options, own));
  }
  RETURN_IF_ERROR(rendezvous->Connect());
  return rendezvous;
}

absl::StatusOr<LocalAddress> RendezvousClient::RouteToServer() const {
  ASSIGN_OR_RETURN(const HostPort meeting, ParseHostPort(address_));
  return AddressToward(meeting.host);
}

absl::StatusOr<Client> RendezvousClient::Dial(const std::string& address,
                                              absl::Duration timeout) const {
  return Client::Connect({.servers = {address},
                          .timeout = timeout,
                          .credentials = options_.credentials,
                          .connections = 1,
                          .shared_memory = false});
}

absl::Status RendezvousClient::Connect() {
  client_.reset();
  absl::StatusOr<Client> client = Dial(address_, std::max(Until(deadline_), absl::Milliseconds(1)));
  if (!client.ok()) {
    return Annotate(client.status(), "rank ", options_.rank, " cannot reach ",
                    options_.servers.empty() ? "rank 0" : "the pserver", " at ", address_);
  }
  client_.emplace(*std::move(client));
  return absl::OkStatus();
}

absl::StatusOr<v1::MeetResponse> RendezvousClient::Ask(Client& client, v1::MeetRequest request,
                                                       Deadline deadline,
                                                       const HealthCheck& health) const {
  auto reply = std::make_shared<std::promise<absl::StatusOr<v1::MeetResponse>>>();
  auto future = reply->get_future();
  request.set_ticket(ticket_);
  Meet(client, std::move(request), std::max(Until(deadline), absl::Milliseconds(1)),
       [reply](absl::StatusOr<v1::MeetResponse> result) { reply->set_value(std::move(result)); });
  while (future.wait_for(kCheckEvery) != std::future_status::ready) RETURN_IF_ERROR(health());
  return future.get();
}

absl::StatusOr<v1::MeetResponse> RendezvousClient::Join(const v1::MeetRequest::Join& join) {
  v1::MeetRequest request;
  *request.mutable_join() = join;
  const bool probes = options_.servers.empty() && !options_.endpoints.empty();
  Deadline next_probe = After(absl::Seconds(1));
  const HealthCheck health = [&] {
    if (!probes || Clock::now() < next_probe) return absl::OkStatus();
    absl::Status status = Probe(request);
    next_probe = After(absl::Milliseconds(200));
    return status;
  };
  while (true) {
    absl::StatusOr<v1::MeetResponse> reply = Ask(*client_, request, deadline_, health);
    // These errors may come from a server that was stopping, as rank 0's does after each ring has
    // formed, so the join is tried again.
    const bool again = absl::IsUnavailable(reply.status()) || absl::IsCancelled(reply.status()) ||
                       absl::IsAborted(reply.status()) ||
                       absl::IsFailedPrecondition(reply.status());
    if (!again || Clock::now() + kCheckEvery >= deadline_) return reply;
    std::this_thread::sleep_for(kCheckEvery);
    RETURN_IF_ERROR(Connect());
  }
}

absl::Status RendezvousClient::Probe(v1::MeetRequest request) {
  const absl::Duration timeout = absl::Milliseconds(500);
  const size_t rank = options_.rank > 0 ? options_.rank : 1 + probes_++ % (options_.world - 1);
  const std::string& endpoint = options_.endpoints[rank];
  absl::StatusOr<Client> client = Dial(endpoint, timeout);
  if (!client.ok()) return absl::OkStatus();
  request.mutable_join()->set_probe(true);
  request.mutable_join()->clear_invitation();
  absl::Status status =
      Ask(*client, request, After(timeout), [] { return absl::OkStatus(); }).status();
  return absl::IsInvalidArgument(status) ? status : absl::OkStatus();
}

absl::Status RendezvousClient::Post(const std::string& key, const std::string& value,
                                    const HealthCheck& health) {
  v1::MeetRequest request;
  request.mutable_post()->set_key(key);
  request.mutable_post()->set_value(value);
  return Ask(*client_, std::move(request), deadline_, health).status();
}

absl::StatusOr<std::string> RendezvousClient::Fetch(const std::string& key,
                                                    const HealthCheck& health) {
  v1::MeetRequest request;
  request.set_fetch(key);
  ASSIGN_OR_RETURN(const v1::MeetResponse reply, Ask(*client_, request, deadline_, health));
  return reply.value();
}

}  // namespace sluice::collective
