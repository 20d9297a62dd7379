#include "server/store/store.h"

#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

// No name holds a line break, so this is no variable's topic.
constexpr char kWeightsTopic[] = "\nweights";

using Split = std::shared_ptr<v1::Placement>;
using Declared = std::shared_ptr<DeclaredParameter>;

// A lookup may be answered from any scope above its own, so waiters are grouped by leaf.
std::string TopicOf(std::string_view path) { return std::string(LeafOf(path)); }

absl::Status IsParameter(const char* verb, const std::string& name) {
  return FailedPrecondition(verb, " ", Quote(name),
                            ": it is a declared parameter, which only gradients change");
}

}  // namespace

uint64_t Store::Entry::Version() const {
  const auto* declared = std::get_if<Declared>(&content);
  return declared != nullptr ? (*declared)->version() : puts;
}

v1::Placement Store::Locate(const std::string& name, const Entry& entry) {
  if (const auto* declared = std::get_if<Declared>(&entry.content)) return (*declared)->Locate();
  v1::Placement placement;
  if (const auto* split = std::get_if<Split>(&entry.content)) {
    placement = **split;
  } else {
    DescribeValue(name, std::get<Variable>(entry.content), *placement.mutable_shape());
    placement.set_parts(1);
  }
  placement.set_version(entry.puts);
  return placement;
}

void Store::Put(const CallPtr& call) {
  std::vector<Entry> replaced;
  const absl::Status status = Commit(*call, replaced);
  replaced.clear();
  if (status.ok() && waiting_.size() > 0) {
    for (const NamedVariable& value : call->values) waiting_.Wake(TopicOf(value.name));
    for (const v1::Placement& staged : call->request.put().staged()) {
      waiting_.Wake(TopicOf(staged.shape().name()));
    }
  }
  call->Finish(status);
}

absl::Status Store::Commit(Call& call, std::vector<Entry>& replaced) {
  std::vector<std::pair<const std::string*, Entry>> changes;
  changes.reserve(call.values.size());
  for (NamedVariable& value : call.values) {
    changes.emplace_back(&value.name, Entry{std::move(value.value)});
  }
  for (const v1::Placement& staged : call.request.put().staged()) {
    RETURN_IF_ERROR(ElementBytes(staged.shape()).status());
    changes.emplace_back(&staged.shape().name(), Entry{std::make_shared<v1::Placement>(staged)});
  }
  for (const auto& [name, entry] : changes) RETURN_IF_ERROR(CheckPath(*name));

  v1::Response& response = call.reply.response;
  MutexLock lock(mutex_);
  std::vector<PathMap<Entry>::iterator> slots;
  slots.reserve(changes.size());
  for (const auto& [name, entry] : changes) {
    const auto slot = slots.emplace_back(entries_.find(*name));
    if (slot != entries_.end() && std::holds_alternative<Declared>(slot->second.content)) {
      return IsParameter("put", *name);
    }
  }
  replaced.reserve(changes.size());
  for (size_t i = 0; i < changes.size(); ++i) {
    auto& [name, entry] = changes[i];
    Entry& slot = slots[i] != entries_.end() ? slots[i]->second : entries_[*name];
    if (std::holds_alternative<Split>(slot.content)) response.add_superseded(*name);
    entry.puts = slot.puts + 1;
    response.add_versions(entry.puts);
    replaced.push_back(std::exchange(slot, std::move(entry)));
  }
  response.set_commit(++commits_);
  return absl::OkStatus();
}

void Store::Get(const CallPtr& call) {
  DeferredReads deferred;
  const absl::StatusOr<bool> ready = Collect(call, deferred);
  if (!ready.ok()) return call->Finish(ready.status());
  if (!*ready) return;
  absl::Status status;
  if (!deferred.empty()) {
    const std::shared_lock one_step(weights_);
    for (const auto& [index, declared] : deferred) {
      call->reply.response.set_versions(static_cast<int>(index), declared->version());
      absl::StatusOr<Variable> value = declared->Read();
      status.Update(value.status());
      if (value.ok()) call->reply.values[index].value = *std::move(value);
    }
  }
  call->Finish(status);
}

absl::StatusOr<bool> Store::Collect(const CallPtr& call, DeferredReads& deferred) {
  const v1::Get& get = call->request.get();
  if (get.names_size() > kMaxValuesPerCall) {
    return ResourceExhausted("one call asks for ", get.names_size(), " variables; the limit is ",
                             kMaxValuesPerCall);
  }
  for (const std::string& name : get.names()) RETURN_IF_ERROR(CheckPath(name));
  std::vector<PathMap<Entry>::const_iterator> found;
  found.reserve(get.names_size());
  MutexLock lock(mutex_);
  for (const std::string& name : get.names()) {
    const auto entry = found.emplace_back(FindInherited(entries_, name));
    const bool exists = entry != entries_.end();
    if (exists && entry->second.Version() >= get.min_version()) continue;
    if (get.min_version() == 0) return NotFound("no variable ", Quote(name));
    const bool declared = exists && std::holds_alternative<Declared>(entry->second.content);
    RETURN_IF_ERROR(waiting_.Park(declared ? kWeightsTopic : TopicOf(name),
                                  {call, [this](const CallPtr& woken) { Get(woken); },
                                   [this](const Call& late) { return ExplainWait(late); }}));
    return false;
  }
  Reply& reply = call->reply;
  reply.values.reserve(found.size());
  for (int i = 0; i < get.names_size(); ++i) {
    const auto& [path, entry] = *found[i];
    const auto* variable = std::get_if<Variable>(&entry.content);
    const auto* declared = std::get_if<Declared>(&entry.content);
    const bool whole = variable != nullptr || (declared != nullptr && (*declared)->whole());
    if (get.placements_only() || !whole) {
      v1::Placement& placement = *reply.response.add_placements() = Locate(path, entry);
      placement.set_asked(get.names(i));
      continue;
    }
    if (declared != nullptr) deferred.emplace_back(reply.values.size(), *declared);
    reply.values.push_back({get.names(i), variable != nullptr ? *variable : Variable()});
    reply.response.add_versions(entry.puts);
  }
  return true;
}

