// What one trainer's synchronous step costs a server, with 16 trainers and with 256.

#include <cstdio>
#include <ctime>

#include "tests/client/pserver.h"

namespace sluice::test {
namespace {

double CpuSeconds(pid_t pid) {
  clockid_t clock = 0;
  timespec used{};
  clock_getcpuclockid(pid, &clock);
  clock_gettime(clock, &used);
  return absl::ToDoubleSeconds(absl::DurationFromTimespec(used));
}

void Require(const absl::Status& status) { Must(status.ok() ? absl::StatusOr<int>(0) : status); }

// Server CPU and wall-clock seconds for each push and pull of 16 KiB.
std::pair<double, double> CostPerTrainer(int trainers) {
  constexpr int kPushes = 8192;
  PserverProcess server({"--trainers", Cat(trainers), "--threads", "2"});
  std::vector<Client> clients;
  for (int rank = 0; rank < trainers; ++rank) {
    clients.push_back(Must(Client::Connect({.servers = {server.address()}, .rank = rank})));
    Require(clients.back().Declare("w", Filled({4096}, 0), Sgd{.lr = 1}));
  }
  const LoDTensor gradient = Filled({4096}, 1);
  const Scope scope;
  const pid_t pid = server.process().pid();
  const double cpu_before = CpuSeconds(pid);
  const absl::Time start = absl::Now();
  const int steps = kPushes / trainers;
  for (int step = 0; step < steps; ++step) {
    std::vector<Pending> calls;
    calls.reserve(clients.size());
    for (Client& client : clients) calls.push_back(client.PushPull({{"w", gradient}}, scope));
    for (const Pending& call : calls) Require(call.Wait());
  }
  const double wall = absl::ToDoubleSeconds(absl::Now() - start) / kPushes;
  const double cpu = (CpuSeconds(pid) - cpu_before) / kPushes;
  if (!Same(Must(scope.Find("w")), Filled({4096}, -steps))) Require(DataLoss("wrong weights"));
  std::printf("%3d trainers: %.1f us of server CPU, %.1f us elapsed, %d server threads\n", trainers,
              cpu * 1e6, wall * 1e6, static_cast<int>(ProcessFigure(pid, "Threads")));
  return {cpu, wall};
}

}  // namespace
}  // namespace sluice::test

int main() {
  const auto few = sluice::test::CostPerTrainer(16);
  const auto many = sluice::test::CostPerTrainer(256);
  std::printf("256 against 16: %.2fx the server CPU, %.2fx the time\n", many.first / few.first,
              many.second / few.second);
}
