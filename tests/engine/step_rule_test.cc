#include "server/training/step_rule.h"

#include <algorithm>
#include <random>

#include "tests/support/testing.h"

namespace sluice::test {
namespace {

void ApplyDueStep(StepRule& rule) {
  ASSERT_TRUE(rule.step_is_due());
  rule.BeginApply();
  EXPECT_FALSE(rule.step_is_due());
  rule.EndApply(true);
}

TEST(StepRule, ASynchronousStepIsDueOnceEveryActiveTrainerHasEndedIt) {
  StepRule rule(Mode::kSync, 3, 0);
  rule.EndStep(2);
  rule.EndStep(0);
  EXPECT_FALSE(rule.step_is_due());
  EXPECT_TRUE(rule.MustWait(0));
  EXPECT_FALSE(rule.MustWait(1));
  EXPECT_TRUE(rule.IsAloneSlowest(1));
  EXPECT_FALSE(rule.TakeRelease());
  rule.Deactivate(1);
  ApplyDueStep(rule);
  EXPECT_EQ(rule.step(), 1);
  EXPECT_FALSE(rule.MustWait(0));
  EXPECT_TRUE(rule.TakeRelease());
  EXPECT_FALSE(rule.TakeRelease());
}

TEST(StepRule, AStepThatFailsToApplyDoesNotCount) {
  StepRule rule(Mode::kSync, 1, 0);
  rule.EndStep(0);
  rule.BeginApply();
  rule.EndApply(false);
  EXPECT_EQ(rule.applied(), 0);
  EXPECT_TRUE(rule.MustWait(0));
}

TEST(StepRule, TheLowestHoldCountsUntilItIsRemoved) {
  StepRule rule(Mode::kSync, 1, 0);
  const uint64_t later = rule.AddHold({.last_applied = 1});
  const uint64_t now = rule.AddHold({.last_applied = 0});
  rule.EndStep(0);
  EXPECT_FALSE(rule.step_is_due());
  EXPECT_TRUE(rule.held());
  rule.RemoveHold(now);
  EXPECT_FALSE(rule.at_limit());
  ApplyDueStep(rule);
  EXPECT_TRUE(rule.at_limit());
  EXPECT_FALSE(rule.MustWait(0));
  rule.EndStep(0);
  EXPECT_FALSE(rule.step_is_due());
  rule.RemoveHold(later);
  ApplyDueStep(rule);
}

TEST(StepRule, AHoldOnTrainersLetsTheStepApplyUntoldAndReleasesThemWhenRemoved) {
  StepRule rule(Mode::kSync, 1, 0);
  const uint64_t hold = rule.AddHold({.trainers_wait_at = 1});
  EXPECT_FALSE(rule.MustWait(0));
  rule.EndStep(0);
  ApplyDueStep(rule);
  EXPECT_TRUE(rule.TakeRelease());
  EXPECT_TRUE(rule.MustWait(0));
  rule.RemoveHold(hold);
  EXPECT_TRUE(rule.TakeRelease());
  EXPECT_FALSE(rule.MustWait(0));
}

TEST(StepRule, RandomEventsOutsideSynchronousModeMatchATrivialModel) {
  constexpr int kRanks = 5;
  constexpr int kStaleness = 2;
  for (const Mode mode : {Mode::kAsync, Mode::kSsp, Mode::kGeo}) {
    StepRule rule(mode, kRanks, kStaleness);
    std::vector<StepRule::Trainer> model(kRanks, {0, true});
    const auto slowest = [&] {
      uint64_t least = UINT64_MAX;
      uint64_t most = 0;
      for (const auto& [steps, active] : model) {
        if (active) least = std::min(least, steps);
        most = std::max(most, steps);
      }
      return std::min(least, most);
    };
    std::mt19937 random(static_cast<int>(mode));
    for (int event = 0; event < 5000; ++event) {
      const int rank = static_cast<int>(random() % kRanks);
      StepRule::Trainer& trainer = model[rank];
      if (!trainer.active) {
        rule.Activate(rank);
        trainer = {std::max(trainer.steps, slowest()), true};
      } else if (random() % 4 == 0) {
        rule.Deactivate(rank);
        trainer.active = false;
      } else if (!rule.MustWait(rank)) {
        rule.EndStep(rank);
        ++trainer.steps;
      }
      ASSERT_EQ(rule.step(), slowest());
      ASSERT_EQ(rule.MustWait(rank),
                mode == Mode::kSsp && trainer.active && trainer.steps > slowest() + kStaleness);
      ASSERT_FALSE(rule.MustWait(rank, /*replaying=*/true));
      ASSERT_FALSE(rule.step_is_due());
    }
    EXPECT_GT(rule.step(), 100);
  }
}

}  // namespace
}  // namespace sluice::test
