#include <gtest/gtest.h>

#include <cstring>
#include <random>
#include <set>

#include "core/status.h"
#include "core/tensor/changes.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "tests/support/testing.h"

namespace sluice::test {
namespace {

using Bytes = std::vector<uint8_t>;

Bytes RandomBytes(size_t size, std::mt19937_64& random) {
  Bytes bytes(size);
  for (uint8_t& byte : bytes) byte = random();
  return bytes;
}

// Flips one bit in each of about that share of the elements.
Bytes WithChanges(Bytes bytes, DType dtype, double share, std::mt19937_64& random) {
  std::bernoulli_distribution changes(share);
  for (size_t at = 0; at < bytes.size(); at += SizeOf(dtype)) {
    if (changes(random)) bytes[at + random() % SizeOf(dtype)] ^= 1 << random() % 8;
  }
  return bytes;
}

// The copy begins `shift` bytes into its memory.
Buffer CopyIn(Place place, const Bytes& bytes, size_t shift = 0) {
  Buffer copy = Must(Buffer::Allocate(bytes.size() + shift, place)).Slice(shift, bytes.size());
  EXPECT_OK(CopyBytes(copy, LoDTensor::FromVector(bytes).buffer(), nullptr));
  return copy;
}

Bytes BytesIn(const Buffer& buffer) {
  Bytes bytes(buffer.size());
  EXPECT_OK(CopyBytes({bytes.data(), bytes.size(), Place::Host(), nullptr}, buffer, nullptr));
  return bytes;
}

std::optional<CheckedDelta> DeltaBetween(DType dtype, const Bytes& before, const Bytes& now) {
  const Comparison both = {dtype, CopyIn(Place::Host(), now), CopyIn(Place::Host(), before)};
  return Must(FindDeltas({&both, 1}, false, MemoryBudget(), {}))[0];
}

// One element at a time, so that it shares nothing with BoxRuns.
Bytes BytesOfBox(const Bytes& tensor, DType dtype, const Dims& whole, const Box& box) {
  Bytes inside;
  for (int64_t i = 0; i < Box::All(whole).numel(); ++i) {
    bool is_inside = true;
    int64_t rest = i;
    for (size_t dim = whole.size(); dim-- > 0; rest /= whole[dim]) {
      const int64_t index = rest % whole[dim] - box.offsets[dim];
      is_inside &= index >= 0 && index < box.dims[dim];
    }
    const uint8_t* element = tensor.data() + i * SizeOf(dtype);
    if (is_inside) inside.insert(inside.end(), element, element + SizeOf(dtype));
  }
  return inside;
}

Box RandomBox(const Dims& whole, std::mt19937_64& random) {
  Box box = Box::All(whole);
  for (size_t i = 0; i < whole.size(); ++i) {
    if (random() % 3 == 0) continue;
    box.offsets[i] = random() % whole[i];
    box.dims[i] = 1 + random() % (whole[i] - box.offsets[i]);
  }
  return box;
}

void CheckRoundTrips(Place place) {
  std::mt19937_64 random(1);
  ThreadPool pool(1);
  for (const DType dtype :
       {DType::kUInt8, DType::kBFloat16, DType::kFloat32, DType::kInt64, DType::kComplex128}) {
    const size_t unit = std::min<size_t>(SizeOf(dtype), 8);
    std::vector<Bytes> befores;
    std::vector<Bytes> nows;
    std::vector<Comparison> tensors;
    for (const auto& [elements, share] : {std::pair(131075, 0.01),
                                          {65536, 0.2},
                                          {1001, 0.05},
                                          {70000, 0.0},
                                          {66000, 1.0},
                                          {1, 0.0}}) {
      befores.push_back(RandomBytes(elements * SizeOf(dtype), random));
      nows.push_back(share < 1 ? WithChanges(befores.back(), dtype, share, random)
                               : RandomBytes(elements * SizeOf(dtype), random));
      tensors.push_back(
          {dtype, CopyIn(place, nows.back(), elements % 2 * unit), CopyIn(place, befores.back())});
    }
    const auto found = Must(FindDeltas(tensors, true, MemoryBudget(), {&pool}));
    for (size_t i = 0; i < tensors.size(); ++i) {
      SCOPED_TRACE(Cat(NameOf(dtype), " tensor ", i));
      EXPECT_EQ(BytesIn(tensors[i].before), nows[i]);
      ASSERT_EQ(found[i].has_value(), i != 4);
      if (!found[i]) continue;
      const CheckedDelta on_host = *DeltaBetween(dtype, befores[i], nows[i]);
      EXPECT_EQ(BytesIn(found[i]->delta.encoded()), BytesIn(on_host.delta.encoded()));
      EXPECT_EQ(found[i]->checksum, on_host.checksum);
      const Patch patch = {CopyIn(place, befores[i], unit),
                           Must(Delta(dtype, nows[i].size()).Parse(on_host.delta.encoded()))};
      EXPECT_EQ(Must(ApplyDeltas({&patch, 1}, {&pool}))[0], on_host.checksum);
      EXPECT_EQ(BytesIn(patch.target), nows[i]);
      ASSERT_OK(ApplyDeltasUnchecked({&patch, 1}, {}));
      EXPECT_EQ(BytesIn(patch.target), befores[i]);
    }
  }
}

TEST(Delta, LeadsFromEitherTensorToTheOther) { CheckRoundTrips(Place::Host()); }

TEST(GpuDelta, HasTheBytesAndTheChecksumThatTheHostGives) {
  SKIP_WITHOUT_GPU();
  CheckRoundTrips(Place::Cuda());
}

TEST(Delta, OfOnePercentOfBFloat16TakesTwoPercentOfItsBytes) {
  std::mt19937_64 random(2);
  const Bytes before = RandomBytes(kMiB, random);
  const auto found =
      DeltaBetween(DType::kBFloat16, before, WithChanges(before, DType::kBFloat16, 0.01, random));
  EXPECT_NEAR(static_cast<double>(found->delta.encoded().size()) / kMiB, 0.02, 0.002);
}

TEST(Delta, CombinesOverVersionsAndBoxesAsTheValuesDo) {
  std::mt19937_64 random(3);
  for (int round = 0; round < 40; ++round) {
    const DType dtype = std::array{DType::kInt8, DType::kFloat16, DType::kComplex128}[round % 3];
    const Dims whole = round % 8 == 0 ? Dims{401, 500} : Dims{7, 12, 30};
    const Bytes first = RandomBytes(Must(ByteSize(dtype, whole)), random);
    Bytes last = first;
    std::vector<PlacedDelta> deltas;
    for (int step = 0; step <= round % 4; ++step) {
      const Box box = RandomBox(whole, random);
      const Bytes before = BytesOfBox(last, dtype, whole, box);
      const Bytes now = WithChanges(before, dtype, 0.05, random);
      const std::optional<CheckedDelta> found = DeltaBetween(dtype, before, now);
      if (!found) continue;
      deltas.push_back({found->delta, {dtype, whole, box}});
      deltas.back().where.Scatter(reinterpret_cast<const std::byte*>(now.data()),
                                  reinterpret_cast<std::byte*>(last.data()));
    }
    const Box box = RandomBox(whole, random);
    const BoxRuns wanted(dtype, whole, box);
    const Delta combined = Must(CombineDeltas(dtype, deltas, wanted, MemoryBudget()));
    const Patch patch = {CopyIn(Place::Host(), BytesOfBox(first, dtype, whole, box)),
                         Must(combined.Parse(combined.encoded()))};
    EXPECT_EQ(Must(ApplyDeltas({&patch, 1}, {}))[0],
              ChecksumOfBox(CopyIn(Place::Host(), last), wanted, nullptr));
    ASSERT_EQ(BytesIn(patch.target), BytesOfBox(last, dtype, whole, box)) << "round " << round;
  }
}

TEST(Delta, DamagedBytesAreRefusedOrStayInsideTheTensor) {
  std::mt19937_64 random(4);
  const Bytes before = RandomBytes(2 * 66000, random);
  const Delta delta =
      DeltaBetween(DType::kInt16, before, WithChanges(before, DType::kInt16, 0.0005, random))
          ->delta;
  int refused = 0;
  for (size_t at = 0; at < delta.encoded().size(); ++at) {
    Bytes damaged = BytesIn(delta.encoded());
    EXPECT_FALSE(delta.Parse(CopyIn(Place::Host(), damaged).Slice(0, at + 1)).ok() &&
                 at + 1 < damaged.size());
    damaged[at] ^= 0x80;
    const absl::StatusOr<Delta> parsed = delta.Parse(CopyIn(Place::Host(), damaged));
    refused += !parsed.ok();
    if (!parsed.ok()) continue;
    Bytes guarded(2 * before.size());
    const Patch patch = {{guarded.data(), before.size(), Place::Host(), nullptr}, *parsed};
    ASSERT_OK(ApplyDeltasUnchecked({&patch, 1}, {}));
    EXPECT_EQ(std::count(guarded.begin() + before.size(), guarded.end(), 0), before.size());
  }
  EXPECT_GE(refused, 2 * sizeof(uint64_t));
}

TEST(Checksum, TellsSwappedElementsAndFlippedSignsApart) {
  const auto of = [](std::vector<double> values) {
    const LoDTensor tensor = LoDTensor::FromVector(std::move(values));
    return ChecksumOfBox(tensor.buffer(), {tensor.dtype(), tensor.dims(), Box::All(tensor.dims())},
                         nullptr);
  };
  EXPECT_EQ(std::set({of({1, 2}), of({2, 1}), of({-1, -2}), of({1, 2, 0}), of({1, -2})}).size(), 5);
}

TEST(Tiling, NamesOverlapsAndGaps) {
  const Box left = {{0, 0}, {4, 3}};
  const Box top_right = {{0, 3}, {2, 3}};
  EXPECT_OK(CheckTiling({left, top_right, {{2, 3}, {2, 3}}, {{4, 0}, {0, 6}}}, {4, 6}));
  EXPECT_ERROR(CheckTiling({left, top_right}, {4, 6}), kInvalidArgument, "only 18 of");
  EXPECT_ERROR(CheckTiling({left, top_right, {{2, 2}, {2, 3}}}, {4, 6}), kInvalidArgument,
               "[0:4, 0:3] and [2:4, 2:5] overlap");
  EXPECT_ERROR(CheckTiling({{{3, 0}, {2, 6}}}, {4, 6}), kInvalidArgument, "not inside [4, 6]");
  EXPECT_ERROR(CheckTiling(std::vector(20000, left), {4, 6}), kInvalidArgument, "than the limit");
}

}  // namespace
}  // namespace sluice::test
