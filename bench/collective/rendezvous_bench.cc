// Times how long 100 and 1,024 simulated ranks take to get their id from a pserver over gRPC.

#include <cstdio>
#include <iostream>
#include <vector>

#include "bench/collective/median.h"
#include "client/meet.h"
#include "core/hash.h"
#include "core/thread/mutex.h"
#include "sluice/client.h"
#include "sluice/server.h"

namespace sluice {
namespace {

// The ranks take turns on the clients' connections.
absl::StatusOr<absl::Duration> TimeMeeting(std::vector<Client>& clients, int world) {
  const std::string id = Cat(RandomId(), std::string(128, 'x')).substr(0, 128);
  const uint64_t first_ticket = RandomId() / 2 + 1;
  Mutex mutex;
  CondVar changed;
  int waiting = world;
  absl::Status status;
  const Clock::time_point start = Clock::now();
  for (int rank = 0; rank < world; ++rank) {
    v1::MeetRequest request;
    request.set_ticket(first_ticket + rank);
    v1::MeetRequest::Join& join = *request.mutable_join();
    join.set_job("bench");
    join.set_rank(rank);
    join.set_world(world);
    join.set_places(1);
    join.set_node(std::to_string(rank / 8));
    join.add_gpus(std::to_string(rank));
    if (rank == 0) join.mutable_invitation()->set_nccl_id(id);
    Meet(clients[rank % clients.size()], std::move(request), absl::Seconds(30),
         [&](const absl::StatusOr<v1::MeetResponse>& reply) {
           const MutexLock lock(mutex);
           status.Update(reply.status());
           if (reply.ok() && reply->invitation().nccl_id() != id) status = DataLoss("a wrong id");
           if (--waiting == 0) changed.NotifyAll();
         });
  }
  const MutexLock lock(mutex);
  while (waiting > 0) changed.Wait(mutex);
  RETURN_IF_ERROR(status);
  return Since(start);
}

absl::Status RunBench() {
  ASSIGN_OR_RETURN(const Server server, Server::Start({}));
  std::vector<Client> clients;
  for (int i = 0; i < 16; ++i) {
    ASSIGN_OR_RETURN(Client client, Client::Connect({.servers = {server.address()}}));
    clients.push_back(std::move(client));
  }
  ASSIGN_OR_RETURN(const std::vector<double> seconds,
                   MediansInTurn({[&] { return TimeMeeting(clients, 100); },
                                  [&] { return TimeMeeting(clients, 1024); }},
                                 31));
  std::printf("100 ranks: %.2f ms, 1,024 ranks: %.2f ms, ratio %.2f\n", seconds[0] * 1e3,
              seconds[1] * 1e3, seconds[1] / seconds[0]);
  return absl::OkStatus();
}

}  // namespace
}  // namespace sluice

int main() {
  const absl::Status status = sluice::RunBench();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
