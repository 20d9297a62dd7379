#include <nlohmann/json.hpp>

#include "absl/strings/str_split.h"
#include "tests/support/process.h"
#include "tests/support/sanitizer.h"
#include "trainer/data/click_log.h"
#include "trainer/learn/model_file.h"

// Runs the trainer as its users do.
namespace sluice::test {
namespace {

using Words = std::vector<std::string>;

Words operator+(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}

Words Launch(int servers, int trainers, const std::string& mode = "sync") {
  const Words launch = {Binary("sluice"), "launch",     "--servers",
                        Cat(servers),     "--trainers", Cat(trainers)};
  return launch + (servers > 0 ? Words{"--mode", mode} : Words{}) + Words{"--"};
}

Words LaunchFor(const std::string& strategy) { return Launch(strategy == "allreduce" ? 0 : 2, 2); }

class Jobs : public ::testing::Test {
 protected:
  // 101 rows, so that an epoch ends with uneven and empty batches.
  Jobs() { WriteFile(clicks_, data::GenerateClickLog(0, 101)); }

  // Returns the report.
  nlohmann::json Train(const Words& launch, const Words& flags) {
    const std::string report = folder_ / Cat("report", runs_++);
    const Finished run = RunProcess(launch + Words{Binary("trainer"), "--report", report} + flags);
    if (run.status != 0) throw std::runtime_error(run.out + run.err);
    return nlohmann::json::parse(ReadFile(report));
  }

  // Every weight after ten steps.
  std::vector<float> TenSteps(const Words& launch, const Words& flags) {
    const std::string path = folder_ / Cat("model", runs_);
    Train(launch,
          flags + Words{"--train", clicks_, "--steps", "10", "--optimizer", "sgd", "--save", path});
    const trainer::Model model = Must(trainer::LoadModel(path));
    std::vector<float> weights = ToFloats(model.table.value());
    for (const trainer::Parameter& parameter : model.dense) {
      for (const float value : parameter.value.span<float>()) weights.push_back(value);
    }
    return weights;
  }

  void ExpectLikeOneTrainer(const Words& launch, const Words& flags, double tolerance) {
    const std::vector<float> expected = TenSteps({}, {"--batch", "32"});
    const std::vector<float> actual = TenSteps(launch, flags + Words{"--batch", "16"});
    ASSERT_EQ(actual.size(), expected.size());
    double worst = 0;
    for (size_t i = 0; i < actual.size(); ++i) {
      worst = std::max<double>(worst, std::abs(actual[i] - expected[i]));
    }
    RecordProperty("largest_difference", Cat(worst));
    EXPECT_LE(worst, tolerance);
  }

  static bool HasAdult() { return std::filesystem::exists(DataFile("adult/adult.data")); }

  void ExpectGoodOnAdult(const Words& launch, const Words& flags, double accuracy, double auc) {
    if (!HasAdult()) GTEST_SKIP() << "no Adult data";
    if (kSanitized) GTEST_SKIP() << "too slow under a sanitizer; the small jobs run the same code";
    const nlohmann::json report =
        Train(launch, flags + Words{"--train", DataFile("adult/adult.data"), "--test",
                                    DataFile("adult/adult.test"), "--positive", ">50K"});
    RecordProperty("report", report.dump());
    EXPECT_EQ(report["train_rows"], 32561);
    EXPECT_EQ(report["test_rows"], 16281);
    EXPECT_GE(report["accuracy"].get<double>(), accuracy);
    EXPECT_GE(report["auc"].get<double>(), auc);
  }

  static void ExpectRefusal(const Words& flags, const std::string& reason) {
    const Finished run = RunProcess(Words{Binary("trainer")} + flags);
    EXPECT_NE(run.status, 0);
    EXPECT_THAT(run.err, testing::HasSubstr(reason));
  }

