#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "sluice/buffer.h"

struct CUctx_st;
struct CUevent_st;

// Wraps the CUDA runtime so that its errors are status values. Every function leaves the thread's
// current context as it was, makes no context on a GPU that it was not asked to use, and may run
// while some thread captures a CUDA graph. In a build without CUDA, those that return a status
// return UNIMPLEMENTED.
namespace sluice::gpu {

// Makes `device` current until destroyed. Hold one around every call into a library that uses CUDA:
// on a thread with no current context, CUDA makes one on GPU 0, which costs hundreds of MiB there.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

  const absl::Status& status() const { return status_; }

 private:
  [[maybe_unused]] bool switched_ = false;
  [[maybe_unused]] CUctx_st* previous_ = nullptr;
  absl::Status status_;
};

// Hold one while launching kernels on several GPUs that wait for one another. It waits for the
// calls here that allocate, free or pin memory, and holds new ones back, so its own thread must
// make none. Such a call can wait for the first GPU's kernel while it keeps the second's from
// starting.
class GroupLaunchGuard {
 public:
  GroupLaunchGuard();
  GroupLaunchGuard(const GroupLaunchGuard&) = delete;
  GroupLaunchGuard& operator=(const GroupLaunchGuard&) = delete;
  ~GroupLaunchGuard();
};

// OK for cudaSuccess; otherwise an error that names `what` and CUDA's reason.
absl::Status Check(int cuda_error, const char* what);

absl::StatusOr<void*> Allocate(int device, size_t size);
void Free(int device, void* data);
// Pinning needs a context. It takes the thread's, or else one that the process has, or else makes
// one on GPU 0.
absl::StatusOr<void*> AllocatePinned(size_t size);
void FreePinned(void* data);

// Page-locks memory that the caller allocated, until the result is dropped.
absl::StatusOr<std::shared_ptr<void>> Pin(void* data, size_t size);

// These queue work on `stream` and return.
absl::Status CopyAsync(int device, void* to, const void* from, size_t size, Stream stream);
absl::Status ZeroAsync(int device, void* data, size_t size, Stream stream);

absl::Status Synchronize(int device, Stream stream);

// Returns whether work queued on `stream` now would go into a CUDA graph, or spoil its capture.
absl::StatusOr<bool> IsCapturing(int device, Stream stream);

// Creates a stream that does not wait for the default stream.
absl::StatusOr<std::shared_ptr<CUstream_st>> NewStream(int device);
// Returns the calling thread's own such stream, for copies that must not queue behind kernels.
absl::StatusOr<Stream> ThreadStream(int device);

// A point in a stream's queue. Copies refer to the same event.
class Event {
 public:
  static absl::StatusOr<Event> Create(int device);

  // Moves the point to the end of what `stream` holds now.
  absl::Status Record(Stream stream) const;
  // Makes later work on `stream` wait for the point.
  absl::Status Block(Stream stream) const;
  absl::StatusOr<bool> Reached() const;
  absl::Status Wait() const;

 private:
  [[maybe_unused]] int device_ = 0;
  std::shared_ptr<CUevent_st> event_;
};

}  // namespace sluice::gpu
