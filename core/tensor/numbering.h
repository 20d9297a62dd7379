#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/thread/thread_pool.h"
#include "sluice/tensor.h"

// Removes the repeats from many lists of ids at once, on the device that has them. The lists lie
// one after another in one int64 tensor, and an id is a repeat only of another in its own list.
namespace sluice {

struct IdListsToNumber {
  LoDTensor ids;
  std::vector<int64_t> lengths;
  // int64, beside the ids, with three elements for each id and one more. It takes these in turn:
  //
  //   places  For each id given, where it is among all the distinct ones.
  //   order   The indexes of the ids given, sorted by their places, and then by themselves.
  //   starts  Where each place begins in `order`, and the end. The rest is left as it was.
  LoDTensor out;
};

// Each function returns the distinct ids of each list, in host memory.
using NumberedLists = absl::StatusOr<std::vector<LoDTensor>>;

// `pool` may be null.
NumberedLists NumberOnHost(const IdListsToNumber& lists, ThreadPool* pool);

struct GpuNumberingOptions {
  // At least what GpuNumberingBytes gives, beside the ids.
  Buffer scratch;
  Stream stream = nullptr;
  // If not 0, ids outside [0, height) may keep repeats. The lower it is, the quicker the sort.
  int64_t height = 0;
  // If not empty, each list's ids come server by server, so the host need not move their rows.
  std::span<const int> server_of_shard;
};

absl::StatusOr<size_t> GpuNumberingBytes(int device, int64_t ids, int64_t lists);
// Runs after what the stream holds, and waits for it.
NumberedLists NumberOnGpu(const IdListsToNumber& lists, const GpuNumberingOptions& options);

}  // namespace sluice