  const TempDir folder_;
  const std::string clicks_ = folder_ / "clicks.csv";
  int runs_ = 0;
};

class NamedJobs : public Jobs, public ::testing::WithParamInterface<std::string> {};
class Strategies : public NamedJobs {};
class Modes : public NamedJobs {};
class GpuStrategies : public NamedJobs {
 protected:
  void SetUp() override { SKIP_WITHOUT_GPU(); }
  static Words Flags() { return {"--strategy", GetParam(), "--device", "cuda", "--share-gpu"}; }
};

std::string NameOfParam(const testing::TestParamInfo<std::string>& info) { return info.param; }

INSTANTIATE_TEST_SUITE_P(, Strategies, testing::Values("ps", "allreduce", "hybrid"), NameOfParam);
INSTANTIATE_TEST_SUITE_P(, GpuStrategies, testing::Values("ps", "allreduce", "hybrid"),
                         NameOfParam);
INSTANTIATE_TEST_SUITE_P(, Modes, testing::Values("sync", "async", "ssp", "geo"), NameOfParam);

TEST_P(Strategies, LearnAdult) {
  ExpectGoodOnAdult(LaunchFor(GetParam()), {"--strategy", GetParam()}, 0.85, 0.905);
}

TEST_P(Strategies, TwoTrainersEqualOneWithTwiceTheBatch) {
  ExpectLikeOneTrainer(LaunchFor(GetParam()), {"--strategy", GetParam()}, 1e-5);
}

TEST_P(Strategies, SeveralDevicesEqualOne) {
  ExpectLikeOneTrainer(LaunchFor(GetParam()), {"--strategy", GetParam(), "--replicas", "3"}, 1e-5);
}

TEST_P(GpuStrategies, LearnAdult) {
  ExpectGoodOnAdult(LaunchFor(GetParam()), Flags(), 0.85, 0.905);
}

TEST_P(GpuStrategies, TwoTrainersEqualOneOnTheCpu) {
  ExpectLikeOneTrainer(LaunchFor(GetParam()), Flags(), 1e-5);
}

TEST_P(GpuStrategies, SeveralDevicesEqualOneOnTheCpu) {
  ExpectLikeOneTrainer(LaunchFor(GetParam()), Flags() + Words{"--replicas", "2"}, 1e-5);
}

TEST_P(Modes, LearnAdultWithFourTrainers) {
  ExpectGoodOnAdult(Launch(2, 4, GetParam()), {}, 0.8, 0.9);
}

TEST_F(Jobs, RanksWithDifferentBatchesAreRefused) {
  const std::string script =
      Cat("exec ", Binary("trainer"), " --train ", clicks_, " --batch 1$SLUICE_RANK");
  const Finished run = RunProcess(Launch(1, 2) + Words{"sh", "-c", script});
  EXPECT_NE(run.status, 0);
  EXPECT_THAT(run.err, ::testing::HasSubstr("trainers 0 and 1 differ"));
}

TEST_F(Jobs, TheWeightsDoNotDependOnServersOrThreads) {
  const Words flags = {"--train", clicks_, "--batch", "8"};
  const nlohmann::json digest = Train(Launch(1, 2), flags)["weights_digest"];
  EXPECT_EQ(Train(Launch(2, 2), flags)["weights_digest"], digest);
  EXPECT_EQ(
      Train(Launch(3, 2), flags + Words{"--threads", "4", "--readers", "3"})["weights_digest"],
      digest);
  EXPECT_NE(Train(Launch(1, 2), flags + Words{"--seed", "1"})["weights_digest"], digest);
}

TEST_F(Jobs, LearnsTheGeneratedLogAndSaysThatItIsGenerated) {
  const std::string graph = folder_ / "graph.dot";
  const std::string trace = folder_ / "trace.json";
  const Finished run =
      RunProcess({Binary("trainer"), "--steps", "2", "--graph", graph, "--trace", trace});
  EXPECT_THAT(run.out, testing::HasSubstr("the data is generated"));
  EXPECT_THAT(ReadFile(graph), testing::HasSubstr("update layer0.weight"));
  EXPECT_GT(nlohmann::json::parse(ReadFile(trace))["traceEvents"].size(), 40);
  EXPECT_GT(Train({}, {"--epochs", "1"})["auc"].get<double>(), 0.8);
}

TEST_F(Jobs, ASavedModelScoresAsItDidAfterTraining) {
  const std::string test = folder_ / "test.csv";
  const std::string model = folder_ / "model.safetensors";
  WriteFile(test, data::GenerateClickLog(1000, 40));
  const nlohmann::json trained =
      Train({}, {"--train", clicks_, "--test", test, "--save", model, "--seed", "5", "--hidden",
                 "7", "--predictions", folder_ / "before"});
  const nlohmann::json loaded = Train({}, {"--load", model, "--test", test});
  for (const char* key : {"accuracy", "auc", "logloss", "test_rows", "weights_digest"}) {
    EXPECT_EQ(loaded[key], trained[key]) << key;
  }

  std::string unlabelled;
  for (const std::string& line : Words(absl::StrSplit(ReadFile(test), '\n', absl::SkipEmpty()))) {
    unlabelled += line.substr(0, line.rfind(',')) + "\n";
  }
  WriteFile(test, unlabelled);
  const Words score = {"--load", model, "--test", test, "--predictions", folder_ / "after"};
  EXPECT_TRUE(Train({}, score)["auc"].is_null());
  const std::string predictions = ReadFile(folder_ / "after");
  EXPECT_EQ(predictions, ReadFile(folder_ / "before"));
  EXPECT_EQ(std::count(predictions.begin(), predictions.end(), '\n'), 40);
}

TEST_F(Jobs, RefusesWhatCannotWorkAndSaysWhy) {
  ExpectRefusal({"--strategy", "ps"}, "--servers");
  ExpectRefusal({"--test", clicks_}, "--train or --load");
  ExpectRefusal({"--checkpoint-every", "5"}, "give --checkpoint-dir");
  ExpectRefusal({"--servers", "127.0.0.1:0", "--checkpoint-dir", folder_ / "d"}, "each pserver");
  ExpectRefusal({"--checkpoint-dir", clicks_}, clicks_);
  ExpectRefusal({"--lr", "0"}, "--lr");
  ExpectRefusal({"--report", folder_ / "absent/r.json"}, "cannot write");
  ExpectRefusal({"--train", clicks_, "--save", clicks_}, "also an input");
  ExpectRefusal({"--train", clicks_, "--optimizer", "sgd", "--lr", "1e30"}, "lower --lr");
  if (GpuCount() == 0) ExpectRefusal({"--device", "cuda"}, "--device cuda");
}

}  // namespace
}  // namespace sluice::test
