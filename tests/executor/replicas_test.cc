#include <numeric>

#include "executor/collectives.h"
#include "tests/executor/helpers.h"

namespace sluice::test {
namespace {

// Notes the number of elements in each sum, and -1 for each gather.
class LoggingCollectives : public executor::HostCollectives {
 public:
  explicit LoggingCollectives(std::vector<int64_t>& calls) : calls_(calls) {}

  absl::Status Sum(const std::vector<LoDTensor>& tensors, const std::vector<Stream>& on) override {
    calls_.push_back(tensors.front().numel());
    return HostCollectives::Sum(tensors, on);
  }

  absl::Status Gather(std::vector<SelectedRows>& rows, const std::vector<Stream>& on) override {
    calls_.push_back(-1);
    return HostCollectives::Gather(rows, on);
  }

 private:
  std::vector<int64_t>& calls_;
};

class Replicas : public ::testing::Test {
 protected:
  void AddParameter(const std::string& name, int64_t size) {
    options_.scope.Set(name, Ramp({size}, 1));
    options_.parameters.push_back(name);
  }

  // On place p, the gradient is the parameter times p + 1.
  static Op Backward(const std::string& name, Gate* awaits = nullptr, Gate* opens = nullptr) {
    auto run = [=](OpContext& context) {
      if (awaits != nullptr) RETURN_IF_ERROR(awaits->Wait());
      const LoDTensor gradient = Must(std::get<LoDTensor>(context.input(0)).CopyTo(Place::Host()));
      for (float& value : gradient.span<float>()) value *= context.place_index() + 1;
      context.Set(0, gradient);
      if (opens != nullptr) opens->Open();
      return absl::OkStatus();
    };
    return {"backward", {name}, {GradientOf(name)}, run};
  }

  ParallelExecutor Logged() {
    return Must(
        executor::CreateWithCollectives(options_, std::make_unique<LoggingCollectives>(calls_)));
  }

