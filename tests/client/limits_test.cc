// The limits that take too many calls, or too large a one, for test_limits.py.
#include "server/engine.h"
#include "tests/support/cluster.h"
#include "tests/support/sanitizer.h"

namespace sluice::test {
namespace {

// A session whose calls wait for a variable.
class PatientCaller {
 public:
  PatientCaller(Engine& engine, uint64_t client) : engine_(engine), caller_{client, 1} {
    EXPECT_OK(engine_.clients().Connect(caller_, {}));
  }
  ~PatientCaller() { engine_.clients().Disconnect(caller_, true); }

  // What the call was answered at once, or nothing if it waits.
  std::optional<absl::Status> Await(const std::string& name) {
    v1::Request request;
    request.set_call(++calls_);
    request.set_timeout_ms(3'600'000);
    request.mutable_get()->add_names(name);
    request.mutable_get()->set_min_version(1);
    answer_.reset();
    if (engine_.Announce(caller_, request,
                         [this](const Reply& reply) { answer_ = reply.status; })) {
      engine_.Deliver(caller_, request, std::vector<NamedVariable>());
    }
    return answer_;
  }

 private:
  Engine& engine_;
  const Caller caller_;
  uint64_t calls_ = 0;
  std::optional<absl::Status> answer_;
};

TEST(Limits, OneClientThatFillsTheWaitingRoomLeavesPlacesForOthers) {
  Engine engine({});
  PatientCaller other(engine, 1);
  {
    PatientCaller greedy(engine, 2);
    for (size_t i = 0; i < WaitQueue::kMaxWaiting; ++i) ASSERT_FALSE(greedy.Await("w"));
    EXPECT_ERROR(greedy.Await("w").value_or(absl::OkStatus()), kResourceExhausted,
                 "65536 calls in flight");
    for (size_t i = 0; i < WaitQueue::kReservedPerClient; ++i) ASSERT_FALSE(other.Await("w"));
    EXPECT_ERROR(other.Await("w").value_or(absl::OkStatus()), kResourceExhausted,
                 "requests are waiting");
  }
  EXPECT_EQ(engine.Status().waiting_requests(), WaitQueue::kReservedPerClient);
  EXPECT_FALSE(other.Await("w"));
}

TEST(Limits, ACallWhoseNamesAreTooLargeIsRefusedAndTheLinkStaysUp) {
  if (kSanitized) GTEST_SKIP() << "checks 256 MiB of names, which takes too long unoptimised";
  Cluster cluster(1);
  Client client = cluster.Connect();
  std::vector<NamedVariable> variables(33'000);
  for (size_t i = 0; i < variables.size(); ++i) variables[i].name = Cat(i, std::string(8180, 'n'));
  EXPECT_ERROR(client.Put(std::move(variables)).Wait(), kResourceExhausted, "limit is 256 MiB");
  EXPECT_OK(client.Put({{"w", Ramp({3})}}).Wait());
}

}  // namespace
}  // namespace sluice::test
