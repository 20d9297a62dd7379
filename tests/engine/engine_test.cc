#include "server/engine.h"

#include <future>
#include <random>
#include <thread>

#include "server/checkpoint/export.h"
#include "server/store/part_builder.h"
#include "server/store/part_reader.h"
#include "tests/support/testing.h"
#include "transport/messages/declarations.h"
#include "transport/messages/values.h"

namespace sluice::test {
namespace {

// A session with the engine that sends some requests twice, as after a broken connection.
class FlakyCaller {
 public:
  FlakyCaller(Engine& engine, uint64_t client, int rank)
      : engine_(engine), caller_{.client = client, .epoch = 1, .rank = rank}, random_(client) {
    EXPECT_OK(engine_.clients().Connect(caller_, {}));
  }

  std::mt19937& random() { return random_; }

  Reply Ask(v1::Request request, const std::vector<NamedVariable>& values = {}) {
    request.set_call(++last_call_);
    std::future<Reply> reply = Send(request, values);
    if (random_() % 4 == 0) {
      v1::Hello hello;
      hello.add_unfinished(last_call_);
      ++caller_.epoch;
      EXPECT_TRUE(Must(engine_.clients().Connect(caller_, hello)).known());
      reply = Send(request, values);
    }
    Reply result = reply.get();
    engine_.clients().Forget(caller_, {&last_call_, 1});
    return result;
  }

  Reply Declare(const std::string& name, const LoDTensor& initial) {
    v1::Request request;
    request.mutable_declare()->set_name(name);
    *request.mutable_declare()->mutable_optimizer() = EncodeOptimizer(Sgd{.lr = 1});
    request.mutable_declare()->mutable_dims()->Add(initial.dims().begin(), initial.dims().end());
    return Ask(request, {{name, initial}});
  }

  Reply PushPull(const std::string& name, const Variable& gradient) {
    v1::Request request;
    request.set_ordered(true);
    v1::Train& train = *request.mutable_train();
    train.set_gradients(1);
    train.set_end_step(true);
    train.set_samples(1);
    train.add_pull(name);
    return Ask(request, {{name, gradient}});
  }

  Reply Get(const std::string& name) {
    v1::Request request;
    request.mutable_get()->add_names(name);
    return Ask(request);
  }

 private:
  std::future<Reply> Send(const v1::Request& request, const std::vector<NamedVariable>& values) {
    auto promise = std::make_shared<std::promise<Reply>>();
    std::future<Reply> future = promise->get_future();
    auto done = [promise](Reply reply) { promise->set_value(std::move(reply)); };
    if (engine_.Announce(caller_, request, done)) engine_.Deliver(caller_, request, values);
    return future;
  }

  Engine& engine_;
  Caller caller_;
  std::mt19937 random_;
  uint64_t last_call_ = 0;
};

std::vector<float> FirstValue(const Reply& reply) {
  EXPECT_OK(reply.status);
  return reply.values.empty() ? std::vector<float>()
                              : ToFloats(std::get<LoDTensor>(reply.values[0].value));
}

// What a store must do, for the scopes under one root.
class StoreModel {
 public:
  StoreModel(FlakyCaller& caller, std::string root) : caller_(caller), root_(std::move(root)) {}

  void Step(float value) {
    std::vector<std::string> scopes = {root_};
    for (size_t depth = caller_.random()() % 3; depth > 0; --depth) {
      scopes.push_back(Cat(scopes.back(), "/s", caller_.random()() % 2));
    }
    const std::string leaf = Cat("/v", caller_.random()() % 3);
    switch (caller_.random()() % 12) {
      case 0:
        return Remove(scopes.back() + leaf, false);
      case 1:
        return Remove(scopes.back(), true);
      case 2:
        return List(scopes.back());
      default:
        return caller_.random()() % 2 == 0 ? Put(scopes.back() + leaf, value) : Get(scopes, leaf);
    }
  }

 private:
  void Put(const std::string& name, float value) {
    v1::Request request;
    request.mutable_put();
    const Reply reply = caller_.Ask(request, {{name, Filled({1}, value)}});
    held_[name] = {value, held_[name].second + 1};
    EXPECT_THAT(reply.response.versions(), ::testing::ElementsAre(held_[name].second));
  }

