#include "sluice/fluid_client.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <thread>

#include "core/gpu/gpu.h"
#include "core/memory/block_pool.h"
#include "sluice/client.h"
#include "sluice/server.h"
#include "tests/support/testing.h"

namespace sluice::test {
namespace {

// A loopback port that takes connections and never answers.
class SilentPort {
 public:
  SilentPort() {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    EXPECT_TRUE(bind(fd_, generic, size) == 0 && listen(fd_, 8) == 0 &&
                getsockname(fd_, generic, &size) == 0);
    address_ = Cat("127.0.0.1:", ntohs(address.sin_port));
  }
  SilentPort(const SilentPort&) = delete;
  SilentPort& operator=(const SilentPort&) = delete;
  ~SilentPort() { close(fd_); }

  FluidClient Impatient() const {
    return Must(FluidClient::Create({.server = address_, .timeout = absl::Milliseconds(200)}));
  }

 private:
  int fd_ = socket(AF_INET, SOCK_STREAM, 0);
  std::string address_;
};

// gRPC drops a failed call's slices on a thread of its own.
bool PinnedBytesReturn() {
  const Deadline deadline = After(absl::Seconds(20));
  while (BlockPool::Pinned().usage().lent_bytes > 0 && Clock::now() < deadline) {
    std::this_thread::yield();
  }
  return BlockPool::Pinned().usage().lent_bytes == 0;
}

TEST(FluidClient, TrainsAParameterThatSluicesClientDeclared) {
  Server server = Must(Server::Start({.trainers = 1}));
  Client owner = Must(Client::Connect({.servers = {server.address()}}));
  ASSERT_OK(owner.Declare("w", Ramp({3, 2}), Sgd{.lr = 1}));
  const FluidClient client = Must(FluidClient::Create({.server = server.address()}));
  EXPECT_TRUE(Same(Must(client.Get("w")), Ramp({3, 2})));
  ASSERT_OK(client.FetchBarrier());
  ASSERT_OK(client.Send("w@GRAD", Filled({3, 2}, 1)));
  EXPECT_TRUE(Same(Must(client.GetNoBarrier("w")), Ramp({3, 2})));
  ASSERT_OK(client.BatchBarrier());
  EXPECT_TRUE(Same(Must(client.Get("w")), Ramp({3, 2}, -1)));
  EXPECT_TRUE(Same(Must(client.Prefetch("w", LoDTensor::FromVector<int64_t>({2, 0}))),
                   Floats({3, 4, -1, 0}, {2, 2})));
  EXPECT_ERROR(client.Get("absent"), kNotFound, "\"absent\"", server.address());
  ASSERT_OK(client.Complete());
  EXPECT_TRUE(server.WaitForJob(absl::Seconds(60)));
}

TEST(FluidClient, GivesUpOnASilentServer) {
  EXPECT_ERROR(SilentPort().Impatient().Send("w", Ramp({4})), kDeadlineExceeded, "\"w\"");
  EXPECT_ERROR(FluidClient::Create({.server = "no port"}), kInvalidArgument);
}

TEST(GpuFluidClient, SendsTheResultOfSlowWorkAndGetsToTheGpu) {
  SKIP_WITHOUT_GPU();
  const Server server = Must(Server::Start({}));
  const FluidClient client = Must(FluidClient::Create({.server = server.address()}));
  const LoDTensor value = Must(Ramp({3, 1 << 20}).CopyTo(Place::Cuda()));
  const SelectedRows sparse = Must(SelectedRows::Create({4, 0, 4}, 5, value));
  ASSERT_OK(client.Send("sparse", sparse));
  EXPECT_TRUE(Same(Must(client.Get("sparse", Place::Cuda())), sparse));

  const auto stream = Must(gpu::NewStream(0));
  StallStream(stream.get(), 200);
  ASSERT_OK(gpu::ZeroAsync(0, value.buffer().data(), value.buffer().size(), stream.get()));
  ASSERT_OK(client.Send("dense", value, stream.get()));
  EXPECT_TRUE(Same(Must(client.Get("dense", Place::Cuda())), Filled({3, 1 << 20}, 0)));
  EXPECT_TRUE(PinnedBytesReturn());
}

TEST(GpuFluidClient, ARefusedOrAbandonedSendKeepsNoPinnedBytes) {
  SKIP_WITHOUT_GPU();
  const LoDTensor value = Must(Ramp({4 << 20}).CopyTo(Place::Cuda()));
  const Server server = Must(Server::Start({.max_memory_bytes = kMiB}));
  EXPECT_ERROR(Must(FluidClient::Create({.server = server.address()})).Send("w", value),
               kResourceExhausted);
  EXPECT_ERROR(SilentPort().Impatient().Send("w", value), kDeadlineExceeded);
  EXPECT_TRUE(PinnedBytesReturn());
}

}  // namespace
}  // namespace sluice::test