absl::Status Store::ExplainWait(const Call& call) const {
  const v1::Get& get = call.request.get();
  const std::string waited = FormatSeconds(call.timeout);
  MutexLock lock(mutex_);
  for (const std::string& name : get.names()) {
    const auto entry = FindInherited(entries_, name);
    if (entry == entries_.end()) {
      return DeadlineExceeded("nobody put or declared ", Quote(name), " in ", waited);
    }
    if (const uint64_t version = entry->second.Version(); version < get.min_version()) {
      return DeadlineExceeded(Quote(name), " is still at version ", version, ", not ",
                              get.min_version(), ", after ", waited);
    }
  }
  return DeadlineExceeded("the variables arrived just after ", waited);
}

void Store::Delete(const CallPtr& call) {
  std::vector<Entry> removed;
  const absl::Status status = Remove(*call, removed);
  removed.clear();
  call->Finish(status);
}

absl::Status Store::Remove(Call& call, std::vector<Entry>& removed) {
  const std::string& name = call.request.delete_().name();
  const bool scope = call.request.delete_().scope();
  RETURN_IF_ERROR(CheckPath(name));
  v1::Response& response = call.reply.response;
  MutexLock lock(mutex_);
  const auto [begin, end] = scope ? ScopeRange(entries_, name) : entries_.equal_range(name);
  if (!scope && begin == end) return NotFound("no variable ", Quote(name));
  for (auto next = begin; next != end; ++next) {
    if (std::holds_alternative<Declared>(next->second.content)) {
      return IsParameter("delete", next->first);
    }
  }
  for (auto next = begin; next != end; ++next) {
    if (std::holds_alternative<Split>(next->second.content)) response.add_superseded(next->first);
    removed.push_back(std::move(next->second));
  }
  entries_.erase(begin, end);
  for (auto [next, last] = ScopeRange(publications_, name); scope && next != last; ++next) {
    response.add_superseded(next->first);
    next->second = {.version = next->second.version, .dropped = true};
  }
  response.set_commit(++commits_);
  return absl::OkStatus();
}

void Store::List(const CallPtr& call) {
  const std::string& scope = call->request.list().scope();
  auto& placements = *call->reply.response.mutable_placements();
  {
    MutexLock lock(mutex_);
    for (auto [next, end] = ScopeRange(entries_, scope); next != end; ++next) {
      *placements.Add() = Locate(next->first, next->second);
    }
    for (auto [next, end] = ScopeRange(publications_, scope); next != end; ++next) {
      for (const v1::Placement& variable : next->second.variables) {
        v1::Placement& listed = *placements.Add() = variable;
        listed.mutable_shape()->set_name(next->first + variable.shape().name());
        listed.set_version(next->second.version);
      }
    }
  }
  for (v1::Placement& placement : placements) placement.mutable_shape()->clear_lod();
  call->Finish();
}

absl::StatusOr<Declared> Store::AddTrainable(Declared trainable) {
  const std::string name = trainable->declaration().name();
  RETURN_IF_ERROR(CheckPath(name));
  {
    MutexLock lock(mutex_);
    entries_.try_emplace(name, Entry{std::move(trainable)});
  }
  waiting_.Wake(TopicOf(name));
  return FindTrainable(name);
}

absl::StatusOr<Declared> Store::FindTrainable(const std::string& name,
                                              const WaitQueue::Waiter* waiter) {
  MutexLock lock(mutex_);
  const auto found = entries_.find(name);
  if (found != entries_.end()) {
    if (const auto* declared = std::get_if<Declared>(&found->second.content)) return *declared;
    return FailedPrecondition("it is a stored variable, not a declared parameter");
  }
  if (waiter == nullptr) return NotFound("no such parameter is declared");
  RETURN_IF_ERROR(waiting_.Park(TopicOf(name), *waiter));
  return nullptr;
}

std::vector<Declared> Store::Trainables() const {
  std::vector<Declared> all;
  MutexLock lock(mutex_);
  for (const auto& [name, entry] : entries_) {
    if (const auto* declared = std::get_if<Declared>(&entry.content)) all.push_back(*declared);
  }
  return all;
}

void Store::WeightsChanged() {
  // A reader that saw the old version holds the lock until it is parked.
  { MutexLock lock(mutex_); }
  waiting_.Wake(kWeightsTopic);
}

}  // namespace sluice
