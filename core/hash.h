#pragma once

#include <cstdint>
#include <string_view>

namespace sluice {

// These hashes decide where data lives on servers and in checkpoints, so their values must never
// change.

// The ids of a table fall into this many shards, whatever the number of servers.
inline constexpr int kShards = 256;

// A bijection that spreads nearby ids over all 64 bits (the SplitMix64 finaliser).
constexpr uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

constexpr int ShardOf(int64_t id) { return static_cast<int>(Mix(id) >> 56); }

// Returns the 64-bit XXH3 hash of `bytes`.
uint64_t HashBytes(std::string_view bytes, uint64_t seed = 0);

// Returns a number from the system's entropy. It is never 0, so 0 can mean that there is no id.
uint64_t RandomId();

}  // namespace sluice
