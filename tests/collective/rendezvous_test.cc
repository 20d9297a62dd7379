#include "server/session/rendezvous.h"

#include <future>

#include "cluster/rendezvous_rules.h"
#include "collective/failure/failure_detector.h"
#include "tests/support/testing.h"

namespace sluice::test {
namespace {

using Reply = std::future<absl::StatusOr<v1::MeetResponse>>;

bool IsReady(const Reply& reply) {
  return reply.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

// A ticket is also its client's number, and rank 0's id.
v1::MeetRequest JoinRequest(uint64_t ticket, int rank, int world) {
  v1::MeetRequest request;
  request.set_ticket(ticket);
  v1::MeetRequest::Join& join = *request.mutable_join();
  join.set_job("job");
  join.set_rank(rank);
  join.set_world(world);
  join.set_places(1);
  join.mutable_invitation()->set_nccl_id(Cat(ticket));
  return request;
}

class RendezvousTest : public ::testing::Test {
 protected:
  Reply Send(const v1::MeetRequest& request, absl::Duration timeout = absl::Minutes(5)) {
    auto reply = std::make_shared<std::promise<absl::StatusOr<v1::MeetResponse>>>();
    Reply future = reply->get_future();
    rendezvous_.Meet(request, request.ticket(), After(timeout),
                     [reply](auto result) { reply->set_value(std::move(result)); });
    return future;
  }

  Reply Join(uint64_t ticket, int rank, int world) {
    return Send(JoinRequest(ticket, rank, world));
  }

  Reply Fetch(uint64_t ticket, absl::Duration timeout = absl::Minutes(5)) {
    v1::MeetRequest request;
    request.set_ticket(ticket);
    request.set_fetch("key");
    return Send(request, timeout);
  }

  absl::Status Post(uint64_t ticket, const std::string& key, const std::string& value) {
    v1::MeetRequest request;
    request.set_ticket(ticket);
    request.mutable_post()->set_key(key);
    request.mutable_post()->set_value(value);
    return Send(request).get().status();
  }

  // Ranks 0 and 1, with tickets `first` and `first` + 1.
  void FormPair(uint64_t first) {
    Reply waiting = Join(first, 0, 2);
    EXPECT_EQ(IdOf(Join(first + 1, 1, 2)), Cat(first));
    EXPECT_EQ(IdOf(std::move(waiting)), Cat(first));
  }

  static std::string IdOf(Reply reply) { return Must(reply.get()).invitation().nccl_id(); }

  Timer timer_;
  Rendezvous rendezvous_{timer_};
};

TEST_F(RendezvousTest, ARepeatedJoinIsHarmlessAlsoAfterRankZeroHasGone) {
  Reply lost = Join(2, 1, 2);
  Reply again = Join(2, 1, 2);
  EXPECT_ERROR(lost.get(), kAborted, "sent again");
  EXPECT_FALSE(IsReady(again));
  EXPECT_EQ(IdOf(Join(1, 0, 2)), "1");
  rendezvous_.ClientLost(1);
  EXPECT_EQ(IdOf(std::move(again)), "1");
  EXPECT_EQ(IdOf(Join(2, 1, 2)), "1");
}

TEST_F(RendezvousTest, EachAttemptHasItsOwnIdAndValues) {
  FormPair(1);
  ASSERT_OK(Post(1, "key", "old"));
  FormPair(3);
  Reply fetch = Fetch(4);
  EXPECT_FALSE(IsReady(fetch));
  ASSERT_OK(Post(3, "key", "new"));
  EXPECT_EQ(Must(fetch.get()).value(), "new");
  EXPECT_OK(Post(3, "key", "new"));
  EXPECT_ERROR(Post(3, "key", "other"), kAlreadyExists, "\"key\"");
  rendezvous_.ClientLost(2);
  EXPECT_ERROR(Fetch(2).get(), kFailedPrecondition, "attempt");
}

TEST_F(RendezvousTest, JobsRingsAndGenerationsDoNotMix) {
  std::vector<v1::MeetRequest> leaders = {JoinRequest(1, 0, 2), JoinRequest(2, 0, 2),
                                          JoinRequest(3, 0, 2), JoinRequest(4, 0, 2)};
  leaders[1].mutable_join()->set_job("other");
  leaders[2].mutable_join()->set_ring(1);
  leaders[3].mutable_join()->set_generation(1);
  for (const v1::MeetRequest& leader : leaders) EXPECT_FALSE(IsReady(Send(leader)));
  for (v1::MeetRequest request : leaders) {
    const uint64_t leader = request.ticket();
    request.set_ticket(leader + 10);
    request.mutable_join()->set_rank(1);
    request.mutable_join()->clear_invitation();
    EXPECT_EQ(IdOf(Send(request)), Cat(leader));
  }
}

TEST_F(RendezvousTest, RanksLearnAnOutsideAddressOnlyIfSomeMustLeaveLoopbackAndAllCan) {
  uint64_t ticket = 0;
  const auto outside = [&](const std::vector<std::string>& addresses) {
    Reply last;
    for (int rank = 0; rank < addresses.size(); ++rank) {
      v1::MeetRequest request = JoinRequest(++ticket, rank, static_cast<int>(addresses.size()));
      request.mutable_join()->set_address(addresses[rank]);
      last = Send(request);
    }
    const absl::StatusOr<v1::MeetResponse> reply = last.get();
    return reply.ok() ? reply->seat().outside_address() : reply.status().ToString();
  };
  EXPECT_EQ(outside({"127.0.0.1", "10.0.0.2", "10.0.0.3"}), "10.0.0.2");
  EXPECT_EQ(outside({"fd00::1", "::1"}), "fd00::1");
  EXPECT_EQ(outside({"127.0.0.1", "127.0.0.1"}), "");
  EXPECT_EQ(outside({"10.0.0.1", "10.0.0.2"}), "");
  EXPECT_EQ(outside({"", "127.0.0.1", "10.0.0.3"}), "");
  EXPECT_THAT(outside({std::string(65, 'a')}), ::testing::HasSubstr("the address of rank 0"));
}

TEST_F(RendezvousTest, ARankUsedTwiceFailsAllWhoWait) {
  Reply bystander = Join(1, 0, 3);
  Reply first = Join(2, 1, 3);
  EXPECT_ERROR(Join(3, 1, 3).get(), kInvalidArgument, "rank 1 is used twice");
  EXPECT_ERROR(first.get(), kInvalidArgument, "rank 1 is used twice");
  EXPECT_ERROR(bystander.get(), kInvalidArgument, "rank 1 is used twice");
  EXPECT_ERROR(Join(4, -1, 3).get(), kInvalidArgument, "rank -1");
  FormPair(5);
}

TEST_F(RendezvousTest, TheFirstDeadlineTellsAllWhoIsMissing) {
  Reply patient = Join(1, 0, 4);
  Reply gone = Join(3, 3, 4);
  rendezvous_.ClientLost(3);
  EXPECT_ERROR(Send(JoinRequest(2, 1, 4), absl::Milliseconds(1)).get(), kDeadlineExceeded,
               "rank 2, rank 3 did not arrive", "rank 3 came and left");
  EXPECT_ERROR(patient.get(), kDeadlineExceeded, "rank 2");
}

TEST_F(RendezvousTest, ALostRankZeroTakesItsIdWithIt) {
  Reply survivor = Join(2, 1, 3);
  Reply dead = Join(1, 0, 3);
  rendezvous_.ClientLost(1);
  Reply last = Join(3, 2, 3);
  EXPECT_FALSE(IsReady(last));
  EXPECT_EQ(IdOf(Join(4, 0, 3)), "4");
  EXPECT_EQ(IdOf(std::move(survivor)), "4");
}

TEST_F(RendezvousTest, AFetchEndsAtItsDeadlineAtALossAndAtShutdown) {
  FormPair(1);
  EXPECT_ERROR(Fetch(1, absl::Milliseconds(1)).get(), kDeadlineExceeded, "\"key\"");
  Reply fetch = Fetch(1);
  rendezvous_.ClientLost(2);
  EXPECT_ERROR(fetch.get(), kAborted, "rank 1 left");
  FormPair(3);
  fetch = Fetch(3);
  rendezvous_.Shutdown(Unavailable("bye"));
  EXPECT_ERROR(fetch.get(), kUnavailable, "bye");
  EXPECT_ERROR(Join(9, 0, 1).get(), kUnavailable, "bye");
}

TEST_F(RendezvousTest, MemoryIsBoundedAndComesBack) {
  const std::string large(4 * kMiB, 'x');
  FormPair(1);
  for (int i = 0; i < 63; ++i) ASSERT_OK(Post(1, Cat(i), large));
  EXPECT_ERROR(Post(1, "c", large), kResourceExhausted, "256 MiB");
  rendezvous_.ClientLost(1);
  rendezvous_.ClientLost(2);
  FormPair(3);
  EXPECT_OK(Post(3, "c", large));
}

TEST_F(RendezvousTest, GroupsAreANodesRanksOfOneKindAndGpusAreNotSharedUnasked) {
  const auto meet = [&](uint64_t ticket, const std::string& second_gpu) {
    std::vector<Reply> replies;
    for (const std::string& gpu : {std::string("x"), std::string(), second_gpu}) {
      v1::MeetRequest request = JoinRequest(ticket++, static_cast<int>(replies.size()), 3);
      if (!gpu.empty()) request.mutable_join()->add_gpus(gpu);
      replies.push_back(Send(request));
    }
    return replies.back().get();
  };
  EXPECT_ERROR(meet(1, "x"), kInvalidArgument, "rank 0 and rank 2 both use GPU \"x\"", "share_gpu");
  const RankAssignment assignment = Must(meet(4, "y")).seat();
  EXPECT_TRUE(assignment.any_gpu() && !assignment.all_nccl() && assignment.group_nccl());
  EXPECT_THAT((std::array{assignment.group(), assignment.groups(), assignment.group_rank(),
                          assignment.group_size()}),
              ::testing::ElementsAre(0, 2, 1, 2));
}

// Drives the failure detector with a clock of the test's own.
class FailureDetectorTest : public ::testing::Test {
 protected:
  void OnHeartbeat(int rank, const absl::Status& trouble = absl::OkStatus()) {
    collective::Heartbeat heartbeat;
    heartbeat.set_rank(rank);
    if (!trouble.ok()) *heartbeat.mutable_trouble() = collective::MakeFailure(trouble);
    detector_.OnHeartbeat(heartbeat, now_);
  }

  // Announces `calls`, numbered from `first`.
  void Announce(int rank, uint64_t first, const std::vector<std::string>& calls) {
    collective::Heartbeat heartbeat;
    heartbeat.set_rank(rank);
    heartbeat.set_started(first + calls.size() - 1);
    for (const std::string& call : calls) (*heartbeat.mutable_calls())[first++] = call;
    detector_.OnHeartbeat(heartbeat, now_);
  }

  // Returns the ring's status after `seconds`, in which only the ranks in `alive` send heartbeats.
  collective::RingStatus Pass(int seconds, const std::vector<int>& alive) {
    detector_.Evaluate(now_);
    now_ += std::chrono::seconds(seconds);
    for (const int rank : alive) OnHeartbeat(rank);
    return detector_.Evaluate(now_);
  }

  Clock::time_point now_;
  collective::FailureDetector detector_{4, collective::HeartbeatConfig(absl::Seconds(30)), now_};
};

TEST_F(FailureDetectorTest, DeathsThatFollowASymptomAreAllNamed) {
  OnHeartbeat(1, Unavailable("connection reset"));
  EXPECT_FALSE(detector_.Evaluate(now_).has_verdict());
  detector_.OnDisconnect(2);
  EXPECT_FALSE(detector_.Evaluate(now_).has_verdict());
  detector_.OnDisconnect(3);
  EXPECT_THAT(Pass(1, {0, 1}).verdict().lost_ranks(), ::testing::ElementsAre(2, 3));
}

TEST_F(FailureDetectorTest, AMissedDeadlineBlamesASilentRankBeforeItsHeartbeatTimeout) {
  EXPECT_FALSE(Pass(5, {0, 1, 3}).has_verdict());
  OnHeartbeat(1, DeadlineExceeded("late"));
  EXPECT_THAT(Pass(1, {0, 1, 3}).verdict().lost_ranks(), ::testing::ElementsAre(2));
}

TEST_F(FailureDetectorTest, ARankThatLagsIsComparedWithCallsAnnouncedLongBefore) {
  for (const int rank : {0, 1, 2}) {
    Announce(rank, 2, {"a", "b", "c"});
    Announce(rank, 5, {"d"});
  }
  Announce(3, 2, {"a"});
  EXPECT_EQ(detector_.Evaluate(now_).all_started(), 2);
  Announce(3, 3, {"x", "y"});
  Announce(3, 5, {"d"});
  const collective::RingStatus ring_status = detector_.Evaluate(now_);
  EXPECT_EQ(ring_status.all_started(), 2);
  EXPECT_EQ(ring_status.verdict().message(),
            "the ranks disagree about call 2: rank 0 makes b, but rank 3 makes x");
}

TEST_F(FailureDetectorTest, ItsOwnPauseBlamesNobody) {
  now_ += std::chrono::hours(1);
  detector_.ForgiveSilence(now_);
  EXPECT_FALSE(Pass(1, {0}).has_verdict());
}

}  // namespace
}  // namespace sluice::test
