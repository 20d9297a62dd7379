// When a backup that the map has made the primary may take over from the one before.

#include "server/cluster/backup.h"

#include "tests/support/testing.h"
#include "tests/transport/fake_clock.h"

namespace sluice::test {
namespace {

class PromotedBackup : public ::testing::Test {
 protected:
  PromotedBackup() {
    context_.wake = [] {};
    v1::Welcome welcome;
    feed_ = Must(backup_->Accept(/*term=*/1, welcome));
    backup_->Promote();
  }
  ~PromotedBackup() override { backup_->Stop(/*finish=*/false); }

  void Ping(bool handing_over) {
    v1::Frame frame;
    frame.set_ping(1);
    if (handing_over) frame.mutable_request()->mutable_replicate()->set_handing_over(true);
    feed_->OnFrame(frame);
  }
  void Pass(double timeouts) { clock_.Advance(options_.failover_timeout * timeouts); }

  FakeClock clock_;
  const ServerOptions options_;
  ClusterContext context_{options_, std::make_shared<ServerResources>(options_)};
  const std::shared_ptr<Backup> backup_ = std::make_shared<Backup>(
      context_, std::make_shared<Engine>(options_, context_.resources, PartitionIdentity{1, 1}));
  std::shared_ptr<FeedHandler> feed_;
};

TEST_F(PromotedBackup, WaitsForAPrimaryThatHasNotPingedYet) {
  Pass(0.9);
  EXPECT_FALSE(backup_->may_take_over());
  Pass(0.2);
  EXPECT_TRUE(backup_->may_take_over());
}

TEST_F(PromotedBackup, WaitsForALongHandoverUntilThePrimaryFallsSilent) {
  for (int ping = 0; ping < 8; ++ping) {
    Ping(/*handing_over=*/true);
    Pass(0.9);
    EXPECT_FALSE(backup_->may_take_over());
  }
  Pass(0.2);
  EXPECT_TRUE(backup_->may_take_over());
}

TEST_F(PromotedBackup, DoesNotWaitForAPrimaryThatHasNotHeardOfTheMap) {
  Pass(0.9);
  Ping(/*handing_over=*/false);
  Pass(0.2);
  EXPECT_TRUE(backup_->may_take_over());
}

}  // namespace
}  // namespace sluice::test
