#include "core/trace.h"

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

TEST(Trace, NamesStayTextAndTimesKeepTheirNanoseconds) {
  const absl::Time begin = absl::FromUnixNanos(1700000000123456007);
  const std::string json =
      ToChromeJson({{"p\xff", {{"a\"\\\n\xc3\xa9", "t", begin, begin + absl::Nanoseconds(1500)}}}});
  EXPECT_THAT(json, HasSubstr("\"a\\u0022\\u005c\\u000a\xc3\xa9\""));
  EXPECT_THAT(json, HasSubstr("\"p\\u00ff\""));
  EXPECT_THAT(json, HasSubstr("\"ts\":1700000000123456.007,\"dur\":1.500"));
}

}  // namespace
}  // namespace sluice
