#include "transport/channel/socket_channel.h"

#include <sys/socket.h>

#include <bit>
#include <utility>

#include "core/status.h"
#include "core/thread/poll.h"
#include "core/thread/thread_pool.h"

namespace sluice {
namespace {

static_assert(std::endian::native == std::endian::little &&
              sizeof(SocketChannel::Header) == SocketChannel::kAlignment);

// A chunk often overtakes its head, which passes through gRPC. With cores to spare, its reader
// polls for this long before it leaves.
constexpr std::chrono::microseconds kPollForHead(300);

size_t PaddingAfter(const SocketChannel::Header& header) {
  return -header.size % SocketChannel::kAlignment;
}

// The channel whose OnWritable this thread is in, and whether that should go round again.
thread_local const SocketChannel* channel_being_fed = nullptr;
thread_local bool feed_again = false;

}  // namespace

SocketChannel::SocketChannel(std::shared_ptr<Socket> socket, size_t chunk_bytes, int window)
    : socket_(std::move(socket)), chunk_bytes_(chunk_bytes), window_(window) {}

void SocketChannel::Start(std::shared_ptr<Listener> listener) {
  listener_ = std::move(listener);
  socket_->WhenReadable([self = shared_from_this()] { self->Read(); });
}

bool SocketChannel::ready() const {
  MutexLock lock(mutex_);
  const bool is_ready = !closed_ && !writing_ && unanswered_chunks_ < window_;
  wanted_ |= !is_ready;
  return is_ready;
}

bool SocketChannel::TryReserve() {
  MutexLock lock(mutex_);
  wanted_ = closed_ || writing_ || unanswered_chunks_ >= window_;
  if (wanted_) return false;
  writing_ = true;
  ++unanswered_chunks_;
  return true;
}

absl::Status SocketChannel::Send(const Chunk& chunk, const Payload& from, uint64_t offset) {
  absl::StatusOr<std::vector<Buffer>> body = BodyOf(from, offset, chunk.size);
  if (body.ok()) {
    BeginWrite(chunk, *std::move(body));
    return absl::OkStatus();
  }
  {
    MutexLock lock(mutex_);
    writing_ = false;
    --unanswered_chunks_;
  }
  WriteHeaderIfDue();
  return body.status();
}

void SocketChannel::WriteHeaderIfDue() {
  {
    MutexLock lock(mutex_);
    if (closed_ || writing_ || !(ping_due_ || answer_due_ || 2 * credit_owed_ >= window_)) return;
    writing_ = true;
  }
  BeginWrite(Chunk(), {});
}

void SocketChannel::BeginWrite(const Chunk& chunk, std::vector<Buffer> body) {
  static std::array<char, kAlignment> zeros = {};
  unwritten_.Clear();
  unwritten_.Add(zeros.data(), PaddingAfter(written_));
  written_ = {chunk.message, chunk.index, static_cast<uint32_t>(chunk.size)};
  {
    MutexLock lock(mutex_);
    written_.credit = std::exchange(credit_owed_, 0);
    written_.ping = std::exchange(ping_due_, false) ? 1 : 0;
    answer_due_ = false;
  }
  body_ = std::move(body);
  unwritten_.Add(&written_, sizeof(written_));
  for (const Buffer& piece : body_) unwritten_.Add(piece.data(), piece.size());
  ContinueWrite();
}

void SocketChannel::ContinueWrite() {
  absl::StatusOr<bool> moved = true;
  while (moved.value_or(false) && !unwritten_.done()) moved = unwritten_.WriteTo(*socket_);
  if (unwritten_.done()) return EndWrite();
  if (!moved.ok()) {
    body_.clear();
    return Break(moved.status());
  }
  {
    MutexLock lock(mutex_);
    blocked_ = true;
  }
  Wake();
}

void SocketChannel::EndWrite() {
  body_.clear();
  const Chunk chunk = {written_.message, written_.index, written_.size};
  if (chunk.message != 0) listener_->OnChunkSent(chunk);
  bool wanted = chunk.message != 0;
  {
    MutexLock lock(mutex_);
    writing_ = false;
    wanted |= wanted_;
  }
  WriteHeaderIfDue();
  if (wanted) channel_being_fed == this ? void(feed_again = true) : Wake();
}

void SocketChannel::Wake() {
  socket_->WhenWritable([self = shared_from_this()] { self->OnWritable(); });
}

void SocketChannel::OnWritable() {
  bool resumes = false;
  {
    MutexLock lock(mutex_);
    resumes = std::exchange(blocked_, false);
    wanted_ = false;
  }
  channel_being_fed = this;
  feed_again = !resumes;
  if (resumes) {
    // The other end has taken bytes, which may be all that it can do while its own wait behind
    // them.
    silent_seconds_ = 0;
    ContinueWrite();
  }
  while (std::exchange(feed_again, false)) {
    listener_->OnReady(*this);
    if (feed_again && socket_->all_threads_busy()) {
      Wake();
      break;
    }
  }
  channel_being_fed = nullptr;
}

void SocketChannel::Read() {
  absl::StatusOr<bool> goes_on = true;
  do {
    goes_on = arrival_.chunk.message == 0 ? ReadHeader() : ReadBody();
  } while (goes_on.value_or(false));
  if (goes_on.ok()) return;
  arrival_ = {};
  Break(goes_on.status());
}

bool SocketChannel::AwaitBytes() {
  socket_->WhenReadable([self = shared_from_this()] { self->Read(); });
  return false;
}

absl::StatusOr<bool> SocketChannel::ReadHeader() {
  if (unread_.done()) {
    unread_.Clear();
    unread_.Add(padding_.data(), PaddingAfter(read_));
    unread_.Add(&read_, sizeof(read_));
  }
  RETURN_IF_ERROR(unread_.ReadFrom(*socket_).status());
  if (!unread_.done()) return AwaitBytes();
  silent_seconds_ = 0;
  bool wanted = false;
  {
    MutexLock lock(mutex_);
    if (closed_) return false;
    if (read_.credit > unanswered_chunks_) return InvalidArgument("too many slots freed");
    unanswered_chunks_ -= read_.credit;
    answer_due_ |= read_.ping != 0;
    wanted = wanted_ && read_.credit > 0 && !writing_;
  }
  if (wanted) Wake();
  if (read_.ping != 0) WriteHeaderIfDue();
  if (read_.message == 0) return !socket_->all_threads_busy() || AwaitBytes();
  if (read_.size == 0 || read_.size > chunk_bytes_)
    return InvalidArgument("a chunk of ", read_.size, " bytes does not fit the channel");
  arrival_.chunk = {read_.message, read_.index, read_.size};
  listener_->OnHeard();
  listener_->OnChunk(shared_from_this(), arrival_.chunk);
  return AwaitDestination();
}

bool SocketChannel::AwaitDestination() {
  static const bool kPolls = CoreCount() >= kCoresToSpareOne;
  Poll(kPollForHead, [this] { return has_destination_ || !kPolls || socket_->all_threads_busy(); });
  MutexLock lock(mutex_);
  parked_ = !has_destination_;
  return !parked_;
}

void SocketChannel::Receive(const std::shared_ptr<ReceiveBuffer>& into, uint64_t offset) {
  arrival_.into = into;
  arrival_.offset = offset;
  {
    MutexLock lock(mutex_);
    has_destination_ = true;
    if (!std::exchange(parked_, false)) return;
  }
  socket_->WhenReadableOrWritable([self = shared_from_this()] { self->Read(); });
}

absl::StatusOr<bool> SocketChannel::ReadBody() {
  ASSIGN_OR_RETURN(const Progress progress, TakeBody(arrival_));
  if (progress == Progress::kNone) return AwaitBytes();
  silent_seconds_ = 0;
  if (progress == Progress::kSome) return true;
  has_destination_ = false;
  const Arrival arrived = std::exchange(arrival_, {});
  {
    MutexLock lock(mutex_);
    // A sender that ignores its window gets no more credit than that.
    credit_owed_ = std::min(credit_owed_ + 1, window_);
  }
  WriteHeaderIfDue();
  if (arrived.into != nullptr) listener_->OnChunkReceived(*this, arrived.chunk, arrived.status);
  return !socket_->all_threads_busy() || AwaitBytes();
}

void SocketChannel::WatchPeer(Timer& timer, absl::Duration patience) {
  const int64_t seconds = absl::ToInt64Seconds(absl::Ceil(patience, absl::Seconds(1)));
  CheckPeer(timer, static_cast<int>(std::min<int64_t>(seconds, INT32_MAX)));
}

// It counts its own checks and not the time, in which this process may have been stopped.
void SocketChannel::CheckPeer(Timer& timer, int patience_seconds) {
  timer.Schedule(After(absl::Seconds(1)), [weak = weak_from_this(), &timer, patience_seconds] {
    const std::shared_ptr<SocketChannel> self = weak.lock();
    if (self == nullptr) return;
    {
      MutexLock lock(self->mutex_);
      if (self->closed_) return;
      if (self->parked_) self->silent_seconds_ = 0;
      self->ping_due_ = true;
    }
    if (self->silent_seconds_++ > patience_seconds) return self->socket_->Shutdown();
    self->WriteHeaderIfDue();
    self->CheckPeer(timer, patience_seconds);
  });
}

bool SocketChannel::Shut() {
  std::vector<Buffer> unsent;
  {
    MutexLock lock(mutex_);
    if (std::exchange(closed_, true)) return false;
    if (std::exchange(blocked_, false)) unsent.swap(body_);
  }
  // Otherwise the kernel would go on offering the unsent bytes to a frozen peer.
  const linger at_once = {.l_onoff = 1, .l_linger = 0};
  setsockopt(socket_->fd(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  socket_->Shutdown();
  return true;
}

void SocketChannel::Close() { Shut(); }

void SocketChannel::Break(const absl::Status& why) {
  if (Shut()) listener_->OnBroken(why);
}

}  // namespace sluice
