#include "core/tensor/changes.h"

#include <array>
#include <cstring>
#include <map>

#include "core/gpu/delta_kernel.h"
#include "core/gpu/gpu.h"
#include "core/hash.h"
#include "core/status.h"

namespace sluice {
namespace {

using gpu::DeltaBlock;
using gpu::DeltaPass;

constexpr int64_t kBlocksOfTask = 8;

template <typename Unit>
Unit UnitAt(const std::byte* data, size_t index) {
  Unit unit;
  std::memcpy(&unit, data + index * sizeof(Unit), sizeof(Unit));
  return unit;
}

uint64_t ChecksumOfWords(const std::byte* data, size_t size, uint64_t first_word) {
  uint64_t sum = 0;
  uint64_t salt = first_word * gpu::kChecksumSalt;
  const auto add = [&](uint64_t word) {
    salt += gpu::kChecksumSalt;
    const __uint128_t product = __uint128_t{word ^ salt} * gpu::kChecksumFactor;
    sum += static_cast<uint64_t>(product >> 64) ^ static_cast<uint64_t>(product);
  };
  for (size_t i = 0; i < size / 8; ++i) add(UnitAt<uint64_t>(data, i));
  if (size % 8 == 0) return sum;
  uint64_t last = 0;
  std::memcpy(&last, data + size / 8 * 8, size % 8);
  add(last);
  return sum;
}

template <typename Unit>
void CollectOnHost(const DeltaBlock& block, bool catch_up) {
  if (block.offsets == nullptr) return void(std::memcpy(block.before, block.data, block.bytes));
  if (block.count == 0) return;
  constexpr size_t kUnitsOfWord = 8 / sizeof(Unit);
  const size_t units = block.bytes / sizeof(Unit);
  uint32_t next = 0;
  for (size_t first = 0; first < units; first += kUnitsOfWord) {
    const size_t end = std::min(first + kUnitsOfWord, units);
    if (end == first + kUnitsOfWord && UnitAt<uint64_t>(block.data, first / kUnitsOfWord) ==
                                           UnitAt<uint64_t>(block.before, first / kUnitsOfWord))
      continue;
    for (size_t i = first; i < end && next < block.count; ++i) {
      const Unit flips = UnitAt<Unit>(block.data, i) ^ UnitAt<Unit>(block.before, i);
      block.offsets[next] = i;
      reinterpret_cast<Unit*>(block.flips)[next] = flips;
      next += flips != 0;
    }
    if (!catch_up) continue;
    const size_t at = first * sizeof(Unit);
    std::copy(block.data + at, block.data + end * sizeof(Unit), block.before + at);
  }
}

template <typename Unit>
void RunBlockOnHost(DeltaPass pass, DeltaBlock& block) {
  if (pass == DeltaPass::kCount) {
    uint32_t count = 0;
    for (size_t i = 0; i < block.bytes / sizeof(Unit); ++i)
      count += UnitAt<Unit>(block.data, i) != UnitAt<Unit>(block.before, i);
    block.count = count;
  } else if (pass == DeltaPass::kPatch || pass == DeltaPass::kPatchUnchecked) {
    for (uint32_t i = 0; i < block.count; ++i) {
      const Unit unit = UnitAt<Unit>(block.data, block.offsets[i]) ^ UnitAt<Unit>(block.flips, i);
      std::memcpy(block.data + block.offsets[i] * sizeof(Unit), &unit, sizeof(Unit));
    }
  } else {
    return CollectOnHost<Unit>(block, pass == DeltaPass::kCollectAndCatchUp);
  }
  if (pass != DeltaPass::kPatchUnchecked)
    block.checksum = ChecksumOfWords(block.data, block.bytes, block.first_word);
}

void ForEachBlock(ThreadPool* pool, int64_t blocks, const std::function<void(int64_t)>& run) {
  const auto run_some = [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) run(block);
  };
  pool != nullptr ? pool->ParallelFor(blocks, kBlocksOfTask, run_some) : run_some(0, blocks);
}

absl::Status RunBlocksOnGpu(int device, [[maybe_unused]] DeltaPass pass,
                            std::vector<DeltaBlock>& blocks, std::optional<Stream> stream) {
  const gpu::DeviceGuard guard(device);
  RETURN_IF_ERROR(guard.status());
  if (!stream) {
    ASSIGN_OR_RETURN(stream, gpu::ThreadStream(device));
  }
  ASSIGN_OR_RETURN(const Buffer memory,
                   Buffer::Allocate(blocks.size() * sizeof(DeltaBlock), Place::Pinned()));
  auto* const pinned = reinterpret_cast<DeltaBlock*>(memory.data());
  std::ranges::copy(blocks, pinned);
#if SLUICE_WITH_CUDA
  RETURN_IF_ERROR(gpu::Check(gpu::LaunchDeltaPass(pass, pinned, std::ssize(blocks), *stream),
                             "work on a delta"));
#endif
  RETURN_IF_ERROR(gpu::Synchronize(device, *stream));
  std::copy_n(pinned, blocks.size(), blocks.begin());
  return absl::OkStatus();
}

// The blocks of many tensors, which one pass goes over together.
class BlockList {
 public:
  // Adds a tensor, whose blocks point into the arrays of `delta` if that has changes.
  void Add(const Buffer& data, const Buffer& before, const Delta& delta) {
    const int device = data.place().is_cuda() ? data.place().device : kHost;
    std::vector<DeltaBlock>& blocks = by_device_[device];
    tensors_.push_back({&blocks, blocks.size(), delta.blocks()});
    const uint64_t bytes_of_block = Delta::kUnitsOfBlock * delta.unit();
    for (uint64_t i = 0; i < delta.blocks(); ++i) {
      const uint64_t at = i * bytes_of_block;
      DeltaBlock& block = blocks.emplace_back(
          DeltaBlock{.data = data.data() + at,
                     .before = before.size() > 0 ? before.data() + at : nullptr,
                     .first_word = at / 8,
                     .bytes = static_cast<uint32_t>(std::min(bytes_of_block, data.size() - at)),
                     .unit = delta.unit()});
      if (delta.changes() == 0) continue;
      const uint64_t begin = delta.BeginOfBlock(i);
      block.offsets = delta.offsets() + begin;
      block.flips = delta.flips() + begin * delta.unit();
      block.count = delta.ends()[i] - begin;
    }
  }

