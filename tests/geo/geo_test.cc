#include <cmath>
#include <thread>

#include "sluice/client.h"
#include "sluice/server.h"
#include "tests/params/helpers.h"

namespace sluice::test {
namespace {

using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::Pointwise;

constexpr TableOptions kPlainTable{.width = 1, .optimizer = Sgd{.lr = 1}, .init_scale = 0};

// Two servers, a client for each trainer, and one without a rank that sees what the servers hold.
class GeoJob {
 public:
  GeoJob(int trainers, int period) {
    ClientOptions options{.split_bytes = 64};
    for (int i = 0; i < 2; ++i) {
      servers_.push_back(
          Must(Server::Start({.trainers = trainers, .mode = Mode::kGeo, .geo_steps = period})));
      options.servers.push_back(servers_.back().address());
    }
    for (int rank = 0; rank <= trainers; ++rank) {
      options.rank = rank < trainers ? std::optional(rank) : std::nullopt;
      clients_.push_back(Must(Client::Connect(options)));
    }
  }

  Client& operator[](int rank) { return clients_[rank]; }
  Client& observer() { return clients_.back(); }

 private:
  std::vector<Server> servers_;
  std::vector<Client> clients_;
};

RowLookup Want(std::vector<int64_t> ids) {
  return {"emb", LoDTensor::FromVector(std::move(ids)), "out"};
}

std::vector<float> Pulled(Client& client, const Reads& reads, const StepOptions& options = {}) {
  const Scope scope;
  EXPECT_OK(client.Pull(reads, scope, options).Wait());
  return ToFloats(Must(scope.Get<LoDTensor>(scope.Names().at(0))));
}

std::vector<float> PulledW(Client& client) { return Pulled(client, {{"w"}}); }

absl::Status PushW(Client& client, float value) {
  return client.Push({{"w", Filled({1}, value)}}).Wait();
}

SelectedRows ServersRows(GeoJob& job) {
  const Scope scope;
  EXPECT_OK(job.observer().Get({"emb"}, scope).Wait());
  return Must(scope.Get<SelectedRows>("emb"));
}

TEST(Geo, TrainersStepAloneAndShareTheirMeanEveryPeriod) {
  GeoJob job(2, 2);
  for (int rank : {0, 1}) {
    ASSERT_OK(job[rank].Declare("w", Filled({1}, 100), Sgd{.lr = 1}));
    ASSERT_OK(PushW(job[rank], 2 + 8 * rank));
  }
  EXPECT_THAT(PulledW(job[0]), ElementsAre(98));
  EXPECT_THAT(PulledW(job[1]), ElementsAre(90));
  EXPECT_THAT(PulledW(job.observer()), ElementsAre(100));

  ASSERT_OK(PushW(job[0], 2));
  EXPECT_THAT(PulledW(job.observer()), ElementsAre(98));
  EXPECT_THAT(PulledW(job[0]), ElementsAre(98));
  EXPECT_THAT(PulledW(job[1]), ElementsAre(90));

  // Finishing sends the part of a period that is left.
  ASSERT_OK(job[1].Finish());
  ASSERT_OK(job[0].Finish());
  ASSERT_OK(job[0].WaitForTrainers());
  for (int rank : {0, 1}) EXPECT_THAT(PulledW(job[rank]), ElementsAre(93));
  EXPECT_ERROR(PushW(job[0], 1), kFailedPrecondition, "finished");
}

TEST(Geo, RowsAreFetchedOnceAPeriodAndChangedOnesSent) {
  GeoJob job(2, 2);
  for (int rank : {0, 1}) ASSERT_OK(job[rank].DeclareTable("emb", kPlainTable));
  EXPECT_THAT(Pulled(job[0], {.rows = {Want({5, -7, 5})}}), ElementsAre(0, 0, 0));
  for (int step = 0; step < 2; ++step) {
    ASSERT_OK(job[1].Push({{"emb", Rows({5, 9}, Floats({1, 3}, {2, 1}))}}).Wait());
  }
  // Row 5 is still the copy from before trainer 1's exchange, and row 9 is new to trainer 0.
  EXPECT_THAT(Pulled(job[0], {.rows = {Want({5, 9})}}), ElementsAre(0, -3));
  EXPECT_THAT(Pulled(job[0], {.rows = {Want({5, 77})}}, {.read_only = true}), ElementsAre(-1, 0));
  ASSERT_OK(job[0].Push({{"emb", Rows({-7}, Filled({1, 1}, 8))}}).Wait());
  EXPECT_THAT(Pulled(job[0], {.rows = {Want({-7})}}), ElementsAre(-8));
  ASSERT_OK(job[0].Push({}).Wait());
  EXPECT_THAT(Pulled(job[0], {.rows = {Want({5, -7, 9})}}), ElementsAre(-1, -4, -3));
  EXPECT_TRUE(Same(ServersRows(job), Rows({-7, 5, 9}, Floats({-4, -1, -3}, {3, 1}))));
}

TEST(Geo, OneTrainerKeepsItsOptimizersStateAcrossExchanges) {
  GeoJob job(1, 3);
  const TableOptions options{.width = 4, .optimizer = Adam{.lr = 0.1}, .seed = 3};
  ASSERT_OK(job[0].Declare("w", Noise({9, 4}, 0), options.optimizer));
  ASSERT_OK(job[0].DeclareTable("emb", options));
  auto dense = NewDense(Noise({9, 4}, 0), options.optimizer);
  auto table = Must(Table::Create(options, 1, MemoryBudget()));
  for (int step = 1; step <= 20; ++step) {
    if (step == 8) {
      ASSERT_OK(job[0].SetLearningRate(0.01, {"w"}));
      dense->SetLearningRate(0.01);
    }
    const Variable rows = NoisyRows({step % 7, step % 3}, 4, step);
    const Variable gradient = step % 2 == 0 ? rows : Noise({9, 4}, step);
    ASSERT_OK(job[0].Push({{"w", gradient}, {"emb", rows}}).Wait());
    ASSERT_OK(CheckAndApply(*dense, {{gradient}}));
    ASSERT_OK(CheckAndApply(*table, {{rows}}));
  }
  ASSERT_OK(job[0].Finish());
  EXPECT_THAT(PulledW(job.observer()), Pointwise(FloatNear(1e-6), ToFloats(ValueOf(*dense))));
  EXPECT_THAT(ToFloats(ServersRows(job).value()),
              Pointwise(FloatNear(1e-6), ToFloats(Must(table->ReadAll()).value())));
}

TEST(Geo, ConcurrentTrainersLoseNoUpdate) {
  GeoJob job(4, 8);
  std::vector<std::thread> trainers;
  trainers.reserve(4);
  for (int rank = 0; rank < 4; ++rank) {
    trainers.emplace_back([&client = job[rank], rank] {
      ASSERT_OK(client.Declare("w", Filled({1}, 0), Sgd{.lr = 1}));
      ASSERT_OK(client.DeclareTable("emb", kPlainTable));
      const Scope scope;
      const std::vector<NamedVariable> gradients = {{"w", Filled({1}, -4)},
                                                    {"emb", Rows({rank, 4}, Filled({2, 1}, -4))}};
      // Nothing waits: the calls keep their order, and Finish comes after them.
      for (int step = 0; step < 50 + rank; ++step) {
        client.PushPull(gradients, {{"w"}, {Want({4, step % 4})}}, scope)
            .Then([](const absl::Status& status) { EXPECT_OK(status); });
      }
      EXPECT_OK(client.Finish());
    });
  }
  for (std::thread& trainer : trainers) trainer.join();
  EXPECT_THAT(PulledW(job.observer()), ElementsAre(206));
  EXPECT_THAT(ToFloats(ServersRows(job).value()), ElementsAre(50, 51, 52, 53, 206));
}

TEST(Geo, ARefusedCallChangesNothingAndIsNoStep) {
  GeoJob job(1, 2);
  TableOptions bounded = kPlainTable;
  bounded.height = 10;
  ASSERT_OK(job[0].Declare("w", Filled({1}, 0), Sgd{.lr = 1}));
  ASSERT_OK(job[0].DeclareTable("emb", bounded));
  ASSERT_OK(PushW(job[0], 1));
  const NamedVariable good{"w", Filled({1}, 1)};
  EXPECT_ERROR(job[0].Push({good, {"emb", Rows({1}, Filled({1, 1}, NAN))}}).Wait(),
               kInvalidArgument, "push \"emb\"", "NaN");
  EXPECT_ERROR(job[0].Push({good, {"typo", Filled({1}, 1)}}).Wait(), kNotFound, "\"typo\"");
  EXPECT_ERROR(job[0].PushPull({good}, {.rows = {Want({10})}}, Scope()).Wait(), kOutOfRange,
               "\"emb\": row 10 is outside height 10");
  EXPECT_THAT(PulledW(job[0]), ElementsAre(-1));
  EXPECT_THAT(PulledW(job.observer()), ElementsAre(0));
  EXPECT_TRUE(ServersRows(job).rows().empty());
}

TEST(Geo, PulledTensorsBelongToTheCaller) {
  GeoJob job(1, 8);
  ASSERT_OK(job[0].Declare("w", Ramp({2, 1}), Sgd{.lr = 1}));
  LoDTensor ids = LoDTensor::FromVector<int64_t>({1, 0, 1});
  ASSERT_OK(ids.SetLoD({{0, 1, 3}}));
  const Scope scope;
  ASSERT_OK(job[0].Pull({{"w"}, {{"w", ids, "rows"}}}, scope).Wait());
  EXPECT_EQ(Must(scope.Get<LoDTensor>("rows")).lod(), ids.lod());
  EXPECT_THAT(ToFloats(Must(scope.Get<LoDTensor>("rows"))), ElementsAre(1, 0, 1));
  const LoDTensor mine = Must(scope.Get<LoDTensor>("w"));
  mine.span<float>()[0] = 99;
  ASSERT_OK(job[0].PushPull({{"w", Filled({2, 1}, 1)}}, scope, {.in_place = true}).Wait());
  EXPECT_THAT(ToFloats(mine), ElementsAre(-1, 0));
}

TEST(GpuGeo, GradientsAndResultsMayBeOnTheGpu) {
  SKIP_WITHOUT_GPU();
  GeoJob job(1, 2);
  ASSERT_OK(job[0].Declare("w", Ramp({2, 1}), Sgd{.lr = 1}));
  const LoDTensor ones = Must(Filled({2, 1}, 1).CopyTo(Place::Cuda()));
  const Scope scope;
  for (const Variable& gradient : {Variable(ones), Variable(Rows({1, 0}, ones)), Variable(ones)}) {
    const StepOptions options{.place = Place::Cuda(), .in_place = true};
    ASSERT_OK(job[0].PushPull({{"w", gradient}}, {{"w"}}, scope, options).Wait());
  }
  const LoDTensor pulled = Must(scope.Get<LoDTensor>("w"));
  EXPECT_TRUE(pulled.place().is_cuda());
  EXPECT_TRUE(Same(pulled, Ramp({2, 1}, -3)));
}

}  // namespace
}  // namespace sluice::test
