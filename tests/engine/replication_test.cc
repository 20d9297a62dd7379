// A primary and its backups as bare engines, with the journal's entries carried by hand.

#include <fcntl.h>

#include <future>

#include "server/engine.h"
#include "server/replication/backup_pace.h"
#include "server/replication/partition_copy.h"
#include "tests/support/testing.h"
#include "transport/messages/declarations.h"

namespace sluice::test {
namespace {

using Values = std::vector<NamedVariable>;

struct Sent {
  v1::Request request;
  Values values;
};

// One client's calls, which it can send again to another engine.
class Session {
 public:
  Session(uint64_t client, int rank) : caller_{.client = client, .rank = rank, .server_count = 1} {}

  void Connect(Engine& engine) {
    engine_ = &engine;
    ++caller_.epoch;
    v1::Hello hello;
    hello.add_unfinished(last_.request.call());
    Must(engine.clients().Connect(caller_, hello));
  }

  std::future<Reply> Start(Sent sent) {
    sent.request.set_call(last_.request.call() + 1);
    last_ = std::move(sent);
    return Repeat();
  }

  std::future<Reply> Repeat() {
    const auto reply = std::make_shared<std::promise<Reply>>();
    if (engine_->Announce(caller_, last_.request,
                          [reply](Reply&& got) { reply->set_value(std::move(got)); }))
      engine_->Deliver(caller_, last_.request, last_.values);
    return reply->get_future();
  }

  Reply Ask(Sent sent) {
    Reply reply = Start(std::move(sent)).get();
    EXPECT_OK(reply.status);
    return reply;
  }

 private:
  Caller caller_;
  Engine* engine_ = nullptr;
  Sent last_;
};

Sent PutOf(float value) {
  Sent sent = {.values = {{"v", Filled({3}, value)}}};
  sent.request.mutable_put();
  return sent;
}

Sent GetOf(const std::string& name) {
  Sent sent;
  sent.request.mutable_get()->add_names(name);
  return sent;
}

Sent DeclarationOfDense() {
  Sent sent = {.values = {{"w", Filled({4}, 0)}}};
  *sent.request.mutable_declare() = EncodeDense("w", {4}, Sgd{.lr = 1});
  return sent;
}

Sent PushOf(float gradient, bool end_step = true) {
  Sent sent = {.values = {{"w", Filled({4}, gradient)}}};
  v1::Train& train = *sent.request.mutable_train();
  train.set_gradients(1);
  train.set_end_step(end_step);
  train.set_samples(1);
  if (end_step) train.add_pull("w");
  return sent;
}

float FirstOf(const Reply& reply) {
  return ToFloats(std::get<LoDTensor>(reply.values.at(0).value))[0];
}

class Replication : public ::testing::Test {
 protected:
  void Begin(int trainers, Mode mode = Mode::kSync, bool saves = false) {
    options_ = {.trainers = trainers, .mode = mode, .threads = 2, .server_count = 1};
    if (saves) options_.checkpoint_dir = folder_ / "saved";
    resources_ = std::make_shared<ServerResources>(options_);
    primary_ = NewEngine();
    ASSERT_OK(primary_->Open());
    primary_->Lead(1);
    Serve(*primary_);
  }

  std::unique_ptr<Engine> NewEngine() {
    return std::make_unique<Engine>(options_, resources_, PartitionIdentity{1, 2});
  }

  void Serve(Engine& engine) {
    engine.gate().Set(AnswerGate::kEverything, Deadline::max());
    engine.journal().set_listener([this](const RecordPtr& record) {
      MutexLock lock(mutex_);
      written_.push_back(record);
    });
  }

  void CopyToBackup() {
    PartitionCopy copy = Must(primary_->TakeCopy());
    const File file = Must(File::Open(folder_ / "copy", O_WRONLY | O_CREAT | O_TRUNC));
    ASSERT_OK(std::move(copy.snapshot).Write(copy.index, {}, BufferedWriter(file)));
    backup_ = NewEngine();
    ASSERT_OK(backup_->OpenAsBackup());
    ASSERT_OK(backup_->replayer().Load(file.path(), copy.state));
    for (const RecordPtr& record : copy.open_work) ASSERT_OK(backup_->replayer().Replay(record));
  }

