#include "server/cluster/backup_link.h"

#include <algorithm>

#include "core/log.h"
#include "core/status.h"
#include "params/sum.h"
#include "server/replication/partition_copy.h"
#include "server/rpc/cluster_service.h"
#include "transport/link.h"
#include "transport/messages/values.h"
#include "transport/messages/version.h"

namespace sluice {
namespace {

constexpr uint64_t kCopyPieceBytes = 4 * kMiB;
constexpr uint64_t kCopyWindowBytes = 8 * kCopyPieceBytes;
// The entries that wait for a copy may take this part of the server's memory.
constexpr uint64_t kLimitPerBacklog = 8;
// The lease ends a little before the backup may take over, since the two clocks differ in speed.
constexpr double kLeaseOfFailoverTimeout = 0.9;

Reconnector::Options OptionsOfBackupLink(ClusterContext& context, const std::string& address) {
  const ServerOptions& server = context.options;
  // A socket would carry the data past TLS.
  const bool uses_sockets = server.credentials.cert_file.empty();
  return {.address = address,
          .timeout = absl::InfiniteDuration(),
          .channels = std::clamp(CoreCount() / 8, 1, kMostChannelsOfFeed),
          .fits_chunks = true,
          .channel = {.chunk_bytes = kMiB,
                      .shared_memory = server.shared_memory,
                      .sockets = uses_sockets ? &context.dialer->sockets() : nullptr,
                      .timer = &context.timer},
          .heartbeat_period = server.failover_timeout / 5};
}

uint64_t BytesOfRecord(const JournalRecord& record) {
  uint64_t bytes = kKiB;
  for (const NamedVariable& variable : record.values) bytes += params::BytesOf(variable.value);
  return bytes;
}

}  // namespace

BackupLink::BackupLink(ClusterContext& context, Options options)
    : context_(context),
      options_(std::move(options)),
      reconnector_(OptionsOfBackupLink(context, options_.address), *context.dialer, context.timer,
                   *this),
      pace_(context.resources->budget.limit() / kLimitPerBacklog) {}

void BackupLink::Inherit(const Journal& journal) {
  const std::pair expected(journal.position(), journal.term());
  MutexLock lock(mutex_);
  stage_ = Stage::kFollowing;
  expected_ = expected;
  pace_.BeginInSync(expected.first);
}

void BackupLink::Start() { reconnector_.Start(shared_from_this()); }

void BackupLink::Close() {
  Fail(Aborted("the copy is no longer needed"));
  reconnector_.StopDialing();
  reconnector_.Close(Clock::now());
}

void BackupLink::SendCopy(Engine& engine) {
  {
    MutexLock lock(mutex_);
    if (stage_ != Stage::kAwaitsCopy || link_ == nullptr) return;
    stage_ = Stage::kCopying;
    needs_channels_ = true;
  }
  if (const absl::Status status = Copy(engine); !status.ok()) Fail(status);
  options_.on_progress();
}

absl::Status BackupLink::Copy(Engine& engine) {
  absl::StatusOr<PartitionCopy> copy = engine.TakeCopy();
  {
    MutexLock lock(mutex_);
    const uint64_t included = copy.ok() ? copy->state.position() : UINT64_MAX;
    std::erase_if(unapplied_,
                  [&](const RecordPtr& one) { return one->entry.position() <= included; });
    if (absl::IsUnavailable(copy.status())) stage_ = Stage::kAwaitsCopy;
    if (absl::IsUnavailable(copy.status())) return absl::OkStatus();
  }
  RETURN_IF_ERROR(copy.status());
  BufferedWriter out([this](std::span<const std::byte> bytes) { return SendBytesOfCopy(bytes); });
  {
    checkpoint::Snapshot snapshot = std::move(copy->snapshot);
    RETURN_IF_ERROR(std::move(snapshot).Write(copy->index, {}, std::move(out)).status());
  }
  {
    MutexLock lock(mutex_);
    RETURN_IF_ERROR(failure_);
    v1::Replicate state;
    state.set_state(copy->state.SerializeAsString());
    Enqueue(std::move(state));
    for (const RecordPtr& record : std::exchange(copy->open_work, {})) EnqueueEntry(*record);
    for (const RecordPtr& record : unapplied_) context_.replicated_bytes += EnqueueEntry(*record);
    stage_ = Stage::kFollowing;
  }
  Flush();
  MutexLock lock(mutex_);
  while (!progress_.loaded() && failure_.ok()) changed_.Wait(mutex_);
  return absl::OkStatus();
}

absl::Status BackupLink::SendBytesOfCopy(std::span<const std::byte> bytes) {
  // A full server must still be able to give a partition away, and the window bounds this.
  MemoryBudget::Reservation none(context_.resources->budget);
  const MemoryBudget::Spending spending({.first = &none, .promised = true});
  while (!bytes.empty()) {
    const auto size = static_cast<int64_t>(std::min<uint64_t>(bytes.size(), kCopyPieceBytes));
    ASSIGN_OR_RETURN(const LoDTensor piece,
                     params::AllocateIn(context_.resources->budget, DType::kUInt8, {size}));
    std::copy_n(bytes.data(), size, piece.buffer().data());
    bytes = bytes.subspan(size);
    {
      MutexLock lock(mutex_);
      while (failure_.ok() && copy_sent_ > progress_.copied_bytes() + kCopyWindowBytes)
        changed_.Wait(mutex_);
      RETURN_IF_ERROR(failure_);
      v1::Replicate part;
      part.set_file(true);
      Enqueue(std::move(part), {{"file", piece}});
      copy_sent_ += size;
    }
    Flush();
  }
  return absl::OkStatus();
}

void BackupLink::Send(const RecordPtr& record) {
  {
    MutexLock lock(mutex_);
    if (stage_ == Stage::kAwaitsCopy || !failure_.ok()) return;
    if (record->entry.restored())
      return FailLocked(Aborted("the primary has returned to a checkpoint"));
    unapplied_.push_back(record);
    pace_.OnWritten(record->entry.position(), BytesOfRecord(*record));
    if (stage_ == Stage::kFollowing) context_.replicated_bytes += EnqueueEntry(*record);
  }
  if (flush_is_due_.exchange(true)) return;
  context_.senders->Submit([self = shared_from_this()] {
    self->flush_is_due_ = false;
    self->Flush();
  });
}

void BackupLink::BeginHandover() {
  {
    MutexLock lock(mutex_);
    hands_over_ = true;
    EnqueuePing();
  }
  Flush();
}

void BackupLink::Release() {
  {
    MutexLock lock(mutex_);
    v1::Replicate part;
    part.set_release(true);
    Enqueue(std::move(part));
  }
  Flush();
}

uint64_t BackupLink::Enqueue(v1::Replicate part, const std::vector<NamedVariable>& values) {
  if (link_ == nullptr) return 0;
  v1::Frame frame;
  v1::Request& request = *frame.mutable_request();
  *request.mutable_replicate() = std::move(part);
  std::vector<Buffer> blobs = EncodeValues(values, *request.mutable_values());
  const uint64_t bytes = TotalBytes(blobs) + request.ByteSizeLong();
  const absl::StatusOr<uint64_t> message = link_->Enqueue(frame, std::move(blobs));
  if (!message.ok()) FailLocked(message.status());
  needs_channels_ |= message.value_or(0) != 0;
  return bytes;
}

uint64_t BackupLink::EnqueueEntry(const JournalRecord& record) {
  v1::Replicate part;
  part.set_entry(record.entry.SerializeAsString());
  return Enqueue(std::move(part), record.values);
}

void BackupLink::OnDialing(v1::Hello& hello) {
  hello.set_client(client_);
  *hello.mutable_feed() = options_.feed;
  Version::Current().WriteTo(hello);
  MutexLock lock(mutex_);
  epoch_ = hello.epoch();
}

void BackupLink::OnConnected(const std::shared_ptr<Link>& link, const v1::Welcome& welcome) {
  const v1::BackupProgress& progress = welcome.progress();
  MutexLock lock(mutex_);
  last_heard_ = Clock::now();
  if (expected_ && *expected_ != std::pair(progress.received(), progress.received_term())) {
    LogInfo(Cat("a backup on ", options_.address, " has other entries than its new primary, and ",
                "is copied anew"));
    FailLocked(Aborted("the backup has other entries than its new primary"));
  }
  expected_.reset();
  if (stage_ != Stage::kAwaitsCopy && !progress.loaded())
    FailLocked(Aborted("the link broke during the copy"));
  if (!failure_.ok()) return;
  link_ = link;
  TakeProgress(progress);
  // No answer leaves without a lease.
  EnqueuePing();
  for (const RecordPtr& record : unapplied_) {
    if (record->entry.position() > progress.received()) EnqueueEntry(*record);
  }
  if (stage_ == Stage::kAwaitsCopy) context_.wake();
}

void BackupLink::OnDisconnected() {
  MutexLock lock(mutex_);
  link_ = nullptr;
  if (stage_ == Stage::kCopying) FailLocked(Aborted("the link broke during the copy"));
}

void BackupLink::OnHeartbeatDue() {
  MutexLock lock(mutex_);
  EnqueuePing();
}

void BackupLink::EnqueuePing() {
  if (link_ == nullptr) return;
  v1::Frame frame;
  frame.set_ping(Clock::now().time_since_epoch().count());
  if (hands_over_) frame.mutable_request()->mutable_replicate()->set_handing_over(true);
  link_->Enqueue(frame).IgnoreError();
}

void BackupLink::Flush() {
  std::shared_ptr<Link> link;
  uint64_t channels_of_epoch = 0;
  bool may_have_progressed = false;
  {
    MutexLock lock(mutex_);
    link = link_;
    if (std::exchange(needs_channels_, false)) channels_of_epoch = epoch_;
    // A handover goes on when another backup has fallen silent, which is no event.
    may_have_progressed = !pace_.holds_answers() || hands_over_;
  }
  if (channels_of_epoch != 0) reconnector_.OpenChannels(channels_of_epoch);
  if (link != nullptr) link->Flush();
  if (may_have_progressed) options_.on_progress();
}

std::shared_ptr<ReceiveBuffer> BackupLink::OnFrame(uint64_t epoch, v1::Frame& frame) {
  std::shared_ptr<Link> stopping;
  {
    MutexLock lock(mutex_);
    if (epoch != epoch_ || link_ == nullptr) return nullptr;
    last_heard_ = Clock::now();
    if (frame.has_progress()) TakeProgress(frame.progress());
    if (frame.goodbye()) stopping = link_;
  }
  if (stopping != nullptr) stopping->Close(Unavailable("it stopped"));
  options_.on_progress();
  return nullptr;
}

void BackupLink::TakeProgress(const v1::BackupProgress& progress) {
  if (!progress.error().empty()) return FailLocked(FailedPrecondition(progress.error()));
  if (progress.ping() != 0) {
    const Clock::time_point sent{Clock::duration(progress.ping())};
    const absl::Duration length = context_.options.failover_timeout * kLeaseOfFailoverTimeout;
    lease_ = std::max(lease_, sent + absl::ToChronoNanoseconds(length));
  }
  if (!progress_.loaded()) changed_.NotifyAll();
  progress_ = progress;
  if (!progress.loaded()) return;
  pace_.OnApplied(progress.applied());
  while (!unapplied_.empty() && unapplied_.front()->entry.position() <= progress.applied())
    unapplied_.pop_front();
}

void BackupLink::Fail(const absl::Status& why) {
  MutexLock lock(mutex_);
  FailLocked(why);
}

void BackupLink::FailLocked(const absl::Status& why) {
  if (!failure_.ok()) return;
  failure_ = why;
  changed_.NotifyAll();
  context_.wake();
}

BackupLink::Status BackupLink::status() const {
  MutexLock lock(mutex_);
  Status status = {.holds_answers = pace_.holds_answers(),
                   .applied = pace_.applied(),
                   .is_level = unapplied_.empty(),
                   .is_open = link_ != nullptr,
                   .awaits_copy = stage_ == Stage::kAwaitsCopy && link_ != nullptr && failure_.ok(),
                   .silence = Since(last_heard_),
                   .failure = failure_};
  // One that holds answers may be on the map as in sync, so it goes on doing so after a failure.
  if (status.holds_answers || failure_.ok()) status.limit = pace_.limit();
  if (status.holds_answers) status.lease = lease_;
  return status;
}

}  // namespace sluice
