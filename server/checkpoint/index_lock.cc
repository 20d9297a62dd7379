#include "server/checkpoint/index_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <tuple>

#include "core/host.h"
#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/file_name.h"

namespace sluice::checkpoint {
namespace {

// The file says who holds it, as "HOST_ID PROCESS HOST_NAME CLUSTER".
void NameHolder(const File& lock, uint64_t cluster) {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const std::string line = Cat(HostId(), ' ', getpid(), ' ', name.data(), ' ', cluster, '\n');
  if (ftruncate(lock.fd(), 0) == 0) lock.Append(line).IgnoreError();
}

uint64_t ClusterOfHolder(const File& lock) {
  std::string skipped;
  uint64_t cluster = 0;
  std::ifstream(lock.path()) >> skipped >> skipped >> skipped >> cluster;
  return cluster;
}

// Not every file system has locks, and that is no reason to refuse.
bool TryLock(const File& lock, int kind) {
  return flock(lock.fd(), kind | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

absl::Status ExplainHolder(const std::string& folder, const File& lock, ServerIndex server) {
  std::string host_id;
  std::string name;
  pid_t process = 0;
  std::ifstream(lock.path()) >> host_id >> process >> name;
  if (host_id == HostId() && process > 0 && kill(process, 0) == 0) {
    return FailedPrecondition("another server saves to ", folder, " as number ", server.index,
                              ", in process ", process, "; give each job its own --checkpoint-dir");
  }
  return Unavailable(
      "another server saves to ", folder, " as number ", server.index,
      ", or died and the file server has not dropped its lock ", lock.path(), " yet",
      process > 0 ? Cat(" (last taken by process ", process, " on ", Quote(name), ")") : "");
}

}  // namespace

absl::Status IndexLock::Take(ServerIndex server) {
  if (server.count == 1) RETURN_IF_ERROR(TakeFile(".first.lock", first_, server));
  return TakeFile(HiddenPrefix(server.index) + "lock", index_, server);
}

absl::Status IndexLock::TakeFile(const std::string& name, std::optional<File>& held,
                                 ServerIndex server) {
  blocked_ = false;
  if (held) return absl::OkStatus();
  ASSIGN_OR_RETURN(File lock, File::Open(folder_ + '/' + name, O_RDWR | O_CREAT));
  const bool alone = TryLock(lock, LOCK_EX);
  if (alone) NameHolder(lock, cluster_);
  if (cluster_ == 0 ? !alone : ClusterOfHolder(lock) != cluster_ || !TryLock(lock, LOCK_SH)) {
    blocked_ = server.known();
    return ExplainHolder(folder_, lock, server);
  }
  held.emplace(std::move(lock));
  return absl::OkStatus();
}

bool IndexLock::IsCurrent() const {
  struct stat held {};
  struct stat named {};
  return index_ && fstat(index_->fd(), &held) == 0 && stat(index_->path().c_str(), &named) == 0 &&
         held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

void IndexLock::Release() {
  for (std::optional<File>* lock : {&index_, &first_}) {
    if (!lock->has_value()) continue;
    const int fd = (*lock)->fd();
    if (cluster_ == 0) std::ignore = ftruncate(fd, 0);
    // A forked child shares the lock, so closing would not be enough.
    flock(fd, LOCK_UN);
    lock->reset();
  }
}

}  // namespace sluice::checkpoint
