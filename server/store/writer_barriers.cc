#include "server/store/writer_barriers.h"

#include <algorithm>
#include <utility>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

namespace {

bool IsBehind(const v1::Writer& writer, const v1::Writer& other) {
  return writer.after() == other.after() && writer.call() < other.call();
}

absl::Status CameTooLate() {
  return DeadlineExceeded("another writer has given this publish up and begun a later one; every ",
                          "writer must make the same calls, so all retry or none does");
}

}  // namespace

std::vector<CallPtr> WriterBarriers::Arrive(const std::string& key, const v1::Writer& writer,
                                            const CallPtr& call, const std::string& deed) {
  std::shared_ptr<Barrier> barrier;
  std::vector<CallPtr> twins;
  std::vector<CallPtr> late;
  absl::Status refusal;
  bool last = false;
  {
    MutexLock lock(mutex_);
    barrier = Open(key, writer.count());
    std::erase_if(barrier->parked, [&](const auto& entry) {
      const auto& [other, parked] = entry.second;
      const bool is_twin = other.index() == writer.index();
      if (!is_twin && IsBehind(writer, other)) refusal = CameTooLate();
      if (!is_twin && !IsBehind(other, writer)) return false;
      (is_twin ? twins : late).push_back(parked.lock());
      return true;
    });
    last = barrier->writers != writer.count() ||
           (refusal.ok() && barrier->parked.size() + 1 == writer.count());
    if (last) {
      barriers_.erase(key);
    } else if (refusal.ok()) {
      refusal = Park(barrier, writer, call, deed);
    }
  }
  FailParked(late, CameTooLate());
  FailParked(twins, Aborted("another call has taken the place of writer ", writer.index(),
                            "; give each writer a number of its own"));
  if (barrier->writers != writer.count()) {
    refusal = InvalidArgument("writer ", writer.index(), " counts ", writer.count(),
                              " writers, but another counts ", barrier->writers);
    waiting_.Fail(barrier->topic, refusal);
  }
  if (!refusal.ok()) call->Finish(refusal);
  return last && refusal.ok() ? Release(*barrier, writer.index(), call) : std::vector<CallPtr>();
}

void WriterBarriers::FailParked(const std::vector<CallPtr>& calls, const absl::Status& why) {
  if (calls.empty()) return;
  waiting_.Fail(
      [&](const Call& parked) {
        return std::ranges::any_of(calls, [&](const CallPtr& one) { return one.get() == &parked; });
      },
      why);
}

std::shared_ptr<WriterBarriers::Barrier> WriterBarriers::Open(const std::string& key,
                                                              uint32_t writers) {
  for (auto next = barriers_.begin(); next != barriers_.end();) {
    auto& parked = next->second->parked;
    std::erase_if(parked, [](const auto& one) { return one.second.call.expired(); });
    next = parked.empty() ? barriers_.erase(next) : std::next(next);
  }
  std::shared_ptr<Barrier>& barrier = barriers_[key];
  if (barrier == nullptr)
    barrier = std::make_shared<Barrier>(Barrier{Cat("\nwriters ", ++opened_), writers});
  return barrier;
}

absl::Status WriterBarriers::Park(const std::shared_ptr<Barrier>& barrier, const v1::Writer& writer,
                                  const CallPtr& call, const std::string& deed) {
  const uint32_t index = writer.index();
  auto explain = [this, barrier, index, deed](const Call& late) {
    MutexLock lock(mutex_);
    // The call outlives its answer by a moment, in which no writer must count on it.
    const auto own = barrier->parked.find(index);
    if (own != barrier->parked.end() && own->second.call.lock().get() == &late)
      own->second.call.reset();
    uint32_t missing = 0;
    while (barrier->parked.contains(missing)) ++missing;
    const size_t others = barrier->writers - barrier->parked.size() - 1;
    return DeadlineExceeded("writer ", missing, " of ", barrier->writers,
                            others > 0 ? Cat(", and ", others, " more,") : "", " did not ", deed,
                            " in ", FormatSeconds(late.timeout));
  };
  auto resume = [barrier, index](const CallPtr& woken) { barrier->woken[index] = woken; };
  RETURN_IF_ERROR(waiting_.Park(barrier->topic, {call, std::move(resume), std::move(explain)}));
  barrier->parked[index] = {writer, call};
  return absl::OkStatus();
}

std::vector<CallPtr> WriterBarriers::Release(Barrier& barrier, uint32_t index,
                                             const CallPtr& call) {
  waiting_.Wake(barrier.topic);
  barrier.woken[index] = call;
  std::vector<CallPtr> calls;
  for (auto& [writer, woken] : std::exchange(barrier.woken, {})) calls.push_back(std::move(woken));
  if (calls.size() == barrier.writers) return calls;
  for (const CallPtr& one : calls)
    one->Finish(Aborted("a writer gave up just as the last one came; nothing has changed"));
  return {};
}

void WriterBarriers::ClientLost(uint64_t client) {
  std::vector<CallPtr> lost;
  {
    MutexLock lock(mutex_);
    for (const auto& [key, barrier] : barriers_) {
      for (const auto& [writer, parked] : barrier->parked) {
        const CallPtr call = parked.call.lock();
        if (call != nullptr && call->caller.client == client) lost.push_back(call);
      }
    }
  }
  FailParked(lost,
             Aborted("the server lost touch with this writer while it waited for the others"));
}

bool WriterBarriers::empty() const {
  MutexLock lock(mutex_);
  return barriers_.empty();
}

}  // namespace sluice
