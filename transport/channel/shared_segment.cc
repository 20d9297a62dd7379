#include "transport/channel/shared_segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "core/gpu/gpu.h"
#include "core/hash.h"
#include "core/status.h"

namespace sluice {
namespace {

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

std::string SegmentName(uint64_t id) { return Cat("sluice-", id); }

std::string LinkTarget(const std::string& path) {
  std::error_code unreadable;
  return std::filesystem::read_symlink(path, unreadable);
}

absl::Status SegmentError(const char* what) {
  return Unavailable(what, " shared memory: ", std::generic_category().message(errno));
}

}  // namespace

absl::StatusOr<std::unique_ptr<SharedSegment>> SharedSegment::Create(size_t slot_bytes,
                                                                     const MemoryBudget& budget) {
  const uint64_t id = RandomId();
  const int fd = memfd_create(SegmentName(id).c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (fd < 0) return SegmentError("create");
  std::unique_ptr<SharedSegment> segment(new SharedSegment(fd, slot_bytes));
  RETURN_IF_ERROR(budget.Charge(segment->size()));
  segment->created_ = true;
  segment->budget_ = budget;
  segment->id_ = id;
  if (fchmod(fd, S_IRUSR | S_IWUSR) != 0 || ftruncate(fd, segment->size()) != 0 ||
      fcntl(fd, F_ADD_SEALS, kSeals) != 0) {
    return SegmentError("size");
  }
  RETURN_IF_ERROR(segment->Map());
  return segment;
}

absl::StatusOr<std::unique_ptr<SharedSegment>> SharedSegment::Open(const v1::Segment& offer,
                                                                   size_t slot_bytes) {
  const std::string path = Cat("/proc/", offer.pid(), "/fd/", offer.fd());
  // Merely opening some other process's pipe or device could disturb it.
  if (!LinkTarget(path).starts_with("/memfd:" + SegmentName(offer.id()))) {
    return Unavailable("the server's shared memory is not visible from this process");
  }
  const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0) return SegmentError("open");
  std::unique_ptr<SharedSegment> segment(new SharedSegment(fd, slot_bytes));
  struct stat file {};
  const int seals = fcntl(fd, F_GET_SEALS);
  if (fstat(fd, &file) != 0 || file.st_size != segment->size() || file.st_uid != geteuid() ||
      seals < 0 || (seals & kSeals) != kSeals) {
    return Unavailable("the server's shared memory is not what it offered");
  }
  RETURN_IF_ERROR(segment->Map());
  return segment;
}

SharedSegment::~SharedSegment() {
  pin_.reset();
  if (data_ != nullptr) munmap(data_, size());
  close(fd_);
  if (created_) budget_.Refund(size());
}

v1::Segment SharedSegment::offer() const {
  v1::Segment offer;
  offer.set_pid(getpid());
  offer.set_fd(fd_);
  offer.set_id(id_);
  return offer;
}

absl::Status SharedSegment::FillNextSlot(const Payload& from, uint64_t offset, size_t size) {
  if (from.on_gpu()) PinOnce();
  RETURN_IF_ERROR(from.Gather(offset, Slot(created_, slots_filled_, size)));
  ++slots_filled_;
  return absl::OkStatus();
}

absl::Status SharedSegment::EmptyNextSlot(ReceiveBuffer* into, uint64_t offset, size_t size) {
  const Buffer slot = Slot(!created_, slots_emptied_++, size);
  if (into == nullptr) return absl::OkStatus();
  if (into->on_gpu()) PinOnce();
  return into->Fill([&](const Payload& payload) { return payload.Scatter(offset, slot); });
}

void SharedSegment::PinOnce() {
  std::call_once(pin_once_, [this] { pin_ = gpu::Pin(data_, size()).value_or(nullptr); });
}

absl::Status SharedSegment::Map() {
  void* data = mmap(nullptr, size(), PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0);
  if (data == MAP_FAILED) return SegmentError("map");
  data_ = static_cast<std::byte*>(data);
  return absl::OkStatus();
}

Buffer SharedSegment::Slot(bool from_server, uint64_t n, size_t size) const {
  const size_t slot = (from_server ? kSlots : 0) + n % kSlots;
  return {data_ + slot * slot_bytes_, size, Place::Host(), nullptr};
}

}  // namespace sluice
