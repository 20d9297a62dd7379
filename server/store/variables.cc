#include "server/store/variables.h"

#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

// No name holds a line break, so this is no variable's topic.
constexpr char kUpdateTopic[] = "\nupdate";

// A lookup may be answered from any scope above its own, so waiters are grouped by leaf.
std::string TopicOf(std::string_view path) { return std::string(LeafOf(path)); }

absl::Status IsParameter(const char* verb, const std::string& name) {
  return FailedPrecondition(verb, " ", Quote(name),
                            ": it is a declared parameter, which only gradients change");
}

}  // namespace

uint64_t Variables::Entry::Version() const {
  const auto* parameter = std::get_if<ParameterPtr>(&content);
  return parameter != nullptr ? (*parameter)->version() : puts;
}

v1::Placement Variables::Entry::Locate(const std::string& name) const {
  if (const auto* parameter = std::get_if<ParameterPtr>(&content)) return (*parameter)->Locate();
  v1::Placement placement;
  if (const auto* split = std::get_if<Split>(&content)) {
    placement = **split;
  } else {
    DescribeValue(name, std::get<Variable>(content), *placement.mutable_shape());
    placement.set_parts(1);
  }
  placement.set_version(puts);
  return placement;
}

absl::StatusOr<Change> Variables::PreparePut(PutCommand& put, v1::Response& response) {
  struct Write {
    const std::string* name;
    // After the commit, this is the entry that was replaced.
    Entry entry;
    // Null for a new name.
    Entry* slot = nullptr;
  };
  std::vector<Write> writes;
  writes.reserve(put.values.size() + put.staged.size());
  for (NamedVariable& value : put.values) writes.push_back({&value.name, {std::move(value.value)}});
  for (const v1::Placement& staged : put.staged) {
    writes.push_back({&staged.shape().name(), {std::make_shared<v1::Placement>(staged)}});
  }
  MutexLock lock(mutex_);
  for (Write& write : writes) {
    const auto found = entries_.find(*write.name);
    if (found == entries_.end()) continue;
    write.slot = &found->second;
    if (std::holds_alternative<ParameterPtr>(write.slot->content)) {
      return IsParameter("put", *write.name);
    }
  }
  return [this, writes = std::move(writes), &response]() mutable {
    MutexLock committing(mutex_);
    for (Write& write : writes) {
      Entry& slot = write.slot != nullptr ? *write.slot : entries_[*write.name];
      if (std::holds_alternative<Split>(slot.content)) response.add_superseded(*write.name);
      write.entry.puts = slot.puts + 1;
      response.add_versions(write.entry.puts);
      std::swap(slot, write.entry);
    }
    size_ = entries_.size();
  };
}

absl::StatusOr<Change> Variables::PrepareDelete(const DeleteCommand& command,
                                                v1::Response& response) {
  const std::string& name = command.name;
  MutexLock lock(mutex_);
  const auto range = command.scope ? ScopeRange(entries_, name) : entries_.equal_range(name);
  if (!command.scope && range.first == range.second) return NotFound("no variable ", Quote(name));
  for (auto next = range.first; next != range.second; ++next) {
    if (std::holds_alternative<ParameterPtr>(next->second.content)) {
      return IsParameter("delete", next->first);
    }
  }
  return [this, range, &response, removed = PathMap<Entry>()]() mutable {
    MutexLock committing(mutex_);
    for (auto next = range.first; next != range.second;) {
      if (std::holds_alternative<Split>(next->second.content)) response.add_superseded(next->first);
      removed.insert(removed.end(), entries_.extract(next++));
    }
    size_ = entries_.size();
  };
}

Change Variables::PrepareAdd(ParameterPtr parameter) {
  MutexLock lock(mutex_);
  if (entries_.contains(parameter->name())) return nullptr;
  return [this, parameter = std::move(parameter)] {
    MutexLock committing(mutex_);
    SetParameter(parameter);
  };
}

void Variables::SetParameter(const ParameterPtr& parameter) {
  entries_[parameter->name()] = {parameter};
  size_ = entries_.size();
  if (parameter->declaration().table().admit_after() > 1) counts_sightings_ = true;
}

