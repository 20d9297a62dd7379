#include "server/replication/journal.h"

#include "server/call.h"

namespace sluice {

v1::AppliedCall& AddApplied(v1::JournalEntry& entry, uint64_t client, uint64_t call) {
  v1::AppliedCall& applied = *entry.add_applied();
  applied.set_client(client);
  applied.set_call(call);
  return applied;
}

void AddAnswer(v1::JournalEntry& entry, const Call& call) {
  *AddApplied(entry, call.caller.client, call.id).mutable_response() = call.reply.response;
}

void Journal::Lead(uint64_t term) {
  MutexLock lock(mutex_);
  own_term_ = term;
  leads_ = true;
}

void Journal::set_listener(Listener listener) {
  MutexLock lock(mutex_);
  has_listener_ = listener != nullptr;
  listener_.swap(listener);
}

uint64_t Journal::term() const {
  MutexLock lock(mutex_);
  return last_term_;
}

void Journal::Write(v1::JournalEntry entry, std::vector<NamedVariable> values) {
  if (!leads_) return;
  MutexLock lock(mutex_);
  Append({std::move(entry), std::move(values)});
}

void Journal::WriteCalls(Calls calls) {
  if (!leads_) return;
  JournalRecord record;
  for (const Call* call : calls) {
    v1::JournalEntry::Requests::Sent& sent = *record.entry.mutable_requests()->add_sent();
    sent.set_client(call->caller.client);
    sent.set_rank(call->caller.rank);
    *sent.mutable_request() = call->original->request;
    sent.set_values(call->original->values.size());
    std::ranges::copy(call->original->values, std::back_inserter(record.values));
    // Its answer counts a step that is applying, whose entry a backup may get only afterwards.
    if (sent.request().has_edit() && sent.request().edit().phase() == v1::Edit::RESERVE)
      AddAnswer(record.entry, *call);
  }
  MutexLock lock(mutex_);
  Append(std::move(record));
}

void Journal::WriteClient(uint64_t client, v1::JournalEntry::Client::Event event) {
  if (!leads_) return;
  v1::JournalEntry entry;
  entry.mutable_client()->set_id(client);
  entry.mutable_client()->set_event(event);
  Write(std::move(entry));
}

void Journal::CancelEdit(uint64_t client, uint64_t ticket) {
  if (!leads_) return;
  JournalRecord record;
  v1::JournalEntry::Requests::Sent& sent = *record.entry.mutable_requests()->add_sent();
  sent.set_client(client);
  sent.set_rank(-1);
  sent.mutable_request()->mutable_edit()->set_phase(v1::Edit::CANCEL);
  sent.mutable_request()->mutable_edit()->set_ticket(ticket);
  MutexLock lock(mutex_);
  if (reserved_edits_.contains({client, ticket})) Append(std::move(record));
}

void Journal::Append(JournalRecord record) {
  record.entry.set_position(position_ + 1);
  record.entry.set_term(own_term_);
  record.entry.mutable_forgotten()->Swap(&forgotten_);
  const auto shared = std::make_shared<const JournalRecord>(std::move(record));
  Track(shared);
  if (listener_) listener_(shared);
}

void Journal::Follow(const RecordPtr& record) {
  MutexLock lock(mutex_);
  for (const v1::AppliedCall& call : record->entry.forgotten())
    applied_->Remove(call.client(), call.call());
  Track(record);
}

void Journal::Track(const RecordPtr& record) {
  const v1::JournalEntry& entry = record->entry;
  if (entry.position() != 0) {
    position_ = entry.position();
    last_term_ = entry.term();
  }
  for (const v1::AppliedCall& call : entry.applied()) applied_->Add(call);
  if (entry.client().event() == v1::JournalEntry::Client::FORGOTTEN)
    applied_->RemoveClient(entry.client().id());
  TrackOpenWork(record);
}

void Journal::TrackOpenWork(const RecordPtr& record) {
  const v1::JournalEntry& entry = record->entry;
  if (entry.has_step() || entry.restored()) open_shares_.clear();
  if (entry.has_share()) {
    std::vector<RecordPtr>& share = open_shares_[entry.share().push().rank()];
    if (!entry.share().adds()) share.clear();
    share.push_back(record);
  }
  if (entry.has_admitted()) {
    const auto share = open_shares_.find(entry.admitted().rank());
    if (share != open_shares_.end() && !share->second.back()->entry.share().push().end_step())
      open_shares_.erase(share);
  }
  for (const v1::JournalEntry::Requests::Sent& sent : entry.requests().sent()) {
    if (!sent.request().has_edit()) continue;
    const EditKey key = {sent.client(), sent.request().edit().ticket()};
    if (sent.request().edit().phase() == v1::Edit::RESERVE) {
      reserved_edits_[key] = record;
    } else {
      reserved_edits_.erase(key);
    }
  }
}

void Journal::NoteAnswers(Calls calls) {
  if (!enabled()) return;
  for (const Call* call : calls) {
    v1::AppliedCall applied;
    applied.set_client(call->caller.client);
    // A declaration may be made twice, and its answer is complete only later.
    if (!std::holds_alternative<DeclareCommand>(call->command)) applied.set_call(call->id);
    *applied.mutable_response() = call->reply.response;
    MutexLock lock(mutex_);
    applied_->Add(applied);
  }
}

std::optional<v1::AppliedCall> Journal::FindApplied(uint64_t client, uint64_t call) const {
  MutexLock lock(mutex_);
  const v1::AppliedCall* applied = applied_->Find(client, call);
  return applied != nullptr ? std::optional(*applied) : std::nullopt;
}

bool Journal::LeaveOutApplied(Call& call) const {
  std::optional<v1::AppliedCall> applied = FindApplied(call.caller.client, call.id);
  if (!applied) return true;
  v1::Response& response = call.reply.response;
  if (applied->has_response()) {
    response = std::move(*applied->mutable_response());
    call.reply.status = absl::OkStatus();
    return false;
  }
  response.set_pushed(applied->pushed());
  auto* train = std::get_if<TrainCommand>(&call.command);
  if (train == nullptr) return true;
  if (applied->pushed()) {
    train->pushes = false;
    train->gradients.clear();
  }
  train->read_only |= applied->recorded();
  if (applied->recorded() && train->if_stamp)
    response.set_stamp(*std::exchange(train->if_stamp, {}));
  return true;
}

std::vector<uint64_t> Journal::Clients() const {
  MutexLock lock(mutex_);
  return applied_->Clients();
}

void Journal::ForgetLocked(uint64_t client, uint64_t call) {
  if (!applied_->Remove(client, call)) return;
  v1::AppliedCall& forgotten = *forgotten_.Add();
  forgotten.set_client(client);
  forgotten.set_call(call);
}

void Journal::Forget(uint64_t client, std::span<const uint64_t> calls) {
  if (!leads_) return;
  MutexLock lock(mutex_);
  for (const uint64_t call : calls) ForgetLocked(client, call);
}

void Journal::ForgetAllBut(uint64_t client, const std::set<uint64_t>& kept) {
  if (!leads_) return;
  MutexLock lock(mutex_);
  for (const uint64_t call : applied_->CallsOf(client)) {
    if (!kept.contains(call)) ForgetLocked(client, call);
  }
}

std::vector<RecordPtr> Journal::Export(v1::CopyState& state) const {
  MutexLock lock(mutex_);
  state.set_position(position_);
  state.set_term(last_term_);
  applied_->Export(*state.mutable_applied());
  std::vector<RecordPtr> open;
  const auto add = [&](JournalRecord record) {
    record.entry.clear_position();
    record.entry.clear_applied();
    record.entry.clear_forgotten();
    for (int i = 0; i < record.entry.requests().sent_size(); ++i)
      record.entry.mutable_requests()->mutable_sent(i)->mutable_request()->clear_call();
    open.push_back(std::make_shared<const JournalRecord>(std::move(record)));
  };
  for (const auto& [rank, share] : open_shares_) {
    for (const RecordPtr& record : share) add(*record);
  }
  for (const auto& [key, record] : reserved_edits_) add(*record);
  return open;
}

void Journal::Import(const v1::CopyState& state) {
  MutexLock lock(mutex_);
  position_ = state.position();
  last_term_ = state.term();
  for (const v1::AppliedCall& call : state.applied()) applied_->Add(call);
}

}  // namespace sluice
