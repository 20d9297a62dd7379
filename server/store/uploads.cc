#include "server/store/uploads.h"

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/file_format.h"
#include "server/store/description_bytes.h"

namespace sluice {
namespace {

constexpr size_t kMostGivenUp = 4096;

bool Keeps(const v1::Settle::Outcome& outcome, uint64_t id) {
  return std::find(outcome.keep().begin(), outcome.keep().end(), id) != outcome.keep().end();
}

// By subject, the uploads that the image's split variables and published scopes read from.
std::map<std::string, uint64_t> CurrentUploads(const ServerImage& image) {
  std::map<std::string, uint64_t> current;
  for (const StoredImage& stored : image.stored) {
    if (const auto* split = std::get_if<v1::Placement>(&stored.content))
      current[stored.name] = split->upload();
  }
  for (const PublicationImage& published : image.publications) {
    if (!published.variables.empty())
      current[published.scope + '/'] = published.variables[0].upload();
  }
  return current;
}

}  // namespace

absl::StatusOr<Uploads::Parts> Uploads::CompareWithBase(StageCommand& stage) const {
  Parts parts;
  for (auto& [name, value] : stage.parts) {
    ASSIGN_OR_RETURN(parts[name], StagedPart::After(Find(stage.base, name).staged, name,
                                                    std::move(value), stage.version, budget_));
  }
  return parts;
}

absl::StatusOr<Change> Uploads::PrepareStage(const StageCommand& stage, uint64_t client,
                                             bool at_home, Parts parts) {
  RETURN_IF_ERROR(CheckCommit(stage.upload));
  Upload upload{.subject = stage.subject,
                .client = client,
                .version = stage.version,
                .home = stage.home,
                .at_home = at_home};
  ASSIGN_OR_RETURN(upload.description, budget_.Hold(DescriptionBytes(stage.subject)));
  for (auto& part : parts) {
    const uint64_t changed = part.second->changed();
    upload.parts[part.first] = {std::move(part.second), changed};
  }
  MutexLock lock(mutex_);
  if (uploads_.contains(stage.upload)) {
    return AlreadyExists("upload ", stage.upload, " is staged already");
  }
  return [this, id = stage.upload, upload = std::move(upload)]() mutable {
    MutexLock committing(mutex_);
    Insert(id, std::move(upload));
  };
}

absl::Status Uploads::CheckCommit(uint64_t id) const {
  MutexLock lock(mutex_);
  if (std::find(given_up_.begin(), given_up_.end(), id) == given_up_.end()) return absl::OkStatus();
  return Aborted("the servers gave up on this write, because they lost touch with its client for ",
                 "the heartbeat timeout or restarted; nothing has changed, so write it again");
}

void Uploads::Commit(uint64_t id, uint64_t commit) {
  MutexLock lock(mutex_);
  if (const auto found = uploads_.find(id); found != uploads_.end()) {
    found->second.commit = commit;
    found->second.at_home = true;
  }
}

Change Uploads::PrepareSettle(const SettleCommand& settle, bool& changed_a_part) {
  MutexLock lock(mutex_);
  bool concerned = false;
  for (const v1::Settle::Outcome& outcome : settle.outcomes)
    concerned |= !IdsOf(outcome.subject()).empty();
  if (!concerned) return nullptr;
  return [this, &settle, &changed_a_part, freed = Map()]() mutable {
    const Clock::time_point began = Clock::now() - absl::ToChronoNanoseconds(settle.elapsed);
    MutexLock committing(mutex_);
    for (const v1::Settle::Outcome& outcome : settle.outcomes) {
      for (const uint64_t id : IdsOf(outcome.subject())) {
        Upload& upload = uploads_.at(id);
        changed_a_part |= outcome.commit() != 0 && !upload.at_home;
        if (id == outcome.upload()) upload.commit = std::max(upload.commit, outcome.commit());
        if (Keeps(outcome, id)) {
          Supersede(upload, outcome);
        } else if (IsUseless(id, upload, outcome, began)) {
          Remove(id, freed);
        }
      }
    }
  };
}

bool Uploads::IsUseless(uint64_t id, const Upload& upload, const v1::Settle::Outcome& outcome,
                        Clock::time_point began) {
  if (id == outcome.upload()) return upload.commit == 0;
  if (upload.commit != 0) return upload.commit < outcome.commit();
  // A writer that died may have committed first, but then before this change began.
  return outcome.commit() != 0 && upload.orphaned && *upload.orphaned < began;
}

void Uploads::Supersede(Upload& upload, const v1::Settle::Outcome& outcome) {
  if (upload.commit == 0) upload.commit = std::max<uint64_t>(outcome.commit(), 2) - 1;
  upload.superseded = true;
  LeaveMemoryIfSaved(upload);
}

void Uploads::LeaveMemoryIfSaved(Upload& upload) {
  for (auto& [name, part] : upload.parts) {
    if (upload.superseded && part.saved != nullptr) part.staged = nullptr;
  }
}

bool Uploads::IsOnDisk(uint64_t id) const {
  MutexLock lock(mutex_);
  const auto found = uploads_.find(id);
  return found != uploads_.end() && !found->second.parts.empty() &&
         found->second.parts.begin()->second.staged == nullptr;
}

absl::Status Uploads::Read(const FetchCommand::Part& wanted, uint64_t since, Reply& reply) const {
  const auto lost = [&] {
    reply.response.set_lost(wanted.upload);
    return NotFound("this server has no part of ", Quote(wanted.name));
  };
  const Part part = Find(wanted.upload, wanted.name);
  if (part.staged == nullptr && part.saved == nullptr) return lost();
  if (since != 0 && MayBeUndone(wanted.upload, since)) since = 0;
  if (since != 0 && part.changed <= since) return absl::OkStatus();
  absl::StatusOr<Variable> value;
  if (part.staged != nullptr) {
    value = since != 0 ? part.staged->ChangesSince(since, budget_) : part.staged->value();
  } else if (value = part.saved->file->Read(part.saved->array, budget_);
             absl::IsDataLoss(value.status())) {
    LogWarning(Cat("the newest checkpoint is damaged: ", value.status().message()));
    return lost();
  }
  RETURN_IF_ERROR(value.status());
  reply.values.push_back({wanted.name, *std::move(value)});
  reply.response.add_versions(part.changed);
  return absl::OkStatus();
}

bool Uploads::Abandon(uint64_t client) {
  Map freed;
  MutexLock lock(mutex_);
  bool unsettled = false;
  for (auto next = uploads_.begin(); next != uploads_.end();) {
    auto& [id, upload] = *next++;
    if (upload.client != client || upload.commit != 0) continue;
    upload.abandoned = true;
    unsettled |= !upload.at_home;
    if (upload.at_home) GiveUpLocked(id, freed);
  }
  return unsettled;
}

void Uploads::Orphan(uint64_t client) {
  MutexLock lock(mutex_);
  for (auto& [id, upload] : uploads_) {
    if (upload.client == client) upload.orphaned = Clock::now();
  }
}

Uploads::Listed Uploads::List() const {
  Listed listed;
  MutexLock lock(mutex_);
  for (const auto& [id, upload] : uploads_) {
    v1::Review::Upload& one = *listed.Add();
    one.set_subject(upload.subject);
    one.set_id(id);
    one.set_pending(upload.commit == 0 && !upload.abandoned);
    one.set_home(upload.home);
    one.set_saved(upload.in_last_save != Saved::kNot);
    one.set_saving(upload.in_this_save != Saved::kNot);
  }
  return listed;
}

void Uploads::GiveUp(uint64_t id) {
  Map freed;
  MutexLock lock(mutex_);
  GiveUpLocked(id, freed);
}

void Uploads::GiveUpLocked(uint64_t id, Map& freed) {
  const auto found = uploads_.find(id);
  // One that was committed and replaced needs no guard, and must not push out one that does.
  if (found == uploads_.end() || found->second.commit == 0) given_up_.push_back(id);
  if (given_up_.size() > kMostGivenUp) given_up_.pop_front();
  Remove(id, freed);
}

void Uploads::Free(const Listed& judged, const Outcomes& outcomes) {
  std::map<std::string_view, const v1::Settle::Outcome*> by_subject;
  for (const v1::Settle::Outcome& outcome : outcomes) by_subject[outcome.subject()] = &outcome;
  Map freed;
  MutexLock lock(mutex_);
  for (const v1::Review::Upload& one : judged) {
    const auto found = uploads_.find(one.id());
    const auto verdict = by_subject.find(one.subject());
    if (found == uploads_.end() || verdict == by_subject.end()) continue;
    const v1::Settle::Outcome& outcome = *verdict->second;
    Upload& upload = found->second;
    if (one.id() == outcome.upload()) {
      if (upload.commit == 0) upload.commit = std::max<uint64_t>(outcome.commit(), 1);
      upload.superseded = false;
    } else if (Keeps(outcome, one.id())) {
      Supersede(upload, outcome);
    } else {
      Remove(one.id(), freed);
    }
  }
}

uint64_t Uploads::CommitOf(uint64_t id) const {
  MutexLock lock(mutex_);
  const auto found = uploads_.find(id);
  return found != uploads_.end() ? found->second.commit : 0;
}

void Uploads::BeginSave(const ServerImage& image) {
  const std::map<std::string, uint64_t> current = CurrentUploads(image);
  MutexLock lock(mutex_);
  ++save_events_;
  for (auto& [id, upload] : uploads_) {
    // A home comes back without the placement of what it had not committed.
    if (upload.at_home && upload.commit == 0) continue;
    // `superseded` may be from a change that a restart has undone.
    const auto found = current.find(upload.subject);
    const bool is_current = found != current.end() && found->second == id;
    upload.in_this_save = is_current ? Saved::kAsCurrent : Saved::kAsEarlier;
  }
}

void Uploads::EndSave(std::optional<SavedUploads> saved) {
  MutexLock lock(mutex_);
  ++save_events_;
  bool keeps_earlier = false;
  for (auto& [id, upload] : uploads_) {
    const Saved in_this_save = std::exchange(upload.in_this_save, Saved::kNot);
    if (!saved) continue;
    upload.in_last_save = in_this_save;
    keeps_earlier |= upload.superseded;
    for (auto& [name, place] : (*saved)[id]) {
      if (const auto part = upload.parts.find(name); part != upload.parts.end())
        part->second.saved = std::move(place);
    }
    LeaveMemoryIfSaved(upload);
  }
  reasons_to_review_ += keeps_earlier;
}

v1::SavedUploads Uploads::Report(const std::string& subject) const {
  v1::SavedUploads report;
  report.set_subject(subject);
  report.set_instance(instance_);
  MutexLock lock(mutex_);
  report.set_number(save_events_);
  for (const uint64_t id : IdsOf(subject)) {
    const Upload& upload = uploads_.at(id);
    report.add_held(id);
    if (upload.in_last_save != Saved::kNot) report.add_saved(id);
    if (upload.in_this_save != Saved::kNot) report.add_saving(id);
  }
  return report;
}

bool Uploads::IsSavedAsSplit(const std::string& subject) const {
  MutexLock lock(mutex_);
  for (const uint64_t id : IdsOf(subject)) {
    const Upload& upload = uploads_.at(id);
    if (upload.in_last_save == Saved::kAsCurrent || upload.in_this_save == Saved::kAsCurrent)
      return true;
  }
  return false;
}

bool Uploads::empty() const {
  MutexLock lock(mutex_);
  return uploads_.empty();
}

uint64_t Uploads::reasons_to_review() const {
  MutexLock lock(mutex_);
  return reasons_to_review_;
}

std::vector<UploadImage> Uploads::Export() const {
  std::vector<UploadImage> images;
  MutexLock lock(mutex_);
  for (const auto& [id, upload] : uploads_) {
    UploadImage& image =
        images.emplace_back(UploadImage{id, upload.subject, upload.commit, {}, upload.superseded});
    for (const auto& [name, part] : upload.parts) {
      if (part.staged != nullptr) {
        image.parts.push_back({{name, part.staged->value()}, part.changed});
      } else if (part.saved != nullptr) {
        image.parts.push_back({{name}, part.changed, part.saved});
      }
    }
  }
  return images;
}

absl::StatusOr<Change> Uploads::PrepareImport(const ServerImage& image) {
  Map imported;
  for (const UploadImage& one : image.uploads) {
    Upload& upload = imported[one.id];
    upload = {.subject = one.subject,
              .commit = one.commit,
              .superseded = one.superseded,
              .abandoned = true,
              .orphaned = Clock::now()};
    for (const UploadImage::Part& saved : one.parts) {
      const auto& [name, value] = saved.variable;
      Part& part = upload.parts[name] = {.changed = saved.changed};
      if (one.superseded) continue;
      ASSIGN_OR_RETURN(part.staged, StagedPart::Create(name, value, saved.changed, budget_));
    }
  }
  // A home knows of each upload that it has committed, even if it has no part of that.
  for (const auto& [subject, id] : CurrentUploads(image)) {
    Upload& upload = imported[id];
    upload.subject = subject;
    upload.at_home = true;
    if (upload.commit == 0) upload.commit = std::max<uint64_t>(image.commits, 1);
  }
  return [this, imported = std::move(imported)]() mutable {
    MutexLock lock(mutex_);
    reasons_to_review_ += !imported.empty();
    for (auto& [id, upload] : imported) Insert(id, std::move(upload));
  };
}

void Uploads::Clear() {
  MutexLock lock(mutex_);
  for (const auto& [id, upload] : uploads_) {
    // Its writer may not know yet that the parts are gone.
    if (upload.commit == 0) given_up_.push_back(id);
    if (upload.version == 0) continue;
    undone_[upload.subject] = std::max(undone_[upload.subject], upload.version);
  }
  uploads_.clear();
  by_subject_.clear();
}

void Uploads::Insert(uint64_t id, Upload upload) {
  by_subject_.emplace(upload.subject, id);
  uploads_.emplace(id, std::move(upload));
}

void Uploads::Remove(uint64_t id, Map& freed) {
  auto node = uploads_.extract(id);
  if (node.empty()) return;
  by_subject_.erase({node.mapped().subject, id});
  freed.insert(std::move(node));
}

std::vector<uint64_t> Uploads::IdsOf(const std::string& subject) const {
  std::vector<uint64_t> ids;
  for (auto next = by_subject_.lower_bound({subject, 0});
       next != by_subject_.end() && next->first == subject; ++next) {
    ids.push_back(next->second);
  }
  return ids;
}

bool Uploads::MayBeUndone(uint64_t upload, uint64_t version) const {
  MutexLock lock(mutex_);
  const auto found = uploads_.find(upload);
  const auto undone = found != uploads_.end() ? undone_.find(found->second.subject) : undone_.end();
  return undone != undone_.end() && version <= undone->second;
}

Uploads::Part Uploads::Find(uint64_t upload, const std::string& name) const {
  MutexLock lock(mutex_);
  const auto found = uploads_.find(upload);
  if (found == uploads_.end()) return {};
  const auto part = found->second.parts.find(name);
  return part != found->second.parts.end() ? part->second : Part();
}

}  // namespace sluice
