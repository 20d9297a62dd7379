#include "server/store/variables.h"

#include <algorithm>
#include <utility>

#include "core/hash.h"
#include "core/status.h"
#include "core/text.h"
#include "server/store/description_bytes.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

// No name holds a line break, so this is no variable's topic.
constexpr char kUpdateTopic[] = "\nupdate";

// A lookup may be answered from any scope above its own, so waiters are grouped by leaf.
std::string TopicOf(std::string_view path) { return std::string(LeafOf(path)); }

absl::Status IsParameter(const char* verb, const std::string& name) {
  return FailedPrecondition(
      verb, " ", Quote(name),
      ": it is a declared parameter, which gradients and edits change; drop it to free the name");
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

uint64_t Variables::Entry::upload() const {
  const auto* split = std::get_if<Split>(&content);
  return split != nullptr ? (*split)->upload() : 0;
}

bool Variables::Entry::is_parameter() const {
  const auto* parameter = std::get_if<ParameterPtr>(&content);
  return parameter != nullptr && !((*parameter)->imported() && (*parameter)->whole());
}

absl::StatusOr<Variables::Entry> Variables::NewEntry(const std::string& name,
                                                     Variable value) const {
  ASSIGN_OR_RETURN(MemoryBudget::Lease lease, budget_.Hold(DescriptionBytes(name, value)));
  return Entry{std::move(value), 0, std::move(lease)};
}

absl::StatusOr<Variables::Entry> Variables::NewEntry(const v1::Placement& split) const {
  ASSIGN_OR_RETURN(MemoryBudget::Lease lease, budget_.Hold(DescriptionBytes(split)));
  return Entry{std::make_shared<v1::Placement>(split), 0, std::move(lease)};
}

absl::StatusOr<Variables::Entry> Variables::NewEntry(const ParameterPtr& parameter) const {
  ASSIGN_OR_RETURN(MemoryBudget::Lease lease,
                   budget_.Hold(2 * DescriptionBytes(parameter->name())));
  return Entry{parameter, 0, std::move(lease)};
}

void Variables::Supersede(const std::string& name, Entry& replaced, uint64_t upload,
                          const SaveReports& reports, v1::Response& response) {
  const auto* split = std::get_if<Split>(&replaced.content);
  if (split == nullptr && upload == 0) return;
  StoredVersion version{.version = replaced.puts, .exists = replaced.puts != 0};
  if (split != nullptr) {
    response.add_superseded(name);
    *version.placements.Add() = **split;
  } else if (version.exists) {
    version.whole = std::get<Variable>(replaced.content);
  }
  earlier_.Replace(name, std::move(version), std::move(replaced.description), upload, reports,
                   response);
}

absl::StatusOr<Change> Variables::PreparePut(PutCommand& put, v1::Response& response) {
  struct Write {
    const std::string* name = nullptr;
    // After the commit, this is the entry that was replaced.
    Entry entry;
    // Null for a new name.
    Entry* slot = nullptr;
  };
  std::vector<Write> writes;
  writes.reserve(put.values.size() + put.staged.size());
  for (NamedVariable& value : put.values) {
    // A call may have very many of these, so each is made in its place.
    Write& write = writes.emplace_back();
    write.name = &value.name;
    ASSIGN_OR_RETURN(write.entry.description,
                     budget_.Hold(DescriptionBytes(value.name, value.value)));
    std::get<Variable>(write.entry.content) = std::move(value.value);
  }
  for (const v1::Placement& staged : put.staged) {
    ASSIGN_OR_RETURN(Entry entry, NewEntry(staged));
    writes.push_back({&staged.shape().name(), std::move(entry)});
  }
  MutexLock lock(mutex_);
  for (Write& write : writes) {
    const auto found = entries_.find(*write.name);
    if (found == entries_.end()) continue;
    write.slot = &found->second;
    if (write.slot->is_parameter()) {
      return IsParameter("put", *write.name);
    }
  }
  return [this, writes = std::move(writes), &put, &response]() mutable {
    MutexLock committing(mutex_);
    for (Write& write : writes) {
      Entry& slot = write.slot != nullptr ? *write.slot : entries_[*write.name];
      write.entry.puts = slot.puts + 1;
      response.add_versions(write.entry.puts);
      std::swap(slot, write.entry);
      Supersede(*write.name, write.entry, slot.upload(), put.saved, response);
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
    if (next->second.is_parameter()) {
      return IsParameter("delete", next->first);
    }
  }
  return [this, range, &response, removed = PathMap<Entry>()]() mutable {
    MutexLock committing(mutex_);
    for (auto next = range.first; next != range.second;) {
      Supersede(next->first, next->second, 0, {}, response);
      removed.insert(removed.end(), entries_.extract(next++));
    }
    size_ = entries_.size();
  };
}

absl::StatusOr<Change> Variables::PrepareAdd(ParameterPtr parameter) {
  ASSIGN_OR_RETURN(Entry entry, NewEntry(parameter));
  MutexLock lock(mutex_);
  if (entries_.contains(parameter->name())) return Change();
  return [this, parameter = std::move(parameter), entry = std::move(entry)]() mutable {
    MutexLock committing(mutex_);
    Set(parameter->name(), std::move(entry));
  };
}

Change Variables::PrepareDrop(const std::string& name) {
  return [this, name, removed = PathMap<Entry>::node_type()]() mutable {
    constexpr size_t kMostRemembered = 1024;
    MutexLock lock(mutex_);
    removed = entries_.extract(name);
    size_ = entries_.size();
    if (dropped_.size() == kMostRemembered) dropped_.pop_front();
    dropped_.push_back(HashBytes(name));
  };
}

absl::Status Variables::CheckNotDropped(const std::string& name) const {
  MutexLock lock(mutex_);
  return CheckNotDroppedLocked(name);
}

absl::Status Variables::CheckNotDroppedLocked(const std::string& name) const {
  const bool dropped =
      std::find(dropped_.begin(), dropped_.end(), HashBytes(name)) != dropped_.end();
  return dropped ? NotFound(Quote(name), " was dropped") : absl::OkStatus();
}

void Variables::Set(const std::string& name, Entry entry) {
  if (const auto* parameter = std::get_if<ParameterPtr>(&entry.content)) {
    NoteDeclaration((*parameter)->declaration());
    std::erase(dropped_, HashBytes(name));
  }
  entries_[name] = std::move(entry);
  size_ = entries_.size();
}

const Variables::Entry* Variables::FindReadable(const std::string& name, const GetCommand& get,
                                                const std::string*& path,
                                                std::list<Entry>& spare) const {
  const auto found = FindInherited(entries_, name);
  if (found == entries_.end()) return nullptr;
  path = &found->first;
  const uint64_t upload = found->second.upload();
  const bool lost =
      upload != 0 && std::find(get.lost.begin(), get.lost.end(), upload) != get.lost.end();
  std::optional<StoredVersion> earlier = lost ? earlier_.Find(*path, get.lost) : std::nullopt;
  if (!earlier) return &found->second;
  if (earlier->whole)
    return &spare.emplace_back(Entry{*std::move(earlier->whole), earlier->version});
  if (!earlier->placements.empty()) {
    return &spare.emplace_back(
        Entry{std::make_shared<v1::Placement>(earlier->placements[0]), earlier->version});
  }
  std::string outer = *path;
  return MoveToParentScope(outer) ? FindReadable(outer, get, path, spare) : nullptr;
}

absl::StatusOr<bool> Variables::Collect(const CallPtr& call, const GetCommand& get,
                                        const WaitQueue::Resume& again,
                                        FoundParameters& parameters) {
  std::vector<std::pair<const std::string*, const Entry*>> found;
  found.reserve(get.names.size());
  std::list<Entry> earlier;
  MutexLock lock(mutex_);
  for (const std::string& name : get.names) {
    const std::string* path = nullptr;
    const Entry* entry = FindReadable(name, get, path, earlier);
    found.emplace_back(path, entry);
    const bool exists = entry != nullptr;
    if (exists && entry->Version() >= get.min_version) continue;
    if (get.min_version == 0) return NotFound("no variable ", Quote(name));
    if (!exists && get.placements_only) RETURN_IF_ERROR(CheckNotDroppedLocked(name));
    const bool declared = exists && std::holds_alternative<ParameterPtr>(entry->content);
    RETURN_IF_ERROR(waiting_.Park(
        declared ? kUpdateTopic : TopicOf(name),
        {call, again, [this, &get](const Call& late) { return ExplainWait(get, late.timeout); }}));
    return false;
  }
  // A request may name one variable many times, and the answer repeats its LoD for each.
  uint64_t lod_bytes = 0;
  for (const auto& [path, entry] : found) {
    if (const auto* variable = std::get_if<Variable>(&entry->content)) {
      lod_bytes += DescriptionBytes("", *variable) - DescriptionBytes("");
    } else if (const auto* split = std::get_if<Split>(&entry->content)) {
      lod_bytes += DescriptionBytes(**split) - DescriptionBytes("");
    }
  }
  if (lod_bytes > kMiB) {
    ASSIGN_OR_RETURN(call->reply_memory, budget_.Hold(lod_bytes));
  }
  Reply& reply = call->reply;
  reply.values.reserve(found.size());
  for (size_t i = 0; i < found.size(); ++i) {
    const std::string& path = *found[i].first;
    const Entry& entry = *found[i].second;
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

uint64_t Variables::UploadOf(const std::string& name) const {
  MutexLock lock(mutex_);
  const auto found = entries_.find(name);
  return found != entries_.end() ? found->second.upload() : 0;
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

absl::StatusOr<Change> Variables::PrepareImport(const ServerImage& image) {
  std::vector<std::pair<const std::string*, Entry>> entries;
  for (const ParameterPtr& parameter : image.parameters) {
    ASSIGN_OR_RETURN(Entry entry, NewEntry(parameter));
    entries.emplace_back(&parameter->name(), std::move(entry));
  }
  for (const StoredImage& stored : image.stored) {
    const auto* split = std::get_if<v1::Placement>(&stored.content);
    ASSIGN_OR_RETURN(Entry entry, split != nullptr
                                      ? NewEntry(*split)
                                      : NewEntry(stored.name, std::get<Variable>(stored.content)));
    entry.puts = stored.version;
    entries.emplace_back(&stored.name, std::move(entry));
  }
  return [this, entries = std::move(entries)]() mutable {
    MutexLock lock(mutex_);
    for (auto& [name, entry] : entries) Set(*name, std::move(entry));
  };
}

void Variables::ExportLive(v1::CopyState& state) const {
  for (const ParameterPtr& parameter : Parameters())
    *state.add_parameters() = parameter->LocateWithOptimizer();
  MutexLock lock(mutex_);
  state.mutable_dropped()->Assign(dropped_.begin(), dropped_.end());
}

void Variables::ImportLive(const v1::CopyState& state) {
  for (const v1::Placement& placement : state.parameters()) {
    const absl::StatusOr<ParameterPtr> parameter = FindParameter(placement.shape().name());
    if (parameter.ok()) (*parameter)->TakeHistory(placement);
  }
  MutexLock lock(mutex_);
  dropped_.assign(state.dropped().begin(), state.dropped().end());
}

void Variables::Clear() {
  PathMap<Entry> freed_after_the_lock;
  MutexLock lock(mutex_);
  freed_after_the_lock.swap(entries_);
  dropped_.clear();
  size_ = 0;
}

}  // namespace sluice
