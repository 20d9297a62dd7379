#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "cluster/shard_map.h"
#include "tests/params/helpers.h"

namespace sluice::test {
namespace {

using WhenFull = TableOptions::WhenFull;

// What docs/training.md says of a table with SGD, written as plainly as possible.
class ModelTable {
 public:
  // The limits are for one shard; 0 is none.
  ModelTable(const TableOptions& options, size_t row_limit, size_t candidate_limit)
      : options_(options), row_limit_(row_limit), candidate_limit_(candidate_limit) {}

  LoDTensor Lookup(const Ids& ids, bool training) {
    std::vector<float> out;
    for (const int64_t id : ids) {
      const auto item = items_.find(id);
      const auto row = item != items_.end() && IsRow(item->second) ? item->second.row : First(id);
      out.insert(out.end(), row.begin(), row.end());
    }
    if (training) {
      for (const int64_t id : std::set(ids.begin(), ids.end())) Sight(id);
    }
    return Floats(out, {std::ssize(ids), options_.width});
  }

  void Step(const std::vector<Gradient>& gradients, float lr) {
    std::map<int64_t, std::vector<float>> sums;
    for (const Gradient& gradient : gradients) {
      const auto& sparse = std::get<SelectedRows>(gradient.value);
      const float* value = sparse.value().span<float>().data();
      for (const int64_t id : sparse.rows()) {
        sums[id].resize(options_.width);
        for (float& sum : sums[id]) sum += gradient.weight * *value++;
      }
    }
    for (const auto& [id, sum] : sums) {
      if (options_.admit_after == 1) Sight(id);
      if (!items_.contains(id)) continue;
      Item& item = items_[id];
      item.last_used = step_;
      for (size_t i = 0; i < item.row.size(); ++i) item.row[i] -= lr * sum[i];
    }
    ++step_;
    if (options_.evict_after_idle_steps > 0) {
      std::erase_if(items_, [&](const auto& item) {
        return step_ - item.second.last_used > options_.evict_after_idle_steps;
      });
    }
    if (row_limit_ > 0) Trim(true, row_limit_);
    if (candidate_limit_ > 0) Trim(false, candidate_limit_);
  }

  SelectedRows ReadAll() {
    Ids ids;
    for (const auto& [id, item] : items_) {
      if (IsRow(item)) ids.push_back(id);
    }
    return Rows(ids, Lookup(ids, false));
  }

 private:
  struct Item {
    int sightings = 0;
    int64_t last_used = 0;
    std::vector<float> row;
  };

  static bool IsRow(const Item& item) { return !item.row.empty(); }

  std::vector<float> First(int64_t id) const {
    std::vector<float> row(options_.width);
    InitialRow(options_, id, row.data());
    return row;
  }

  void Sight(int64_t id) {
    Item& item = items_[id];
    item.last_used = step_;
    if (++item.sightings == options_.admit_after) item.row = First(id);
  }

  void Trim(bool rows, size_t limit) {
    std::map<int, std::vector<std::tuple<int64_t, uint64_t, int64_t>>> shards;
    for (const auto& [id, item] : items_) {
      if (IsRow(item) == rows) shards[ShardOf(id)].emplace_back(-item.last_used, Mix(id), id);
    }
    for (auto& [shard, order] : shards) {
      if (order.size() <= limit) continue;
      std::sort(order.begin(), order.end());
      for (size_t i = limit - limit / 16; i < order.size(); ++i)
        items_.erase(std::get<2>(order[i]));
    }
  }

  const TableOptions options_;
  const size_t row_limit_;
  const size_t candidate_limit_;
  int64_t step_ = 0;
  std::map<int64_t, Item> items_;
};

// A table spread over servers, as a client sees it.
class SpreadTable {
 public:
  SpreadTable(const TableOptions& options, int servers) : width_(options.width) {
    for (int i = 0; i < servers; ++i) {
      tables_.push_back(Must(Table::Create(options, servers, MemoryBudget())));
    }
  }

  void Lookup(const Ids& ids) {
    for (size_t i = 0; i < tables_.size(); ++i) {
      EXPECT_OK(tables_[i]->Lookup(PartOf(ids, i), true, NoThreads()));
    }
  }

