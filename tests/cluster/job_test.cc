#include "sluice/job.h"

#include <csignal>
#include <set>

#include "core/endpoint.h"
#include "tests/support/process.h"

namespace sluice {
namespace {

using test::Must;

absl::StatusOr<Job> JobFrom(test::Environment environment, JobOptions options = {}) {
  options.environment = std::move(environment);
  return FindJob(options);
}

std::string PlaceOf(const absl::StatusOr<Job>& job) {
  if (!job.ok()) return job.status().ToString();
  return Cat(job->rank, " of ", job->world, ", local ", job->local_rank, ", job ", job->id);
}

TEST(Job, IsOneProcessByDefault) { EXPECT_EQ(PlaceOf(JobFrom({})), "0 of 1, local 0, job "); }

TEST(Job, ReadsSluice) {
  const auto job = JobFrom({{"SLUICE_RANK", "1"},
                            {"SLUICE_LOCAL_RANK", "1"},
                            {"SLUICE_SERVERS", "ps-0.ps:6170, [::1]:6171"},
                            {"SLUICE_ENDPOINTS", "a:1,b:2"},
                            {"SLUICE_JOB_ID", "j"},
                            {"SLUICE_RESTART", "2"}});
  ASSERT_EQ(PlaceOf(job), "1 of 2, local 1, job j");
  EXPECT_THAT(job->servers, testing::ElementsAre("ps-0.ps:6170", "[::1]:6171"));
  EXPECT_EQ(job->endpoint, "b:2");
  EXPECT_EQ(job->coordinator, "a:1");
  EXPECT_EQ(job->restart, 2);
}

TEST(Job, ReadsPaddle) {
  EXPECT_EQ(PlaceOf(JobFrom({{"PADDLE_TRAINER_ID", "2"},
                             {"PADDLE_TRAINERS_NUM", "4"},
                             {"FLAGS_selected_gpus", "3"}})),
            "2 of 4, local 3, job ");
  EXPECT_EQ(PlaceOf(JobFrom(
                {{"PADDLE_TRAINER_ENDPOINTS", "a:1,b:1,c:1"}, {"PADDLE_CURRENT_ENDPOINT", "c:1"}})),
            "2 of 3, local 0, job ");
}

TEST(Job, ReadsTorchrunInsideSlurm) {
  const auto job = JobFrom({{"RANK", "5"},
                            {"WORLD_SIZE", "8"},
                            {"LOCAL_RANK", "1"},
                            {"MASTER_ADDR", "fd00::1"},
                            {"MASTER_PORT", "29500"},
                            {"TORCHELASTIC_RUN_ID", "t"},
                            {"SLURM_PROCID", "1"},
                            {"SLURM_STEP_NUM_TASKS", "2"}});
  ASSERT_EQ(PlaceOf(job), "5 of 8, local 1, job t");
  EXPECT_EQ(job->coordinator, "[fd00::1]:63500");
}

TEST(Job, CoordinatorsKeepClearOfEachOtherAndOfNearbyMasterPorts) {
  for (const int first : {1, 29500, 60900, 65336}) {
    std::set<int> ports;
    for (int master = first; master < first + 200; ++master) {
      const Job job = Must(JobFrom({{"MASTER_ADDR", "a"}, {"MASTER_PORT", Cat(master)}}));
      ports.insert({master, Must(ParseHostPort(job.coordinator)).port});
    }
    EXPECT_EQ(ports.size(), 400) << "from MASTER_PORT " << first;
  }
}

TEST(Job, TorchrunOnOneHostMeetsOnLoopbackAndCountsRestartsForAll) {
  test::Environment torchrun = {{"RANK", "1"},
                                {"WORLD_SIZE", "2"},
                                {"LOCAL_WORLD_SIZE", "2"},
                                {"MASTER_ADDR", "alpha"},
                                {"MASTER_PORT", "29500"},
                                {"TORCHELASTIC_RESTART_COUNT", "3"}};
  const Job one_host = Must(JobFrom(torchrun));
  EXPECT_EQ(one_host.coordinator, "127.0.0.1:63500");
  EXPECT_FALSE(one_host.restart_is_per_host);
  torchrun["WORLD_SIZE"] = "4";
  const Job two_hosts = Must(JobFrom(torchrun));
  EXPECT_EQ(two_hosts.coordinator, "alpha:63500");
  EXPECT_EQ(two_hosts.restart, 3);
  EXPECT_TRUE(two_hosts.restart_is_per_host);
  torchrun["SLUICE_RESTART"] = "1";
  EXPECT_FALSE(Must(JobFrom(torchrun)).restart_is_per_host);
}

TEST(Job, EachStepOfASlurmJobHasItsOwnId) {
  test::Environment slurm = {{"SLURM_PROCID", "0"}, {"SLURM_JOB_ID", "9"}, {"SLURM_STEP_ID", "2"}};
  EXPECT_EQ(Must(JobFrom(slurm)).id, "9.2");
  slurm["SLUICE_JOB_ID"] = "mine";
  EXPECT_EQ(Must(JobFrom(slurm)).id, "mine");
}

TEST(Job, ReadsSchedulers) {
  test::Environment slurm = {{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}, {"SLURM_JOB_ID", "9"}};
  EXPECT_EQ(PlaceOf(JobFrom(slurm)), "0 of 1, local 0, job 9");
  slurm.insert({{"SLURM_STEP_NUM_TASKS", "4"}, {"SLURM_LOCALID", "1"}});
  slurm["SLURM_PROCID"] = "3";
  EXPECT_EQ(PlaceOf(JobFrom(slurm)), "3 of 4, local 1, job 9");
  slurm.insert({{"OMPI_COMM_WORLD_RANK", "6"}, {"OMPI_COMM_WORLD_SIZE", "8"}});
  EXPECT_EQ(PlaceOf(JobFrom(slurm)), "6 of 8, local 0, job ");
  EXPECT_EQ(PlaceOf(JobFrom({{"JOB_COMPLETION_INDEX", "1"}, {"SLUICE_WORLD", "2"}})),
            "1 of 2, local 0, job ");
}

TEST(Job, OptionsWin) {
  EXPECT_EQ(PlaceOf(JobFrom({{"SLUICE_RANK", "0"}, {"RANK", "x"}, {"WORLD_SIZE", "3"}},
                            {.rank = 2, .id = "mine"})),
            "2 of 3, local 0, job mine");
}

TEST(Job, RefusesConflictsByName) {
  const auto refuses = [](test::Environment environment, const std::vector<std::string>& words) {
    return test::IsError(JobFrom(std::move(environment)).status(),
                         absl::StatusCode::kInvalidArgument, words);
  };
  EXPECT_TRUE(refuses({{"SLUICE_RANK", "0"}, {"RANK", "1"}}, {"SLUICE_RANK=0", " RANK=1"}));
  EXPECT_TRUE(refuses({{"RANK", "2"}, {"SLUICE_WORLD", "2"}}, {"RANK=2", "SLUICE_WORLD=2"}));
  EXPECT_TRUE(refuses({{"RANK", "-1"}}, {"RANK", "-1"}));
  EXPECT_TRUE(refuses({{"WORLD_SIZE", "2"}}, {"WORLD_SIZE=2", "--rank"}));
  EXPECT_TRUE(refuses({{"JOB_COMPLETION_INDEX", "1"}}, {"JOB_COMPLETION_INDEX", "--world"}));
  EXPECT_TRUE(refuses({{"SLUICE_SERVERS", "a:1,a:1"}}, {"SLUICE_SERVERS", "twice"}));
  EXPECT_TRUE(refuses({{"SLUICE_SERVERS", "::1:6170"}}, {"SLUICE_SERVERS", "[::1]"}));
  EXPECT_TRUE(refuses({{"WORLD_SIZE", "3"}, {"SLUICE_ENDPOINTS", "a:1,b:1"}},
                      {"WORLD_SIZE=3", "SLUICE_ENDPOINTS"}));
  EXPECT_TRUE(refuses({{"RANK", "0"}, {"SLUICE_ENDPOINTS", "a:1,b:1"}, {"SLUICE_ENDPOINT", "b:1"}},
                      {"RANK=0", "SLUICE_ENDPOINT=b:1"}));
}

TEST(HostPort, ParsesNamesAndAddresses) {
  for (const char* text : {"ps-0.example:6170", "10.0.0.1:0", "[fe80::1%eth0]:65535"}) {
    EXPECT_EQ(Must(ParseHostPort(text)).ToString(), text);
  }
  for (const char* text : {"", "host", "host:", ":1", "[::1]", "a:65536", "a:1x", "http://a:1"}) {
    EXPECT_ERROR(ParseHostPort(text), kInvalidArgument, text);
  }
}

TEST(TestProcess, CapturesOutputAndStatus) {
  const test::Finished done =
      test::RunProcess({"sh", "-c", "echo $WORD; echo bad >&2; exit 3"}, {{"WORD", "good"}});
  EXPECT_EQ(done.status, 3);
  EXPECT_EQ(done.out, "good\n");
  EXPECT_EQ(done.err, "bad\n");
}

TEST(TestProcess, WaitsForALineAndSignals) {
  test::Process process({"sh", "-c", "echo now ready; exec sleep 100"});
  EXPECT_EQ(Must(process.WaitForLine("ready")), "now ready");
  EXPECT_ERROR(process.Wait(absl::ZeroDuration()), kDeadlineExceeded, "now ready");
  process.Signal(SIGTERM);
  EXPECT_EQ(Must(process.Wait()), 128 + SIGTERM);
  EXPECT_ERROR(process.WaitForLine("never"), kAborted, "never");
}

}  // namespace
}  // namespace sluice