  absl::Status Run(DeltaPass pass, const DeltaWorkers& workers) {
    for (auto& [device, blocks] : by_device_) {
      if (device != kHost && !blocks.empty())
        RETURN_IF_ERROR(RunBlocksOnGpu(device, pass, blocks, workers.stream));
    }
    std::vector<DeltaBlock>& on_host = by_device_[kHost];
    ForEachBlock(workers.pool, std::ssize(on_host), [&](int64_t i) {
      WithUnitType(on_host[i].unit,
                   [&]<typename Unit>(Unit) { RunBlockOnHost<Unit>(pass, on_host[i]); });
    });
    return absl::OkStatus();
  }

  // Tensors are numbered in the order of Add.
  std::span<const DeltaBlock> BlocksOf(size_t tensor) const {
    return std::span(*tensors_[tensor].blocks)
        .subspan(tensors_[tensor].first, tensors_[tensor].count);
  }
  uint64_t ChecksumOf(size_t tensor) const {
    uint64_t sum = 0;
    for (const DeltaBlock& block : BlocksOf(tensor)) sum += block.checksum;
    return sum;
  }

 private:
  static constexpr int kHost = -1;

  struct Range {
    const std::vector<DeltaBlock>* blocks;
    size_t first;
    size_t count;
  };

  std::map<int, std::vector<DeltaBlock>> by_device_;
  std::vector<Range> tensors_;
};

// Spares the CPU a pass over a tensor in which nearly everything has changed.
bool SampleDiffersNearlyEverywhere(const Comparison& tensor, uint32_t unit) {
  constexpr uint64_t kSamples = 256;
  const uint64_t units = tensor.now.size() / unit;
  if (tensor.now.place().is_cuda() || units < Delta::kUnitsOfBlock) return false;
  uint64_t same = 0;
  for (uint64_t i = 0; i < kSamples; ++i) {
    const uint64_t at = Mix(i) % units * unit;
    same += std::memcmp(tensor.now.data() + at, tensor.before.data() + at, unit) == 0;
  }
  return same < kSamples / 8;
}

// The delta for counted blocks, with only its `ends` filled.
std::optional<Delta> NewDelta(const Delta& none, std::span<const DeltaBlock> counted, bool pinned,
                              const MemoryBudget& budget) {
  uint64_t changes = 0;
  for (const DeltaBlock& block : counted) changes += block.count;
  if (changes == 0) return none;
  if (!none.IsWorthwhile(changes)) return std::nullopt;
  absl::StatusOr<Delta> delta = none.WithRoomFor(changes, [&](size_t size) {
    return pinned ? Buffer::Allocate(size, Place::Pinned()) : budget.Allocate(size);
  });
  if (!delta.ok()) return std::nullopt;
  for (size_t i = 0; i < counted.size(); ++i)
    delta->ends()[i] = delta->BeginOfBlock(i) + counted[i].count;
  return *std::move(delta);
}

absl::Status RunPatches(DeltaPass pass, std::span<const Patch> patches, const DeltaWorkers& workers,
                        BlockList& list) {
  std::vector<Delta> pinned_copies;
  for (const auto& [target, delta] : patches) {
    const Buffer& encoded = delta.encoded();
    if (!target.place().is_cuda() || encoded.size() == 0 || encoded.place() == Place::Pinned()) {
      list.Add(target, {}, delta);
      continue;
    }
    ASSIGN_OR_RETURN(Delta copy, delta.WithRoomFor(delta.changes(), [](size_t size) {
      return Buffer::Allocate(size, Place::Pinned());
    }));
    std::memcpy(copy.encoded().data(), encoded.data(), encoded.size());
    list.Add(target, {}, pinned_copies.emplace_back(std::move(copy)));
  }
  return list.Run(pass, workers);
}

}  // namespace