  void Step(const Ids& ids, float value) {
    for (size_t i = 0; i < tables_.size(); ++i) {
      const Ids part = PartOf(ids, i);
      EXPECT_OK(
          CheckAndApply(*tables_[i], {{Rows(part, Filled({std::ssize(part), width_}, value))}}));
    }
  }

  std::vector<std::unique_ptr<TableSnapshot>> Snapshot() const {
    std::vector<std::unique_ptr<TableSnapshot>> snapshots(tables_.size());
    for (size_t i = 0; i < tables_.size(); ++i) snapshots[i] = tables_[i]->Snapshot();
    return snapshots;
  }

  void Restore(const std::vector<std::unique_ptr<TableSnapshot>>& from) {
    for (auto& table : tables_) {
      table = Must(Table::Restore(from[0]->options(), from[0]->steps(), MemoryBudget()));
    }
    for (int shard = 0; shard < kShards; ++shard) {
      EXPECT_OK(tables_[ShardMap(tables_.size()).ServerOfShard(shard)]->RestoreShard(
          Must(from[ShardMap(from.size()).ServerOfShard(shard)]->ReadShard(shard))));
    }
  }

  SelectedRows ReadAll() const {
    SpreadTable one({.width = width_}, 1);
    one.Restore(Snapshot());
    return Must(one.tables_[0]->ReadAll());
  }

 private:
  Ids PartOf(Ids ids, size_t server) const {
    const ShardMap map(tables_.size());
    std::erase_if(ids, [&](int64_t id) { return map.ServerOfId(id) != server; });
    return ids;
  }

