#include <future>
#include <thread>

#include "server/checkpoint/export.h"
#include "server/engine.h"
#include "tests/support/testing.h"
#include "transport/messages/declarations.h"

namespace sluice::test {
namespace {

// A trainer of an engine, with no session.
class DirectTrainer {
 public:
  explicit DirectTrainer(Engine& engine, int rank = 0) : engine_(engine), rank_(rank) {}

  Reply Ask(v1::Request request, std::vector<NamedVariable> values = {}) {
    const auto reply = std::make_shared<std::promise<Reply>>();
    engine_.Handle({.client = 1U + rank_, .rank = rank_, .server_count = 1}, std::move(request),
                   std::move(values), [this, reply](Reply result) {
                     replied_on_ = std::this_thread::get_id();
                     reply->set_value(std::move(result));
                   });
    return reply->get_future().get();
  }

  void Declare(const std::string& name, int64_t size) {
    v1::Request request;
    request.mutable_declare()->set_name(name);
    *request.mutable_declare()->mutable_optimizer() = EncodeOptimizer(Sgd{.lr = 1});
    request.mutable_declare()->add_dims(size);
    ASSERT_OK(Ask(request, {{name, Filled({size}, 0)}}).status);
  }

  void DeclareTable(const std::string& name, const TableOptions& options) {
    v1::Request request;
    *request.mutable_declare() = EncodeTable(name, options);
    ASSERT_OK(Ask(request).status);
  }

  // With no gradients, the values are the ids of lookups.
  absl::Status Train(std::vector<NamedVariable> values, bool gradients) {
    v1::Request request;
    request.mutable_train()->set_gradients(gradients ? values.size() : 0);
    request.mutable_train()->set_end_step(gradients);
    request.mutable_train()->set_samples(1);
    return Ask(request, std::move(values)).status;
  }

  DeclaredParameter& Find(const std::string& name) { return *Must(engine_.FindParameter(name)); }
  bool was_answered_here() const { return replied_on_ == std::this_thread::get_id(); }

