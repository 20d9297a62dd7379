#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/subcommand.h"
#include "core/status.h"
#include "core/text.h"
#include "core/thread/mutex.h"
#include "sluice/communicator.h"

namespace sluice {
namespace {

// The measurements of `sluice check`. Every rank takes part, and rank 0 prints.
class RingCheck {
 public:
  RingCheck(Communicator& ring, Place place) : ring_(ring), place_(place) {}

  absl::Status Run(uint64_t max_bytes) {
    RETURN_IF_ERROR(ListRanks());
    if (ring_.rank() == 0) {
      std::printf("%10s %12s %16s %10s\n", "size", "time (us)", "algorithm GB/s", "bus GB/s");
    }
    for (uint64_t bytes = std::min<uint64_t>(kKiB, max_bytes);;
         bytes = std::min(bytes * 16, max_bytes)) {
      ASSIGN_OR_RETURN(const LoDTensor tensor, VerifySum(static_cast<int64_t>(bytes / 4)));
      RETURN_IF_ERROR(Time(tensor));
      if (bytes == max_bytes) break;
    }
    RETURN_IF_ERROR(ring_.Barrier());
    std::printf("rank %d of %d: check passed\n", ring_.rank(), ring_.world());
    if (ring_.world() == 1) {
      std::puts("one rank tests no network; give each host --rank and --endpoints");
    }
    return absl::OkStatus();
  }

 private:
  absl::Status ListRanks() {
    constexpr size_t kWidth = 512;
    const std::string own = ring_.description().substr(0, kWidth - 1);
    std::vector<uint8_t> text(own.begin(), own.end());
    text.resize(kWidth);
    ASSIGN_OR_RETURN(const LoDTensor input, LoDTensor::FromVector(text).CopyTo(place_));
    LoDTensor all;
    RETURN_IF_ERROR(ring_.AllGather(input, all));
    ASSIGN_OR_RETURN(all, Read(all));
    if (ring_.rank() != 0) return absl::OkStatus();
    constexpr const char* kBackends[] = {"Gloo", "NCCL", "each node's leader on the CPU"};
    std::printf("ring of %d over %s\n", ring_.world(),
                kBackends[static_cast<int>(ring_.backend())]);
    for (int rank = 0; rank < ring_.world(); ++rank) {
      std::printf("rank %d: %s\n", rank, all.span<char>().data() + rank * kWidth);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<LoDTensor> Read(const LoDTensor& tensor) {
    RETURN_IF_ERROR(ring_.Synchronize());
    return tensor.CopyTo(Place::Host());
  }

  // Sums a tensor over the ring, and checks the result. It holds small whole numbers, so that the
  // sum is exact in any order.
  absl::StatusOr<LoDTensor> VerifySum(int64_t count) {
    std::vector<float> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(i % 61 + ring_.rank() % 7);
    ASSIGN_OR_RETURN(LoDTensor tensor, LoDTensor::FromVector(std::move(values)).CopyTo(place_));
    RETURN_IF_ERROR(ring_.AllReduce(tensor));
    ASSIGN_OR_RETURN(const LoDTensor sum, Read(tensor));
    int64_t offset = 0;
    for (int rank = 0; rank < ring_.world(); ++rank) offset += rank % 7;
    const std::span<float> actual = sum.span<float>();
    for (int64_t i = 0; i < count; ++i) {
      const auto expected = static_cast<float>(i % 61 * ring_.world() + offset);
      if (actual[i] == expected) continue;
      return DataLoss("element ", i, " of ", count, " sums to ", actual[i], ", not ", expected,
                      "; suspect the hardware, and on GPUs try NCCL_P2P_DISABLE=1");
    }
    return tensor;
  }

  absl::Status Time(const LoDTensor& tensor) {
    const size_t bytes = tensor.buffer().size();
    const int calls = bytes > kMiB ? 3 : 20;
    RETURN_IF_ERROR(ring_.Barrier());
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < calls; ++i) RETURN_IF_ERROR(ring_.AllReduce(tensor));
    RETURN_IF_ERROR(ring_.Synchronize());
    const double seconds = absl::ToDoubleSeconds(Since(start)) / calls;
    const double algorithm = static_cast<double>(bytes) / seconds / 1e9;
    // Each byte crosses 2 (n - 1) / n links of a ring.
    const double bus = algorithm * 2 * (ring_.world() - 1) / ring_.world();
    if (ring_.rank() == 0) {
      std::printf("%10s %12.0f %16.3g %10.3g\n", FormatBytes(bytes).c_str(), seconds * 1e6,
                  algorithm, bus);
      std::fflush(stdout);
    }
    return absl::OkStatus();
  }

  Communicator& ring_;
  const Place place_;
};

class CheckCommand final : public Command {
 public:
  void Define(FlagSet& flags) override {
    AddClientFlags(flags, &client_);
    AddJobFlags(flags, &job_);
    flags.Choice("--device", &device_,
                 {{"auto", Device::kAuto}, {"cpu", Device::kCpu}, {"cuda", Device::kCuda}},
                 "Where this rank's tensors live");
    flags.Add("--share-gpu", &ring_.share_gpu, "Let ranks share a GPU, for trying things out");
    flags.Add("--interface", &ring_.interface, "The interface or address that other ranks reach");
    flags.Add("--listen", &ring_.listen, "Where to listen, if not at this rank's endpoint");
    flags.Add("--insecure", &ring_.insecure, "Allow an endpoint beyond loopback with no token");
    flags.Add("--heterogeneous", &ring_.heterogeneous, "Reduce inside each node first");
    flags.Add("--node", &ring_.node, "This rank's node, if not its host name");
    flags.Bytes("--max-bytes", &max_bytes_, "The largest tensor");
  }