  const int64_t width_;
  std::vector<std::unique_ptr<Table>> tables_;
};

// Small ids come often, and the extremes of int64 sometimes.
Ids DrawIds(std::mt19937_64& random, size_t most) {
  Ids ids(random() % (most + 1));
  for (int64_t& id : ids) id = static_cast<int64_t>(random() % (2 << random() % 16)) - 2;
  if (random() % 4 == 0) ids.insert(ids.end(), {INT64_MIN, INT64_MAX});
  return ids;
}

void ExpectSameAsModel(const TableOptions& options, size_t row_limit, size_t candidate_limit) {
  auto table = NewTable(options);
  ModelTable model(options, row_limit, candidate_limit);
  ThreadPool threads(2);
  std::mt19937_64 random(options.seed);
  std::unique_ptr<TableSnapshot> held;
  for (int operation = 0; operation < 150; ++operation) {
    const int kind = random() % 8;
    if (kind < 4) {
      const Ids ids = DrawIds(random, kind == 1 ? 10000 : 1000);
      ASSERT_TRUE(Same(Must(table->Lookup(ids, kind > 0, threads)), model.Lookup(ids, kind > 0)));
    } else if (kind < 7) {
      std::vector<Gradient> gradients(random() % 3);
      for (Gradient& gradient : gradients) {
        gradient = {NoisyRows(DrawIds(random, 1000), options.width, random()), 0.3};
      }
      ASSERT_OK(kind == 4 ? table->Add(gradients, threads) : table->Apply(gradients, threads));
      model.Step(gradients, kind == 4 ? -1 : 0.01f);
    } else {
      held = held ? nullptr : table->Snapshot();
      ASSERT_TRUE(Same(Must(table->ReadAll()), model.ReadAll())) << "operation " << operation;
      ASSERT_EQ(table->rows(), model.ReadAll().rows().size());
    }
  }
}

TEST(Table, RandomOperationsMatchAModel) {
  ExpectSameAsModel({.width = 3, .seed = 1}, 0, 0);
  ExpectSameAsModel({.width = 1, .seed = 2, .admit_after = 3, .evict_after_idle_steps = 4}, 0, 0);
  // A row of width 3 counts 40 bytes, and a sighted id 28.
  TableOptions bounded{.width = 3, .max_bytes = kShards * 20 * 40, .when_full = WhenFull::kEvict};
  ExpectSameAsModel(bounded, 20, 0);
  bounded.admit_after = 2;
  ExpectSameAsModel(bounded, 15, 7);
}

TEST(Table, StepsAsADenseParameterDoes) {
  const Ids all = Sequence(0, 50);
  for (const Optimizer& optimizer : AllOptimizers()) {
    auto table = NewTable({.width = 21, .optimizer = optimizer, .init_scale = 1});
    auto dense = NewDense(Must(table->Lookup(all, false, NoThreads())), optimizer);
    for (int step = 0; step < 20; ++step) {
      for (Parameter* parameter : std::vector<Parameter*>{table.get(), dense.get()}) {
        if (step == 10) parameter->SetLearningRate(0.02);
        ASSERT_OK(CheckAndApply(*parameter, {{NoisyRows({step, 49, step / 2}, 21, step), 0.5}}));
      }
    }
    EXPECT_TRUE(Same(Must(table->Lookup(all, false, NoThreads())), ValueOf(*dense)))
        << Describe(optimizer);
  }
}

TEST(Table, FirstValuesAreUniformAndDependOnTheSeed) {
  const auto first = [](uint64_t seed) {
    auto table = NewTable({.width = 5, .init_scale = 2, .seed = seed});
    return ToFloats(Must(table->Lookup(Sequence(0, 8000), false, NoThreads())));
  };
  std::array<int, 4> quarters{};
  for (const float value : first(0)) ++quarters.at(static_cast<int>(std::floor(value)) + 2);
  for (const int count : quarters) EXPECT_NEAR(count, 10000, 400);
  EXPECT_EQ(first(0), first(0));
  EXPECT_NE(first(0), first(1));
}

TEST(Table, LookupOrderServersAndRestoresChangeNoBit) {
  const TableOptions options{.width = 4,
                             .optimizer = Adam{},
                             .admit_after = 2,
                             .evict_after_idle_steps = 17,
                             .max_bytes = 200 * kKiB,
                             .when_full = WhenFull::kEvict};
  const auto train = [](SpreadTable& table, int begin, int end, bool reversed) {
    for (int step = begin; step < end; ++step) {
      std::mt19937_64 random(step);
      const std::array batches = {DrawIds(random, 900), DrawIds(random, 900), DrawIds(random, 900)};
      for (int i = 0; i < 3; ++i) table.Lookup(batches[reversed ? 2 - i : i]);
      table.Step(batches[0], step);
    }
  };
  SpreadTable reference(options, 1), three(options, 3), five(options, 5);
  train(reference, 0, 60, false);
  train(three, 0, 30, true);
  const auto saved = three.Snapshot();
  std::thread background([&] { five.Restore(saved); });
  train(three, 30, 60, true);
  background.join();
  train(five, 30, 60, false);
  EXPECT_GT(reference.ReadAll().rows().size(), 1000);
  EXPECT_TRUE(Same(three.ReadAll(), reference.ReadAll()));
  EXPECT_TRUE(Same(five.ReadAll(), reference.ReadAll()));
}

TEST(Table, IdleRowsLeaveWithinAnEighthOfTheLimit) {
  auto table = NewTable({.width = 1, .evict_after_idle_steps = 80});
  ASSERT_OK(CheckAndApply(*table, {{NoisyRows(Sequence(0, 3000), 1, 0)}}));
  for (int idle = 1; idle <= 90; ++idle) {
    EXPECT_EQ(table->rows() == 3000, idle <= 80) << idle;
    ASSERT_OK(table->Apply({}, NoThreads()));
  }
  EXPECT_EQ(table->rows(), 0);
}

TEST(Table, AFullTableRefusesWholeAndKeepsTraining) {
  auto table = NewTable({.width = 3, .max_bytes = kShards * 10 * 40});
  const Ids some = Sequence(0, 500), many = Sequence(0, 5000);
  ASSERT_OK(table->Lookup(some, true, NoThreads()));
  const std::vector<Gradient> gradients = {{NoisyRows(many, 3, 0)}};
  const SelectedRows before = Must(table->ReadAll());
  EXPECT_ERROR(table->Lookup(many, true, NoThreads()), kResourceExhausted, "full", "100 KiB");
  EXPECT_ERROR(table->Check(gradients[0].value), kResourceExhausted, "max_bytes");
  EXPECT_ERROR(table->Apply(gradients, NoThreads()), kResourceExhausted, "max_bytes");
  EXPECT_OK(table->Lookup(many, false, NoThreads()));
  EXPECT_TRUE(Same(Must(table->ReadAll()), before));
  EXPECT_OK(CheckAndApply(*table, {{NoisyRows(some, 3, 0)}}));
}

TEST(Table, StopsAtTheServersMemoryLimitAndKeepsTraining) {
  // With narrow rows the index runs out first, in the middle of a call.
  for (const int64_t width : {1, 64}) {
    const MemoryBudget budget(7 * kMiB);
    auto table = NewTable({.width = width}, budget);
    int64_t rows = 0;
    absl::Status status;
    while ((status = table->Lookup(Sequence(rows, rows + 500), true, NoThreads()).status()).ok()) {
      rows += 500;
    }
    EXPECT_ERROR(status, kResourceExhausted, "--max-memory");
    EXPECT_EQ(table->rows(), rows);
    EXPECT_OK(CheckAndApply(*table, {{NoisyRows(Sequence(0, 500), width, 0)}}));
    table.reset();
    EXPECT_EQ(budget.used(), 0);
  }
}

TEST(Table, SnapshotsReuseTheirPages) {
  auto table = NewTable({.width = 16, .evict_after_idle_steps = 5});
  const std::vector<Gradient> gradients = {{NoisyRows(Sequence(0, 5000), 16, 0)}};
  uint64_t settled = 0;
  for (int step = 0; step < 20; ++step) {
    const auto snapshot = table->Snapshot();
    ASSERT_OK(CheckAndApply(*table, gradients));
    if (step == 2) settled = table->bytes();
  }
  EXPECT_EQ(table->bytes(), settled);
}

TEST(Table, ReadersNeverSeeHalfAStep) {
  auto table = NewTable({.width = 8, .init_scale = 0});
  const Ids ids = Sequence(0, 2000);
  std::thread writer([&] {
    const std::vector<Gradient> ones = {{Rows(ids, Filled({2000, 8}, 1))}};
    for (int step = 0; step < 200; ++step) EXPECT_OK(table->Add(ones, NoThreads()));
  });
  for (int64_t read = 1; read <= 200; ++read) {
    const LoDTensor rows = Must(table->Lookup(ids, true, NoThreads()));
    EXPECT_TRUE(Same(rows, Filled({2000, 8}, rows.span<float>()[0])));
    EXPECT_OK(table->Lookup(Sequence(-100 * read, -100 * read + 100), true, NoThreads()));
  }
  writer.join();
  EXPECT_EQ(table->rows(), 22000);
}

TEST(Table, RefusesBadInputByName) {
  const auto create = [](const TableOptions& options) {
    return Table::Create(options, 1, MemoryBudget());
  };
  EXPECT_ERROR(create({}), kInvalidArgument, "width is 0");
  EXPECT_ERROR(create({.width = 1, .admit_after = 0}), kInvalidArgument, "admit_after");
  EXPECT_ERROR(create({.width = 1, .max_bytes = 100}), kInvalidArgument, "too small");
  EXPECT_ERROR(create({.width = 1, .when_full = WhenFull::kEvict}), kInvalidArgument, "max_bytes");
  auto table = NewTable({.width = 2, .height = 1000});
  EXPECT_ERROR(table->Check(NoisyRows({1000}, 2, 0)), kOutOfRange,
               "row 1000 is outside height 1000");
  EXPECT_ERROR(table->Lookup(Ids{1, -1}, true, NoThreads()), kOutOfRange, "row -1");
  EXPECT_ERROR(table->Check(Rows({1}, Filled({1, 2}, NAN))), kInvalidArgument, "NaN");
  EXPECT_ERROR(table->Check(Filled({1000, 2}, 0)), kInvalidArgument, "selected_rows");
  EXPECT_EQ(table->rows(), 0);
  ASSERT_OK(table->Lookup(Ids{7}, true, NoThreads()));
  const ShardImage image = Must(table->Snapshot()->ReadShard(ShardOf(7)));
  EXPECT_ERROR(table->RestoreShard(image), kInvalidArgument, "id 7", "twice");
  EXPECT_ERROR(NewTable({.width = 3})->RestoreShard(image), kInvalidArgument, "3 floats");
}

}  // namespace
}  // namespace sluice::test
