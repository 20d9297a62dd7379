// The ids are sorted by value, and then by their run: their list, and within that their server.
// Both sorts are stable, so equal ids of a list end up side by side and in the order given.

#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "core/gpu/numbering_kernel.h"
#include "core/hash.h"

namespace sluice::gpu {
namespace {

constexpr int kNumberingThreads = 256;

// The parts of a job's scratch memory.
struct Scratch {
  // With null `memory`, only `bytes` is of use.
  cudaError_t Divide(void* memory, int count, int lists) {
    size_t for_sort = 0;
    cudaError_t error = cub::DeviceRadixSort::SortPairs(
        nullptr, for_sort, static_cast<const int64_t*>(keys[0]), keys[1],
        static_cast<const int32_t*>(order[0]), order[1], count);
    if (error == cudaSuccess)
      error = cub::DeviceScan::InclusiveSum(nullptr, library_bytes, numbers, numbers, count);
    library_bytes = std::max(library_bytes, for_sort);
    const auto take = [&](auto*& part, size_t elements) {
      part = reinterpret_cast<std::remove_reference_t<decltype(part)>>(
          reinterpret_cast<uintptr_t>(memory) + bytes);
      bytes += (elements * sizeof(*part) + 255) / 256 * 256;
    };
    for (int64_t*& part : keys) take(part, count);
    for (int32_t*& part : order) take(part, count);
    take(numbers, count);
    take(layout, kShards + lists);
    take(library, library_bytes);
    return error;
  }

  int64_t* keys[2] = {};
  int32_t* order[2] = {};
  // For each sorted id, how many distinct ones there are up to and with it.
  int32_t* numbers = nullptr;
  int32_t* layout = nullptr;
  char* library = nullptr;
  size_t library_bytes = 0;
  size_t bytes = 0;
};

__device__ int64_t ThreadNumber() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

__global__ void CountUp(int32_t* indexes, int count) {
  if (const int64_t i = ThreadNumber(); i < count) indexes[i] = i;
}

__global__ void FindRuns(NumberingJob job, const int64_t* sorted, const int32_t* order,
                         int64_t* runs) {
  const int64_t i = ThreadNumber();
  if (i >= job.count) return;
  const int32_t* ends = job.layout + kShards;
  int list = 0;
  for (int above = job.lists - 1; list < above;) {
    const int middle = (list + above) / 2;
    ends[middle] > order[i] ? above = middle : list = middle + 1;
  }
  runs[i] = int64_t{list} * job.servers + job.layout[ShardOf(sorted[i])];
}

// `runs` is null if there is only one.
__global__ void MarkFirsts(NumberingJob job, const int32_t* order, const int64_t* runs,
                           int32_t* is_first) {
  const int64_t i = ThreadNumber();
  if (i >= job.count) return;
  is_first[i] = i == 0 || job.ids[order[i]] != job.ids[order[i - 1]] ||
                (runs != nullptr && runs[i] != runs[i - 1]);
}

__global__ void WriteNumbering(NumberingJob job, const int32_t* order, const int32_t* numbers) {
  const int64_t i = ThreadNumber();
  if (i < job.lists) {
    const int32_t end = job.lists > 1 ? job.layout[kShards + i] : job.count;
    job.distinct_ends[i] = end > 0 ? numbers[end - 1] : 0;
  }
  if (i >= job.count) return;
  const int32_t place = numbers[i] - 1;
  job.places[order[i]] = place;
  job.order[i] = order[i];
  if (i + 1 == job.count) job.starts[place + 1] = job.count;
  if (i > 0 && numbers[i - 1] == numbers[i]) return;
  job.starts[place] = i;
  job.distinct[place] = job.ids[order[i]];
}

}  // namespace

int MeasureNumberingScratch(int count, int lists, size_t& bytes) {
  Scratch scratch;
  const cudaError_t error = scratch.Divide(nullptr, count, lists);
  bytes = scratch.bytes;
  return error;
}

int LaunchNumbering(const NumberingJob& given, cudaStream_t stream) {
  NumberingJob job = given;
  Scratch scratch;
  cudaError_t error = scratch.Divide(job.scratch, job.count, job.lists);
  const auto sort = [&](const int64_t* keys, int from, int bits) {
    if (error != cudaSuccess) return;
    error = cub::DeviceRadixSort::SortPairs(scratch.library, scratch.library_bytes, keys,
                                            scratch.keys[1],
                                            static_cast<const int32_t*>(scratch.order[from]),
                                            scratch.order[1 - from], job.count, 0, bits, stream);
  };
  const auto launch = [&](auto kernel, auto... arguments) {
    if (error != cudaSuccess) return;
    const int blocks = (std::max(job.count, job.lists) - 1) / kNumberingThreads + 1;
    kernel<<<blocks, kNumberingThreads, 0, stream>>>(arguments...);
    error = cudaGetLastError();
  };
  int run_bits = 0;
  while (int64_t{1} << run_bits < int64_t{job.lists} * job.servers) ++run_bits;
  if (run_bits > 0 && error == cudaSuccess) {
    error = cudaMemcpyAsync(scratch.layout, job.layout, (kShards + job.lists) * sizeof(int32_t),
                            cudaMemcpyHostToDevice, stream);
    job.layout = scratch.layout;
  }
  launch(CountUp, scratch.order[0], job.count);
  sort(job.ids, 0, job.id_bits);
  if (run_bits > 0) {
    launch(FindRuns, job, scratch.keys[1], scratch.order[1], scratch.keys[0]);
    sort(scratch.keys[0], 1, run_bits);
  }
  const int32_t* order = scratch.order[run_bits > 0 ? 0 : 1];
  launch(MarkFirsts, job, order, run_bits > 0 ? scratch.keys[1] : nullptr, scratch.numbers);
  if (error == cudaSuccess) {
    error = cub::DeviceScan::InclusiveSum(scratch.library, scratch.library_bytes, scratch.numbers,
                                          scratch.numbers, job.count, stream);
  }
  launch(WriteNumbering, job, order, scratch.numbers);
  return error;
}

}  // namespace sluice::gpu