 private:
  Engine& engine_;
  const int rank_;
  std::thread::id replied_on_;
};

std::vector<int64_t> FirstIds(int64_t count) {
  std::vector<int64_t> ids(count);
  for (int64_t i = 0; i < count; ++i) ids[i] = i;
  return ids;
}

SelectedRows OnesForRows(int64_t rows, int64_t width) {
  return Must(SelectedRows::Create(FirstIds(rows), 0, Filled({rows, width}, 1)));
}

// Several of each, since parameters are prepared in no order that a test could choose.
std::vector<NamedVariable> DeclareSmallParameters(DirectTrainer& trainer, const char* prefix) {
  std::vector<NamedVariable> gradients;
  for (int i = 0; i < 4; ++i) {
    trainer.Declare(Cat(prefix, "dense", i), 2);
    trainer.DeclareTable(Cat(prefix, "table", i), {.width = 2});
    gradients.push_back({Cat(prefix, "dense", i), Filled({2}, 1)});
    gradients.push_back({Cat(prefix, "table", i), OnesForRows(3, 2)});
  }
  return gradients;
}

// Has the server leave that run, and begin the next from its newest checkpoint.
v1::Request BeginRun(uint64_t after) {
  v1::Request request;
  request.mutable_resume()->set_phase(v1::Resume::BEGIN);
  request.mutable_resume()->set_run(after);
  return request;
}

class InEveryMode : public ::testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(Modes, InEveryMode,
                         ::testing::Values(Mode::kSync, Mode::kAsync, Mode::kSsp, Mode::kGeo));

TEST_P(InEveryMode, APushThatOneTableHasNoMemoryForChangesNoParameterAndCanBeSaved) {
  const TempDir folder;
  Engine engine({.trainers = 1,
                 .mode = GetParam(),
                 .max_memory_bytes = 4 * kMiB,
                 .checkpoint_dir = folder.path()});
  ASSERT_OK(engine.Open());
  DirectTrainer trainer(engine);
  std::vector<NamedVariable> small = DeclareSmallParameters(trainer, "a");
  trainer.DeclareTable("large", {.width = 256});
  for (NamedVariable& gradient : DeclareSmallParameters(trainer, "z")) small.push_back(gradient);
  std::vector<NamedVariable> all = small;
  all.insert(all.begin() + 8, {"large", OnesForRows(8192, 256)});

  EXPECT_ERROR(trainer.Train(all, true), kResourceExhausted, "large");
  for (const NamedVariable& gradient : all) {
    EXPECT_EQ(trainer.Find(gradient.name).version(), 1) << gradient.name;
    EXPECT_TRUE(trainer.Find(gradient.name).dense() != nullptr ||
                trainer.Find(gradient.name).parameter()->rows() == 0);
  }
  ASSERT_OK(engine.Close());
  const CheckpointValues saved = Must(ReadCheckpointValues(folder.path()));
  EXPECT_EQ(saved.step, 0);
  EXPECT_TRUE(Same(saved.variables.front().value, Filled({2}, 0)));
}

TEST(CommitPoint, AStepWaitsForATrainerToLetGoOfOldWeightsRatherThanPassTheLimit) {
  constexpr int64_t kFloats = 6 * kMiB;
  for (const bool lets_go : {true, false}) {
    Engine engine({.trainers = 1,
                   .step_timeout = lets_go ? absl::Minutes(1) : absl::Milliseconds(20),
                   .max_memory_bytes = 16 * kMiB});
    DirectTrainer trainer(engine);
    trainer.Declare("w", kFloats);
    std::optional<Variable> held = Must(trainer.Find("w").Read());
    auto push = std::async(std::launch::async, [&] {
      return trainer.Train({{"w", Filled({kFloats}, 1)}}, true);
    });
    if (lets_go) {
      held.reset();
      EXPECT_OK(push.get());
    } else {
      EXPECT_ERROR(push.get(), kResourceExhausted, "still receiving the weights", "--max-memory");
    }
    EXPECT_EQ(trainer.Find("w").version(), lets_go ? 2 : 1);
    EXPECT_EQ(engine.budget().overdrawn(), 0);
  }
}

TEST(CommitPoint, ALookupThatOneTableRefusesCreatesNoRowInTheOthers) {
  Engine engine({.trainers = 1});
  DirectTrainer trainer(engine);
  std::vector<NamedVariable> lookups;
  for (int i = 0; i < 9; ++i) {
    trainer.DeclareTable(Cat("t", i), {.width = 2, .max_bytes = i == 4 ? 16 * kKiB : 0});
    lookups.push_back({Cat("t", i), LoDTensor::FromVector(FirstIds(1000))});
  }
  EXPECT_ERROR(trainer.Train(lookups, false), kResourceExhausted, "t4", "full");
  for (const NamedVariable& lookup : lookups) {
    EXPECT_EQ(trainer.Find(lookup.name).parameter()->rows(), 0) << lookup.name;
  }
  lookups.erase(lookups.begin() + 4);
  ASSERT_OK(trainer.Train(lookups, false));
  EXPECT_EQ(trainer.Find("t8").parameter()->rows(), 1000);
}

TEST(Restorer, WaitsForACallThatIsQueuedForAWorker) {
  const TempDir folder;
  Engine engine({.trainers = 1, .threads = 1, .checkpoint_dir = folder.path()});
  ASSERT_OK(engine.Open());
  DirectTrainer trainer(engine);
  ASSERT_OK(trainer.Ask(BeginRun(0)).status);
  trainer.DeclareTable("emb", {.width = 256, .optimizer = Sgd{.lr = 1}, .init_scale = 0});
  ASSERT_OK(trainer.Train({{"emb", OnesForRows(1, 256)}}, true));

  std::promise<void> free_worker;
  engine.workers().Post({}, [&] { free_worker.get_future().wait(); });
  v1::Request lookup;
  lookup.mutable_train()->set_read_only(true);
  std::promise<Reply> read;
  engine.Handle({}, lookup, {{"emb", LoDTensor::FromVector(FirstIds(4096))}},
                [&](Reply reply) { read.set_value(std::move(reply)); });
  std::promise<absl::Status> begun;
  engine.Handle({.client = 1, .rank = 0, .server_count = 1, .blocking = true}, BeginRun(1), {},
                [&](const Reply& reply) { begun.set_value(reply.status); });
  std::future<absl::Status> restored = begun.get_future();
  EXPECT_EQ(restored.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  free_worker.set_value();
  EXPECT_OK(restored.get());
  const Reply reply = read.get_future().get();
  ASSERT_OK(reply.status);
  EXPECT_EQ(reply.response.step(), 1);
  EXPECT_EQ(ToFloats(std::get<LoDTensor>(reply.values[0].value))[0], -1);
  EXPECT_EQ(engine.Status().step(), 0);
}

// A push can still be with a worker when its client's goodbye arrives.
TEST(Membership, ACallThatOutlivesItsClientDoesNotBringTheTrainerBack) {
  Engine engine({.trainers = 2, .mode = Mode::kAsync});
  const Caller leaving = {.client = 1, .epoch = 1, .rank = 0};
  const Caller staying = {.client = 2, .epoch = 1, .rank = 1};
  ASSERT_OK(engine.clients().Connect(leaving, {}));
  ASSERT_OK(engine.clients().Connect(staying, {}));
  v1::Request finish;
  finish.mutable_finish();
  engine.Handle(staying, finish, {}, [](const Reply& reply) { EXPECT_OK(reply.status); });
  engine.clients().Disconnect(staying, /*for_good=*/true);
  engine.clients().Disconnect(leaving, /*for_good=*/true);
  ASSERT_TRUE(engine.WaitForJob(absl::ZeroDuration()));
  ASSERT_OK(DirectTrainer(engine).Train({}, true));
  EXPECT_EQ(engine.Status().trainers(0).state(), v1::ServerStatus::Trainer::LOST);
  EXPECT_TRUE(engine.WaitForJob(absl::ZeroDuration()));
}

// Each call locks its tables on several threads, in no fixed order.
TEST(CommitPoint, LargePushesAndLookupsOfManyTablesRunBesideEachOther) {
  constexpr int kTrainers = 3, kTables = 6, kSteps = 4;
  constexpr int64_t kIds = 3000;
  Engine engine({.trainers = kTrainers, .mode = Mode::kAsync, .threads = 4});
  std::vector<NamedVariable> gradients, lookups;
  for (int i = 0; i < kTables; ++i) {
    DirectTrainer(engine).DeclareTable(
        Cat("t", i),
        {.width = 8, .optimizer = Sgd{.lr = 1}, .init_scale = 0, .evict_after_idle_steps = 99});
    gradients.push_back({Cat("t", i), OnesForRows(kIds, 8)});
    lookups.push_back({Cat("t", i), LoDTensor::FromVector(FirstIds(kIds))});
  }
  std::vector<std::jthread> trainers;
  trainers.reserve(kTrainers);
  for (int rank = 0; rank < kTrainers; ++rank) {
    trainers.emplace_back([&, rank] {
      DirectTrainer trainer(engine, rank);
      for (int step = 0; step < kSteps; ++step) {
        EXPECT_OK(trainer.Train(lookups, false));
        EXPECT_OK(trainer.Train(gradients, true));
      }
    });
  }
  trainers.clear();
  for (const NamedVariable& table : lookups) {
    const auto rows = std::get<SelectedRows>(Must(DirectTrainer(engine).Find(table.name).Read()));
    EXPECT_EQ(ToFloats(rows.value()), std::vector<float>(kIds * 8, -kTrainers * kSteps));
  }
}

TEST(RowForms, ValuesThatDoNotFitTheirFormAreRefused) {
  Engine engine({.trainers = 1});
  DirectTrainer trainer(engine);
  trainer.DeclareTable("t", {.width = 2});
  const auto ask = [&](v1::Train::Form form, bool pushes, const std::vector<LoDTensor>& tensors) {
    v1::Request request;
    request.mutable_train()->add_forms(form);
    request.mutable_train()->set_gradients(pushes ? 1 : 0);
    std::vector<NamedVariable> values;
    values.reserve(tensors.size());
    for (const LoDTensor& tensor : tensors) values.push_back({"t", tensor});
    return trainer.Ask(request, values).status;
  };
  const auto list = LoDTensor::FromVector<int64_t>;
  const LoDTensor ids = list({4, 5, 4}), offsets = list({0, 1, 3}), none;
  for (const LoDTensor& wrong : {list({0, 4}), list({1, 3}), list({0, 3, 1, 3}), list({})}) {
    EXPECT_ERROR(ask(v1::Train::BAGS, false, {ids, wrong, none}), kInvalidArgument, "offsets");
  }
  EXPECT_ERROR(ask(v1::Train::BAGS, true, {ids, list({0, 9, 3}), none, Filled({2, 2}, 1)}),
               kInvalidArgument, "offsets");
  EXPECT_ERROR(ask(v1::Train::BAGS, false, {ids, offsets}), kInvalidArgument, "weights");
  EXPECT_ERROR(ask(v1::Train::BAGS, false, {ids, offsets, Filled({2}, 1)}), kInvalidArgument,
               "weights");
  EXPECT_ERROR(ask(v1::Train::BAGS, true, {ids, offsets, none}), kInvalidArgument, "missing");
  EXPECT_ERROR(ask(v1::Train::BAGS, true, {ids, offsets, none, Filled({3, 2}, 1)}),
               kInvalidArgument, "each bag");
  EXPECT_ERROR(ask(v1::Train::BAGS, true, {ids, offsets, none, Filled({2, 3}, 1)}),
               kInvalidArgument, "width");
  EXPECT_ERROR(ask(v1::Train::CHANGED, false, {ids, list({1})}), kInvalidArgument, "digest");
  EXPECT_ERROR(ask(v1::Train::CHANGED, true, {ids, ids}), kInvalidArgument, "form");
  EXPECT_EQ(trainer.Find("t").parameter()->rows(), 0);
  EXPECT_OK(ask(v1::Train::BAGS, false, {ids, offsets, none}));
  EXPECT_EQ(trainer.Find("t").parameter()->rows(), 2);
}

TEST(CommitPoint, CountsAndAnnouncesOnlyRealChanges) {
  CommitPoint point;
  int announced = 0;
  uint64_t made = 0;
  point.set_listener([&] { ++announced; });
  const auto extent = CommitPoint::Extent::kNames;
  EXPECT_ERROR(point.Commit(extent, [] { return NotFound("no such thing"); }), kNotFound, "thing");
  EXPECT_OK(point.Commit(extent, [] { return Change(); }));
  EXPECT_OK(point.Commit(extent, [&] { return Change([&] { made = point.sequence(); }); }));
  EXPECT_EQ(made, 1) << "a change must count before it shows";
  EXPECT_EQ(announced, 1);
  EXPECT_EQ(point.sequence(), 1);
}

TEST_P(InEveryMode, ASmallStepStaysWhereItArrivedAndALargeOneDoesNot) {
  Engine engine({.trainers = 1, .mode = GetParam()});
  DirectTrainer trainer(engine);
  trainer.Declare("small", 256);
  trainer.Declare("large", kMiB);
  ASSERT_OK(trainer.Train({{"small", Filled({256}, 1)}}, true));
  EXPECT_TRUE(trainer.was_answered_here());
  ASSERT_OK(trainer.Train({{"large", Filled({kMiB}, 1)}}, true));
  EXPECT_FALSE(trainer.was_answered_here());
}

}  // namespace
}  // namespace sluice::test
