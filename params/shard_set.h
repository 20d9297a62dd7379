#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include "core/hash.h"

namespace sluice::params {

// A set of a table's shard numbers.
class ShardSet {
 public:
  static ShardSet All() {
    ShardSet all;
    all.words_.fill(UINT64_MAX);
    return all;
  }
  static ShardSet Only(int shard) {
    ShardSet one;
    one.Add(shard);
    return one;
  }

  void Add(unsigned shard) { words_[shard / 64] |= uint64_t{1} << shard % 64; }

  // Adds the shards of `ids`. A long list reaches nearly every shard, so it adds them all unread.
  void AddShardsOf(std::span<const int64_t> ids) {
    if (ids.size() > 4 * size_t{kShards}) {
      *this = All();
      return;
    }
    for (const int64_t id : ids) Add(ShardOf(id));
  }

  bool empty() const { return !Overlaps(*this); }
  bool Overlaps(const ShardSet& other) const {
    uint64_t common = 0;
    for (size_t i = 0; i < words_.size(); ++i) common |= words_[i] & other.words_[i];
    return common != 0;
  }

  // Calls visit(shard) in ascending order.
  template <typename Visit>
  void ForEach(const Visit& visit) const {
    for (size_t i = 0; i < words_.size(); ++i) {
      for (uint64_t rest = words_[i]; rest != 0; rest &= rest - 1) {
        visit(64 * i + std::countr_zero(rest));
      }
    }
  }

 private:
  std::array<uint64_t, kShards / 64> words_{};
};

}  // namespace sluice::params