  ExecutorOptions options_{.places = std::vector<Place>(2), .threads = 8};
  std::vector<int64_t> calls_;
};

TEST_F(Replicas, FourPlacesAreFourSeparateCopiesOfOneStartUp) {
  int startups = 0;
  const auto bump = [](OpContext& context) {
    for (const int input : {0, 1}) First(context.input(input)) += context.place_index();
    return absl::OkStatus();
  };
  options_.places.resize(4);
  options_.scope.Set("shared", Filled({1}, 20));
  options_.startup = {Compute("init", {}, {"w"}, [&](OpContext&) { return 10 * ++startups; })};
  options_.program = {{"bump", {"w", "shared"}, {"w", "shared"}, bump}};
  ParallelExecutor executor = Must(ParallelExecutor::Create(options_));
  EXPECT_THAT(RunAndFetch(executor, "w"), testing::ElementsAre(10, 11, 12, 13));
  EXPECT_THAT(RunAndFetch(executor, "shared"), testing::ElementsAre(20, 22, 24, 26));
  EXPECT_EQ(First(Must(executor.scope(3).Find("w"))), 16);
  EXPECT_EQ(First(Must(options_.scope.Find("shared"))), 20);
  EXPECT_EQ(startups, 1);
}

TEST_F(Replicas, RefusesWhatCannotRun) {
  const auto create = ParallelExecutor::Create;
  const std::vector<Place> host(1);
  EXPECT_ERROR(create({}), kInvalidArgument, "at least one place");
  EXPECT_ERROR(create({.places = {Place::Cuda(999)}}), kFailedPrecondition, "GPU 999");
  EXPECT_ERROR(create({.places = {Place::Host(), Place::Cuda()}}), kInvalidArgument, "all CPU");
  EXPECT_ERROR(create({.places = host, .parameters = {"w"}}), kNotFound, "parameter \"w\"");
  EXPECT_ERROR(create({.places = host, .loss = "los"}), kNotFound, "\"los\"");

  int runs = 0;
  ParallelExecutor executor =
      OnHost({Compute("count", {"x"}, {"y"}, [&](OpContext&) { return ++runs; })});
  const Feed feed{{{"x", Filled({1}, 0)}}};
  EXPECT_ERROR(executor.Run({feed}, {"z"}), kNotFound, "fetch \"z\"");
  EXPECT_ERROR(executor.Run({feed, feed}), kInvalidArgument, "2 feeds for 1 places");
  EXPECT_ERROR(executor.Run({Feed{{{"xx", Filled({1}, 0)}}}}), kInvalidArgument, "feed \"xx\"");
  EXPECT_THAT(RunAndFetch(executor, "y", {feed}), testing::ElementsAre(1));
  // The last run's feed is not used again.
  EXPECT_ERROR(executor.Run(), kNotFound, "\"x\"", "neither fed nor in the scope");
}

TEST_F(Replicas, AGradientWrittenTwiceIsSummedOnceAfterItsLastWrite) {
  AddParameter("w", 1);
  const std::string gradient = GradientOf("w");
  options_.program = {
      Backward("w"),
      Compute("again", {gradient}, {gradient}, [](OpContext& c) { return First(c.input(0)) + 10; }),
      Compute("read", {gradient}, {"seen"}, [](OpContext& c) { return First(c.input(0)); })};
  ParallelExecutor executor = Logged();
  EXPECT_THAT(RunAndFetch(executor, "seen"), testing::ElementsAre(23, 23));
  EXPECT_THAT(calls_, testing::ElementsAre(1));
}

TEST_F(Replicas, SmallGradientsShareABucket) {
  options_.bucket_bytes = 10 * sizeof(float);
  for (const int64_t size : {2, 3, 50, 4, 1}) {
    AddParameter(Cat("w", size), size);
    options_.program.push_back(Backward(Cat("w", size)));
  }
  const auto fetched = Must(Logged().Run({}, {"w2@GRAD", "w3@GRAD"}));
  EXPECT_THAT(calls_, testing::ElementsAre(5, 50, 5));
  for (const int place : {0, 1}) {
    EXPECT_TRUE(Same(fetched[0][place], Floats({3, 6}, {2})));
    EXPECT_TRUE(Same(fetched[1][place], Floats({3, 6, 9}, {3})));
  }
}

TEST_F(Replicas, CollectivesKeepTheirOrderWhenOpsFinishInAnother) {
  options_.places.resize(1);
  options_.bucket_bytes = 0;
  Gate third_done;
  Gate second_done;
  for (const int64_t size : {1, 2, 3}) AddParameter(Cat("w", size), size);
  options_.program = {Backward("w1", &second_done), Backward("w2", &third_done, &second_done),
                      Backward("w3", nullptr, &third_done)};
  ASSERT_OK(Logged().Run());
  EXPECT_THAT(calls_, testing::ElementsAre(1, 2, 3));
}

TEST_F(Replicas, SparseGradientsAreGatheredInPlaceOrder) {
  const auto sparse = [](OpContext& context) {
    const int place = context.place_index();
    context.Set(0, Must(SelectedRows::Create({5, 6 + place}, 9, Ramp({2, 1}, 10 * place))));
    return absl::OkStatus();
  };
  AddParameter("w", 9);
  options_.tables = {"t"};
  options_.program = {{"a", {}, {"w@GRAD"}, sparse}, {"b", {}, {"t@GRAD"}, sparse}};
  const auto expected = Must(SelectedRows::Create({5, 6, 5, 7}, 9, Floats({0, 1, 10, 11}, {4, 1})));
  for (const std::vector<Variable>& places : Must(Logged().Run({}, {"w@GRAD", "t@GRAD"}))) {
    for (const Variable& gradient : places) EXPECT_TRUE(Same(gradient, expected));
  }
  EXPECT_THAT(calls_, testing::ElementsAre(-1, -1));
}

TEST_F(Replicas, AGradientThatAJointOpReadsIsLeftToIt) {
  AddParameter("w", 1);
  options_.program = {Backward("w"), Action("send", [](OpContext&) { return absl::OkStatus(); })};
  options_.program.back().inputs = {"w@GRAD"};
  options_.program.back().joint = true;
  ParallelExecutor executor = Logged();
  EXPECT_THAT(RunAndFetch(executor, "w@GRAD"), testing::ElementsAre(1, 2));
}

// The loss is the mean of w * x, and its op has a second output.
TEST_F(Replicas, ABatchSplitThreeToOneEqualsTheWholeBatch) {
  const auto mean = [](OpContext& context) {
    const std::vector<float> x = ToFloats(std::get<LoDTensor>(context.input(0)));
    return std::accumulate(x.begin(), x.end(), 0.0F) / std::max<float>(x.size(), 1);
  };
  const auto chain = [](OpContext& c) { return First(c.input(0)) * First(c.input(1)); };
  const auto descend = [](OpContext& c) { return First(c.input(0)) - First(c.input(1)); };
  AddParameter("w", 1);
  options_.loss = "loss";
  options_.program = {Compute("forward", {"x"}, {"loss", "slope"}, mean),
                      Compute("backward", {"slope", "loss@GRAD"}, {"w@GRAD"}, chain),
                      Compute("update", {"w", "w@GRAD"}, {"w"}, descend)};
  const auto train = [&](const std::vector<std::vector<float>>& parts) {
    ExecutorOptions options = options_;
    options.scope = options_.scope.Child(Cat("job", parts.size()));
    options.places.resize(parts.size());
    std::vector<Feed> feeds;
    feeds.reserve(parts.size());
    for (const std::vector<float>& x : parts) {
      feeds.push_back({{{"x", LoDTensor::FromVector(x)}}, static_cast<int64_t>(x.size())});
    }
    ParallelExecutor executor = Must(ParallelExecutor::Create(options));
    return RunAndFetch(executor, "w", feeds);
  };
  EXPECT_THAT(train({{1, 2, 3, 10}}), testing::ElementsAre(-3));
  EXPECT_THAT(train({{1, 2, 3}, {10}}), testing::ElementsAre(-3, -3));
  EXPECT_THAT(train({{1}, {}, {2, 3, 10}}), testing::ElementsAre(-3, -3, -3));
}

TEST(SplitBatch, CutsAtTopLevelSequences) {
  LoDTensor words = Ramp({6});
  ASSERT_OK(words.SetLoD({{0, 1, 3, 4}, {0, 2, 2, 5, 6}}));
  const std::vector<Feed> feeds = Must(SplitBatch({{"words", words}, {"y", Ramp({3, 2})}}, 2));
  LoDTensor rest = Ramp({4}, 2);
  ASSERT_OK(rest.SetLoD({{0, 2, 3}, {0, 0, 3, 4}}));
  EXPECT_EQ(feeds[0].samples, 1);
  EXPECT_EQ(feeds[1].samples, 2);
  EXPECT_TRUE(Same(feeds[1].variables[0].value, rest));
  EXPECT_TRUE(Same(feeds[1].variables[1].value, Ramp({2, 2}, 2)));
  EXPECT_ERROR(SplitBatch({{"words", words}, {"y", Ramp({4})}}, 2), kInvalidArgument,
               "\"y\" has 4 samples", "\"words\" has 3");
}

}  // namespace
}  // namespace sluice::test
