#include "tests/transport/memory_cluster.h"

namespace sluice::test {
namespace {

using LostWelcome = MemoryCluster;

TEST_F(LostWelcome, DoesNotHideARestartFromAWriteInDoubt) {
  MemoryServer& old = StartServer();
  MemoryRoute& route = RouteTo(old);
  Client& client = Connect({&route});
  route.Stall(kToClient, true);
  const Pending in_doubt = client.Put({{"a", Ramp({2})}});
  Settle();
  KillServer(old);
  MemoryServer& successor = StartServer();
  successor.Serve(route);
  Advance(absl::Milliseconds(500));
  ASSERT_EQ(successor.engine().Status().clients(), 1) << "its Hello has arrived";
  route.Cut();
  route.Stall(kToClient, false);
  Advance(absl::Seconds(1));
  EXPECT_ERROR(in_doubt.Wait(), kAborted, "restarted", "may or may not have applied");
  EXPECT_ERROR(Read(client, "a"), kNotFound, "\"a\"");
}

}  // namespace
}  // namespace sluice::test
