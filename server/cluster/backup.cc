#include "server/cluster/backup.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "core/log.h"
#include "core/status.h"
#include "params/sum.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

absl::StatusOr<File> NewFileInMemory() {
  const Descriptor memory(memfd_create("sluice-copy", MFD_CLOEXEC));
  if (memory.get() < 0) return FileErrorWithoutPath("make a file in memory");
  return File::Open(Cat("/proc/self/fd/", memory.get()), O_RDWR);
}

}  // namespace

// The backup's side of one link.
class Backup::Feed final : public FeedHandler {
 public:
  explicit Feed(std::weak_ptr<Backup> backup) : backup_(std::move(backup)) {}

  void set_link(const std::shared_ptr<Link>& link) override {
    const std::shared_ptr<Backup> backup = backup_.lock();
    if (backup == nullptr) return;
    MutexLock lock(backup->mutex_);
    if (backup->feed_ == this) backup->link_ = link;
  }

  std::shared_ptr<ReceiveBuffer> OnFrame(v1::Frame& frame) override {
    const std::shared_ptr<Backup> backup = backup_.lock();
    if (backup == nullptr) return nullptr;
    if (frame.ping() != 0) backup->OnPing(*this, frame.ping());
    if (!frame.has_request()) return nullptr;
    if (!frame.request().replicate().handing_over())
      return backup->OnPart(*this, *frame.mutable_request());
    backup->OnHandingOver(*this);
    return nullptr;
  }

  void OnSendFailed(uint64_t, const absl::Status&) override {}
  void OnClosed(const absl::Status&) override {}

 private:
  const std::weak_ptr<Backup> backup_;
};

Backup::Backup(ClusterContext& context, std::shared_ptr<Engine> engine)
    : context_(context), engine_(std::move(engine)), thread_([this] { Work(); }) {}

absl::StatusOr<std::shared_ptr<FeedHandler>> Backup::Accept(uint64_t term, v1::Welcome& welcome) {
  const auto feed = std::make_shared<Feed>(weak_from_this());
  std::shared_ptr<Link> earlier;
  {
    MutexLock lock(mutex_);
    if (term < term_ || promoted_ || stopping_) return Unavailable("it has a newer primary");
    earlier = ShutOut();
    feed_ = feed.get();
    term_ = term;
    // A small partition can move before the first ping, and its primary must get to hand it over.
    lease_ = After(context_.options.failover_timeout);
    *welcome.mutable_progress() = progress_;
  }
  if (earlier != nullptr) earlier->Close(absl::OkStatus());
  return feed;
}

std::shared_ptr<Link> Backup::ShutOut() {
  feed_ = nullptr;
  arriving_.clear();
  return std::exchange(link_, {}).lock();
}

void Backup::OnPing(const Feed& feed, uint64_t ping) {
  {
    MutexLock lock(mutex_);
    if (feed_ != &feed || promoted_) return;
    lease_ = After(context_.options.failover_timeout);
  }
  SendProgress(&feed, ping);
}

void Backup::OnHandingOver(const Feed& feed) {
  MutexLock lock(mutex_);
  if (feed_ == &feed) lease_ = After(context_.options.failover_timeout);
}

std::shared_ptr<ReceiveBuffer> Backup::OnPart(const Feed& feed, v1::Request& request) {
  const auto part = std::make_shared<Part>(Part{std::move(*request.mutable_replicate())});
  const MemoryBudget& budget = context_.resources->budget;
  MemoryBudget::Reservation none(budget);
  // A backup cannot refuse an entry. The Replayer gives up if that takes the server too far.
  const MemoryBudget::Spending spending({.first = &none, .promised = true});
  auto blobs =
      AllocateBlobs(request.values(), [&](int, size_t size, bool) -> absl::StatusOr<Buffer> {
        if (size > budget.limit()) return ResourceExhausted("a value is larger than --max-memory");
        return budget.Allocate(size);
      });
  if (part->head.has_entry() && !part->record.entry.ParseFromString(part->head.entry()))
    blobs = InvalidArgument("an entry is malformed");
  {
    MutexLock lock(mutex_);
    if (feed_ != &feed || !progress_.error().empty()) return nullptr;
    arriving_.push_back(part);
  }
  if (!blobs.ok()) {
    Fail(blobs.status());
    return nullptr;
  }
  return std::make_shared<ReceiveBuffer>(
      *std::move(blobs),
      [weak = weak_from_this(), from = &feed, part,
       values = std::move(*request.mutable_values())](absl::StatusOr<std::vector<Buffer>> filled) {
        const std::shared_ptr<Backup> self = weak.lock();
        if (self == nullptr) return;
        self->OnArrived(from, part,
                        filled.ok() ? DecodeValues(values, *std::move(filled)) : filled.status());
      });
}

