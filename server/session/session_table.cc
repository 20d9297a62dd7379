#include "server/session/session_table.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "core/status.h"

namespace sluice {
namespace {

// A client that still runs reconnects well within this.
constexpr absl::Duration kReconnectGrace = absl::Seconds(2);
// A record outlives its client's silence by this many heartbeat timeouts.
constexpr int kTimeoutsUntilForgotten = 20;
// With more records than this, those of lost clients that never wrote are dropped at once.
constexpr size_t kManyRecords = 16384;
// With its slot in a table that has just doubled. A record outlives the connection that paid for
// it.
constexpr uint64_t kBytesOfRecord = 512;

}  // namespace

SessionTable::~SessionTable() { budget_.RefundOverhead(records_.size() * kBytesOfRecord); }

absl::StatusOr<uint64_t> SessionTable::Connect(const Caller& caller,
                                               const std::set<uint64_t>& unfinished) {
  Actions actions;
  uint64_t first_epoch = 0;
  {
    MutexLock lock(mutex_);
    RETURN_IF_ERROR(closed_);
    const auto [entry, added] = records_.try_emplace(caller.client);
    Record& record = entry->second;
    if (caller.epoch <= record.epoch) return Unavailable("the client has a newer connection");
    if (added) {
      record.first_epoch = caller.epoch;
      budget_.AddOverhead(kBytesOfRecord);
    }
    first_epoch = record.first_epoch;
    record.epoch = caller.epoch;
    record.connected = true;
    record.reported_lost = false;
    record.last_heard = Clock::now();
    DropReads(record, caller, actions);
    DropAllBut(record, unfinished, actions);
  }
  Perform(std::move(actions));
  return first_epoch;
}

void SessionTable::Expect(uint64_t client) {
  MutexLock lock(mutex_);
  // It counts as connected, which gives it the whole heartbeat timeout.
  Record record = {.connected = true, .has_written = true, .last_heard = Clock::now()};
  if (records_.try_emplace(client, std::move(record)).second) budget_.AddOverhead(kBytesOfRecord);
}

void SessionTable::Heard(const Caller& caller) {
  MutexLock lock(mutex_);
  if (Record* record = Current(caller)) record->last_heard = Clock::now();
}

void SessionTable::Disconnect(const Caller& caller, bool for_good) {
  Actions actions;
  {
    MutexLock lock(mutex_);
    Record* record = Current(caller);
    if (record == nullptr) return;
    record->connected = false;
    record->closed = for_good;
    record->last_heard = Clock::now();
    for_good ? DropAllBut(*record, {}, actions) : DropReads(*record, caller, actions);
  }
  Perform(std::move(actions));
}

bool SessionTable::Announce(const Caller& caller, const v1::Request& request, ReplyCallback done,
                            std::shared_ptr<void> memory) {
  Reply answer;
  {
    MutexLock lock(mutex_);
    Record* record = Current(caller);
    if (record == nullptr) return false;
    auto found = record->calls.find(request.call());
    if (found != record->calls.end()) {
      Entry& entry = found->second;
      if (entry.state != Entry::State::kDone) {
        entry.done = std::move(done);
        return entry.state == Entry::State::kAnnounced;
      }
      answer = *entry.reply;
    } else if (!closed_.ok()) {
      answer.status = closed_;
    } else if (record->calls.size() >= kMaxCallsPerClient) {
      answer.status = ResourceExhausted("this client has ", record->calls.size(),
                                        " calls in flight, which is the limit");
    } else {
      const bool writes = TraitsOf(request).writes;
      record->has_written |= writes;
      record->calls[request.call()] = {
          .remember = writes, .done = std::move(done), .memory = std::move(memory)};
      if (request.ordered()) record->ordered.insert(request.call());
      return true;
    }
  }
  done(std::move(answer));
  return false;
}

void SessionTable::Deliver(const CallPtr& call) {
  const uint64_t id = call->id;
  call->done = [this, self = call.get()](Reply&& reply) { Complete(*self, std::move(reply)); };
  Actions actions;
  {
    MutexLock lock(mutex_);
    Record* record = Current(call->caller);
    if (record == nullptr) return;
    auto found = record->calls.find(id);
    if (found == record->calls.end() || found->second.state != Entry::State::kAnnounced) return;
    found->second.call = call;
    call->memory = found->second.memory;
    if (record->ordered.contains(id)) {
      found->second.state = Entry::State::kQueued;
      actions.start = TakeNextOrdered(*record);
    } else {
      found->second.state = Entry::State::kRunning;
      actions.start = call;
    }
  }
  Perform(std::move(actions));
}

void SessionTable::Forget(const Caller& caller, std::span<const uint64_t> calls) {
  Actions actions;
  {
    MutexLock lock(mutex_);
    Record* record = Current(caller);
    if (record == nullptr) return;
    for (const uint64_t call : calls) Drop(*record, call, actions);
    actions.start = TakeNextOrdered(*record);
  }
  Perform(std::move(actions));
}

void SessionTable::Close(const absl::Status& why) {
  MutexLock lock(mutex_);
  closed_ = why;
}

SessionTable::Losses SessionTable::Sweep(absl::Duration heartbeat_timeout) {
  Losses losses;
  MutexLock lock(mutex_);
  for (auto& [client, record] : records_) {
    const absl::Duration silence = Since(record.last_heard);
    const bool lost = record.closed || silence > heartbeat_timeout ||
                      (!record.connected && silence > kReconnectGrace);
    if (lost && !record.reported_lost) losses.lost.push_back(client);
    record.reported_lost = lost;
    const bool left = record.closed || silence > heartbeat_timeout;
    if (left && !record.reported_left) losses.left.emplace_back(client, !record.closed);
    record.reported_left = left;
    const bool dispensable =
        lost && !record.connected && !record.has_written && records_.size() > kManyRecords;
    if (record.closed || dispensable || silence > kTimeoutsUntilForgotten * heartbeat_timeout) {
      losses.forgotten.push_back(client);
    }
  }
  for (const uint64_t client : losses.forgotten) records_.erase(client);
  budget_.RefundOverhead(losses.forgotten.size() * kBytesOfRecord);
  return losses;
}

SessionTable::Usage SessionTable::usage() const {
  Usage usage;
  MutexLock lock(mutex_);
  for (const auto& [client, record] : records_) {
    usage.clients += record.connected;
    usage.calls += record.calls.size();
  }
  return usage;
}

SessionTable::Record* SessionTable::Current(const Caller& caller) {
  auto found = records_.find(caller.client);
  return found != records_.end() && found->second.epoch == caller.epoch ? &found->second : nullptr;
}

void SessionTable::Drop(Record& record, uint64_t call, Actions& actions) {
  auto found = record.calls.find(call);
  if (found == record.calls.end()) return;
  if (found->second.state == Entry::State::kRunning) {
    found->second.done = nullptr;
    actions.cancel.push_back(found->second.call);
  } else {
    record.calls.erase(found);
    record.ordered.erase(call);
  }
}

void SessionTable::DropAllBut(Record& record, const std::set<uint64_t>& kept, Actions& actions) {
  for (auto next = record.calls.begin(); next != record.calls.end();) {
    const uint64_t call = (next++)->first;
    if (!kept.contains(call)) Drop(record, call, actions);
  }
  actions.start = TakeNextOrdered(record);
}

void SessionTable::DropReads(Record& record, const Caller& caller, Actions& actions) {
  // A read that is sent again could otherwise fall behind a write that it came before.
  const bool orders_a_write =
      std::any_of(record.ordered.begin(), record.ordered.end(),
                  [&](uint64_t call) { return record.calls.at(call).remember; });
  if (caller.rank >= 0 || orders_a_write) return;
  record.ordered.clear();
  for (auto next = record.calls.begin(); next != record.calls.end();) {
    const auto entry = next++;
    if (entry->second.remember) continue;
    if (entry->second.state == Entry::State::kRunning) actions.cancel.push_back(entry->second.call);
    record.calls.erase(entry);
  }
}

CallPtr SessionTable::TakeNextOrdered(Record& record) {
  if (record.ordered.empty()) return nullptr;
  Entry& first = record.calls.at(*record.ordered.begin());
  if (first.state != Entry::State::kQueued) return nullptr;
  first.state = Entry::State::kRunning;
  return first.call;
}

void SessionTable::Perform(Actions actions) {
  for (const CallPtr& call : actions.cancel) hooks_.cancel(*call);
  if (actions.start == nullptr) return;
  // Finishing one call starts the next, so a long queue is run by a loop, not by recursion.
  thread_local std::deque<std::pair<SessionTable*, CallPtr>> ready;
  ready.emplace_back(this, std::move(actions.start));
  if (ready.size() > 1) return;
  for (; !ready.empty(); ready.pop_front()) {
    const auto& [table, call] = ready.front();
    table->hooks_.start(call);
  }
}

void SessionTable::Complete(const Call& finished, Reply&& reply) {
  const uint64_t call = finished.id;
  ReplyCallback done;
  Actions actions;
  {
    MutexLock lock(mutex_);
    auto record = records_.find(finished.caller.client);
    if (record == records_.end()) return;
    auto entry = record->second.calls.find(call);
    // After DropReads, the entry may be that of a later attempt.
    if (entry == record->second.calls.end() || entry->second.call.get() != &finished) return;
    done = std::exchange(entry->second.done, nullptr);
    if (done && entry->second.remember) {
      entry->second.state = Entry::State::kDone;
      entry->second.call = nullptr;
      entry->second.reply = std::make_unique<Reply>(reply);
    } else {
      record->second.calls.erase(entry);
    }
    record->second.ordered.erase(call);
    actions.start = TakeNextOrdered(record->second);
  }
  if (done) done(std::move(reply));
  Perform(std::move(actions));
}

}  // namespace sluice
