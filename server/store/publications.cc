#include "server/store/publications.h"

#include <algorithm>
#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "server/store/description_bytes.h"

namespace sluice {

absl::StatusOr<Publications::Version> Publications::NewVersion(StoredVersion version) const {
  ASSIGN_OR_RETURN(MemoryBudget::Lease lease, budget_.Hold(DescriptionBytes(version.placements)));
  return Version{std::move(version), std::move(lease)};
}

absl::StatusOr<Change> Publications::PreparePublish(PublishCommand& publish,
                                                    v1::Response& response) {
  if (publish.version == 0 && publish.keep > 0)
    return PrepareKeep(publish.scope, *publish.keep, response);
  ASSIGN_OR_RETURN(Version next,
                   NewVersion({publish.version, true, {}, std::move(publish.staged)}));
  ASSIGN_OR_RETURN(MemoryBudget::Lease name, budget_.Hold(DescriptionBytes(publish.scope)));
  MutexLock lock(mutex_);
  const Publication nothing;
  const auto found = publications_.find(SubjectOf(publish.scope));
  const Publication& now = found != publications_.end() ? found->second : nothing;
  if (publish.version != now.current.version + 1) {
    return Aborted("another writer published version ", now.current.version, " of ",
                   Quote(publish.scope), " meanwhile");
  }
  const uint32_t keep = publish.keep.value_or(0) != 0 ? *publish.keep : now.keep;
  const size_t earlier = publish.keep ? keep - 1 : 0;
  std::vector<Version> history;
  if (earlier > 0 && now.current.exists) {
    ASSIGN_OR_RETURN(history.emplace_back(), NewVersion(now.current));
  }
  return [this, &publish, &response, keep, earlier, next = std::move(next), name = std::move(name),
          history = std::move(history)]() mutable {
    const std::string subject = SubjectOf(publish.scope);
    MutexLock committing(mutex_);
    Publication& publication = publications_[subject];
    publication.name = std::move(name);
    publication.keep = keep;
    for (Version& version : publication.history) {
      if (history.size() < earlier) history.push_back(std::move(version));
    }
    publication.history.swap(history);
    Replace(subject, publication, std::move(next), publish.saved, response);
    if (publication.history.empty()) return;
    v1::Settle::Outcome& outcome = *response.add_outcomes();
    outcome.set_subject(subject);
    for (const Version& version : publication.history) outcome.add_history(version.upload());
  };
}

absl::StatusOr<Change> Publications::PrepareKeep(const std::string& scope, uint32_t keep,
                                                 v1::Response& response) {
  MutexLock lock(mutex_);
  const auto found = publications_.find(SubjectOf(scope));
  if (found == publications_.end() || !found->second.current.exists)
    return NotFound("nothing is published in ", Quote(scope));
  return [this, found, keep, &response] {
    MutexLock committing(mutex_);
    auto& [subject, publication] = *found;
    publication.keep = keep;
    if (publication.history.size() >= keep) publication.history.resize(keep - 1);
    response.add_superseded(subject);
    v1::Settle::Outcome& outcome = *response.add_outcomes();
    outcome.set_subject(subject);
    outcome.set_upload(publication.current.upload());
    for (const uint64_t id : earlier_.Review(subject, outcome.upload(), {})) outcome.add_keep(id);
    for (const Version& version : publication.history) outcome.add_history(version.upload());
  };
}

Change Publications::PrepareDrop(const std::string& scope, v1::Response& response) {
  return [this, &scope, &response] {
    MutexLock lock(mutex_);
    for (auto [next, end] = ScopeRange(publications_, scope); next != end; ++next) {
      auto& [subject, publication] = *next;
      response.add_superseded(subject);
      publication.keep = 1;
      publication.history.clear();
      Replace(subject, publication, {{publication.current.version}}, {}, response);
    }
  };
}

void Publications::Replace(const std::string& subject, Publication& publication, Version next,
                           const SaveReports& reports, v1::Response& response) {
  size_ += next.placements.size() - publication.current.placements.size();
  Version replaced = std::exchange(publication.current, std::move(next));
  MemoryBudget::Lease lease = std::move(replaced.descriptions);
  earlier_.Replace(subject, std::move(replaced), std::move(lease), publication.current.upload(),
                   reports, response);
}

absl::StatusOr<const StoredVersion*> Publications::FindKept(const Publication& publication,
                                                            const FollowCommand& follow) {
  const Version& current = publication.current;
  if (follow.version >= current.version) return &current;
  for (const Version& version : publication.history) {
    if (version.version == follow.version) return &version;
  }
  const auto gone = Cat("version ", follow.version, " of ", Quote(follow.scope), " is gone");
  if (!current.exists) return NotFound(gone, ", since the scope was dropped");
  const Version& oldest = publication.history.empty() ? current : publication.history.back();
  return NotFound(gone, "; the scope has versions ", oldest.version, " to ", current.version,
                  ", and `keep` in a publish says how many");
}

absl::StatusOr<bool> Publications::Follow(const CallPtr& call, const FollowCommand& follow,
                                          const WaitQueue::Resume& again) {
  const std::string subject = SubjectOf(follow.scope);
  MutexLock lock(mutex_);
  const Publication nothing;
  const auto found = publications_.find(subject);
  const Publication& publication = found != publications_.end() ? found->second : nothing;
  const StoredVersion* chosen = &publication.current;
  std::optional<StoredVersion> earlier;
  if (follow.version != 0) {
    ASSIGN_OR_RETURN(chosen, FindKept(publication, follow));
  } else if (std::ranges::find(follow.lost, chosen->upload()) != follow.lost.end()) {
    earlier = earlier_.Find(subject, follow.lost);
    if (earlier) chosen = &*earlier;
  }
  const uint64_t readable = chosen->exists ? chosen->version : 0;
  const uint64_t awaited = follow.version != 0 ? follow.version : follow.min_version;
  if (readable >= awaited) {
    call->reply.response.set_step(chosen->version);
    *call->reply.response.mutable_placements() = chosen->placements;
    return true;
  }
  auto explain = [readable, awaited, &follow](const Call& late) {
    return DeadlineExceeded("nobody published version ", awaited, " of ", Quote(follow.scope),
                            " in ", FormatSeconds(late.timeout), "; it is at version ", readable);
  };
  RETURN_IF_ERROR(waiting_.Park(subject, {call, again, explain}));
  return false;
}

void Publications::List(const std::string& scope, Placements& placements) const {
  MutexLock lock(mutex_);
  for (auto [next, end] = ScopeRange(publications_, scope); next != end; ++next) {
    for (const v1::Placement& variable : next->second.current.placements) {
      v1::Placement& listed = *placements.Add() = variable;
      listed.mutable_shape()->set_name(next->first + PublishedName(variable));
      listed.clear_asked();
      listed.set_version(next->second.current.version);
    }
  }
}

uint64_t Publications::UploadOf(const std::string& subject) const {
  MutexLock lock(mutex_);
  const auto found = publications_.find(subject);
  return found != publications_.end() ? found->second.current.upload() : 0;
}

std::vector<uint64_t> Publications::HistoryOf(const std::string& subject) const {
  std::vector<uint64_t> uploads;
  MutexLock lock(mutex_);
  if (const auto found = publications_.find(subject); found != publications_.end()) {
    for (const Version& version : found->second.history) uploads.push_back(version.upload());
  }
  return uploads;
}

StoredVersion Publications::Current(const std::string& scope) const {
  MutexLock lock(mutex_);
  const auto found = publications_.find(SubjectOf(scope));
  if (found == publications_.end()) return {};
  const StoredVersion& current = found->second.current;
  return current;
}

void Publications::Export(ServerImage& image) const {
  MutexLock lock(mutex_);
  for (const auto& [subject, publication] : publications_) {
    const StoredVersion& current = publication.current;
    image.publications.push_back({subject.substr(0, subject.size() - 1),
                                  current.version,
                                  !current.exists,
                                  current.placements,
                                  publication.keep,
                                  {publication.history.begin(), publication.history.end()}});
  }
}

absl::StatusOr<Change> Publications::PrepareImport(const ServerImage& image) {
  PathMap<Publication> imported;
  for (const PublicationImage& saved : image.publications) {
    Publication& publication = imported[SubjectOf(saved.scope)];
    publication.keep = saved.keep;
    ASSIGN_OR_RETURN(publication.name, budget_.Hold(DescriptionBytes(saved.scope)));
    ASSIGN_OR_RETURN(publication.current,
                     NewVersion({saved.version, !saved.dropped, {}, saved.variables}));
    for (const StoredVersion& version : saved.history) {
      ASSIGN_OR_RETURN(publication.history.emplace_back(), NewVersion(version));
    }
  }
  return [this, imported = std::move(imported)]() mutable {
    MutexLock lock(mutex_);
    for (auto& [subject, publication] : imported) {
      Publication& slot = publications_[subject];
      size_ += publication.current.placements.size() - slot.current.placements.size();
      std::swap(slot, publication);
    }
  };
}

void Publications::Clear() {
  MutexLock lock(mutex_);
  publications_.clear();
  size_ = 0;
}

}  // namespace sluice
