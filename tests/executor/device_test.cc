#include "executor/ops/device.h"

#include <random>

#include "executor/ops/layers.h"
#include "executor/ops/local_table.h"
#include "executor/ops/update.h"
#include "params/dense.h"
#include "params/table.h"
#include "tests/executor/helpers.h"

namespace sluice::test {
namespace {

LoDTensor Noise(Dims dims, std::mt19937_64& random) {
  LoDTensor tensor = Filled(std::move(dims), 0);
  for (float& value : tensor.span<float>()) value = std::normal_distribution<float>()(random);
  return tensor;
}

void ExpectClose(const LoDTensor& actual, const LoDTensor& expected) {
  EXPECT_THAT(ToFloats(actual), testing::Pointwise(testing::FloatNear(1e-5), ToFloats(expected)));
}

// Gives a dense parameter and a table the same gradients here and in the server's classes.
void ExpectUpdatesAsOnAServer(const Optimizer& optimizer, Place place) {
  std::mt19937_64 random(1);
  ThreadPool pool(0);
  const LoDTensor initial = Noise({5, 3}, random);
  const TableOptions options{.width = 3, .optimizer = optimizer, .seed = 7};
  const auto their_table = Must(Table::Create(options, 1, MemoryBudget()));
  const auto their_dense = Must(DenseBlock::Create(initial, 0, 5, optimizer, MemoryBudget()));

  const auto initialize = [&](int64_t id, float* row) { InitialRow(options, id, row); };
  ops::LocalTable table = Must(ops::LocalTable::Create({"t", 3, optimizer, initialize}, {place}));
  ParallelExecutor executor = Must(ParallelExecutor::Create(
      {.places = {place},
       .startup = {ops::Constant("w", initial), ops::ZeroState("w", optimizer)},
       .program = {table.Lookup("ids", "rows"), table.Update("step"),
                   ops::Update("w", optimizer, "step")},
       .host_variables = {"ids", "step"}}));

  for (int64_t step = 1; step <= 20; ++step) {
    std::vector<int64_t> ids(step % 7);
    for (int64_t& id : ids) id = static_cast<int64_t>(random() % (2 * step)) - 3;
    const LoDTensor dense = Noise({5, 3}, random);
    const auto sparse = Must(SelectedRows::Create(ids, 0, Noise({step % 7, 3}, random)));
    const Feed feed{{{"ids", LoDTensor::FromVector(ids)},
                     {"step", LoDTensor::FromVector<int64_t>({step})},
                     {"t@GRAD", sparse},
                     {"w@GRAD", dense}}};
    const auto fetched = Must(executor.Run({feed}, {"rows", "w"}));
    ExpectClose(std::get<LoDTensor>(fetched[0][0]), Must(their_table->Lookup(ids, true, pool)));
    ASSERT_OK(their_table->Apply(std::vector<Gradient>{{sparse}}, pool));
    ASSERT_OK(their_dense->Apply(std::vector<Gradient>{{dense}}, pool));
    ExpectClose(std::get<LoDTensor>(fetched[1][0]),
                Must(their_dense->Lookup(std::vector<int64_t>{0, 1, 2, 3, 4}, false, pool)));
    if (step == 10) {
      ASSERT_OK(table.Import(Must(table.Export(true))));
    }
  }
  ExpectClose(Must(table.Export(false)).value(), Must(their_table->ReadAll()).value());
}

std::vector<Optimizer> LocalOptimizers() { return {Sgd{0.1}, Adagrad{0.1}, Adam{0.1}}; }

TEST(Updates, MatchTheServers) {
  for (const Optimizer& one : LocalOptimizers()) ExpectUpdatesAsOnAServer(one, Place::Host());
  EXPECT_ERROR(ops::RuleOf(Sgd{.momentum = 0.9}, 1), kUnimplemented, "plain SGD");
}

TEST(GpuUpdates, MatchTheServers) {
  SKIP_WITHOUT_GPU();
  for (const Optimizer& one : LocalOptimizers()) ExpectUpdatesAsOnAServer(one, Place::Cuda());
}

TEST(Updates, AReadOnlyLookupKeepsNoRows) {
  const auto initialize = [](int64_t id, float* row) { *row = static_cast<float>(id); };
  ops::LocalTable table =
      Must(ops::LocalTable::Create({"t", 1, Sgd(), initialize}, {Place::Host()}));
  ASSERT_OK(table.Import(Must(SelectedRows::Create({4}, 0, Filled({1, 1}, -1)))));
  const Feed feed{{{"ids", LoDTensor::FromVector<int64_t>({9, 4, 9, 2})}}};
  const auto fetched = Must(OnHost({table.Lookup("ids", "rows", true)}).Run({feed}, {"rows"}));
  EXPECT_TRUE(Same(fetched[0][0], Floats({9, -1, 9, 2}, {4, 1})));
  EXPECT_EQ(Must(table.Export(false)).rows().size(), 1);
}

// to += from, in place, after a stall if asked.
Op AddOnStream(const std::string& to, const std::string& from, int stream, bool stalls) {
  auto run = [stalls](OpContext& context) {
    if (stalls && context.place().is_cuda()) StallStream(context.stream(), 2);
    const ops::Matrix sum = Must(ops::InputMatrix(context, 0));
    const ops::Matrix term = Must(ops::InputMatrix(context, 1));
    return ops::Launch(context, sum.grid(), ops::AddBias{sum.data, sum.columns, term.data, -1e30});
  };
  return {"add", {to, from}, {to}, run, stream};
}

TEST(GpuStreams, RandomProgramsEqualTheCpu) {
  SKIP_WITHOUT_GPU();
  const std::vector<std::string> names = {"a", "b", "c", "d", "e", "f"};
  for (uint64_t seed = 0; seed < 30; ++seed) {
    std::mt19937_64 random(seed);
    ExecutorOptions options{.threads = 4};
    for (const std::string& name : names) options.scope.Set(name, Noise({1, 64}, random));
    for (int i = 0; i < 20; ++i) {
      options.program.push_back(
          AddOnStream(names[random() % 6], names[random() % 6], random() % 4, random() % 4 == 0));
    }
    const auto run_on = [&](Place place) {
      ExecutorOptions copy = options;
      copy.places = {place, place};
      copy.scope = options.scope.Child(place.is_cuda() ? "gpu" : "cpu");
      return Must(Must(ParallelExecutor::Create(copy)).Run({}, names));
    };
    const auto expected = run_on(Place::Host());
    const auto actual = run_on(Place::Cuda());
    for (size_t i = 0; i < names.size(); ++i) {
      for (const Variable& value : actual[i]) ASSERT_TRUE(Same(value, expected[i][0])) << seed;
    }
  }
}

TEST(GpuStreams, ARunDoesNotWaitForTheWholeDevice) {
  SKIP_WITHOUT_GPU();
  ExecutorOptions options{
      .places = {Place::Cuda()},
      .program = {AddOnStream("a", "b", 0, false), AddOnStream("b", "a", 1, false)}};
  for (const char* name : {"a", "b"}) options.scope.Set(name, Filled({1, 1}, 1));
  ParallelExecutor executor = Must(ParallelExecutor::Create(options));
  ASSERT_OK(executor.Run());

  const auto other = Must(gpu::NewStream(0));
  const gpu::Event stall_ends = Must(gpu::Event::Create(0));
  StallStream(other.get(), 2000);
  ASSERT_OK(stall_ends.Record(other.get()));
  EXPECT_THAT(RunAndFetch(executor, "b"), testing::ElementsAre(8));
  EXPECT_FALSE(Must(stall_ends.Reached()));
}

}  // namespace
}  // namespace sluice::test