void Backup::OnArrived(const Feed* feed, const PartPtr& part,
                       absl::StatusOr<std::vector<NamedVariable>> values) {
  if (!values.ok()) return Fail(values.status());
  MutexLock lock(mutex_);
  if (feed_ != feed) return;
  part->record.values = *std::move(values);
  part->arrived = true;
  for (; !arriving_.empty() && arriving_.front()->arrived; arriving_.pop_front()) {
    const Part& next = *ready_.emplace_back(arriving_.front());
    if (next.head.release()) context_.wake();
    released_ |= next.head.release();
    if (next.record.entry.position() == 0) continue;
    progress_.set_received(next.record.entry.position());
    progress_.set_received_term(next.record.entry.term());
  }
  changed_.NotifyOne();
}

void Backup::Fail(const absl::Status& why) {
  LogWarning(Cat("a backup on this server has failed: ", why.message()));
  {
    MutexLock lock(mutex_);
    progress_.set_error(std::string(why.message()));
    ready_.clear();
    arriving_.clear();
  }
  SendProgress();
}

void Backup::SendProgress(const Feed* only_to, uint64_t ping) {
  std::shared_ptr<Link> link;
  {
    MutexLock lock(mutex_);
    link = link_.lock();
    if (link == nullptr || (only_to != nullptr && only_to != feed_)) return;
    v1::Frame frame;
    (*frame.mutable_progress() = progress_).set_ping(ping);
    link->Enqueue(frame).IgnoreError();
  }
  link->Flush();
}

void Backup::Work() {
  if (const absl::Status status = engine_->OpenAsBackup(); !status.ok()) return Fail(status);
  while (true) {
    PartPtr part;
    {
      MutexLock lock(mutex_);
      while (ready_.empty() && !stopping_) changed_.Wait(mutex_);
      if (ready_.empty()) return;
      part = std::move(ready_.front());
      ready_.pop_front();
    }
    if (const absl::Status status = Apply(*part); !status.ok()) return Fail(status);
    part = nullptr;
    {
      MutexLock lock(mutex_);
      const Journal& journal = engine_->journal();
      progress_.set_copied_bytes(bytes_of_file_);
      progress_.set_loaded(open_entries_ == 0U);
      progress_.set_applied(journal.position());
      if (progress_.received() < journal.position()) {
        progress_.set_received(journal.position());
        progress_.set_received_term(journal.term());
      }
    }
    SendProgress();
  }
}

absl::Status Backup::Apply(Part& part) {
  if (part.head.release()) return absl::OkStatus();
  if (part.head.has_entry() != open_entries_.has_value())
    return InvalidArgument("the parts of the copy are out of order");
  if (open_entries_ != 0U) {
    context_.copied_bytes += part.head.ByteSizeLong();
    for (const NamedVariable& variable : part.record.values)
      context_.copied_bytes += params::BytesOf(variable.value);
  }
  if (part.head.file()) return AddToFile(part.record.values);
  if (part.head.has_state()) {
    v1::CopyState state;
    if (!file_ || !state.ParseFromString(part.head.state()))
      return InvalidArgument("the copy is malformed");
    absl::Status status = engine_->replayer().Load(Cat("/proc/self/fd/", file_->fd()), state);
    file_.reset();
    memory_of_file_.clear();
    open_entries_ = state.open_entries();
    return status;
  }
  const uint64_t due = *open_entries_ > 0 ? 0 : engine_->journal().position() + 1;
  if (part.record.entry.position() != due)
    return DataLoss("entry ", part.record.entry.position(), " came in place of entry ", due);
  *open_entries_ -= due == 0 ? 1 : 0;
  return engine_->replayer().Replay(std::make_shared<const JournalRecord>(std::move(part.record)));
}

absl::Status Backup::AddToFile(const std::vector<NamedVariable>& values) {
  const auto* bytes = values.size() == 1 ? std::get_if<LoDTensor>(&values[0].value) : nullptr;
  if (bytes == nullptr) return InvalidArgument("the copy is malformed");
  if (!file_) {
    ASSIGN_OR_RETURN(file_, NewFileInMemory());
  }
  const Buffer& piece = bytes->buffer();
  ASSIGN_OR_RETURN(memory_of_file_.emplace_back(), context_.resources->budget.Hold(piece.size()));
  bytes_of_file_ += piece.size();
  return file_->Append({piece.data(), piece.size()});
}

void Backup::Promote() {
  MutexLock lock(mutex_);
  promoted_ = true;
}

bool Backup::may_take_over() const {
  MutexLock lock(mutex_);
  return promoted_ && (released_ || Clock::now() >= lease_);
}

void Backup::Stop(bool finish) {
  std::shared_ptr<Link> link;
  {
    MutexLock lock(mutex_);
    stopping_ = true;
    link = ShutOut();
    if (!finish) ready_.clear();
    changed_.NotifyOne();
  }
  if (link != nullptr) link->Close(absl::OkStatus());
  if (thread_.joinable()) thread_.join();
  file_.reset();
  memory_of_file_.clear();
}

}  // namespace sluice
