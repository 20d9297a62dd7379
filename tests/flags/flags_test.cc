#include "cmd/flags/command.h"
#include "cmd/flags/shared_flags.h"
#include "core/token.h"
#include "tests/support/process.h"

namespace sluice {
namespace {

using test::Must;
using testing::ElementsAre;
using testing::HasSubstr;

struct Probe final : Command {
  void Define(FlagSet& flags) override {
    flags.Add("NAME", &name, "A name").Required();
    flags.Add("REST", &rest, "More words");
    flags.Add("--count", &count, "A count").AtLeast(-5);
    flags.Add("--rate", &rate, "A rate");
    flags.Add("--json", &json, "Off unless asked for");
    flags.Add("--color", &color, "On unless refused");
    flags.Add("--sizes", &sizes, "A list");
    flags.Bytes("--memory", &memory, "A size");
    AddModeFlag(flags, &mode);
    AddClientFlags(flags, &client);
  }
  absl::Status Run(FlagSet& flags) override {
    count_given = flags.Given("--count");
    return name == "fail" ? NotFound("no luck") : absl::OkStatus();
  }

  std::string name;
  std::vector<std::string> rest;
  int count = 3;
  bool count_given = false;
  float rate = 1;
  bool json = false;
  bool color = true;
  std::vector<int64_t> sizes = {64, 32};
  uint64_t memory = 0;
  Mode mode = Mode::kSync;
  ClientOptions client;
};

class CommandLine : public testing::Test {
 protected:
  int Parse(std::vector<const char*> words) {
    words.insert(words.begin(), "tool");
    probe_ = std::make_shared<Probe>();
    testing::internal::CaptureStderr();
    const int status = RunProgram({"tool"}, static_cast<int>(words.size()), words.data(),
                                  {{"probe", "Probes", probe_}});
    errors_ = testing::internal::GetCapturedStderr();
    return status;
  }

  std::shared_ptr<Probe> probe_;
  std::string errors_;
};

TEST_F(CommandLine, KeepsDefaults) {
  ASSERT_EQ(Parse({"probe", "w"}), 0) << errors_;
  EXPECT_EQ(probe_->count, 3);
  EXPECT_FALSE(probe_->count_given);
  EXPECT_FALSE(probe_->json);
  EXPECT_TRUE(probe_->color);
  EXPECT_THAT(probe_->sizes, ElementsAre(64, 32));
}

TEST_F(CommandLine, SetsEveryKindOfValue) {
  ASSERT_EQ(Parse({"probe", "--servers", "[::1]:1,b:2", "probe",   "--servers=c:3", "--count",
                   "-4",    "--rate",    "1e-3",        "--json",  "--no-color",    "--sizes",
                   "8,4,2", "--memory",  "1.5GiB",      "--mode",  "geo",           "--timeout",
                   "2m",    "x,y",       "--",          "--count", "[a,b]"}),
            0)
      << errors_;
  EXPECT_EQ(probe_->name, "probe");
  EXPECT_THAT(probe_->rest, ElementsAre("x,y", "--count", "[a,b]"));
  EXPECT_THAT(probe_->client.servers, ElementsAre("[::1]:1", "b:2", "c:3"));
  EXPECT_EQ(probe_->count, -4);
  EXPECT_TRUE(probe_->count_given);
  EXPECT_EQ(probe_->rate, 1e-3F);
  EXPECT_TRUE(probe_->json);
  EXPECT_FALSE(probe_->color);
  EXPECT_THAT(probe_->sizes, ElementsAre(8, 4, 2));
  EXPECT_EQ(probe_->memory, 3ULL << 29);
  EXPECT_EQ(probe_->mode, Mode::kGeo);
  EXPECT_EQ(probe_->client.timeout, absl::Minutes(2));
}

TEST_F(CommandLine, ASwitchTakesAValueAndTheLastOneWins) {
  ASSERT_EQ(Parse({"probe", "w", "--color=false", "--count=1", "--count=2"}), 0) << errors_;
  EXPECT_FALSE(probe_->color);
  EXPECT_EQ(probe_->count, 2);
}

TEST_F(CommandLine, RefusesBadValuesByName) {
  for (const std::string bad :
       {"--cuont=1", "--count=-6", "--count=3000000000", "--count=1.5", "--rate=nan", "--sizes=1,x",
        "--memory=-1", "--memory=4GiBs", "--mode=fast", "--timeout=-1", "--token-file=/absent"}) {
    EXPECT_EQ(Parse({"probe", "w", bad.c_str()}), 2) << bad;
    EXPECT_THAT(errors_, HasSubstr(bad.substr(0, bad.find('='))));
  }
  EXPECT_EQ(Parse({"probe"}), 2);
  EXPECT_THAT(errors_, HasSubstr("NAME"));
  EXPECT_EQ(Parse({"porbe"}), 2);
  EXPECT_THAT(errors_, HasSubstr("porbe"));
}

TEST_F(CommandLine, AFailureGoesToStandardError) {
  EXPECT_EQ(Parse({"probe", "fail"}), 1);
  EXPECT_EQ(errors_, "tool: no luck\n");
}

TEST(FlagValues, DurationsAndSizes) {
  EXPECT_EQ(Must(ParseDurationFlag("60")), absl::Seconds(60));
  EXPECT_EQ(Must(ParseDurationFlag("1.5s")), absl::Milliseconds(1500));
  EXPECT_ERROR(ParseDurationFlag(""), kInvalidArgument, "duration");
  EXPECT_EQ(Must(ParseBytesFlag("4096")), 4096);
  EXPECT_EQ(Must(ParseBytesFlag("2 MB")), 2'000'000);
  EXPECT_EQ(Must(ParseBytesFlag("4g")), 4ULL << 30);
  EXPECT_ERROR(ParseBytesFlag("99999999TiB"), kInvalidArgument, "size");
}

TEST(FlagValues, ATokenFileIsTrimmedAndNeverEmpty) {
  const test::TempDir folder;
  test::WriteFile(folder / "token", "secret\r\n");
  EXPECT_EQ(Must(ReadTokenFile(folder / "token")), "secret");
  test::WriteFile(folder / "token", "\n");
  EXPECT_ERROR(ReadTokenFile(folder / "token"), kInvalidArgument, "empty");
}

}  // namespace
}  // namespace sluice
