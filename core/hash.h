#pragma once

#include <cstdint>
#include <string_view>

namespace sluice {

// These place data on servers and in checkpoints, so their values never change.

// Table ids fall into this many shards, whatever the number of servers.
inline constexpr int kShards = 256;

// A bijection that spreads nearby ids over all 64 bits (the SplitMix64 finaliser).
constexpr uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

constexpr int ShardOf(int64_t id) { return static_cast<int>(Mix(id) >> 56); }

// XXH3, 64 bits.
uint64_t HashBytes(std::string_view bytes, uint64_t seed = 0);

// From the system's entropy; never 0.
uint64_t RandomId();

}  // namespace sluice
