#include <csignal>
#include <cstdlib>
#include <set>
#include <thread>

#include "tests/collective/ranks.h"

namespace sluice::test {
namespace {

using ::testing::ElementsAreArray;

absl::Status SumAndWait(Communicator& ring, const LoDTensor& tensor,
                        const CollectiveOptions& options = {}) {
  RETURN_IF_ERROR(ring.AllReduce(tensor, ReduceOp::kSum, options));
  return ring.Synchronize();
}

LoDTensor ZerosFor(const CommunicatorOptions& options, DType dtype, const Dims& dims) {
  return Must(LoDTensor::Zeros(dtype, dims, options.places[0]));
}

void ExpectWorkingRing(Communicator& ring, Place place) {
  const LoDTensor tensor = Must(Filled({32}, 1 + ring.rank()).CopyTo(place));
  ASSERT_OK(SumAndWait(ring, tensor));
  EXPECT_TRUE(Same(tensor, Filled({32}, 0.5F * ring.world() * (ring.world() + 1))));
  EXPECT_OK(ring.Barrier());
}

// Returns once another rank has failed the ring. The failure has no event to wait on.
absl::Status AwaitFailure(const Communicator& ring) {
  while (ring.status().ok()) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  return ring.status();
}

class Failures : public RingTest {
 protected:
  // The victim gets `signal` while all ranks are moving large tensors, as a rule mid-message.
  static void LoseRank(int victim, int signal, const std::string& word) {
    const auto body = [&](CommunicatorOptions options) {
      options.heartbeat_timeout = absl::Seconds(3);
      Communicator ring = Must(Communicator::Create(options));
      const LoDTensor tensor = ZerosFor(options, DType::kFloat32, {4 << 20});
      ASSERT_OK(SumAndWait(ring, tensor));
      ASSERT_OK(ring.Broadcast(tensor, victim));
      ASSERT_OK(ring.Barrier());
      // Once the victim has finished this, the others are past the barrier.
      absl::Status status = SumAndWait(ring, tensor);
      if (options.rank == victim) std::thread([signal] { std::raise(signal); }).detach();
      while (status.ok()) {
        status = ring.Broadcast(tensor, victim);
        status.Update(SumAndWait(ring, tensor));
      }
      EXPECT_ERROR(status, kAborted, Cat("rank ", victim), word);
      EXPECT_EQ(ring.Barrier(), status);
      EXPECT_THAT(ring.lost_ranks(), ElementsAreArray({victim}));

      Communicator next = Must(ring.Reform());
      EXPECT_EQ(next.world(), world() - 1);
      EXPECT_EQ(next.rank(), options.rank - (options.rank > victim));
      EXPECT_EQ(next.generation(), 1);
      ExpectWorkingRing(next, options.places[0]);
    };
    RunRanks(body, {victim});
  }
};

TEST_P(Failures, AKilledRankIsNamedAndTheOthersGoOn) { LoseRank(1, SIGKILL, "died"); }
TEST_P(Failures, AKilledRankZeroIsNamedAndTheOthersGoOn) { LoseRank(0, SIGKILL, "died"); }
TEST_P(Failures, AFrozenRankIsNamedAndTheOthersGoOn) { LoseRank(1, SIGSTOP, "frozen"); }
TEST_P(Failures, AFrozenRankZeroIsNamedAndTheOthersGoOn) { LoseRank(0, SIGSTOP, "frozen"); }

TEST_P(Failures, ADeadlineNamesTheRankThatNeverCalled) {
  RunRanks([](const CommunicatorOptions& options) {
    Communicator ring = Must(Communicator::Create(options));
    const LoDTensor tensor = ZerosFor(options, DType::kFloat32, {32});
    ASSERT_OK(SumAndWait(ring, tensor));
    ASSERT_OK(ring.Barrier());
    const absl::Status status = options.rank == 1
                                    ? AwaitFailure(ring)
                                    : SumAndWait(ring, tensor, {.timeout = absl::Seconds(1)});
    EXPECT_ERROR(status, kDeadlineExceeded, "call 3", "in 1 s", "rank 1, alive");
    EXPECT_TRUE(ring.lost_ranks().empty());
  });
}

TEST_P(Failures, ARankThatLeavesEarlyIsNamed) {
  RunRanks([](CommunicatorOptions options) {
    for (const int leaver : {0, 1}) {
      options.ring = leaver;
      Communicator ring = Must(Communicator::Create(options));
      const LoDTensor tensor = ZerosFor(options, DType::kFloat32, {32});
      ASSERT_OK(ring.AllReduce(tensor));
      ASSERT_OK(ring.Barrier());
      if (options.rank == leaver) continue;
      EXPECT_ERROR(SumAndWait(ring, tensor), kAborted, Cat("rank ", leaver, " closed"));
    }
  });
}

TEST_P(Failures, AbortEndsTheCallsOfEveryRank) {
  RunRanks([](const CommunicatorOptions& options) {
    Communicator ring = Must(Communicator::Create(options));
    if (options.rank == 1) ring.Abort("interrupted");
    EXPECT_ERROR(SumAndWait(ring, ZerosFor(options, DType::kFloat32, {32})), kCancelled,
                 "rank 1 aborted: interrupted");
    Communicator next = Must(ring.Reform());
    EXPECT_EQ(next.world(), world());
    ExpectWorkingRing(next, options.places[0]);
  });
}

// A call is checked in one way when it is new to a rank, and in another when it is repeated.
TEST_P(Failures, DisagreementOnDTypeOrLengthFailsEveryRank) {
  RunRanks([](CommunicatorOptions options) {
    const LoDTensor usual = ZerosFor(options, DType::kFloat32, {32});
    const LoDTensor other_type = ZerosFor(options, DType::kInt32, {32});
    const LoDTensor longer = ZerosFor(options, DType::kFloat32, {1 << 20});
    const std::vector<std::pair<std::vector<LoDTensor>, LoDTensor>> cases = {
        {{}, longer},
        {{usual}, other_type},
        {{usual, other_type}, other_type},
        {{usual, longer}, longer}};
    for (const auto& [known, odd] : cases) {
      ++options.ring;
      Communicator ring = Must(Communicator::Create(options));
      for (const LoDTensor& tensor : known) ASSERT_OK(ring.AllReduce(tensor));
      ASSERT_OK(ring.Barrier());
      EXPECT_ERROR(SumAndWait(ring, options.rank == 1 ? odd : usual), kInvalidArgument, "disagree",
                   "rank 1", "float32 [32]", odd.numel() == 32 ? "int32 [32]" : "[1048576]");
    }
  });
}

// The sizes are equal, so NCCL itself would run all these calls to their end.
TEST_P(Failures, DisagreementAmidQueuedCallsIsNamed) {
  RunRanks([](const CommunicatorOptions& options) {
    Communicator ring = Must(Communicator::Create(options));
    const LoDTensor usual = ZerosFor(options, DType::kFloat32, {32});
    const LoDTensor odd = ZerosFor(options, DType::kInt32, {32});
    ASSERT_OK(ring.AllReduce(usual));
    ASSERT_OK(ring.AllReduce(odd));
    ASSERT_OK(ring.Barrier());
    absl::Status status;
    for (int call = 4; call < 40; ++call) {
      status.Update(ring.AllReduce(call == 20 && options.rank == 1 ? odd : usual));
    }
    status.Update(ring.Synchronize());
    EXPECT_ERROR(status, kInvalidArgument, "disagree about call 20", "rank 1", "int32 [32]");
  });
}

TEST_P(Failures, DisagreementOnWidthOrHeightFailsEveryRank) {
  RunRanks([](CommunicatorOptions options) {
    for (const bool height : {false, true}) {
      options.ring = height;
      Communicator ring = Must(Communicator::Create(options));
      const bool odd = options.rank == 1;
      SelectedRows rows = Must(
          SelectedRows::Create({1}, odd && height ? 11 : 10,
                               ZerosFor(options, DType::kFloat32, {1, odd && !height ? 5 : 4})));
      EXPECT_ERROR(ring.AllReduceSparse(rows, rows), kInvalidArgument, "rank 1", "[4] in height 10",
                   height ? "height 11" : "[5]");
    }
  });
}

TEST_P(Failures, ABadCallIsRefusedIfAllMakeItAndFatalIfOneDoes) {
  RunRanks([](const CommunicatorOptions& options) {
    Communicator ring = Must(Communicator::Create(options));
    const LoDTensor tensor = ZerosFor(options, DType::kFloat32, {7});
    LoDTensor output = ZerosFor(options, DType::kFloat32, {7});
    EXPECT_ERROR(ring.Broadcast(tensor, 9), kInvalidArgument, "root 9");
    EXPECT_ERROR(ring.ReduceScatter(tensor, output), kInvalidArgument, "do not split evenly");
    EXPECT_ERROR(ring.AllGather(tensor, output), kInvalidArgument, "must hold");
    ExpectWorkingRing(ring, options.places[0]);

    if (options.rank == 1) output = ZerosFor(options, DType::kFloat32, {8});
    EXPECT_ERROR(ring.AllReduce(tensor, output), kInvalidArgument, "rank 1",
                 "output is float32 [8]");
    EXPECT_FALSE(ring.status().ok());
  });
}

TEST_P(Failures, ThreeRingsAreIndependent) {
  RunRanks([](CommunicatorOptions options) {
    std::vector<Communicator> rings;
    std::set<std::array<std::byte, 128>> ids;
    for (options.ring = 0; options.ring < 3; ++options.ring) {
      rings.push_back(Must(Communicator::Create(options)));
      if (rings.back().nccl_id().ok()) ids.insert(rings.back().nccl_id()->bytes);
    }
    EXPECT_EQ(ids.size(), rings[0].backend() == Communicator::Backend::kNccl ? 3 : 0);
    rings[1].Abort("only this one");
    ExpectWorkingRing(rings[2], options.places[0]);
    ExpectWorkingRing(rings[0], options.places[0]);
  });
}

INSTANTIATE_TEST_SUITE_P(Cpu, Failures,
                         ::testing::Values(RingSetup{"cc", RingSetup::kEndpoints},
                                           RingSetup{"cccc"},
                                           RingSetup{"ccc", RingSetup::kEndpoints, "aab"}),
                         ::testing::PrintToStringParamName());

INSTANTIATE_TEST_SUITE_P(Gpu, Failures,
                         ::testing::Values(RingSetup{"gg"},
                                           RingSetup{"gggg", RingSetup::kEndpoints},
                                           RingSetup{"cgg"}),
                         ::testing::PrintToStringParamName());

class NcclQueue : public RingTest {};

TEST_P(NcclQueue, TakesMoreCallsThanItHoldsAtOnce) {
  RunRanks([](const CommunicatorOptions& options) {
    Communicator ring = Must(Communicator::Create(options));
    const LoDTensor tensor = Must(Filled({32}, 1 + ring.rank()).CopyTo(options.places[0]));
    for (int call = 0; call < 1200; ++call) ASSERT_OK(ring.Broadcast(tensor, 1));
    ASSERT_OK(ring.Synchronize());
    EXPECT_TRUE(Same(tensor, Filled({32}, 2)));
  });
}

INSTANTIATE_TEST_SUITE_P(Gpu, NcclQueue, ::testing::Values(RingSetup{"gg"}),
                         ::testing::PrintToStringParamName());

class NcclStartUp : public RingTest {};

TEST_P(NcclStartUp, ASharedGpuIsReportedUnlessAskedFor) {
  RunRanks([](CommunicatorOptions options) {
    options.share_gpu = false;
    EXPECT_ERROR(Communicator::Create(options), kInvalidArgument, "rank 0 and rank 1 both use GPU");
  });
}

TEST_P(NcclStartUp, AFailureNamesTheInterfaceSetting) {
  RunRanks([](CommunicatorOptions options) {
    options.timeout = absl::Seconds(20);
    if (options.rank == 1) setenv("NCCL_SOCKET_IFNAME", "=no-such-interface", 1);
    EXPECT_ERROR(Communicator::Create(options), kUnavailable, "rank 1", "NCCL_SOCKET_IFNAME");
  });
}

INSTANTIATE_TEST_SUITE_P(Gpu, NcclStartUp, ::testing::Values(RingSetup{"gg"}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace sluice::test
