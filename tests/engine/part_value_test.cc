#include "server/store/part_value.h"

#include <gtest/gtest.h>

#include <cstring>
#include <thread>

#include "tests/support/testing.h"

namespace sluice::test {
namespace {

constexpr size_t kBytesOfPart = 256 * kKiB;

// A version is known by how many of its first bytes are set.
class PartVersions : public ::testing::Test {
 protected:
  Buffer BytesOfVersion(size_t set) {
    Buffer bytes = Must(resources_.budget.Allocate(kBytesOfPart));
    std::memset(bytes.data(), 0, bytes.size());
    std::memset(bytes.data(), 1, set);
    return bytes;
  }

  PartValue::Ptr Next(const PartValue::Ptr& last, size_t from, size_t to, bool as_values = false) {
    const Comparison both = {DType::kUInt8, BytesOfVersion(to), BytesOfVersion(from)};
    const CheckedDelta change = *Must(FindDeltas({&both, 1}, false, resources_.budget, {}))[0];
    if (as_values) return last->Then(both.now, change.delta);
    uint64_t checksum = 0;
    PartValue::Ptr next = Must(last->Patched(change.delta, resources_, checksum));
    EXPECT_EQ(checksum, change.checksum);
    return next;
  }

  static size_t SetBytesIn(const Buffer& bytes) {
    return std::count(bytes.data(), bytes.data() + bytes.size(), std::byte{1});
  }

  ThreadPool pool_{1};
  std::atomic<uint64_t> encodings_ = 0;
  const PartResources resources_ = {MemoryBudget(), pool_, encodings_};
};

TEST_F(PartVersions, EachCostsItsDeltaAndReadsInAnyOrder) {
  std::vector<PartValue::Ptr> versions = {std::make_shared<PartValue>(BytesOfVersion(0))};
  for (size_t n = 1; n < 10; ++n)
    versions.push_back(Next(versions.back(), 100 * (n - 1), 100 * n, n % 3 == 0));
  for (const size_t n : {0, 9, 4, 5, 1, 9})
    EXPECT_EQ(SetBytesIn(Must(versions[n]->Read(resources_))), 100 * n);
  EXPECT_LT(resources_.budget.used(), kBytesOfPart * 1.05);
}

TEST_F(PartVersions, WhatAReaderHasNeverChangesAndIsSharedWithTheNext) {
  const auto first = std::make_shared<PartValue>(BytesOfVersion(0));
  const Buffer held = Must(first->Read(resources_));
  const PartValue::Ptr second = Next(first, 0, 7);
  EXPECT_EQ(SetBytesIn(Must(second->Read(resources_))), 7);
  EXPECT_EQ(SetBytesIn(held), 0);
  EXPECT_EQ(Must(first->Read(resources_)).data(), held.data());
}

TEST_F(PartVersions, AnOldOneKeepsNoEndlessChainAlive) {
  const auto oldest = std::make_shared<PartValue>(BytesOfVersion(0));
  PartValue::Ptr newest = oldest;
  for (size_t n = 0; n < 40; ++n) newest = Next(newest, n % 2 * 20000, (n + 1) % 2 * 20000);
  EXPECT_LE(resources_.budget.used(), 3 * kBytesOfPart);
  EXPECT_EQ(SetBytesIn(Must(oldest->Read(resources_))), 0);
}

TEST_F(PartVersions, ReadersOfSeveralRunBesideAWriter) {
  std::vector<PartValue::Ptr> versions = {std::make_shared<PartValue>(BytesOfVersion(0))};
  for (size_t n = 1; n < 3; ++n) versions.push_back(Next(versions.back(), n - 1, n));
  std::vector<std::jthread> readers;
  readers.reserve(versions.size());
  for (size_t n = 0; n < versions.size(); ++n) {
    readers.emplace_back([&, n] {
      for (int i = 0; i < 10; ++i) EXPECT_EQ(SetBytesIn(Must(versions[n]->Read(resources_))), n);
    });
  }
  PartValue::Ptr newest = versions.back();
  for (size_t n = 3; n < 10; ++n) newest = Next(newest, n - 1, n, n % 2 == 0);
  EXPECT_EQ(SetBytesIn(Must(newest->Read(resources_))), 9);
}

}  // namespace
}  // namespace sluice::test