absl::StatusOr<bool> Variables::Collect(const CallPtr& call, const GetCommand& get,
                                        const WaitQueue::Resume& again,
                                        FoundParameters& parameters) {
  std::vector<PathMap<Entry>::const_iterator> found;
  found.reserve(get.names.size());
  MutexLock lock(mutex_);
  for (const std::string& name : get.names) {
    const auto entry = found.emplace_back(FindInherited(entries_, name));
    const bool exists = entry != entries_.end();
    if (exists && entry->second.Version() >= get.min_version) continue;
    if (get.min_version == 0) return NotFound("no variable ", Quote(name));
    const bool declared = exists && std::holds_alternative<ParameterPtr>(entry->second.content);
    RETURN_IF_ERROR(waiting_.Park(
        declared ? kUpdateTopic : TopicOf(name),
        {call, again, [this, &get](const Call& late) { return ExplainWait(get, late.timeout); }}));
    return false;
  }
  Reply& reply = call->reply;
  reply.values.reserve(found.size());
  for (size_t i = 0; i < found.size(); ++i) {
    const auto& [path, entry] = *found[i];
    const auto* variable = std::get_if<Variable>(&entry.content);
    const auto* parameter = std::get_if<ParameterPtr>(&entry.content);
    const bool whole = variable != nullptr || (parameter != nullptr && (*parameter)->whole());
    if (get.placements_only || !whole) {
      v1::Placement& placement = *reply.response.add_placements() = entry.Locate(path);
      placement.set_asked(get.names[i]);
      continue;
    }
    if (parameter != nullptr) parameters.emplace_back(reply.values.size(), *parameter);
    reply.values.push_back({get.names[i], variable != nullptr ? *variable : Variable()});
    reply.response.add_versions(entry.puts);
  }
  return true;
}

absl::Status Variables::ExplainWait(const GetCommand& get, absl::Duration waited) const {
  const std::string seconds = FormatSeconds(waited);
  MutexLock lock(mutex_);
  for (const std::string& name : get.names) {
    const auto entry = FindInherited(entries_, name);
    if (entry == entries_.end()) {
      return DeadlineExceeded("nobody put or declared ", Quote(name), " in ", seconds);
    }
    if (const uint64_t version = entry->second.Version(); version < get.min_version) {
      return DeadlineExceeded(Quote(name), " is still at version ", version, ", not ",
                              get.min_version, ", after ", seconds);
    }
  }
  return DeadlineExceeded("the variables arrived just after ", seconds);
}

void Variables::List(const std::string& scope, Placements& placements) const {
  MutexLock lock(mutex_);
  for (auto [next, end] = ScopeRange(entries_, scope); next != end; ++next) {
    *placements.Add() = next->second.Locate(next->first);
  }
}

absl::StatusOr<ParameterPtr> Variables::FindParameter(const std::string& name,
                                                      const WaitQueue::Waiter* waiter) {
  MutexLock lock(mutex_);
  const auto found = entries_.find(name);
  if (found != entries_.end()) {
    if (const auto* parameter = std::get_if<ParameterPtr>(&found->second.content)) {
      return *parameter;
    }
    return FailedPrecondition("it is a stored variable, not a declared parameter");
  }
  if (waiter == nullptr) return NotFound("no such parameter is declared");
  RETURN_IF_ERROR(waiting_.Park(TopicOf(name), *waiter));
  return nullptr;
}

std::vector<ParameterPtr> Variables::Parameters() const {
  std::vector<ParameterPtr> all;
  MutexLock lock(mutex_);
  for (const auto& [name, entry] : entries_) {
    if (const auto* parameter = std::get_if<ParameterPtr>(&entry.content)) {
      all.push_back(*parameter);
    }
  }
  return all;
}

void Variables::WakeWaitersFor(std::string_view name) { waiting_.Wake(TopicOf(name)); }

void Variables::WakeWaitersForUpdates() {
  // A reader that saw the old version holds the lock until it is parked.
  { MutexLock lock(mutex_); }
  waiting_.Wake(kUpdateTopic);
}

void Variables::Export(ServerImage& image) const {
  MutexLock lock(mutex_);
  for (const auto& [name, entry] : entries_) {
    if (const auto* parameter = std::get_if<ParameterPtr>(&entry.content)) {
      image.parameters.push_back(*parameter);
    } else if (const auto* whole = std::get_if<Variable>(&entry.content)) {
      image.stored.push_back({name, *whole, entry.puts});
    } else {
      image.stored.push_back({name, *std::get<Split>(entry.content), entry.puts});
    }
  }
}

void Variables::Import(const ServerImage& image) {
  MutexLock lock(mutex_);
  for (const ParameterPtr& parameter : image.parameters) SetParameter(parameter);
  for (const StoredImage& stored : image.stored) {
    if (const auto* split = std::get_if<v1::Placement>(&stored.content)) {
      entries_[stored.name] = {std::make_shared<v1::Placement>(*split), stored.version};
    } else {
      entries_[stored.name] = {std::get<Variable>(stored.content), stored.version};
    }
  }
  size_ = entries_.size();
}

void Variables::Clear() {
  PathMap<Entry> freed_after_the_lock;
  MutexLock lock(mutex_);
  freed_after_the_lock.swap(entries_);
  size_ = 0;
}

}  // namespace sluice
