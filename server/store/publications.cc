#include "server/store/publications.h"

#include <algorithm>
#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "server/store/description_bytes.h"

namespace sluice {

absl::StatusOr<Publications::Publication> Publications::NewPublication(
    const std::string& scope, StoredVersion current) const {
  Publication publication{std::move(current)};
  ASSIGN_OR_RETURN(publication.name, budget_.Hold(DescriptionBytes(scope)));
  ASSIGN_OR_RETURN(publication.descriptions,
                   budget_.Hold(DescriptionBytes(publication.current.placements)));
  return publication;
}

absl::StatusOr<Change> Publications::PreparePublish(PublishCommand& publish,
                                                    v1::Response& response) {
  ASSIGN_OR_RETURN(
      Publication next,
      NewPublication(publish.scope, {publish.version, true, {}, std::move(publish.staged)}));
  MutexLock lock(mutex_);
  const auto found = publications_.find(SubjectOf(publish.scope));
  const uint64_t current = found != publications_.end() ? found->second.current.version : 0;
  if (publish.version != current + 1) {
    return Aborted("another writer published version ", current, " of ", Quote(publish.scope),
                   " meanwhile");
  }
  return [this, &publish, &response, other = std::move(next)]() mutable {
    const std::string subject = SubjectOf(publish.scope);
    const uint64_t upload = other.current.upload();
    MutexLock committing(mutex_);
    Swap(subject, other);
    earlier_.Replace(subject, std::move(other.current), std::move(other.descriptions), upload,
                     publish.saved, response);
  };
}

Change Publications::PrepareDrop(const std::string& scope, v1::Response& response) {
  return [this, &scope, &response] {
    MutexLock lock(mutex_);
    for (auto [next, end] = ScopeRange(publications_, scope); next != end; ++next) {
      auto& [subject, publication] = *next;
      response.add_superseded(subject);
      size_ -= publication.current.placements.size();
      StoredVersion dropped = std::exchange(publication.current, {publication.current.version});
      earlier_.Replace(subject, std::move(dropped), std::move(publication.descriptions), 0, {},
                       response);
    }
  };
}

void Publications::Swap(const std::string& subject, Publication& next) {
  Publication& slot = publications_[subject];
  size_ += next.current.placements.size() - slot.current.placements.size();
  std::swap(slot, next);
}

absl::StatusOr<bool> Publications::Follow(const CallPtr& call, const FollowCommand& follow,
                                          const WaitQueue::Resume& again) {
  const std::string subject = SubjectOf(follow.scope);
  MutexLock lock(mutex_);
  const StoredVersion nothing;
  const auto found = publications_.find(subject);
  const StoredVersion* chosen = found != publications_.end() ? &found->second.current : &nothing;
  std::optional<StoredVersion> earlier;
  if (std::find(follow.lost.begin(), follow.lost.end(), chosen->upload()) != follow.lost.end()) {
    earlier = earlier_.Find(subject, follow.lost);
    if (earlier) chosen = &*earlier;
  }
  const uint64_t readable = chosen->exists ? chosen->version : 0;
  if (readable >= follow.min_version) {
    call->reply.response.set_step(chosen->version);
    *call->reply.response.mutable_placements() = chosen->placements;
    return true;
  }
  auto explain = [readable, &follow](const Call& late) {
    return DeadlineExceeded("nobody published version ", follow.min_version, " of ",
                            Quote(follow.scope), " in ", FormatSeconds(late.timeout),
                            "; it is at version ", readable);
  };
  RETURN_IF_ERROR(waiting_.Park(subject, {call, again, explain}));
  return false;
}

void Publications::List(const std::string& scope, Placements& placements) const {
  MutexLock lock(mutex_);
  for (auto [next, end] = ScopeRange(publications_, scope); next != end; ++next) {
    for (const v1::Placement& variable : next->second.current.placements) {
      v1::Placement& listed = *placements.Add() = variable;
      listed.mutable_shape()->set_name(next->first + variable.shape().name());
      listed.set_version(next->second.current.version);
    }
  }
}

uint64_t Publications::UploadOf(const std::string& subject) const {
  MutexLock lock(mutex_);
  const auto found = publications_.find(subject);
  return found != publications_.end() ? found->second.current.upload() : 0;
}

void Publications::Export(ServerImage& image) const {
  MutexLock lock(mutex_);
  for (const auto& [subject, publication] : publications_) {
    const StoredVersion& current = publication.current;
    image.publications.push_back({subject.substr(0, subject.size() - 1), current.version,
                                  !current.exists, current.placements});
  }
}

absl::StatusOr<Change> Publications::PrepareImport(const ServerImage& image) {
  PathMap<Publication> imported;
  for (const PublicationImage& saved : image.publications) {
    ASSIGN_OR_RETURN(
        imported[SubjectOf(saved.scope)],
        NewPublication(saved.scope, {saved.version, !saved.dropped, {}, saved.variables}));
  }
  return [this, imported = std::move(imported)]() mutable {
    MutexLock lock(mutex_);
    for (auto& [subject, publication] : imported) Swap(subject, publication);
  };
}

void Publications::Clear() {
  MutexLock lock(mutex_);
  publications_.clear();
  size_ = 0;
}

}  // namespace sluice
