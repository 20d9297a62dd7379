#include "transport/socket_threads.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/socket_address.h"
#include "core/status.h"

namespace sluice {

// Sockets may outlive their threads.
struct SocketThreads::Shared {
  static constexpr uint64_t kStop = 0;

  absl::Status Open() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void StartThreads() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void Serve();
  std::shared_ptr<Socket> Find(uint64_t id);
  void CountCallback(int change);

  // Both are set before the first thread starts.
  Descriptor epoll;
  Descriptor stop;
  std::atomic<int> idle = 0;
  std::atomic<int> busy = 0;
  std::atomic<Deadline> give_way_until = Deadline();
  // Those that wait or run, and 1 more until Stop. From 0 it never rises again.
  std::atomic<int> callbacks = 1;

  Mutex mutex;
  bool stopping ABSL_GUARDED_BY(mutex) = false;
  int wanted ABSL_GUARDED_BY(mutex) = 1;
  uint64_t last_id ABSL_GUARDED_BY(mutex) = kStop;
  absl::flat_hash_map<uint64_t, std::weak_ptr<Socket>> sockets ABSL_GUARDED_BY(mutex);
  std::vector<std::thread> threads ABSL_GUARDED_BY(mutex);
};

absl::Status SocketThreads::Shared::Open() {
  if (!threads.empty()) return absl::OkStatus();
  epoll = Descriptor(epoll_create1(EPOLL_CLOEXEC));
  stop = Descriptor(eventfd(0, EFD_CLOEXEC));
  epoll_event event = {.events = EPOLLIN, .data = {.u64 = kStop}};
  if (epoll_ctl(epoll.get(), EPOLL_CTL_ADD, stop.get(), &event) != 0)
    return SocketError("watch sockets");
  StartThreads();
  return absl::OkStatus();
}

void SocketThreads::Shared::StartThreads() {
  while (std::ssize(threads) < wanted) threads.emplace_back([this] { Serve(); });
}

void SocketThreads::Shared::Serve() {
  while (true) {
    epoll_event event = {};
    ++idle;
    const int count = epoll_wait(epoll.get(), &event, 1, -1);
    --idle;
    if (count < 1) continue;
    if (event.data.u64 == kStop) return;
    ++busy;
    if (const std::shared_ptr<Socket> socket = Find(event.data.u64)) socket->OnEvents(event.events);
    --busy;
  }
}

std::shared_ptr<Socket> SocketThreads::Shared::Find(uint64_t id) {
  MutexLock lock(mutex);
  const auto found = sockets.find(id);
  return found != sockets.end() ? found->second.lock() : nullptr;
}

void SocketThreads::Shared::CountCallback(int change) {
  if ((callbacks += change) == 0) eventfd_write(stop.get(), 1);
}

SocketThreads::SocketThreads() : shared_(std::make_shared<Shared>()) {}

void SocketThreads::Stop() {
  std::vector<std::thread> threads;
  std::vector<std::shared_ptr<Socket>> sockets;
  {
    MutexLock lock(shared_->mutex);
    if (std::exchange(shared_->stopping, true)) return;
    threads.swap(shared_->threads);
    for (const auto& [id, socket] : shared_->sockets) sockets.push_back(socket.lock());
  }
  for (const std::shared_ptr<Socket>& socket : std::exchange(sockets, {})) {
    if (socket != nullptr) socket->Shutdown();
  }
  shared_->CountCallback(-1);
  for (std::thread& thread : threads) thread.join();
}

void SocketThreads::Grow(int threads) {
  MutexLock lock(shared_->mutex);
  shared_->wanted = std::max(shared_->wanted, threads);
  if (!shared_->threads.empty()) shared_->StartThreads();
}

absl::StatusOr<std::shared_ptr<Socket>> SocketThreads::Adopt(Descriptor fd) {
  MutexLock lock(shared_->mutex);
  if (shared_->stopping) return Cancelled("the sockets are closing");
  RETURN_IF_ERROR(shared_->Open());
  const uint64_t id = ++shared_->last_id;
  epoll_event event = {.events = EPOLLONESHOT, .data = {.u64 = id}};
  if (epoll_ctl(shared_->epoll.get(), EPOLL_CTL_ADD, fd.get(), &event) != 0)
    return SocketError("watch a socket");
  auto socket = std::make_shared<Socket>(shared_, id, std::move(fd));
  shared_->sockets[id] = socket;
  return socket;
}

void SocketThreads::NoteSmallCall() {
  if (shared_->busy > 0) shared_->give_way_until = After(absl::Milliseconds(200));
}

Socket::~Socket() {
  // A forked child may have the descriptor too, and closing this one would then do neither.
  Shutdown();
  epoll_ctl(threads_->epoll.get(), EPOLL_CTL_DEL, fd(), nullptr);
  threads_->CountCallback(-(reader_.callback ? 1 : 0) - (writer_.callback ? 1 : 0));
  MutexLock lock(threads_->mutex);
  threads_->sockets.erase(id_);
}

void Socket::WhenReadable(Callback reader) { Await(reader_, EPOLLIN, std::move(reader)); }

void Socket::WhenReadableOrWritable(Callback reader) {
  Await(reader_, EPOLLIN | EPOLLOUT, std::move(reader));
}

void Socket::WhenWritable(Callback writer) { Await(writer_, EPOLLOUT, std::move(writer)); }

void Socket::Shutdown() const { shutdown(fd(), SHUT_RDWR); }

bool Socket::all_threads_busy() const { return threads_->idle == 0; }

void Socket::GiveWayToSmallCalls() const {
  if (Clock::now() < threads_->give_way_until.load()) std::this_thread::yield();
}

// The callback that is not kept is destroyed after the lock.
void Socket::Await(Side& side, uint32_t events, Callback callback) {
  MutexLock lock(mutex_);
  for (int count = threads_->callbacks; !side.callback;) {
    if (count == 0) return;
    if (threads_->callbacks.compare_exchange_weak(count, count + 1)) break;
  }
  side.callback.swap(callback);
  if (std::exchange(side.events, events) != events) Arm();
}

void Socket::Arm() {
  epoll_event event = {.events = reader_.events | writer_.events, .data = {.u64 = id_}};
  if (event.events == 0) return;
  event.events |= EPOLLONESHOT;
  epoll_ctl(threads_->epoll.get(), EPOLL_CTL_MOD, fd(), &event);
}

// If both sides can go on, the other one gets an event, and so a thread, of its own.
void Socket::OnEvents(uint32_t events) {
  if ((events & (EPOLLERR | EPOLLHUP)) != 0) events |= EPOLLIN | EPOLLOUT;
  Side taken;
  {
    MutexLock lock(mutex_);
    const bool may_read = (events & reader_.events) != 0;
    const bool may_write = (events & writer_.events) != 0;
    writer_went_last_ = may_write && !(may_read && writer_went_last_);
    if (may_read || may_write) std::swap(taken, writer_went_last_ ? writer_ : reader_);
    Arm();
  }
  if (!taken.callback) return;
  std::exchange(taken.callback, nullptr)();
  threads_->CountCallback(-1);
}

}  // namespace sluice
