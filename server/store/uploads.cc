#include "server/store/uploads.h"

#include <algorithm>
#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/file_format.h"
#include "server/store/description_bytes.h"

namespace sluice {
namespace {

constexpr size_t kMostGivenUp = 4096;

bool HasId(const google::protobuf::RepeatedField<uint64_t>& ids, uint64_t id) {
  return std::find(ids.begin(), ids.end(), id) != ids.end();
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

absl::StatusOr<Variable> Uploads::Part::Value(const PartResources& resources) const {
  if (staged != nullptr) return staged->Value(resources);
  if (saved == nullptr) return DataLoss("this server has lost a part of that version");
  return saved->file->Read(saved->array, resources.budget);
}

std::vector<uint64_t> Uploads::BasesAfter(uint64_t id, const Map& uploads) {
  const auto found = uploads.find(id);
  if (found == uploads.end()) return {};
  std::vector<uint64_t> bases = found->second.bases;
  bases.insert(bases.begin(), id);
  bases.resize(std::min(bases.size(), kMostVersionsBehind));
  return bases;
}

absl::StatusOr<Change> Uploads::PrepareStage(const StageCommand& stage, uint64_t client,
                                             bool at_home, Parts parts) {
  RETURN_IF_ERROR(CheckCommit(stage.upload));
  Upload upload{.subject = stage.subject,
                .client = client,
                .version = stage.version,
                .home = stage.home,
                .at_home = at_home};
  ASSIGN_OR_RETURN(upload.description, resources_.budget.Hold(DescriptionBytes(stage.subject)));
  for (auto& part : parts) {
    const uint64_t changed = part.second->changed();
    upload.parts[part.first] = {std::move(part.second), changed};
  }
  MutexLock lock(mutex_);
  if (uploads_.contains(stage.upload)) {
    return AlreadyExists("upload ", stage.upload, " is staged already");
  }
  upload.bases = BasesAfter(stage.base, uploads_);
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
  for (const v1::Settle::Outcome& outcome : settle.outcomes) {
    concerned |= !IdsOf(outcome.subject()).empty();
    // Its Stage may still be at work.
    if (outcome.commit() == 0 && !uploads_.contains(outcome.upload()))
      RememberGivenUp(outcome.upload());
  }
  if (!concerned) return nullptr;
  return [this, &settle, &changed_a_part, freed = Map()]() mutable {
    const Clock::time_point began = Clock::now() - absl::ToChronoNanoseconds(settle.elapsed);
    MutexLock committing(mutex_);
    for (const v1::Settle::Outcome& outcome : settle.outcomes) {
      for (const uint64_t id : IdsOf(outcome.subject())) {
        Upload& upload = uploads_.at(id);
        changed_a_part |= outcome.commit() != 0 && !upload.at_home;
        if (id == outcome.upload()) upload.commit = std::max(upload.commit, outcome.commit());
        if (!KeepAsEarlier(id, upload, outcome) && IsUseless(id, upload, outcome, began))
          Remove(id, freed);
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

bool Uploads::KeepAsEarlier(uint64_t id, Upload& upload, const v1::Settle::Outcome& outcome) {
  const bool in_history = HasId(outcome.history(), id);
  if (!in_history && !HasId(outcome.keep(), id)) return false;
  if (upload.commit == 0) upload.commit = std::max<uint64_t>(outcome.commit(), 2) - 1;
  upload.superseded = !in_history;
  LeaveMemoryIfSaved(upload);
  return true;
}

void Uploads::LeaveMemoryIfSaved(Upload& upload) {
  for (auto& [name, part] : upload.parts) {
    if (upload.superseded && part.saved != nullptr) part.staged = nullptr;
  }
}

bool Uploads::IsSlowToRead(uint64_t id) const {
  MutexLock lock(mutex_);
  const auto found = uploads_.find(id);
  if (found == uploads_.end()) return false;
  const Upload& upload = found->second;
  return upload.subject.ends_with('/') || upload.version != 0 ||
         (!upload.parts.empty() && upload.parts.begin()->second.staged == nullptr);
}

std::optional<std::vector<std::string>> Uploads::NamesIn(uint64_t id) const {
  MutexLock lock(mutex_);
  const auto found = uploads_.find(id);
  if (found == uploads_.end()) return std::nullopt;
  std::vector<std::string> names;
  names.reserve(found->second.parts.size());
  for (const auto& [name, part] : found->second.parts) names.push_back(name);
  return names;
}

std::optional<uint64_t> Uploads::VersionOfBase(uint64_t upload, uint64_t base) const {
  if (base == 0) return std::nullopt;
  if (base == upload) return UINT64_MAX;
  MutexLock lock(mutex_);
  const auto found = uploads_.find(upload);
  if (found == uploads_.end()) return std::nullopt;
  const std::vector<uint64_t>& bases = found->second.bases;
  const auto behind = std::ranges::find(bases, base);
  if (behind == bases.end()) return std::nullopt;
  return found->second.version - 1 - (behind - bases.begin());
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
  if (found == uploads_.end() || found->second.commit == 0) RememberGivenUp(id);
  Remove(id, freed);
}

void Uploads::RememberGivenUp(uint64_t id) {
  given_up_.push_back(id);
  if (given_up_.size() > kMostGivenUp) given_up_.pop_front();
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
    } else if (!KeepAsEarlier(one.id(), upload, outcome)) {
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
    std::map<std::string, SavedPart>& places = (*saved)[id];
    for (auto& [name, part] : upload.parts) {
      if (part.staged != nullptr || places.contains(name)) part.saved = std::move(places[name]);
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
  images.reserve(uploads_.size());
  for (const auto& [id, upload] : uploads_) images.push_back(ImageOf(id, upload));
  std::ranges::stable_sort(images, {}, &UploadImage::version);
  return images;
}

UploadImage Uploads::ImageOf(uint64_t id, const Upload& upload) const {
  UploadImage image = {id, upload.subject, upload.commit, {}, upload.superseded, upload.version};
  // A restore leaves a superseded upload in the file, so no delta leads to or from one.
  const auto base = uploads_.find(upload.bases.empty() ? 0 : upload.bases[0]);
  if (base != uploads_.end() && !upload.superseded && !base->second.superseded &&
      base->second.version < upload.version)
    image.base = base->first;
  for (const auto& [name, part] : upload.parts) {
    if (part.staged == nullptr && part.saved == nullptr) continue;
    UploadImage::Part& saved = image.parts.emplace_back(UploadImage::Part{{name}, part.changed});
    if (part.staged == nullptr) {
      saved.saved = part.saved;
      continue;
    }
    const PartPtr before = FindIn(uploads_, image.base, name).staged;
    if (const auto delta = before != nullptr ? part.staged->DeltaFrom(*before) : std::nullopt) {
      saved.variable.value = delta->AsTensor();
      saved.is_delta = true;
    } else {
      saved.bytes_to_read = part.staged->bytes();
      saved.read = [staged = part.staged, resources = resources_] {
        // A copy is needed only while a reader has another version, and only for this one part.
        const MemoryBudget::Spending spending({.promised = true});
        return staged->Value(resources);
      };
    }
  }
  return image;
}

absl::StatusOr<PartPtr> Uploads::ImportPart(const UploadImage& upload,
                                            const UploadImage::Part& saved,
                                            const Map& earlier) const {
  const auto& [name, value] = saved.variable;
  if (!saved.is_delta) return StagedPart::Create(name, value, saved.changed, resources_.budget);
  const PartPtr before = FindIn(earlier, upload.base, name).staged;
  if (before == nullptr || !before->is_dense()) return DataLoss(Quote(name), " lacks its base");
  ASSIGN_OR_RETURN(const Delta delta,
                   checkpoint::ParseDelta(before->dtype(), before->bytes(), value));
  return StagedPart::Patched(before, name, delta, saved.changed, resources_);
}

absl::StatusOr<Change> Uploads::PrepareImport(const ServerImage& image) {
  Map imported;
  for (const UploadImage& one : image.uploads) {
    Upload upload = {.subject = one.subject,
                     .version = one.version,
                     .bases = BasesAfter(one.base, imported),
                     .commit = one.commit,
                     .superseded = one.superseded,
                     .abandoned = true,
                     .orphaned = Clock::now()};
    for (const UploadImage::Part& saved : one.parts) {
      Part& part = upload.parts[saved.variable.name] = {.changed = saved.changed};
      if (one.superseded) continue;
      ASSIGN_OR_RETURN(part.staged, ImportPart(one, saved, imported));
    }
    imported[one.id] = std::move(upload);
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
    if (upload.commit == 0) RememberGivenUp(id);
    if (upload.version == 0) continue;
    undone_[upload.subject] = std::max(undone_[upload.subject], upload.version);
  }
  uploads_.clear();
  by_subject_.clear();
}

void Uploads::ExportLive(v1::CopyState& state) const {
  MutexLock lock(mutex_);
  state.mutable_given_up()->Assign(given_up_.begin(), given_up_.end());
  for (const auto& [id, upload] : uploads_) {
    v1::CopyState::Upload& live = *state.add_uploads();
    live.set_id(id);
    live.set_client(upload.client);
    live.set_home(upload.home);
    live.mutable_bases()->Assign(upload.bases.begin(), upload.bases.end());
    live.set_at_home(upload.at_home);
    live.set_superseded(upload.superseded);
    live.set_abandoned(upload.abandoned);
    live.set_orphaned(upload.orphaned.has_value());
  }
}

void Uploads::ImportLive(const v1::CopyState& state) {
  MutexLock lock(mutex_);
  given_up_.assign(state.given_up().begin(), state.given_up().end());
  for (const v1::CopyState::Upload& live : state.uploads()) {
    const auto found = uploads_.find(live.id());
    if (found == uploads_.end()) continue;
    Upload& upload = found->second;
    upload.client = live.client();
    upload.home = live.home();
    upload.bases.assign(live.bases().begin(), live.bases().end());
    upload.at_home = live.at_home();
    upload.superseded = live.superseded();
    upload.abandoned = live.abandoned();
    if (!live.orphaned()) upload.orphaned.reset();
  }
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
  return FindIn(uploads_, upload, name);
}

Uploads::Part Uploads::FindIn(const Map& uploads, uint64_t upload, const std::string& name) {
  const auto found = uploads.find(upload);
  if (found == uploads.end()) return {};
  const auto part = found->second.parts.find(name);
  return part != found->second.parts.end() ? part->second : Part();
}

}  // namespace sluice
