// Synchronous steps that a server works out while their gradients arrive.
#include <cmath>
#include <random>

#include "client/training/step.h"
#include "params/gradient.h"
#include "tests/transport/memory_cluster.h"

namespace sluice::test {
namespace {

// 1 MiB and a little, so that the last span and the last chunk are short.
constexpr int64_t kStreamedFloats = (1 << 18) + 100;
constexpr size_t kStreamedChunk = 16 * kKiB;

LoDTensor RandomFloats(Dims dims, int seed) {
  LoDTensor tensor = Filled(std::move(dims), 0);
  std::mt19937 random(seed);
  for (float& element : tensor.span<float>())
    element = static_cast<float>(random() % 2001) / 997 - 1;
  return tensor;
}

LoDTensor EndingInNan(int64_t floats) {
  LoDTensor tensor = Filled({floats}, 1);
  tensor.span<float>().back() = NAN;
  return tensor;
}

// For a tensor that a call may be writing to.
ABSL_ATTRIBUTE_NO_SANITIZE_THREAD float PeekAtFirst(const LoDTensor& tensor) {
  return *reinterpret_cast<const volatile float*>(tensor.buffer().data());
}

// Two trainers, and "w", which starts at 0. Each step with gradients of 1 takes 1 off it.
class Streaming : public MemoryCluster {
 protected:
  struct Trainer {
    Pending Step(const LoDTensor& gradient, StepOptions options = {}) const {
      options.in_place = true;
      return client->PushPull({{"w", gradient}}, scope, options);
    }
    ::testing::AssertionResult Holds(float value) const {
      return Same(weights, Filled({kStreamedFloats}, value));
    }

    MemoryRoute* route = nullptr;
    Client* client = nullptr;
    LoDTensor weights = Filled({kStreamedFloats}, 0);
    Scope scope;
  };

  void StartJob(ServerOptions options = {}) {
    options.trainers = 2;
    server_ = &StartServer(options);
    for (int rank = 0; rank < 2; ++rank) {
      Trainer& trainer = trainers_[rank];
      trainer.route = &RouteTo(*server_);
      trainer.client = &Connect(
          {trainer.route},
          {.rank = rank, .connections = 1, .chunk_bytes = kStreamedChunk, .shared_memory = false});
      ASSERT_OK(trainer.client->Declare("w", Filled({kStreamedFloats}, 0), Sgd{.lr = 1}));
      trainer.scope.Set("w", trainer.weights);
    }
    reader_ = &Connect({&RouteTo(*server_)}, {.shared_memory = false});
    FinishStep(first_.Step(ones_), second_.Step(ones_), -1);
  }

  // Returns once both have new weights in their first elements, and the second's upload is stalled.
  std::pair<Pending, Pending> StepHalfway(const LoDTensor& seconds_gradient,
                                          const StepOptions& options = {}) {
    const Pending first = first_.Step(ones_, options);
    Settle();
    second_.route->StallUploadAfter(40);
    const Pending second = second_.Step(seconds_gradient, options);
    EXPECT_TRUE(SpinUntil(
        [&] { return PeekAtFirst(first_.weights) == -2 && PeekAtFirst(second_.weights) == -2; }));
    EXPECT_FALSE(HasFinished(first) || HasFinished(second));
    return {first, second};
  }

  // Leaves the first trainer waiting with weights that no step has given.
  Pending RefuseTheSecondHalfway(const StepOptions& options = {}) {
    const auto [first, second] = StepHalfway(EndingInNan(kStreamedFloats), options);
    second_.route->StallChunks(false);
    EXPECT_ERROR(second.Wait(), kInvalidArgument, "NaN");
    EXPECT_TRUE(second_.Holds(-1));
    EXPECT_TRUE(ServerHolds(-1));
    return first;
  }

  void FinishStep(const Pending& first, const Pending& second, float value) {
    ASSERT_OK(first.Wait());
    ASSERT_OK(second.Wait());
    EXPECT_TRUE(first_.Holds(value));
    EXPECT_TRUE(second_.Holds(value));
    EXPECT_TRUE(ServerHolds(value));
  }

  ::testing::AssertionResult ServerHolds(float value) {
    return Same(Must(Read(*reader_, "w")), Filled({kStreamedFloats}, value));
  }
  uint64_t streamed_steps() { return server_->engine().telemetry().streamed_steps(); }

