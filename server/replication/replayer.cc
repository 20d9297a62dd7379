#include "server/replication/replayer.h"

#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/loader.h"

namespace sluice {
namespace {

// A backup cannot refuse an entry, so it may pass the limit by this part of it before it gives up.
constexpr uint64_t kLimitPerOverdraft = 16;

}  // namespace

absl::Status Replayer::Load(const std::string& path, const v1::CopyState& state) {
  std::vector<checkpoint::FileChain> files(1);
  ASSIGN_OR_RETURN(checkpoint::FileReader file, checkpoint::FileReader::Open(path));
  files[0].push_back(std::move(file));
  checkpoint::LoadSource source(files, engine_.index.get(), engine_.budget);
  ASSIGN_OR_RETURN(const ServerImage image, checkpoint::LoadImage(source));
  RETURN_IF_ERROR(engine_.commit_point.Commit(CommitPoint::Extent::kEverything,
                                              [&] { return engine_.store.PrepareImport(image); }));
  engine_.store.ImportLive(image, state);
  engine_.job.ImportLive(state);
  checkpoints_ = state.checkpoints();
  restored_job_ = image.job;
  return absl::OkStatus();
}

absl::Status Replayer::Replay(const RecordPtr& record) {
  const MemoryBudget& budget = engine_.budget;
  if (budget.overdrawn() > budget.limit() / kLimitPerOverdraft) {
    return ResourceExhausted("the server is past its limit of ", FormatBytes(budget.limit()),
                             "; raise --max-memory or add servers");
  }
  MemoryBudget::Reservation none(budget);
  const MemoryBudget::Spending spending({.first = &none, .promised = true});
  RETURN_IF_ERROR(Apply(*record));
  engine_.commit_point.journal().Follow(record);
  return absl::OkStatus();
}

absl::Status Replayer::Apply(const JournalRecord& record) {
  const v1::JournalEntry& entry = record.entry;
  switch (entry.change_case()) {
    case v1::JournalEntry::kRequests:
      return ServeRequests(record);
    case v1::JournalEntry::kStep:
    case v1::JournalEntry::kPush:
    case v1::JournalEntry::kShare:
    case v1::JournalEntry::kAdmitted:
    case v1::JournalEntry::kLeft:
      return job_.Replay(record);
    case v1::JournalEntry::kUses:
      return reader_.Replay(record);
    case v1::JournalEntry::kRestored:
      return Aborted("the primary has returned to a checkpoint");
    case v1::JournalEntry::kClient:
      ApplyClientEvent(entry.client());
      break;
    case v1::JournalEntry::kGivenUp:
      engine_.store.uploads().GiveUp(entry.given_up());
      break;
    case v1::JournalEntry::kRun:
      engine_.job.BeginRun(entry.run().number());
      *checkpoints_.mutable_origin() = entry.run().files();
      break;
    case v1::JournalEntry::CHANGE_NOT_SET:
      break;
  }
  return absl::OkStatus();
}

absl::Status Replayer::ServeRequests(const JournalRecord& record) {
  const ServerIndex index = engine_.index.get();
  std::span<const NamedVariable> values = record.values;
  // The calls of several writers wait for each other, and end with the last.
  const auto outcomes = std::make_shared<std::vector<absl::Status>>();
  for (const v1::JournalEntry::Requests::Sent& sent : record.entry.requests().sent()) {
    if (sent.values() > values.size() || !TraitsOf(sent.request()).journaled)
      return InvalidArgument("the entry is malformed");
    const Caller caller = {.client = sent.client(),
                           .rank = sent.rank(),
                           .server_index = index.index,
                           .server_count = index.count,
                           .blocking = true};
    serve_(caller, sent.request(), {values.begin(), values.begin() + sent.values()},
           [outcomes, declares = sent.request().has_declare()](const absl::Status& status) {
             // Of two clients that declare a name at once, the second may be refused afterwards.
             outcomes->push_back(declares && absl::IsAlreadyExists(status) ? absl::OkStatus()
                                                                           : status);
           });
    values = values.subspan(sent.values());
  }
  if (std::ssize(*outcomes) != record.entry.requests().sent_size())
    return DataLoss("a request waits for what the primary had");
  for (const absl::Status& outcome : *outcomes) RETURN_IF_ERROR(outcome);
  return absl::OkStatus();
}

void Replayer::ApplyClientEvent(const v1::JournalEntry::Client& client) {
  if (client.event() == v1::JournalEntry::Client::LEFT) {
    engine_.store.review().ClientLeft(client.id(), /*silent=*/false);
  } else if (client.event() == v1::JournalEntry::Client::FORGOTTEN) {
    engine_.store.uploads().Orphan(client.id());
  } else {
    monitor_.ClientGone(client.id(), /*for_good=*/true);
  }
}

}  // namespace sluice