  // The backup gets what has been written, and takes over. The sessions connect to it. The primary
  // before does not hear of that.
  void FailOver(std::initializer_list<Session*> sessions) {
    primary_->journal().set_listener(nullptr);
    for (const RecordPtr& record : TakeWritten()) {
      if (record->entry.position() <= backup_->journal().position()) continue;
      ASSERT_OK(backup_->replayer().Replay(record));
    }
    Serve(*backup_);
    backup_->TakeOver(++term_);
    replaced_ = std::exchange(primary_, std::move(backup_));
    for (Session* session : sessions) session->Connect(*primary_);
  }

  std::vector<RecordPtr> TakeWritten() {
    MutexLock lock(mutex_);
    return std::exchange(written_, {});
  }

  Session Connect(int rank) {
    Session session(++last_client_, rank);
    session.Connect(*primary_);
    return session;
  }

  Engine& primary() { return *primary_; }
  Engine& replaced() { return *replaced_; }

 private:
  const TempDir folder_;
  Mutex mutex_;
  std::vector<RecordPtr> written_;
  ServerOptions options_;
  std::shared_ptr<ServerResources> resources_;
  std::unique_ptr<Engine> primary_;
  std::unique_ptr<Engine> backup_;
  std::unique_ptr<Engine> replaced_;
  uint64_t term_ = 1;
  uint64_t last_client_ = 0;
};

TEST_F(Replication, APutThatIsSentAgainAppliesOnceThroughTheJournalAndThroughACopy) {
  Begin(0);
  Session writer = Connect(-1);
  CopyToBackup();
  writer.Ask(PutOf(1));
  writer.Ask(PutOf(2));
  for (int failovers = 0; failovers < 2; ++failovers) {
    FailOver({&writer});
    EXPECT_EQ(writer.Repeat().get().response.versions(0), 2);
    CopyToBackup();
  }
  EXPECT_EQ(writer.Ask(GetOf("v")).response.versions(0), 2);
}

TEST_F(Replication, AnAnswerWaitsForTheBackupAndForTheLease) {
  Begin(0);
  Session writer = Connect(-1);
  AnswerGate& gate = primary().gate();
  gate.Set(0, Deadline::max());
  std::future<Reply> put = writer.Start(PutOf(1));
  for (const auto& [limit, lease] : {std::pair(0, Deadline::max()), std::pair(1, Clock::now())}) {
    gate.Set(limit, lease);
    gate.Release();
    EXPECT_EQ(put.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  }
  gate.Set(1, Deadline::max());
  gate.Release();
  EXPECT_OK(put.get().status);
}

TEST_F(Replication, AReplacedPrimaryCannotSaveOverWhatItsSuccessorHasSaved) {
  Begin(0, Mode::kSync, /*saves=*/true);
  Session writer = Connect(-1);
  CopyToBackup();
  writer.Ask(PutOf(1));
  Session cut_off = Connect(-1);
  FailOver({&writer});
  writer.Ask(PutOf(2));
  ASSERT_OK(primary().Close());
  cut_off.Ask(PutOf(3));
  EXPECT_OK(replaced().Close());

  Begin(0, Mode::kSync, /*saves=*/true);
  EXPECT_EQ(FirstOf(Connect(-1).Ask(GetOf("v"))), 2);
}

TEST_F(Replication, ASynchronousStepTravelsAsOneSumAndIsAnsweredAgain) {
  Begin(2);
  Session first = Connect(0);
  Session second = Connect(1);
  first.Ask(DeclarationOfDense());
  CopyToBackup();
  TakeWritten();
  std::future<Reply> waiting = first.Start(PushOf(2));
  second.Ask(PushOf(4));
  EXPECT_EQ(FirstOf(waiting.get()), -3);
  EXPECT_EQ(primary().journal().position(), 4);
  FailOver({&first, &second});
  const Reply again = first.Repeat().get();
  EXPECT_TRUE(again.response.pushed());
  EXPECT_EQ(FirstOf(again), -3);
  EXPECT_EQ(primary().Status().step(), 1);
}

TEST_F(Replication, GradientsThatWereAcknowledgedBeforeTheStepSurviveAndOthersAreSentAgain) {
  Begin(2);
  Session first = Connect(0);
  Session second = Connect(1);
  first.Ask(DeclarationOfDense());
  first.Ask(PushOf(8, /*end_step=*/false));
  CopyToBackup();
  second.Ask(PushOf(16, /*end_step=*/false));
  first.Start(PushOf(2));
  FailOver({&first, &second});
  std::future<Reply> resent = first.Repeat();
  EXPECT_OK(second.Repeat().get().status);
  second.Ask(PushOf(4));
  EXPECT_EQ(FirstOf(resent.get()), -15);
}

TEST_F(Replication, AnAsynchronousPushThatIsSentAgainAppliesOnce) {
  Begin(1, Mode::kAsync);
  Session trainer = Connect(0);
  CopyToBackup();
  trainer.Ask(DeclarationOfDense());
  trainer.Ask(PushOf(1));
  trainer.Ask(PushOf(2));
  FailOver({&trainer});
  EXPECT_EQ(FirstOf(trainer.Repeat().get()), -3);
  EXPECT_EQ(primary().Status().trainers(0).steps(), 2);
}

TEST_F(Replication, EachLookupCountsOnceTowardsAdmission) {
  Begin(1);
  Session trainer = Connect(0);
  Sent declaration;
  *declaration.request.mutable_declare() = EncodeTable("t", {.width = 2, .admit_after = 3});
  trainer.Ask(declaration);
  Sent lookup = {.values = {{"t", LoDTensor::FromVector<int64_t>({5})}}};
  lookup.request.mutable_train();
  trainer.Ask(lookup);
  CopyToBackup();
  trainer.Ask(lookup);
  FailOver({&trainer});
  EXPECT_OK(trainer.Repeat().get().status);
  EXPECT_EQ(primary().Status().tables(0).rows(), 0);
  trainer.Ask(lookup);
  EXPECT_EQ(primary().Status().tables(0).rows(), 1);
}

TEST_F(Replication, AnEditThatIsReservedCanBeCommittedOnTheNextPrimary) {
  Begin(1);
  Session trainer = Connect(0);
  trainer.Ask(DeclarationOfDense());
  Sent edit = {.values = {{"w", Filled({4}, 9)}}};
  edit.request.mutable_edit()->set_kind(v1::Edit::SET_VALUE);
  edit.request.mutable_edit()->add_names("w");
  edit.request.mutable_edit()->set_ticket(3);
  edit.request.mutable_edit()->set_phase(v1::Edit::RESERVE);
  trainer.Ask(edit);
  CopyToBackup();
  FailOver({&trainer});
  edit.values.clear();
  edit.request.mutable_edit()->set_phase(v1::Edit::COMMIT);
  trainer.Ask(edit);
  EXPECT_EQ(FirstOf(trainer.Ask(PushOf(1))), 8);
}

TEST(BackupPace, CatchesUpWithAPrimaryThatWritesWheneverItMay) {
  BackupPace pace(1000);
  uint64_t written = 0;
  while (written < pace.limit()) pace.OnWritten(++written, 10);
  EXPECT_EQ(written, 101);
  uint64_t applied = 0;
  for (pace.OnApplied(applied); !pace.holds_answers(); pace.OnApplied(++applied)) {
    ASSERT_LT(applied, 300);
    // No answer waits for more than two of the backup's entries.
    ASSERT_GE(pace.limit() + 1, written);
    if (written <= pace.limit()) pace.OnWritten(++written, 10);
  }
  EXPECT_EQ(pace.limit(), applied);
}

}  // namespace
}  // namespace sluice::test
