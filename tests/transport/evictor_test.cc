#include "server/rpc/evictor.h"

#include "tests/support/testing.h"

namespace sluice::test {
namespace {

// A full server, of whose memory a trainer's answer holds half.
class EvictorTest : public testing::Test {
 protected:
  const MemoryBudget budget_{8 * kMiB};
  const std::shared_ptr<Evictor> evictor_ = Evictor::For(budget_);
  const std::shared_ptr<MemoryAccount> trainer_ = evictor_->NewAccount();
  const std::shared_ptr<MemoryAccount::Entry> protection_ = trainer_->NewEntry(/*protects=*/true);
  const MemoryBudget::Lease table_ = Must(budget_.Hold(4 * kMiB));
  std::shared_ptr<void> answer_ =
      trainer_->Lend(std::make_shared<Buffer>(Must(budget_.Allocate(4 * kMiB))), 4 * kMiB, 0);
};

TEST_F(EvictorTest, AWriterWaitsForAnAnswerThatIsLeaving) {
  evictor_->set_on_wait([this](int) { answer_ = nullptr; });
  EXPECT_TRUE(budget_.Hold(3 * kMiB).ok());
  EXPECT_FALSE(trainer_->evicted_at());
}

TEST_F(EvictorTest, AWriterIsRefusedIfTheAnswerStays) {
  EXPECT_TRUE(absl::IsResourceExhausted(budget_.Hold(3 * kMiB).status()));
  EXPECT_FALSE(trainer_->evicted_at());
}

TEST_F(EvictorTest, AWriterDoesNotWaitForAnAnswerThatIsTooSmall) {
  evictor_->set_on_wait([](int) { ADD_FAILURE() << "it waited"; });
  EXPECT_TRUE(absl::IsResourceExhausted(budget_.Hold(5 * kMiB).status()));
}

TEST_F(EvictorTest, AWriterDoesNotWaitForMemoryThatATrainerKeeps) {
  answer_ = nullptr;
  const MemoryBudget::Lease shared_memory = Must(budget_.Hold(4 * kMiB));
  protection_->Pin(4 * kMiB);
  int waits = 0;
  evictor_->set_on_wait([&](int) { ++waits; });
  EXPECT_TRUE(absl::IsResourceExhausted(budget_.Hold(3 * kMiB).status()));
  EXPECT_EQ(waits, 0);
}

}  // namespace
}  // namespace sluice::test