  absl::Status Run(FlagSet& /*flags*/) override {
    RETURN_IF_ERROR(CheckFlags());
    job_.servers = client_.servers;
    ASSIGN_OR_RETURN(const Job job, FindJob(job_));
    const int gpus = device_ == Device::kCpu ? 0 : GpuCount();
    const Place place = gpus > 0 || device_ == Device::kCuda
                            ? Place::Cuda(job.local_rank % std::max(gpus, 1))
                            : Place::Host();
    CommunicatorOptions options = CommunicatorOptions::For(job, {place});
    options.timeout = client_.timeout;
    options.credentials = client_.credentials;
    options.share_gpu = ring_.share_gpu;
    options.interface = ring_.interface;
    options.listen = ring_.listen;
    options.insecure = ring_.insecure;
    options.heterogeneous = ring_.heterogeneous;
    options.node = ring_.node;
    if (options.share_gpu) PrepareProcessToShareGpu();
    ASSIGN_OR_RETURN(Communicator ring, Communicator::Create(options));
    absl::Status status = RingCheck(ring, place).Run(max_bytes_);
    if (!status.ok()) ring.Abort(std::string(status.message()));
    return status;
  }

 private:
  enum class Device { kAuto, kCpu, kCuda };

  absl::Status CheckFlags() const {
    if (client_.timeout <= absl::ZeroDuration())
      return InvalidArgument("--timeout must be positive");
    // A rank holds the tensor, a copy to verify, and the back end's scratch space.
    const uint64_t most = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize() / 4;
    if (max_bytes_ >= sizeof(float) && max_bytes_ <= most) return absl::OkStatus();
    return InvalidArgument("--max-bytes must be from 4 to ", FormatBytes(most),
                           ", a quarter of this host's memory");
  }

  ClientOptions client_ = {.timeout = absl::Seconds(60)};
  JobOptions job_;
  CommunicatorOptions ring_;
  Device device_ = Device::kAuto;
  uint64_t max_bytes_ = 64 * kMiB;
};

const Subcommand<CheckCommand> kCheck("check",
                                      "Form a ring with the other ranks, verify a sum and time it");

}  // namespace
}  // namespace sluice
