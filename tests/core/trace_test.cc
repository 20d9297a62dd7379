#include "core/trace.h"

#include <string>

#include "tests/support/testing.h"

namespace sluice {
namespace {

using ::testing::HasSubstr;

TEST(Trace, KeepsOnlyTheLatestSpans) {
  TraceRecorder recorder(2);
  for (const char* name : {"a", "b", "c"}) const ScopedSpan span(&recorder, name);
  const std::vector<TraceSpan> spans = recorder.Take();
  ASSERT_EQ(spans.size(), 2);
  EXPECT_EQ(spans[0].name, "b");
  EXPECT_EQ(spans[1].name, "c");
  EXPECT_LE(spans[0].begin, spans[0].end);
  EXPECT_THAT(spans[0].track, HasSubstr("thread"));
  EXPECT_TRUE(recorder.Take().empty());
  EXPECT_EQ(recorder.TakeDropped(), 1);
}

TEST(Trace, OneOwnerHasTheRecorderUntilItsLeaseEnds) {
  TraceRecorder recorder;
  EXPECT_FALSE(recorder.leased());
  EXPECT_TRUE(recorder.Lease(1, absl::Hours(1)));
  EXPECT_FALSE(recorder.Lease(2, absl::Hours(1)));
  { const ScopedSpan span(recorder.IfLeased(), "left over"); }
  EXPECT_TRUE(recorder.Lease(1, absl::ZeroDuration()));
  EXPECT_FALSE(recorder.leased());
  EXPECT_TRUE(recorder.Lease(2, absl::Hours(1)));
  EXPECT_TRUE(recorder.Take().empty());
}

TEST(Trace, SpansThatOverlapWithoutNestingGetAnotherLine) {
  const auto span = [](const char* name, int begin, int end) {
    return TraceSpan{name, "t", absl::FromUnixMicros(begin), absl::FromUnixMicros(end)};
  };
  const std::string json = ToChromeJson(
      {{"p",
        {span("inner", 1, 2), span("outer", 1, 5), span("across", 4, 7), span("next", 5, 6)}}});
  for (const std::string name : {"inner", "outer", "next"}) {
    EXPECT_THAT(json, HasSubstr(name + R"(","pid":1,"tid":2)"));
  }
  EXPECT_THAT(json, HasSubstr(R"(across","pid":1,"tid":3)"));
  EXPECT_THAT(json, HasSubstr("t (2)"));
}

TEST(Trace, NamesStayTextAndTimesCountFromTheStart) {
  const absl::Time begin = absl::FromUnixNanos(1700000000123456007);
  const std::string json =
      ToChromeJson({{"p\xff", {{"a\"\\\n\xc3\xa9", "t", begin, begin + absl::Nanoseconds(1500)}}}});
  EXPECT_THAT(json, HasSubstr("\"a\\u0022\\u005c\\u000a\xc3\xa9\""));
  EXPECT_THAT(json, HasSubstr("\"p\\u00ff\""));
  EXPECT_THAT(json, HasSubstr("\"ts\":0.000,\"dur\":1.500"));
  EXPECT_THAT(json, HasSubstr("\"start\":\"2023-11-14T22:13:20.123456007+00:00\""));
}

TEST(Trace, SpansThatTouchStillDoWhenReadAsDoubles) {
  std::vector<TraceSpan> spans;
  absl::Time time = absl::FromUnixNanos(1700000000123456007);
  for (int64_t i = 0; i < 1000; ++i) {
    const absl::Time begin = time;
    time += absl::Nanoseconds(1001 + i * i * 173'917);
    spans.push_back({"span", "t", begin, time});
  }
  const std::string json = ToChromeJson({{"p", spans}});
  size_t at = 0;
  // Converts to nanoseconds in the way that Perfetto does.
  const auto next = [&](const std::string& key) {
    at = json.find(key, at) + key.size();
    return static_cast<int64_t>(std::stod(json.substr(at, 32)) * 1000.0);
  };
  const int64_t start = next("\"ts\":");
  int64_t end = start + next("\"dur\":");
  for (size_t i = 1; i < spans.size(); ++i) {
    ASSERT_EQ(next("\"ts\":"), end) << "span " << i;
    end += next("\"dur\":");
  }
  EXPECT_LT(absl::AbsDuration(time - spans[0].begin - absl::Nanoseconds(end - start)),
            absl::Nanoseconds(125));
}

}  // namespace
}  // namespace sluice
