#include "core/tensor/delta.h"

#include <functional>
#include <vector>

#include "core/status.h"

namespace sluice {
namespace {

// Goes through the changes of a placed delta, in the order of their bytes in the whole tensor.
template <typename Unit>
class ChangeCursor {
 public:
  static constexpr uint64_t kEnd = UINT64_MAX;

  // It may pass over changes before the byte `from`.
  ChangeCursor(const PlacedDelta& placed, uint64_t from)
      : delta_(&placed.delta),
        where_(&placed.where),
        flips_(reinterpret_cast<const Unit*>(delta_->flips())),
        offsets_(delta_->offsets()),
        run_start_(where_->Start(0)) {
    if (where_->count() == 1 && from > run_start_) {
      block_ =
          std::min((from - run_start_) / sizeof(Unit) / Delta::kUnitsOfBlock, delta_->blocks() - 1);
    }
    change_ = delta_->BeginOfBlock(block_);
    Locate();
  }

  uint64_t byte() const { return byte_; }
  Unit Take() {
    const Unit flips = flips_[change_++];
    Locate();
    return flips;
  }

 private:
  void Locate() {
    byte_ = kEnd;
    if (change_ == delta_->changes()) return;
    while (delta_->ends()[block_] == change_) ++block_;
    const uint64_t own = (block_ * Delta::kUnitsOfBlock + offsets_[change_]) * sizeof(Unit);
    if (own - run_first_ >= where_->run_bytes()) {
      run_first_ = own - own % where_->run_bytes();
      run_start_ = where_->Start(own / where_->run_bytes());
    }
    byte_ = run_start_ + own - run_first_;
  }

  const Delta* delta_;
  const BoxRuns* where_;
  const Unit* flips_;
  const uint16_t* offsets_;
  // Where the current run begins in the tensor, and in the box.
  uint64_t run_start_;
  uint64_t run_first_ = 0;
  uint64_t block_ = 0;
  uint64_t change_ = 0;
  uint64_t byte_ = 0;
};

// Calls visit(unit's index in `wanted`, flips) for each change that the deltas leave there.
template <typename Unit, typename Visit>
void ForEachCombined(std::span<const PlacedDelta> deltas, const BoxRuns& wanted,
                     const Visit& visit) {
  uint64_t run = 0;
  uint64_t run_start = wanted.Start(0);
  std::vector<ChangeCursor<Unit>> cursors;
  for (const PlacedDelta& placed : deltas) {
    if (placed.delta.changes() > 0) cursors.emplace_back(placed, run_start);
  }
  std::ranges::sort(cursors, {}, &ChangeCursor<Unit>::byte);
  while (!cursors.empty() && cursors[0].byte() != ChangeCursor<Unit>::kEnd) {
    const uint64_t byte = cursors[0].byte();
    Unit flips = 0;
    while (cursors[0].byte() == byte) {
      flips ^= cursors[0].Take();
      for (size_t i = 1; i < cursors.size() && cursors[i].byte() < cursors[i - 1].byte(); ++i)
        std::swap(cursors[i - 1], cursors[i]);
    }
    while (byte >= run_start + wanted.run_bytes()) {
      if (++run == wanted.count()) return;
      run_start = wanted.Start(run);
    }
    if (byte >= run_start && flips != 0)
      visit((run * wanted.run_bytes() + byte - run_start) / sizeof(Unit), flips);
  }
}

template <typename Unit>
absl::StatusOr<Delta> CombineUnits(const Delta& none, std::span<const PlacedDelta> deltas,
                                   const BoxRuns& wanted, const MemoryBudget& budget) {
  uint64_t changes = 0;
  ForEachCombined<Unit>(deltas, wanted, [&](uint64_t, Unit) { ++changes; });
  if (changes == 0) return none;
  ASSIGN_OR_RETURN(Delta combined,
                   none.WithRoomFor(changes, [&](size_t size) { return budget.Allocate(size); }));
  auto* const all_flips = reinterpret_cast<Unit*>(combined.flips());
  uint16_t* const offsets = combined.offsets();
  uint64_t block = 0;
  uint64_t next = 0;
  ForEachCombined<Unit>(deltas, wanted, [&](uint64_t index, Unit flips) {
    while (block < index / Delta::kUnitsOfBlock) combined.ends()[block++] = next;
    offsets[next] = index % Delta::kUnitsOfBlock;
    all_flips[next++] = flips;
  });
  std::fill(combined.ends() + block, combined.ends() + combined.blocks(), changes);
  return combined;
}

}  // namespace

uint64_t Delta::BytesFor(uint64_t changes) const {
  if (changes == 0) return 0;
  return blocks() * sizeof(uint64_t) + (changes * unit_ + 1) / 2 * 2 + changes * sizeof(uint16_t);
}

absl::StatusOr<Delta> Delta::Parse(Buffer encoded) const {
  const auto malformed = [] { return InvalidArgument("the delta does not fit the tensor"); };
  Delta parsed = *this;
  parsed.changes_ = 0;
  parsed.encoded_ = std::move(encoded);
  const size_t size = parsed.encoded_.size();
  if (size == 0) return parsed;
  if (blocks() == 0 || size < blocks() * sizeof(uint64_t) ||
      !std::is_sorted(parsed.ends(), parsed.ends() + blocks()))
    return malformed();
  parsed.changes_ = parsed.ends()[blocks() - 1];
  if (parsed.changes_ > size || BytesFor(parsed.changes_) != size) return malformed();
  const uint16_t* const offsets = parsed.offsets();
  for (uint64_t block = 0; block < blocks(); ++block) {
    const uint64_t begin = parsed.BeginOfBlock(block);
    const uint64_t end = parsed.ends()[block];
    if (begin == end) continue;
    uint16_t falls = 0;
    for (uint64_t i = begin + 1; i < end; ++i) falls |= offsets[i] <= offsets[i - 1];
    if (falls != 0 || block * kUnitsOfBlock + offsets[end - 1] >= tensor_bytes_ / unit_)
      return malformed();
  }
  return parsed;
}

absl::StatusOr<Delta> Delta::WithRoomFor(uint64_t changes, Allocator allocate) const {
  Delta made = *this;
  made.changes_ = changes;
  ASSIGN_OR_RETURN(made.encoded_, allocate(BytesFor(changes)));
  if (changes * unit_ % 2 != 0) made.flips()[changes] = std::byte();
  return made;
}

LoDTensor Delta::AsTensor() const {
  return *LoDTensor::Wrap(DType::kUInt8, {static_cast<int64_t>(encoded_.size())}, encoded_);
}

absl::StatusOr<Delta> CombineDeltas(DType dtype, std::span<const PlacedDelta> deltas,
                                    const BoxRuns& wanted, const MemoryBudget& budget) {
  const Delta none(dtype, wanted.bytes());
  if (wanted.bytes() == 0) return none;
  if (deltas.size() == 1 && deltas[0].where == wanted) return deltas[0].delta;
  absl::StatusOr<Delta> combined = none;
  WithUnitType(none.unit(), [&]<typename Unit>(Unit) {
    combined = CombineUnits<Unit>(none, deltas, wanted, budget);
  });
  return combined;
}

}  // namespace sluice