  const LoDTensor ones_ = Filled({kStreamedFloats}, 1);
  std::array<Trainer, 2> trainers_;
  Trainer& first_ = trainers_[0];
  Trainer& second_ = trainers_[1];
  MemoryServer* server_ = nullptr;
  Client* reader_ = nullptr;
};

TEST_F(Streaming, WeightsLeaveBeforeTheLastGradientHasComeAndReadersSeeNoneOfThem) {
  StartJob();
  const uint64_t before = streamed_steps();
  const auto [first, second] = StepHalfway(ones_);
  EXPECT_TRUE(ServerHolds(-1));
  second_.route->StallChunks(false);
  FinishStep(first, second, -2);
  EXPECT_EQ(streamed_steps(), before + 1);
}

TEST_F(Streaming, ANanInAnotherRanksLastBlockLeavesNoTraceInTheRepeatedStep) {
  StartJob();
  const Pending first = RefuseTheSecondHalfway();
  FinishStep(first, second_.Step(Filled({kStreamedFloats}, 5)), -4);
}

TEST_F(Streaming, AStepThatIsWithdrawnAfterSuchANanGivesTheCommittedWeightsBack) {
  StartJob();
  const Pending first = RefuseTheSecondHalfway();
  ASSERT_OK(Withdraw(internal::ClientState::Of(*second_.client), v1::Train::WHOLE_STEP));
  FinishStep(first, second_.client->Push({}), -1);
  FinishStep(first_.Step(ones_), second_.Step(ones_), -2);
}

TEST_F(Streaming, ATrainerThatFinishesAfterSuchANanLeavesTheOtherItsOwnStep) {
  StartJob();
  const Pending first = first_.Step(Filled({kStreamedFloats}, 3));
  EXPECT_ERROR(second_.Step(EndingInNan(kStreamedFloats)).Wait(), kInvalidArgument, "NaN");
  ASSERT_OK(second_.client->Finish());
  ASSERT_OK(first.Wait());
  EXPECT_TRUE(first_.Holds(-4));
}

TEST_F(Streaming, AStepThatTimesOutAfterSuchANanGivesTheCommittedWeightsBack) {
  StartJob({.step_timeout = absl::Seconds(5)});
  const Pending first = RefuseTheSecondHalfway();
  Advance(absl::Seconds(6));
  EXPECT_FALSE(first.Wait().ok());
  EXPECT_TRUE(first_.Holds(-1));
}

TEST_F(Streaming, ACallThatTimesOutAfterSuchANanGivesTheCommittedWeightsBack) {
  StartJob();
  const Pending first = RefuseTheSecondHalfway({.timeout = absl::Seconds(3)});
  Advance(absl::Seconds(4));
  EXPECT_ERROR(first.Wait(), kDeadlineExceeded, "trainer 1");
  EXPECT_TRUE(first_.Holds(-1));
}

TEST_F(Streaming, TheErrorOfAStepDoesNotWaitForAServerThatHasStopped) {
  StartJob();
  const Pending first = RefuseTheSecondHalfway();
  first_.route->StallChunks(true);
  server_->engine().Drain();
  Settle();
  KillServer(*server_);
  Advance(absl::Seconds(1));
  ASSERT_TRUE(HasFinished(first));
  EXPECT_ERROR(first.Wait(), kUnavailable, "stopping");
}

TEST_F(Streaming, ARateThatChangesHalfwayCountsForTheWholeStep) {
  StartJob();
  const auto [first, second] = StepHalfway(ones_);
  ASSERT_OK(reader_->SetLearningRate(8));
  second_.route->StallChunks(false);
  FinishStep(first, second, -9);
}

TEST_F(Streaming, AnEditHalfwayIsWhatTheStepStartsFrom) {
  StartJob();
  const auto [first, second] = StepHalfway(ones_);
  ASSERT_OK(reader_->SetParameter("w", Filled({kStreamedFloats}, 100)));
  second_.route->StallChunks(false);
  FinishStep(first, second, 99);
}

TEST_F(Streaming, ALinkThatBreaksHalfwayLosesAndRepeatsNothing) {
  StartJob();
  for (Trainer& cut : trainers_) {
    const auto [first, second] = StepHalfway(ones_);
    cut.route->Cut();
    second_.route->StallChunks(false);
    FinishStep(first, second, -2);
    const LoDTensor back = Filled({kStreamedFloats}, -1);
    FinishStep(first_.Step(back), second_.Step(back), -1);
  }
}

TEST_F(Streaming, APushThatIsCancelledHalfwayDoesNotCount) {
  StartJob();
  auto [first, second] = StepHalfway(ones_);
  second.Cancel();
  EXPECT_FALSE(second.Wait().ok());
  second_.route->StallChunks(false);
  Settle();
  EXPECT_FALSE(HasFinished(first));
  EXPECT_TRUE(ServerHolds(-1));
}

TEST_F(Streaming, GradientsThatWerePushedEarlierInTheStepCountToo) {
  StartJob();
  ASSERT_OK(first_.client->Push({{"w", Filled({kStreamedFloats}, 4)}}, {.end_step = false}).Wait());
  FinishStep(first_.Step(ones_), second_.Step(ones_), -4);
}

TEST_F(Streaming, ATrainerMayPullIntoTheTensorThatItPushes) {
  StartJob();
  std::ranges::fill(first_.weights.span<float>(), 3);
  const Pending second = second_.Step(ones_);
  FinishStep(first_.Step(first_.weights), second, -3);
}

TEST_F(Streaming, AServerWithNoRoomForAShadowStepsInPlace) {
  StartJob({.max_memory_bytes = 64 * kMiB});
  const auto ballast = static_cast<int64_t>(server_->engine().budget().free() - 6 * kMiB);
  ASSERT_OK(reader_->Put({{"ballast", Pattern(DType::kUInt8, {ballast})}}).Wait());
  const uint64_t before = streamed_steps();
  FinishStep(first_.Step(ones_), second_.Step(ones_), -2);
  EXPECT_EQ(streamed_steps(), before);
  ASSERT_OK(reader_->Delete("ballast"));
  FinishStep(first_.Step(ones_), second_.Step(ones_), -3);
  EXPECT_EQ(streamed_steps(), before + 1);
}

struct StreamedJob {
  const char* name;
  Optimizer optimizer;
  DType gradients = DType::kFloat32;
  size_t chunk_bytes = kStreamedChunk;
  int servers = 1;
};

void PrintTo(const StreamedJob& job, std::ostream* out) { *out << job.name; }

class StreamedBits : public MemoryCluster, public ::testing::WithParamInterface<StreamedJob> {
 protected:
  static constexpr int kTrainers = 3;
  static constexpr int kSteps = 3;