absl::StatusOr<std::vector<std::optional<CheckedDelta>>> FindDeltas(
    std::span<const Comparison> tensors, bool catch_up, const MemoryBudget& budget,
    const DeltaWorkers& workers) {
  std::vector<std::optional<CheckedDelta>> found(tensors.size());
  BlockList counting;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Delta none(tensors[i].dtype, tensors[i].now.size());
    if (SampleDiffersNearlyEverywhere(tensors[i], none.unit())) continue;
    counting.Add(tensors[i].now, tensors[i].before, none);
    found[i] = {none};
  }
  RETURN_IF_ERROR(counting.Run(DeltaPass::kCount, workers));
  BlockList collecting;
  for (size_t i = 0, counted = 0; i < tensors.size(); ++i) {
    const auto& [dtype, now, before] = tensors[i];
    const Delta none(dtype, now.size());
    if (found[i]) {
      const auto delta = NewDelta(none, counting.BlocksOf(counted), now.place().is_cuda(), budget);
      found[i] =
          delta ? std::optional(CheckedDelta{*delta, counting.ChecksumOf(counted)}) : std::nullopt;
      ++counted;
    }
    if (found[i] ? found[i]->delta.changes() > 0 : catch_up)
      collecting.Add(now, before, found[i] ? found[i]->delta : none);
  }
  RETURN_IF_ERROR(
      collecting.Run(catch_up ? DeltaPass::kCollectAndCatchUp : DeltaPass::kCollect, workers));
  return found;
}

absl::StatusOr<std::vector<uint64_t>> ApplyDeltas(std::span<const Patch> patches,
                                                  const DeltaWorkers& workers) {
  BlockList list;
  RETURN_IF_ERROR(RunPatches(DeltaPass::kPatch, patches, workers, list));
  std::vector<uint64_t> checksums(patches.size());
  for (size_t i = 0; i < patches.size(); ++i) checksums[i] = list.ChecksumOf(i);
  return checksums;
}

absl::Status ApplyDeltasUnchecked(std::span<const Patch> patches, const DeltaWorkers& workers) {
  BlockList list;
  return RunPatches(DeltaPass::kPatchUnchecked, patches, workers, list);
}

uint64_t ChecksumOfBox(const Buffer& tensor, const BoxRuns& box, ThreadPool* pool) {
  constexpr uint64_t kBytes = 32 * kKiB;
  std::atomic<uint64_t> sum = 0;
  ForEachBlock(pool, static_cast<int64_t>((box.bytes() + kBytes - 1) / kBytes), [&](int64_t i) {
    const uint64_t first = i * kBytes;
    const uint64_t size = std::min(kBytes, box.bytes() - first);
    std::array<std::byte, kBytes> gathered;
    box.Gather(tensor.data(), first, size, gathered.data());
    sum += ChecksumOfWords(gathered.data(), size, first / 8);
  });
  return sum;
}

}  // namespace sluice
