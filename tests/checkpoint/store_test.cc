#include <cstring>
#include <numeric>

#include "core/hash.h"
#include "core/memory/memory_budget.h"
#include "server/checkpoint/export.h"
#include "server/checkpoint/reading.h"
#include "server/checkpoint/summary.h"
#include "tests/checkpoint/site.h"
#include "tests/support/sanitizer.h"

namespace sluice::test {
namespace {

using ::testing::ElementsAre;
using ::testing::UnorderedElementsAre;

std::vector<NamedVariable> EveryKind() {
  LoDTensor ragged = Pattern(DType::kInt16, {7, 9}, 1);
  EXPECT_OK(ragged.SetLoD({{0, 2, 7}}));
  NcclId id;
  id.bytes[127] = std::byte{9};
  return {{"a/empty", Filled({0, 3}, 0)},
          {"a/id", id},
          {"a/ragged", ragged},
          {"a/scalar", Filled({}, 3)},
          {"b/rows", Must(SelectedRows::Create({9, 4, 4, 0, 7}, 10, Ramp({5, 6})))},
          {"b/two rows", Ramp({2, 40})}};
}

void ExpectToHold(Client& client, const std::vector<NamedVariable>& variables) {
  for (const auto& [name, value] : variables) {
    EXPECT_TRUE(Same(Must(GetOne(client, name)), value)) << name;
  }
}

void PutValue(const TempDir& folder, float value) {
  const Site site(folder, 1);
  ASSERT_OK(site.Connect().Put({{"w", Filled({40}, value)}}).Wait());
}

TEST(StoreCheckpoint, EveryKindOfVariableSurvivesAnyChangeOfServers) {
  const TempDir folder;
  const std::vector<NamedVariable> variables = EveryKind();
  {
    const Site site(folder, 2);
    Client client = site.Connect();
    for (int version = 1; version <= 2; ++version) {
      ASSERT_OK(client.Put(variables).Wait());
      ASSERT_OK(client.Publish("model", variables).Wait());
    }
  }
  int restarts = 0;
  for (const int servers : {2, 3, 5, 1, 2}) {
    const Site site(folder, servers);
    Client client = site.Connect();
    ExpectToHold(client, variables);
    const Scope scope;
    const Pending followed = client.Follow("model", 0, scope);
    ASSERT_OK(followed.Wait());
    EXPECT_EQ(followed.version("model"), 2);
    for (const auto& [name, value] : variables) EXPECT_TRUE(Same(Must(scope.Find(name)), value));
    const Pending put = client.Put({variables[2]});
    ASSERT_OK(put.Wait());
    EXPECT_EQ(put.version("a/ragged"), 2 + ++restarts);
  }
  EXPECT_EQ(Must(ReadCheckpointValues(folder.path())).variables.size(), 2 * variables.size());
}

TEST(StoreCheckpoint, OneServerOfSeveralRestartsWithAllItHad) {
  const TempDir folder;
  Site site(folder, 3);
  Client client = site.Connect();
  ASSERT_OK(client.Put(EveryKind()).Wait());
  for (int server = 0; server < 3; ++server) {
    ASSERT_OK(site.Stop(server));
    site.Start(server);
    ExpectToHold(client, EveryKind());
  }
}

TEST(StoreCheckpoint, IsTakenOnScheduleAndOnlyTheNewestAreKept) {
  const TempDir folder;
  Site site(folder, 1, {.checkpoint_every = 2, .checkpoint_keep = 2});
  Client client = site.Connect();
  for (int put = 1; put <= 7; ++put) {
    ASSERT_OK(client.Put({{"w", Filled({2}, put)}}).Wait());
    ASSERT_TRUE(Eventually(
        [&] { return Must(FetchStatus(client))[0].checkpoints().written() == put / 2; }));
  }
  EXPECT_THAT(PartsIn(folder.path()),
              ElementsAre("run1-save2-server0of1.ckpt", "run1-save3-server0of1.ckpt"));
  site.Crash(0);
  site.Start(0);
  EXPECT_THAT(GetFloats(client, "w"), ElementsAre(6, 6));
}

TEST(StoreCheckpoint, ReadingAloneWritesNone) {
  const TempDir folder;
  PutValue(folder, 1);
  {
    const Site site(folder, 1);
    Client client = site.Connect();
    EXPECT_EQ(GetFloats(client, "w")[0], 1);
  }
  EXPECT_EQ(PartsIn(folder.path()).size(), 1);
}

TEST(StoreCheckpoint, ServersThatWouldSpoilEachOthersFilesAreRefused) {
  const TempDir folder, other;
  const Site first(folder, 1), second(folder, 1), apart(other, 1);
  ASSERT_OK(first.Connect().Put({{"w", Ramp({2})}}).Wait());
  EXPECT_ERROR(second.Connect().Put({{"w", Ramp({2})}}).Wait(), kFailedPrecondition,
               "another server saves to", folder.path());
  EXPECT_ERROR(Client::Connect({.servers = {first.addresses()[0], apart.addresses()[0]}}),
               kFailedPrecondition, "do not share one --checkpoint-dir");
  EXPECT_ERROR(Cluster(1).Connect().Checkpoint().Wait(), kFailedPrecondition, "--checkpoint-dir");
  EXPECT_ERROR(Server::Start({.checkpoint_every = 1}), kInvalidArgument, "--checkpoint-dir");
}

TEST(StoreCheckpoint, ASuccessorThatStartedEarlyBuildsOnItsPredecessorsLastSave) {
  const TempDir folder;
  Site first(folder, 1), second(folder, 1);
  ASSERT_OK(first.Connect().Put({{"acknowledged", Ramp({2})}}).Wait());
  ASSERT_OK(first.Stop(0));
  Client client = second.Connect();
  ASSERT_OK(client.Put({{"w", Ramp({2})}}).Wait());
  EXPECT_THAT(GetFloats(client, "acknowledged"), ElementsAre(0, 1));
}

TEST(Damage, TheCheckpointBeforeIsUsedAndWithNoneLeftTheServerDoesNotStart) {
  const TempDir folder;
  PutValue(folder, 1);
  PutValue(folder, 2);
  FlipByte(folder / "run1-save2-server0of1.ckpt", 20);
  EXPECT_EQ(Must(ReadCheckpointValues(folder.path())).name, "run1-save1-server0of1.ckpt");
  {
    const Site site(folder, 1);
    Client client = site.Connect();
    EXPECT_EQ(GetFloats(client, "w")[0], 1);
  }
  EXPECT_THAT(PartsIn(folder.path()),
              ElementsAre("run1-save1-server0of1.ckpt", "run1-save2-server0of1.ckpt.damaged"));
  std::filesystem::resize_file(folder / "run1-save1-server0of1.ckpt", 100);
  const ServerOptions options = {.checkpoint_dir = folder.path()};
  EXPECT_ERROR(Server::Start(options), kDataLoss, "run1-save1-server0of1.ckpt", "cut short");
  EXPECT_ERROR(Server::Start(options), kDataLoss, "no good one is left");
}

TEST(Damage, AnyChangedOrMissingByteIsNoticed) {
  const TempDir folder;
  PutValue(folder, 1);
  const std::string path = folder / "run1-save1-server0of1.ckpt";
  const std::string good = ReadFile(path);
  for (size_t offset = 0; offset < good.size(); ++offset) {
    WriteFile(path, good.substr(0, offset));
    EXPECT_ERROR(ReadCheckpointValues(folder.path()), kDataLoss, path);
    WriteFile(path, good);
    FlipByte(path, offset);
    EXPECT_ERROR(ReadCheckpointValues(folder.path()), kDataLoss, path);
  }
}

TEST(Format, ANewerOneIsRefusedAndLeftAlone) {
  const TempDir folder;
  PutValue(folder, 1);
  PutValue(folder, 2);
  const std::string path = folder / "run1-save2-server0of1.ckpt";
  std::string bytes = ReadFile(path);
  bytes[8] = 3;
  const auto checksum = static_cast<uint32_t>(HashBytes(bytes.substr(0, 12)));
  std::memcpy(&bytes[12], &checksum, sizeof(checksum));
  WriteFile(path, bytes);
  EXPECT_ERROR(Server::Start({.checkpoint_dir = folder.path()}), kFailedPrecondition, path,
               "format version 3", "upgrade");
  EXPECT_EQ(ReadFile(path), bytes);
}

// The job in fixtures/format1, at its step `step`.
void StepFixtureJob(Client& client, int step) {
  ASSERT_OK(client.Declare("dense", Ramp({6, 4}), Adam{.lr = 0.5}));
  ASSERT_OK(client.DeclareTable(
      "table", {.width = 2, .optimizer = Adagrad{.lr = 0.5}, .seed = 7, .admit_after = 2}));
  const std::vector<int64_t> ids = {1, step + 1, step + 2};
  const Scope scope;
  ASSERT_OK(client.Pull({.rows = {{"table", LoDTensor::FromVector(ids), "rows"}}}, scope).Wait());
  ASSERT_OK(client
                .Push({{"dense", Ramp({6, 4}, step)},
                       {"table", Must(SelectedRows::Create(ids, 0, Ramp({3, 2}, step)))}},
                      {.position = Cat("batch ", step)})
                .Wait());
}

// Users' checkpoints must open for good, so the fixture is never written again.
TEST(Format, VersionOneOpensAndTrainsOn) {
  const TempDir fresh, fixture;
  const Site reference(fresh, 2, {.trainers = 1});
  Client expected = reference.Connect({.rank = 0});
  ASSERT_OK(expected.Put(EveryKind()).Wait());
  ASSERT_OK(expected.Publish("model", {{"w", Ramp({5, 8})}}).Wait());
  for (int step = 1; step <= 3; ++step) StepFixtureJob(expected, step);

  std::filesystem::copy(SLUICE_FIXTURES "/format1", fixture.path());
  const Site site(fixture, 3, {.trainers = 1});
  Client client = site.Connect({.rank = 0});
  EXPECT_EQ(Must(client.Resume()).position, "batch 3");
  ExpectToHold(client, EveryKind());
  const Scope published;
  ASSERT_OK(client.Follow("model", 0, published).Wait());
  EXPECT_TRUE(Same(Must(published.Find("w")), Ramp({5, 8})));
  for (Client* one : {&expected, &client}) StepFixtureJob(*one, 4);
  for (const char* name : {"dense", "table"}) {
    EXPECT_TRUE(Same(Must(GetOne(client, name)), Must(GetOne(expected, name)))) << name;
  }
}

// The job in fixtures/format2, at its step `step`. Its second and third saves are incremental.
void StepChainJob(Client& client, int64_t step) {
  ASSERT_OK(client.Declare("dense", Ramp({6, 4}), Adam{.lr = 0.5}));
  ASSERT_OK(client.DeclareTable("table", {.width = 256,
                                          .optimizer = Adagrad{.lr = 0.5, .row_wise = true},
                                          .evict_after_idle_steps = 3}));
  std::vector<int64_t> all(400);
  std::iota(all.begin(), all.end(), 0);
  if (step == 1) {
    ASSERT_OK(client.SetRows("table", LoDTensor::FromVector(all), Ramp({400, 256})));
  }
  ASSERT_OK(client.DeleteRows("table", LoDTensor::FromVector<int64_t>({step, 400 + step})));
  const SelectedRows rows =
      Must(SelectedRows::Create({0, step - 1, 401 + step}, 0, Ramp({3, 256}, step)));
  ASSERT_OK(
      client
          .Push({{"dense", Ramp({6, 4}, step)}, {"table", rows}}, {.position = Cat("batch ", step)})
          .Wait());
}

TEST(Format, VersionTwoOpensThroughItsChainAndTrainsOn) {
  const TempDir fresh, fixture;
  const Site reference(fresh, 1, {.trainers = 1});
  Client expected = reference.Connect({.rank = 0});
  for (int step = 1; step <= 3; ++step) {
    StepChainJob(expected, step);
    ASSERT_OK(expected.Checkpoint().Wait());
  }

  std::filesystem::copy(SLUICE_FIXTURES "/format2", fixture.path());
  EXPECT_EQ(Must(SummarizeCheckpoint(fixture.path())).files[0].bases.size(), 2);
  const Site site(fixture, 2, {.trainers = 1});
  Client client = site.Connect({.rank = 0});
  EXPECT_EQ(Must(client.Resume()).position, "batch 3");
  for (int step = 4; step <= 6; ++step) {
    for (const char* name : {"dense", "table"}) {
      EXPECT_TRUE(Same(Must(GetOne(client, name)), Must(GetOne(expected, name)))) << name;
    }
    for (Client* one : {&expected, &client}) StepChainJob(*one, step);
  }
}

checkpoint::Catalog CatalogOf(const std::vector<std::string>& names) {
  checkpoint::FileNames parts;
  for (const std::string& name : names) {
    parts.push_back(checkpoint::FileName::Parse(name + ".ckpt").value());
  }
  return checkpoint::Catalog(parts);
}

std::vector<std::string> NamesOf(const checkpoint::FileNames& parts) {
  std::vector<std::string> names;
  for (const auto& part : parts) names.push_back(std::filesystem::path(part.ToString()).stem());
  return names;
}

TEST(Catalog, PartsOfDifferentRunsOrStepsNeverMix) {
  const checkpoint::Catalog catalog =
      CatalogOf({"run1-step5-server0of2", "run1-step5-server1of2", "run1-step9-server0of2",
                 "run1-step10-server0of2", "run1-step10-server1of2", "run1-step20-server0of2",
                 "run2-step20-server1of2"});
  EXPECT_THAT(NamesOf(Must(catalog.Newest({0, 2}))),
              ElementsAre("run1-step10-server0of2", "run1-step10-server1of2"));
  EXPECT_THAT(NamesOf(catalog.Obsolete(2)), ElementsAre("run1-step9-server0of2"));
  EXPECT_THAT(NamesOf(catalog.Obsolete(1)),
              UnorderedElementsAre("run1-step9-server0of2", "run1-step5-server0of2",
                                   "run1-step5-server1of2"));
}

TEST(Catalog, SavesThatFailOnOneServerDoNotPileUp) {
  const checkpoint::Catalog catalog =
      CatalogOf({"run1-step900-server1of2", "run2-step1-server0of2", "run2-step1-server1of2",
                 "run2-step2-server0of2", "run2-step3-server0of2", "run2-step4-server0of2"});
  EXPECT_THAT(NamesOf(catalog.Obsolete(1)), ElementsAre("run2-step2-server0of2"));
  EXPECT_EQ(NamesOf(catalog.MissingFromNewer()).at(0), "run2-step4-server1of2");
}

TEST(Catalog, KeepsEachServersLastFileOfTheNewestStep) {
  const checkpoint::Catalog catalog =
      CatalogOf({"run1-step3-server0of3", "run1-step3-server1of3", "run1-step3-again1-server1of3",
                 "run1-step3-again2-server1of3", "run1-step3-again3-server1of3"});
  EXPECT_THAT(NamesOf(catalog.Obsolete(1)),
              UnorderedElementsAre("run1-step3-server1of3", "run1-step3-again1-server1of3"));
}

TEST(Catalog, PartsThatStandAloneAreKeptUntilEveryServerHasANewerOne) {
  const checkpoint::Catalog catalog =
      CatalogOf({"run1-save4-server0of1", "run2-save1-server0of2", "run2-save2-server0of2"});
  EXPECT_THAT(NamesOf(Must(catalog.Newest({0, 2}))), ElementsAre("run2-save2-server0of2"));
  EXPECT_THAT(NamesOf(Must(catalog.Newest({1, 2}))), ElementsAre("run1-save4-server0of1"));
  EXPECT_ERROR(catalog.Newest({0, 3}), kFailedPrecondition, "server 1 saved nothing");
  EXPECT_THAT(NamesOf(catalog.Obsolete(1)), ElementsAre("run2-save1-server0of2"));
}

TEST(Catalog, OnlyItsOwnNamesParse) {
  for (const char* name : {"../run1-step1-server0of1.ckpt", "run1-step1-server0of1.ckpt/../x",
                           "run1-step1-server1of1.ckpt", "run01-step1-server0of1.ckpt",
                           "run1-step1-server-1of1.ckpt", "run1-step1-server0of1.ckpt.partial"}) {
    EXPECT_FALSE(checkpoint::FileName::Parse(name)) << name;
  }
}

class HugeCheckpoint : public ::testing::TestWithParam<uint64_t> {};
INSTANTIATE_TEST_SUITE_P(MiB, HugeCheckpoint, ::testing::Values(2560, 4100));

TEST_P(HugeCheckpoint, IsSavedAndRestored) {
  const uint64_t bytes = GetParam() * kMiB;
  const TempDir folder;
  if (kSanitized || MemoryBudget::MachineBytes() < 4 * bytes ||
      std::filesystem::space(folder.path()).available < 2 * bytes) {
    GTEST_SKIP() << "needs an unsanitized build, " << 4 * bytes / kGiB << " GiB of memory, and "
                 << 2 * bytes / kGiB << " GiB of disk";
  }
  const LoDTensor tensor = Pattern(DType::kUInt8, {static_cast<int64_t>(bytes)});
  auto digest = [&] { return HashBytes({tensor.span<char>().data(), bytes}); };
  const uint64_t sent = digest();
  Site site(folder, 1);
  Client client = site.Connect();
  ASSERT_OK(client.Put({{"huge", tensor}}).Wait());
  ASSERT_OK(site.Stop(0));
  site.Start(0);
  std::memset(tensor.buffer().data(), 0, bytes);
  const Scope scope;
  scope.Set("huge", tensor);
  ASSERT_OK(client.Get({"huge"}, scope, {.in_place = true}).Wait());
  EXPECT_EQ(digest(), sent);
}

}  // namespace
}  // namespace sluice::test
