// One block of threads does one block of a delta.

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "core/gpu/delta_kernel.h"

namespace sluice::gpu {
namespace {

constexpr uint32_t kDeltaThreads = 256;
constexpr uint32_t kUnitsOfThread = 8;
constexpr uint32_t kUnitsOfTile = kDeltaThreads * kUnitsOfThread;

// Only thread 0 gets the result.
__device__ uint64_t SumOverThreads(uint64_t own) {
  using Reduce = cub::BlockReduce<uint64_t, kDeltaThreads>;
  __shared__ Reduce::TempStorage storage;
  __syncthreads();
  return Reduce(storage).Sum(own);
}

// The 8 bytes at `at`, with zeros past `size`.
__device__ uint64_t WordAt(const std::byte* data, uint32_t at, uint32_t size) {
  if (at + 8 <= size && reinterpret_cast<uintptr_t>(data) % 8 == 0)
    return *reinterpret_cast<const uint64_t*>(data + at);
  uint64_t word = 0;
  for (uint32_t i = 0; i < 8 && at + i < size; ++i)
    word |= static_cast<uint64_t>(data[at + i]) << 8 * i;
  return word;
}

__device__ uint64_t TermOf(const DeltaBlock& block, uint32_t at, uint64_t word) {
  const uint64_t salted = word ^ (block.first_word + at / 8 + 1) * kChecksumSalt;
  return __umul64hi(salted, kChecksumFactor) ^ salted * kChecksumFactor;
}

template <typename Unit>
__device__ void CountChanges(const DeltaBlock& block, DeltaBlock& result) {
  uint64_t checksum = 0;
  uint32_t count = 0;
  for (uint32_t at = 8 * threadIdx.x; at < block.bytes; at += 8 * kDeltaThreads) {
    const uint64_t word = WordAt(block.data, at, block.bytes);
    const uint64_t flips = word ^ WordAt(block.before, at, block.bytes);
    checksum += TermOf(block, at, word);
    for (uint32_t bit = 0; bit < 64; bit += 8 * sizeof(Unit))
      count += static_cast<Unit>(flips >> bit) != 0;
  }
  checksum = SumOverThreads(checksum);
  count = SumOverThreads(count);
  if (threadIdx.x != 0) return;
  result.checksum = checksum;
  result.count = count;
}

// Changes gather in shared memory, since scattered writes to the host would each cross PCIe alone.
struct Gathered {
  uint64_t flips[2 * kUnitsOfTile];
  uint16_t offsets[2 * kUnitsOfTile];
  cub::BlockScan<uint32_t, kDeltaThreads>::TempStorage scan;
};

template <typename Unit>
__device__ void CollectChanges(const DeltaBlock& block, bool catch_up, Gathered& gathered) {
  const auto* data = reinterpret_cast<const Unit*>(block.data);
  auto* before = reinterpret_cast<Unit*>(block.before);
  const uint32_t units = block.bytes / sizeof(Unit);
  if (block.offsets == nullptr) {
    for (uint32_t i = threadIdx.x; i < units; i += kDeltaThreads) before[i] = data[i];
    return;
  }
  if (block.count == 0) return;
  uint32_t held = 0;
  uint32_t written = 0;
  for (uint32_t tile = 0; tile < units; tile += kUnitsOfTile) {
    const uint32_t first = tile + threadIdx.x * kUnitsOfThread;
    Unit flips[kUnitsOfThread];
    uint32_t own = 0;
    for (uint32_t i = 0; i < kUnitsOfThread; ++i) {
      flips[i] = first + i < units ? data[first + i] ^ before[first + i] : 0;
      own += flips[i] != 0;
    }
    uint32_t place = 0;
    uint32_t found = 0;
    cub::BlockScan<uint32_t, kDeltaThreads>(gathered.scan).ExclusiveSum(own, place, found);
    for (uint32_t i = 0; i < kUnitsOfThread; ++i) {
      if (flips[i] == 0) continue;
      gathered.offsets[held + place] = first + i;
      gathered.flips[held + place++] = flips[i];
      if (catch_up) before[first + i] ^= flips[i];
    }
    held += found;
    __syncthreads();
    if (held <= kUnitsOfTile && tile + kUnitsOfTile < units) continue;
    // There are more than were counted only if the caller is writing to the tensor.
    for (uint32_t i = threadIdx.x; i < held && written + i < block.count; i += kDeltaThreads) {
      block.offsets[written + i] = gathered.offsets[i];
      reinterpret_cast<Unit*>(block.flips)[written + i] = gathered.flips[i];
    }
    written += held;
    held = 0;
    __syncthreads();
  }
}

template <typename Unit>
__device__ void PatchBlock(const DeltaBlock& block, DeltaBlock& result) {
  for (uint32_t i = threadIdx.x; i < block.count; i += kDeltaThreads)
    reinterpret_cast<Unit*>(block.data)[block.offsets[i]] ^=
        reinterpret_cast<Unit*>(block.flips)[i];
  __syncthreads();
  uint64_t checksum = 0;
  for (uint32_t at = 8 * threadIdx.x; at < block.bytes; at += 8 * kDeltaThreads)
    checksum += TermOf(block, at, WordAt(block.data, at, block.bytes));
  checksum = SumOverThreads(checksum);
  if (threadIdx.x == 0) result.checksum = checksum;
}

// Calls run(block, Unit()), with a copy of this block's description that is quick to read.
template <typename Run>
__device__ void WithOwnBlock(const DeltaBlock* blocks, const Run& run) {
  __shared__ DeltaBlock shared;
  if (threadIdx.x < sizeof(DeltaBlock) / 8) {
    reinterpret_cast<uint64_t*>(&shared)[threadIdx.x] =
        reinterpret_cast<const uint64_t*>(blocks + blockIdx.x)[threadIdx.x];
  }
  __syncthreads();
  const DeltaBlock block = shared;
  if (block.unit == 1) run(block, uint8_t());
  if (block.unit == 2) run(block, uint16_t());
  if (block.unit == 4) run(block, uint32_t());
  if (block.unit == 8) run(block, uint64_t());
}

__global__ void CountKernel(DeltaBlock* blocks) {
  WithOwnBlock(blocks, [&](const DeltaBlock& block, auto unit) {
    CountChanges<decltype(unit)>(block, blocks[blockIdx.x]);
  });
}

__global__ void CollectKernel(DeltaBlock* blocks, bool catch_up) {
  __shared__ Gathered gathered;
  WithOwnBlock(blocks, [&](const DeltaBlock& block, auto unit) {
    CollectChanges<decltype(unit)>(block, catch_up, gathered);
  });
}

__global__ void PatchKernel(DeltaBlock* blocks) {
  WithOwnBlock(blocks, [&](const DeltaBlock& block, auto unit) {
    PatchBlock<decltype(unit)>(block, blocks[blockIdx.x]);
  });
}

}  // namespace

int LaunchDeltaPass(DeltaPass pass, DeltaBlock* blocks, int64_t count, cudaStream_t stream) {
  const auto grid = static_cast<unsigned>(count);
  if (pass == DeltaPass::kCount) {
    CountKernel<<<grid, kDeltaThreads, 0, stream>>>(blocks);
  } else if (pass == DeltaPass::kPatch || pass == DeltaPass::kPatchUnchecked) {
    PatchKernel<<<grid, kDeltaThreads, 0, stream>>>(blocks);
  } else {
    CollectKernel<<<grid, kDeltaThreads, 0, stream>>>(blocks, pass != DeltaPass::kCollect);
  }
  return cudaGetLastError();
}

}  // namespace sluice::gpu