  // Returns what each trainer has pulled after the last step. Only PushPull streams.
  std::vector<Scope> Train(bool in_one_trip, uint64_t& streamed_steps) {
    const StreamedJob& job = GetParam();
    const std::map<std::string, Dims> shapes = {{"a", {701, 129}}, {"b", {7}}, {"c", {300, 333}}};
    std::vector<MemoryServer*> servers;
    servers.reserve(job.servers);
    for (int i = 0; i < job.servers; ++i) servers.push_back(&StartServer({.trainers = kTrainers}));
    std::vector<Client*> trainers;
    for (int rank = 0; rank < kTrainers; ++rank) {
      std::vector<MemoryRoute*> routes;
      routes.reserve(servers.size());
      for (MemoryServer* server : servers) routes.push_back(&RouteTo(*server));
      trainers.push_back(&Connect(routes, {.rank = rank,
                                           .connections = 2,
                                           .chunk_bytes = job.chunk_bytes,
                                           .split_bytes = 64 * kKiB,
                                           .shared_memory = rank == 0}));
      for (const auto& [name, dims] : shapes)
        EXPECT_OK(trainers.back()->Declare(name, RandomFloats(dims, 0), job.optimizer));
    }
    std::vector<Scope> pulled(kTrainers);
    for (int step = 0, seed = 0; step < kSteps; ++step) {
      std::vector<Pending> calls;
      for (int rank = 0; rank < kTrainers; ++rank) {
        std::vector<NamedVariable> gradients;
        gradients.reserve(shapes.size());
        for (const auto& [name, dims] : shapes)
          gradients.push_back(
              {name, Must(ConvertFloats(RandomFloats(dims, ++seed), job.gradients))});
        if (rank == 1) std::ranges::reverse(gradients);
        const StepOptions options = {.samples = 1 + 3 * rank + step};
        const Reads reads = {{"c", "b", "a"}};
        if (!in_one_trip) calls.push_back(trainers[rank]->Push(gradients, options));
        calls.push_back(in_one_trip
                            ? trainers[rank]->PushPull(gradients, reads, pulled[rank], options)
                            : trainers[rank]->Pull(reads, pulled[rank]));
      }
      for (const Pending& call : calls) EXPECT_OK(call.Wait());
    }
    streamed_steps = servers.back()->engine().telemetry().streamed_steps();
    return pulled;
  }
};

TEST_P(StreamedBits, AreThoseOfAStepThatWaitsForEverything) {
  uint64_t streamed = 0;
  const Scope expected = Train(/*in_one_trip=*/false, streamed)[0];
  EXPECT_EQ(streamed, 0);
  for (const Scope& pulled : Train(/*in_one_trip=*/true, streamed)) {
    for (const char* name : {"a", "b", "c"})
      EXPECT_TRUE(Same(Must(pulled.Find(name)), Must(expected.Find(name)))) << name;
  }
  const auto* adagrad = std::get_if<Adagrad>(&GetParam().optimizer);
  const bool cuts_elements = GetParam().chunk_bytes % 4 != 0;
  EXPECT_EQ(streamed > 0, !cuts_elements && (adagrad == nullptr || !adagrad->row_wise));
}

INSTANTIATE_TEST_SUITE_P(
    Jobs, StreamedBits,
    ::testing::Values(StreamedJob{"Sgd", Sgd{.weight_decay = 0.1}},
                      StreamedJob{"Nesterov", Sgd{.momentum = 0.9, .nesterov = true}},
                      StreamedJob{"Adagrad", Adagrad{}},
                      StreamedJob{"RowAdagrad", Adagrad{.row_wise = true}},
                      StreamedJob{"Adam", Adam{}}, StreamedJob{"AdamW", AdamW{}},
                      StreamedJob{"Ftrl", Ftrl{.l1 = 0.01}},
                      StreamedJob{"Float16", Adam{}, DType::kFloat16},
                      StreamedJob{"BFloat16", Adam{}, DType::kBFloat16},
                      StreamedJob{"UnevenChunks", Adam{}, DType::kFloat32, 10'004},
                      StreamedJob{"ChunksThatCutElements", Adam{}, DType::kFloat32, 10'001},
                      StreamedJob{"TwoServers", Adam{}, DType::kFloat32, kStreamedChunk, 2}));

}  // namespace
}  // namespace sluice::test
