#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "trainer/data/layout.h"

namespace sluice::data {

// Where each block of consecutive rows begins. Blocks double in length whenever there would be too
// many, so the index stays within 32 MiB.
class BlockIndex {
 public:
  explicit BlockIndex(size_t max_blocks = 4 << 20) : max_blocks_(max_blocks) {}

  void AddRow(uint64_t offset) {
    if (rows_++ % block_rows_ != 0) return;
    offsets_.push_back(offset);
    if (offsets_.size() < max_blocks_) return;
    for (size_t i = 0; i < offsets_.size(); i += 2) offsets_[i / 2] = offsets_[i];
    offsets_.resize((offsets_.size() + 1) / 2);
    block_rows_ *= 2;
  }

  int64_t rows() const { return rows_; }
  // The rows in each block. Only the last block may have fewer.
  int64_t block_rows() const { return block_rows_; }
  int64_t RowsIn(int64_t block) const { return std::min(block_rows_, rows_ - block * block_rows_); }
  const std::vector<uint64_t>& offsets() const { return offsets_; }

 private:
  size_t max_blocks_;
  int64_t rows_ = 0;
  int64_t block_rows_ = 32;
  std::vector<uint64_t> offsets_;
};

struct SourceFile {
  TextFile text;
  Layout layout;
  // The offsets of a BlockIndex run through all files in turn. This is where this file's begin.
  uint64_t base = 0;
  int64_t rows = 0;
};

struct DatasetState {
  uint64_t bytes() const { return files.back().base + files.back().text.end(); }

  std::string name;
  // At least one.
  std::vector<SourceFile> files;
  Schema schema;
  BlockIndex index;
  int64_t positive_rows = 0;
  uint64_t hash = 0;
};

}  // namespace sluice::data