  void Get(const std::vector<std::string>& scopes, const std::string& leaf) {
    const Reply reply = caller_.Get(scopes.back() + leaf);
    for (auto scope = scopes.rbegin(); scope != scopes.rend(); ++scope) {
      if (!held_.contains(*scope + leaf)) continue;
      EXPECT_THAT(FirstValue(reply), ::testing::ElementsAre(held_[*scope + leaf].first));
      return;
    }
    EXPECT_ERROR(reply.status, kNotFound, leaf);
  }

  void Remove(const std::string& name, bool scope) {
    v1::Request request;
    request.mutable_delete_()->set_name(name);
    request.mutable_delete_()->set_scope(scope);
    const size_t erased = std::erase_if(held_, [&](const auto& entry) {
      return scope ? entry.first.starts_with(name + '/') : entry.first == name;
    });
    EXPECT_EQ(caller_.Ask(request).status.ok(), scope || erased > 0);
  }

  void List(const std::string& scope) {
    v1::Request request;
    request.mutable_list()->set_scope(scope);
    const Reply reply = caller_.Ask(request);
    std::vector<std::string> listed;
    std::vector<std::string> expected;
    for (const auto& found : reply.response.placements()) listed.push_back(found.shape().name());
    for (const auto& [name, held] : held_) {
      if (name.starts_with(scope + '/')) expected.push_back(name);
    }
    EXPECT_EQ(listed, expected);
  }

