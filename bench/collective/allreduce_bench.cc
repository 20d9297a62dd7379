// Times Communicator::AllReduce against the bare Gloo or NCCL call, on one host.
//
//   sluice launch --servers 0 --trainers 2 -- build/bin/allreduce_bench [cuda]

#include <cstdio>
#include <cstring>
#include <filesystem>
#include <iostream>

#include "bench/collective/median.h"
#include "core/gpu/gpu.h"
#include "core/hash.h"
#include "core/text.h"
#include "core/thread/mutex.h"
#include "sluice/communicator.h"

#if SLUICE_WITH_GLOO
#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>
#endif
#if SLUICE_WITH_NCCL
#include "collective/backend/nccl_comms.h"
#endif

namespace sluice {
namespace {

// Sums a tensor in place over all ranks, and waits.
using Sum = std::function<absl::Status(const LoDTensor&)>;

// Gives every rank the bytes of rank 0's `value`.
template <typename T>
absl::Status Share(Communicator& ring, Place place, T& value) {
  std::vector<uint8_t> bytes(sizeof(value));
  std::memcpy(bytes.data(), &value, sizeof(value));
  ASSIGN_OR_RETURN(LoDTensor tensor, LoDTensor::FromVector(bytes).CopyTo(place));
  RETURN_IF_ERROR(ring.Broadcast(tensor));
  RETURN_IF_ERROR(ring.Synchronize());
  ASSIGN_OR_RETURN(tensor, tensor.CopyTo(Place::Host()));
  std::memcpy(&value, tensor.buffer().data(), sizeof(value));
  return absl::OkStatus();
}

absl::StatusOr<Sum> BareGloo([[maybe_unused]] Communicator& ring) {
#if SLUICE_WITH_GLOO
  uint64_t name = RandomId();
  RETURN_IF_ERROR(Share(ring, Place::Host(), name));
  const std::filesystem::path folder = std::filesystem::temp_directory_path() / Cat("gloo-", name);
  std::filesystem::create_directories(folder);
  gloo::rendezvous::FileStore store(folder);
  auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
  auto context = std::make_shared<gloo::rendezvous::Context>(ring.rank(), ring.world());
  context->connectFullMesh(store, device);
  RETURN_IF_ERROR(ring.Barrier());
  if (ring.rank() == 0) std::filesystem::remove_all(folder);
  return [context](const LoDTensor& tensor) {
    gloo::AllreduceOptions options(context);
    options.setOutput(tensor.span<float>().data(), tensor.numel());
    options.setReduceFunction(
        static_cast<void (*)(void*, const void*, const void*, size_t)>(gloo::sum<float>));
    gloo::allreduce(options);
    return absl::OkStatus();
  };
#else
  return Unimplemented("this build has no Gloo");
#endif
}

// A blocking communicator of its own, as a program without Sluice would have.
absl::StatusOr<Sum> BareNccl([[maybe_unused]] Communicator& ring, [[maybe_unused]] Place place) {
#if SLUICE_WITH_NCCL
  const collective::NcclApi& nccl = collective::Nccl();
  ncclUniqueId id{};
  if (ring.rank() == 0 && nccl.unique_id(&id) != ncclSuccess) return Internal("no NCCL id");
  RETURN_IF_ERROR(Share(ring, place, id));
  ncclComm_t raw = nullptr;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  if (nccl.init_rank(&raw, ring.world(), id, ring.rank(), &config) != ncclSuccess) {
    return Internal("NCCL did not start");
  }
  return [&nccl, comm = std::shared_ptr<ncclComm>(raw, nccl.abort)](const LoDTensor& tensor) {
    void* const data = tensor.buffer().data();
    const ncclResult_t result =
        nccl.all_reduce(data, data, tensor.numel(), ncclFloat32, ncclSum, comm.get(), nullptr);
    if (result != ncclSuccess) return Internal(nccl.error_string(result));
    return gpu::Synchronize(tensor.place().device, nullptr);
  };
#else
  return Unimplemented("this build has no NCCL");
#endif
}

// Each sample is `calls` sums, after one that checks the result.
absl::Status Compare(Communicator& ring, Place place, const Sum& bare, size_t bytes, int calls) {
  const LoDTensor ones = LoDTensor::FromVector(std::vector<float>(bytes / sizeof(float), 1));
  ASSIGN_OR_RETURN(const LoDTensor tensor, LoDTensor::Zeros(DType::kFloat32, ones.dims(), place));
  const Sum ours = [&ring](const LoDTensor& values) {
    RETURN_IF_ERROR(ring.AllReduce(values));
    return ring.Synchronize();
  };
  std::vector<TimedRun> runs;
  for (const Sum* sum : {&ours, &bare}) {
    ASSIGN_OR_RETURN(LoDTensor result, ones.CopyTo(place));
    RETURN_IF_ERROR((*sum)(result));
    ASSIGN_OR_RETURN(result, result.CopyTo(Place::Host()));
    if (std::count(result.span<float>().begin(), result.span<float>().end(), ring.world()) !=
        result.numel()) {
      return DataLoss("the sum is wrong");
    }
    runs.emplace_back([&, sum]() -> absl::StatusOr<absl::Duration> {
      RETURN_IF_ERROR(ring.Barrier());
      const Clock::time_point start = Clock::now();
      for (int i = 0; i < calls; ++i) RETURN_IF_ERROR((*sum)(tensor));
      return Since(start) / calls;
    });
  }
  ASSIGN_OR_RETURN(const std::vector<double> seconds, MediansInTurn(runs, 41));
  if (ring.rank() == 0) {
    std::printf("%s over %d ranks: %.3f ms, bare %s %.3f ms, ratio %.3f\n",
                FormatBytes(bytes).c_str(), ring.world(), seconds[0] * 1e3,
                place.is_cuda() ? "NCCL" : "Gloo", seconds[1] * 1e3, seconds[0] / seconds[1]);
  }
  return ring.Barrier();
}

absl::Status RunBench(bool cuda) {
  ASSIGN_OR_RETURN(const Job job, FindJob());
  const Place place = cuda ? Place::Cuda(job.local_rank % std::max(GpuCount(), 1)) : Place::Host();
  CommunicatorOptions options = CommunicatorOptions::For(job, {place});
  options.share_gpu = cuda && GpuCount() < job.world;
  if (options.share_gpu) PrepareProcessToShareGpu();
  ASSIGN_OR_RETURN(Communicator ring, Communicator::Create(options));
  const auto device = cuda ? std::make_unique<gpu::DeviceGuard>(place.device) : nullptr;
  ASSIGN_OR_RETURN(const Sum bare, cuda ? BareNccl(ring, place) : BareGloo(ring));
  RETURN_IF_ERROR(Compare(ring, place, bare, 64 * kMiB, 1));
  // Tells a fixed cost from one that grows with the size.
  if (cuda) RETURN_IF_ERROR(Compare(ring, place, bare, 256 * kMiB, 1));
  return Compare(ring, place, bare, kKiB, cuda ? 2 : 50);
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) {
  const absl::Status status = sluice::RunBench(argc > 1 && std::string_view(argv[1]) == "cuda");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
