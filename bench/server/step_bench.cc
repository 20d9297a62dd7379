// The median time of a synchronous step on 64 MiB, for comparison with an allreduce.
//
//   sluice launch --servers 1 --trainers 2 -- build/bin/step_bench tcp|shm

#include <algorithm>
#include <iostream>

#include "core/status.h"
#include "core/thread/mutex.h"
#include "sluice/client.h"
#include "sluice/job.h"
#include "sluice/server.h"

namespace sluice {
namespace {

absl::Status TimeSteps(bool shared_memory) {
  constexpr int kSteps = 11;
  constexpr int64_t kElements = 16 * kMiB;
  ASSIGN_OR_RETURN(const Job job, FindJob());
  ASSIGN_OR_RETURN(
      Client client,
      Client::Connect({.servers = job.servers, .rank = job.rank, .shared_memory = shared_memory}));
  ASSIGN_OR_RETURN(const LoDTensor weights, LoDTensor::Zeros(DType::kFloat32, {kElements}));
  const LoDTensor gradient = LoDTensor::FromVector(std::vector<float>(kElements, 1));
  RETURN_IF_ERROR(client.Declare("w", weights, Sgd{.lr = 1}));
  const Scope scope;
  scope.Set("w", weights);
  std::vector<double> times;
  for (int step = 0; step < kSteps; ++step) {
    const Clock::time_point start = Clock::now();
    RETURN_IF_ERROR(client.PushPull({{"w", gradient}}, scope, {.in_place = true}).Wait());
    if (step >= 2) times.push_back(absl::ToDoubleSeconds(Since(start)));
  }
  if (std::count(weights.span<float>().begin(), weights.span<float>().end(), -kSteps) !=
      kElements) {
    return DataLoss("the weights are wrong");
  }
  std::sort(times.begin(), times.end());
  if (job.rank == 0) std::cout << "seconds " << times[times.size() / 2] << std::endl;
  return client.Finish();
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  sluice::TuneProcessForTransfers();
  const absl::Status status = sluice::TimeSteps(argc > 1 && std::string(argv[1]) == "shm");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
