#include "tests/support/testing.h"

#if SLUICE_WITH_NCCL

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstdlib>
#include <future>
#include <optional>
#include <thread>

#include "core/gpu/gpu.h"
#include "sluice/client.h"
#include "sluice/communicator.h"
#include "sluice/server.h"
#include "tests/fake_gpu/fake_gpus.h"

namespace sluice::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr Place kFirstGpu = Place::Cuda(0);
constexpr Place kSecondGpu = Place::Cuda(1);

class TwoGpus : public ::testing::Test {
 protected:
  void SetUp() override {
    unsetenv("SLUICE_NCCL_LIBRARY");
    unsetenv("NCCL_COMM_BLOCKING");
    gpus_.Reset();
  }

  void TearDown() override {
    const MutexLock lock(gpus_.mutex);
    EXPECT_THAT(gpus_.faults, IsEmpty());
  }

  std::set<int> Contexts() {
    const MutexLock lock(gpus_.mutex);
    return gpus_.contexts;
  }

  int EventQueries() {
    const MutexLock lock(gpus_.mutex);
    return gpus_.event_queries;
  }

  void SetBusy(bool busy) {
    const MutexLock lock(gpus_.mutex);
    gpus_.busy = busy;
  }

  // Null ends the capture.
  void Capture(Stream stream) {
    const MutexLock lock(gpus_.mutex);
    gpus_.captured_stream = stream;
  }

  static std::vector<LoDTensor> RampsOnBoth() {
    return {Must(Ramp({3}, 1).CopyTo(kFirstGpu)), Must(Ramp({3}, 10).CopyTo(kSecondGpu))};
  }

  FakeGpus& gpus_ = FakeGpus::Get();
};

TEST_F(TwoGpus, AClientOfTheSecondMakesNoContextOnTheFirst) {
  const Server server = Must(Server::Start({.threads = 1}));
  const LoDTensor values = Pattern(DType::kFloat32, {1 << 20});
  for (const bool shared_memory : {false, true}) {
    Client client =
        Must(Client::Connect({.servers = {server.address()}, .shared_memory = shared_memory}));
    ASSERT_OK(client.Put({{"w", Must(values.CopyTo(kSecondGpu))}}).Wait());
    const Scope scope;
    ASSERT_OK(client.Get({"w"}, scope, {.place = kSecondGpu}).Wait());
    EXPECT_TRUE(Same(Must(scope.Find("w")), values));
  }
  EXPECT_THAT(Contexts(), ElementsAre(1));
}

TEST_F(TwoGpus, ARingOnTheSecondMakesNoContextOnTheFirst) {
  {
    Communicator ring = Must(Communicator::Create({.places = {kSecondGpu}}));
    const LoDTensor tensor = Must(Ramp({3}).CopyTo(kSecondGpu));
    ASSERT_OK(ring.AllReduce(tensor, ReduceOp::kSum, {.own_stream = true}));
    ASSERT_OK(ring.Synchronize());
  }
  EXPECT_THAT(Contexts(), ElementsAre(1));
}

TEST_F(TwoGpus, TheCallersDeviceStaysCurrent) {
  for (const int own : {0, 1}) {
    ASSERT_EQ(cudaSetDevice(own), cudaSuccess);
    EXPECT_OK(LoDTensor::Zeros(DType::kFloat32, {3}, Place::Cuda(1 - own)));
    int current = -1;
    ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
    EXPECT_EQ(current, own);
  }
}

// The Python package calls in this way.
TEST_F(TwoGpus, EachCallMayComeFromAThreadThatThenEnds) {
  {
    const MutexLock lock(gpus_.mutex);
    gpus_.nccl_version = NCCL_VERSION(2, 21, 5);
  }
  const std::vector<LoDTensor> tensors = RampsOnBoth();
  std::optional<Communicator> ring;
  std::thread([&] {
    ring = Must(Communicator::Create({.places = {kFirstGpu, kSecondGpu}}));
  }).join();
  for (int call = 0; call < 2; ++call) {
    std::thread([&] { EXPECT_OK(ring->AllReduce(tensors)); }).join();
  }
  std::thread([&] { ring.reset(); }).join();
  for (const LoDTensor& sum : tensors) EXPECT_THAT(ToFloats(sum), ElementsAre(22, 26, 30));
}

TEST_F(TwoGpus, FreeingWaitsUntilAGroupHasStartedOnBoth) {
  Communicator ring = Must(Communicator::Create({.places = {kFirstGpu, kSecondGpu}}));
  const std::vector<LoDTensor> tensors = RampsOnBoth();
  Buffer spare = Must(Buffer::Allocate(16, kFirstGpu));
  std::future<void> freed;
  {
    const MutexLock lock(gpus_.mutex);
    gpus_.between_launches = [&] {
      freed = std::async(std::launch::async, [&] { spare = Buffer(); });
      EXPECT_EQ(freed.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
    };
  }
  ASSERT_OK(ring.AllReduce(tensors));
  freed.get();
  ASSERT_OK(ring.Synchronize());
  for (const LoDTensor& sum : tensors) EXPECT_THAT(ToFloats(sum), ElementsAre(11, 13, 15));
}

TEST_F(TwoGpus, ACallInFlightLeavesACaptureAlone) {
  Communicator ring = Must(Communicator::Create({.places = {kSecondGpu}}));
  const LoDTensor tensor = Must(Ramp({3}).CopyTo(kSecondGpu));
  const std::shared_ptr<CUstream_st> stream = Must(gpu::NewStream(1));
  SetBusy(true);
  EXPECT_OK(ring.AllReduce(tensor));
  Capture(stream.get());
  // The first of these queries may have begun before the capture.
  const int enough = EventQueries() + 2;
  while (EventQueries() < enough && ring.status().ok()) std::this_thread::yield();
  Capture(nullptr);
  SetBusy(false);
  EXPECT_OK(ring.Synchronize());
}

TEST_F(TwoGpus, ACallOnACapturedStreamIsOnlyRefused) {
  Communicator ring = Must(Communicator::Create({.places = {kSecondGpu}}));
  const LoDTensor tensor = Must(Ramp({3}).CopyTo(kSecondGpu));
  const std::shared_ptr<CUstream_st> stream = Must(gpu::NewStream(1));
  const CollectiveOptions options = {.streams = {stream.get()}};
  Capture(stream.get());
  EXPECT_ERROR(ring.AllReduce(tensor, ReduceOp::kSum, options), kFailedPrecondition, "CUDA graph");
  Capture(nullptr);
  EXPECT_OK(ring.AllReduce(tensor, ReduceOp::kSum, options));
  EXPECT_OK(ring.Synchronize());
}

TEST_F(TwoGpus, BlockingNcclIsRefusedWhereItCouldWaitForAnotherRank) {
  const Server server = Must(Server::Start({.threads = 1}));
  setenv("NCCL_COMM_BLOCKING", "1", /*overwrite=*/1);
  EXPECT_ERROR(Communicator::Create({.world = 2,
                                     .places = {kSecondGpu},
                                     .servers = {server.address()},
                                     .timeout = absl::Seconds(2)}),
               kFailedPrecondition, "NCCL_COMM_BLOCKING=1", "remove it");
  EXPECT_OK(Communicator::Create({.places = {kSecondGpu}}));
}

}  // namespace
}  // namespace sluice::test

#else

TEST(TwoGpus, NeedCudaAndNccl) { GTEST_SKIP() << "this build has no NCCL"; }

#endif  // SLUICE_WITH_NCCL
