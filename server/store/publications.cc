#include "server/store/publications.h"

#include "core/status.h"
#include "core/text.h"

namespace sluice {

absl::StatusOr<Change> Publications::PreparePublish(PublishCommand& publish) {
  MutexLock lock(mutex_);
  const auto found = publications_.find(SubjectOf(publish.scope));
  const uint64_t current = found != publications_.end() ? found->second.version : 0;
  if (publish.version != current + 1) {
    return Aborted("another writer published version ", current, " of ", Quote(publish.scope),
                   " meanwhile");
  }
  return [this, &publish] {
    MutexLock committing(mutex_);
    Replace(publications_[SubjectOf(publish.scope)],
            {publish.version, false, std::move(publish.staged)});
  };
}

Change Publications::PrepareDrop(const std::string& scope, v1::Response& response) {
  return [this, &scope, &response] {
    MutexLock lock(mutex_);
    for (auto [next, end] = ScopeRange(publications_, scope); next != end; ++next) {
      response.add_superseded(next->first);
      Replace(next->second, {.version = next->second.version, .dropped = true});
    }
  };
}

void Publications::Replace(Publication& slot, Publication next) {
  size_ += next.variables.size() - slot.variables.size();
  slot = std::move(next);
}

absl::StatusOr<bool> Publications::Follow(const CallPtr& call, const FollowCommand& follow,
                                          const WaitQueue::Resume& again) {
  const std::string subject = SubjectOf(follow.scope);
  MutexLock lock(mutex_);
  const Publication nothing;
  const auto found = publications_.find(subject);
  const Publication& publication = found != publications_.end() ? found->second : nothing;
  const uint64_t readable = publication.dropped ? 0 : publication.version;
  if (readable >= follow.min_version) {
    call->reply.response.set_step(publication.version);
    *call->reply.response.mutable_placements() = publication.variables;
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
    for (const v1::Placement& variable : next->second.variables) {
      v1::Placement& listed = *placements.Add() = variable;
      listed.mutable_shape()->set_name(next->first + variable.shape().name());
      listed.set_version(next->second.version);
    }
  }
}

void Publications::Export(ServerImage& image) const {
  MutexLock lock(mutex_);
  for (const auto& [subject, publication] : publications_) {
    image.publications.push_back({subject.substr(0, subject.size() - 1), publication.version,
                                  publication.dropped, publication.variables});
  }
}

void Publications::Import(const ServerImage& image) {
  MutexLock lock(mutex_);
  for (const PublicationImage& saved : image.publications) {
    Replace(publications_[SubjectOf(saved.scope)], {saved.version, saved.dropped, saved.variables});
  }
}

void Publications::Clear() {
  MutexLock lock(mutex_);
  publications_.clear();
  size_ = 0;
}

}  // namespace sluice
