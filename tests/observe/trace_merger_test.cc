#include "client/trace_merger.h"

#include "tests/support/testing.h"

namespace sluice {
namespace {

constexpr int64_t kServerLead = 5'000'000;
constexpr int64_t kTrainerLead = -70'000'000;
constexpr int64_t kStart = 1'000'000'000;

absl::Time At(int64_t nanos) { return absl::FromUnixNanos(kStart + nanos); }

void AddSpan(v1::Spans& spans, const char* track, int64_t begin, int64_t duration) {
  v1::Spans::Span& span = *spans.add_spans();
  span.set_name("work");
  span.set_track(track);
  span.set_begin_ns(kStart + begin);
  span.set_duration_ns(duration);
}

// Trainer 3's answer to a prompt at time 0, which took `there` and `back` to travel.
v1::Spans& AddTrainer(v1::Response& response, int64_t there, int64_t back) {
  v1::Spans& spans = *response.add_spans();
  spans.set_process(7);
  spans.set_rank(3);
  spans.set_origin("b");
  spans.set_prompted_ns(kStart + kServerLead);
  spans.set_sent_ns(kStart + kTrainerLead + there);
  spans.set_received_ns(kStart + kServerLead + there + back);
  return spans;
}

v1::Response ServerAnswer(int64_t sent) {
  v1::Response response;
  v1::Spans& own = *response.add_spans();
  own.set_origin("a");
  own.set_sent_ns(kStart + sent);
  return response;
}

TEST(TraceMerger, CorrectsClocksByTheQuickestRoundTrip) {
  v1::Response response = ServerAnswer(kServerLead + 50);
  AddSpan(*response.mutable_spans(0), "updates", kServerLead + 1000, 10);
  AddTrainer(response, 9000, 100);
  AddSpan(AddTrainer(response, 40, 40), "server", kTrainerLead + 1000, 10);
  AddTrainer(response, 100, 9000).set_dropped(2);
  TraceMerger merger({"ps:1"});
  merger.Add(0, response, At(0), At(100));
  EXPECT_EQ(merger.dropped(), 2);
  const std::vector<ProcessTrace> processes = std::move(merger).Finish();
  ASSERT_EQ(processes.size(), 2);
  EXPECT_EQ(processes[0].process, "server ps:1 (a)");
  EXPECT_EQ(processes[1].process, "trainer 3 (b)");
  EXPECT_EQ(processes[0].spans.at(0).begin, At(1000));
  EXPECT_EQ(processes[1].spans.at(0).begin, At(1000));
}

TEST(TraceMerger, LeavesAClockThatAgreesWithinTheRoundTrip) {
  v1::Response response = ServerAnswer(90);
  AddSpan(*response.mutable_spans(0), "updates", 1000, 10);
  TraceMerger merger({"ps:1"});
  merger.Add(0, response, At(0), At(100));
  EXPECT_EQ(std::move(merger).Finish().at(0).spans.at(0).begin, At(1000));
}

TEST(TraceMerger, MarksTheTimeWithNoCallInFlight) {
  v1::Response response = ServerAnswer(kServerLead + 50);
  v1::Spans& trainer = AddTrainer(response, 40, 40);
  AddSpan(trainer, "calls", kTrainerLead + 20, 10);
  AddSpan(trainer, "calls", kTrainerLead, 100);
  AddSpan(trainer, "calls", kTrainerLead + 300, 100);
  TraceMerger merger({"ps:1"});
  merger.Add(0, response, At(0), At(100));
  const std::vector<TraceSpan> spans = std::move(merger).Finish().at(1).spans;
  ASSERT_EQ(spans.size(), 4);
  EXPECT_EQ(spans[3].name, "between calls");
  EXPECT_EQ(spans[3].begin, At(100));
  EXPECT_EQ(spans[3].end, At(300));
}

}  // namespace
}  // namespace sluice
