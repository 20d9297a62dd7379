// Forms a ring over gRPC, with no MPI, and sums 32 floats of 1 + rank. Uses NCCL, or Gloo on a
// machine with no GPU.
//
//   sluice launch --servers 0 --trainers 2 -- build/bin/nccl_ring

#include <iostream>
#include <vector>

#include "sluice/communicator.h"

namespace {

absl::Status Run(const sluice::Job& job) {
  const int gpus = sluice::GpuCount();
  const sluice::Place place =
      gpus > 0 ? sluice::Place::Cuda(job.local_rank % gpus) : sluice::Place::Host();
  sluice::CommunicatorOptions options = sluice::CommunicatorOptions::For(job, {place});
  // Only so that the example also runs with fewer GPUs than ranks.
  options.share_gpu = gpus > 0 && gpus < job.world;
  if (options.share_gpu) sluice::PrepareProcessToShareGpu();

  absl::StatusOr<sluice::Communicator> ring = sluice::Communicator::Create(options);
  if (!ring.ok()) return ring.status();

  const std::vector<float> values(32, 1.0F + job.rank);
  const auto tensor = sluice::LoDTensor::FromVector(values).CopyTo(place);
  if (!tensor.ok()) return tensor.status();
  absl::Status status = ring->AllReduce(*tensor);
  status.Update(ring->Synchronize());
  if (!status.ok()) return status;

  const auto sum = tensor->CopyTo(sluice::Place::Host());
  if (!sum.ok()) return sum.status();
  std::cout << "rank " << job.rank << " of " << job.world << " over "
            << (gpus > 0 ? "NCCL" : "Gloo") << ": the sum is " << sum->span<float>()[0] << '\n';
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::StatusOr<sluice::Job> job = sluice::FindJob();
  const absl::Status status = job.ok() ? Run(*job) : job.status();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
