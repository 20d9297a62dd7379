#include "core/status.h"
#include "core/text.h"
#include "server/store/store.h"

namespace sluice {

void Store::Publish(const CallPtr& call) {
  v1::Publish& publish = *call->request.mutable_publish();
  const std::string subject = publish.scope() + '/';
  absl::Status status = CheckPath(publish.scope());
  if (status.ok()) {
    MutexLock lock(mutex_);
    Publication& publication = publications_[subject];
    if (publish.version() == publication.version + 1) {
      publication = {publish.version(), false, std::move(*publish.mutable_staged())};
      call->reply.response.set_commit(++commits_);
    } else {
      status = Aborted("another writer published version ", publication.version, " of ",
                       Quote(publish.scope()), " meanwhile");
    }
  }
  if (status.ok()) waiting_.Wake(subject);
  call->Finish(status);
}

void Store::Follow(const CallPtr& call) {
  const v1::Follow& follow = call->request.follow();
  const std::string subject = follow.scope() + '/';
  absl::Status status = CheckPath(follow.scope());
  if (status.ok()) {
    MutexLock lock(mutex_);
    const Publication nothing;
    const auto found = publications_.find(subject);
    const Publication& publication = found != publications_.end() ? found->second : nothing;
    const uint64_t readable = publication.dropped ? 0 : publication.version;
    if (readable >= follow.min_version()) {
      call->reply.response.set_step(publication.version);
      *call->reply.response.mutable_placements() = publication.variables;
    } else {
      auto explain = [readable](const Call& late) {
        return DeadlineExceeded("nobody published version ", late.request.follow().min_version(),
                                " of ", Quote(late.request.follow().scope()), " in ",
                                FormatSeconds(late.timeout), "; it is at version ", readable);
      };
      status =
          waiting_.Park(subject, {call, [this](const CallPtr& woken) { Follow(woken); }, explain});
      if (status.ok()) return;
    }
  }
  call->Finish(status);
}

}  // namespace sluice