  FlakyCaller& caller_;
  const std::string root_;
  std::map<std::string, std::pair<float, uint64_t>> held_;  // Value and version.
};

constexpr int kTrainers = 4;
constexpr int kSteps = 300;
constexpr int64_t kRows = 16;

// Small whole numbers, so that sums are exact in any order. Odd steps are sparse.
Variable GradientOf(int rank, int step, std::vector<float>& sum) {
  const auto value = static_cast<float>(4 * ((rank + step) % 5));
  if (step % 2 == 0) {
    for (float& total : sum) total += value;
    return Filled({kRows, 1}, value);
  }
  const int64_t row = (rank * 5 + step) % kRows;
  sum[row] += 2 * value;
  return Must(SelectedRows::Create({row, row}, kRows, Filled({2, 1}, value)));
}

class RandomOperations : public ::testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(Modes, RandomOperations,
                         ::testing::Values(Mode::kSync, Mode::kAsync, Mode::kSsp, Mode::kGeo));

TEST_P(RandomOperations, FromManyThreadsWithRetriesMatchATrivialModel) {
  const Mode mode = GetParam();
  const TempDir folder;
  Engine engine({.trainers = kTrainers,
                 .mode = mode,
                 .staleness = 2,
                 .threads = 2,
                 .checkpoint_dir = folder.path(),
                 .checkpoint_every = 50});
  ASSERT_OK(engine.Open());
  const float scale = mode == Mode::kSync ? -1.0F / kTrainers : mode == Mode::kGeo ? 1 : -1;
  std::vector<std::vector<float>> after_step;
  std::vector<float> sum(kRows);
  for (int step = 0; step < kSteps; ++step) {
    for (int rank = 0; rank < kTrainers; ++rank) GradientOf(rank, step, sum);
    for (float& value : after_step.emplace_back(sum)) value *= scale;
  }
  auto train = [&](int rank) {
    FlakyCaller caller(engine, rank + 1, rank);
    StoreModel store(caller, Cat("root", rank));
    ASSERT_OK(caller.Declare("w", Filled({kRows, 1}, 0)).status);
    std::vector<float> unused(kRows);
    for (int step = 0; step < kSteps; ++step) {
      for (int i = 0; i < 4; ++i) store.Step(step * 4 + i);
      const std::vector<float> pulled =
          FirstValue(caller.PushPull("w", GradientOf(rank, step, unused)));
      EXPECT_TRUE(mode != Mode::kSync || pulled == after_step[step]) << step;
      EXPECT_TRUE(mode != Mode::kSsp || step + 1 <= engine.Status().step() + 2) << step;
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(kTrainers);
    for (int rank = 0; rank < kTrainers; ++rank) threads.emplace_back(train, rank);
  }
  EXPECT_EQ(FirstValue(FlakyCaller(engine, 99, -1).Get("w")), after_step.back());
  EXPECT_EQ(engine.Status().remembered_calls(), 0);
  ASSERT_OK(engine.Close());
  const CheckpointValues saved = Must(ReadCheckpointValues(folder.path()));
  EXPECT_EQ(saved.step, kSteps);
  EXPECT_EQ(ToFloats(std::get<LoDTensor>(saved.variables.back().value)), after_step.back());
}

TEST(SessionTable, OrderedCallsRunInOrderWhicheverArrivesFirst) {
  Engine engine({});
  const Caller caller = {.client = 1, .epoch = 1};
  ASSERT_OK(engine.clients().Connect(caller, {}));
  std::vector<uint64_t> finished;
  std::vector<v1::Request> requests(3);
  for (uint64_t call = 0; call < 3; ++call) {
    requests[call].set_call(call + 1);
    requests[call].set_ordered(true);
    requests[call].mutable_list();
    ASSERT_TRUE(engine.Announce(caller, requests[call],
                                [&, call](const Reply&) { finished.push_back(call); }));
  }
  for (const int call : {2, 1, 0}) {
    EXPECT_TRUE(finished.empty());
    engine.Deliver(caller, requests[call], std::vector<NamedVariable>());
  }
  EXPECT_THAT(finished, ::testing::ElementsAre(0, 1, 2));
}

TEST(Uploads, ALateSettleFromBeforeARestartFreesNothingNewer) {
  v1::Request put;
  put.mutable_put();
  v1::Request late;
  v1::Settle::Outcome& undone = *late.mutable_settle()->add_outcomes();
  undone.set_subject("w");
  {
    Engine killed({});
    FlakyCaller writer(killed, 1, -1);
    for (int i = 0; i < 3; ++i)
      undone.set_commit(writer.Ask(put, {{"w", Ramp({2})}}).response.commit());
  }
  Engine engine({});
  FlakyCaller writer(engine, 2, -1);
  v1::Request stage;
  stage.mutable_stage()->set_upload(7);
  stage.mutable_stage()->set_subject("w");
  ASSERT_OK(writer.Ask(stage, {{"w", Ramp({2})}}).status);
  v1::Placement& placement = *put.mutable_put()->add_staged();
  DescribeValue("w", Ramp({2}), *placement.mutable_shape());
  placement.set_parts(1);
  placement.set_upload(7);
  ASSERT_OK(writer.Ask(put).status);

  ASSERT_OK(writer.Ask(late).status);
  v1::Request fetch;
  v1::Fetch::Part& part = *fetch.mutable_fetch()->add_parts();
  part.set_name("w");
  part.set_upload(7);
  EXPECT_EQ(FirstValue(writer.Ask(fetch)), ToFloats(Ramp({2})));
}

TEST(Uploads, PartsOfADeadWriterAreFreedByTheNextCommitOnly) {
  ThreadPool pool(0);
  std::atomic<uint64_t> encodings = 0;
  const PartResources resources = {MemoryBudget(), pool, encodings};
  Uploads uploads(resources, /*instance=*/1);
  auto stage = [&](uint64_t upload) {
    StageCommand command = {.upload = upload, .subject = "w", .pieces = {{{"w", Ramp({2})}}}};
    Must(uploads.PrepareStage(command, /*client=*/upload, /*at_home=*/false,
                              Must(BuildParts(command, uploads, resources))))();
  };
  auto holds = [&](uint64_t upload) {
    return FetchPart({}, {"w", upload}, uploads, resources).ok();
  };
  for (const uint64_t upload : {1, 2, 3}) stage(upload);
  uploads.Orphan(1);
  SettleCommand settle;
  v1::Settle::Outcome& outcome = *settle.outcomes.Add();
  outcome.set_subject("w");
  outcome.set_upload(2);
  outcome.set_commit(7);
  bool changed_a_part = false;
  settle.elapsed = absl::Minutes(1);  // The dead writer may have committed after this one.
  uploads.PrepareSettle(settle, changed_a_part)();
  EXPECT_TRUE(holds(1));
  settle.elapsed = absl::ZeroDuration();
  uploads.PrepareSettle(settle, changed_a_part)();
  EXPECT_FALSE(holds(1));
  EXPECT_TRUE(holds(2));
  EXPECT_TRUE(holds(3));
}

}  // namespace
}  // namespace sluice::test
