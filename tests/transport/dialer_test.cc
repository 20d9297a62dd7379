#include "transport/dialer.h"

#include "absl/time/clock.h"
#include "tests/support/cluster.h"
#include "tests/support/testing.h"
#include "tests/transport/memory_network.h"

namespace sluice::test {
namespace {

// As when a data lane's Welcome arrives just as its client closes.
TEST(Dialer, RefusesASocketToALaneThatOutlastsTheSocketThreads) {
  MemoryNetwork network;
  std::unique_ptr<Dialer> dialer = network.NewDialer();
  absl::Status adopted;
  dialer->loop().Post([&adopted, &sockets = dialer->sockets(), lane = dialer->loop().KeepAlive()] {
    ASSERT_TRUE(
        Eventually([&] { return absl::IsCancelled(sockets.Adopt(Descriptor()).status()); }));
    absl::SleepFor(absl::Milliseconds(50));
    sockets.Grow(2);
    adopted = sockets.Adopt(Descriptor()).status();
  });
  dialer.reset();
  EXPECT_TRUE(absl::IsCancelled(adopted)) << adopted;
}

}  // namespace
}  // namespace sluice::test
