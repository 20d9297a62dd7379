#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;

// Compiled by nvcc as C++17. core/tensor/numbering.h says what the arrays mean.
namespace sluice::gpu {

struct NumberingJob {
  // On the GPU. Ids that differ only above their low `id_bits` may be left with repeats.
  const int64_t* ids;
  int count;
  int id_bits;

  // In host memory: the server of each shard, and then where each list of ids ends.
  const int32_t* layout;
  int servers;
  int lists;

  // On the GPU.
  int64_t* places;
  int64_t* order;
  int64_t* starts;
  void* scratch;

  // In pinned memory: the distinct ids, and where each list of those ends.
  int64_t* distinct;
  int64_t* distinct_ends;
};

// These use the current GPU, require an id, and return a cudaError_t.

int MeasureNumberingScratch(int count, int lists, size_t& bytes);
int LaunchNumbering(const NumberingJob& job, CUstream_st* stream);

}  // namespace sluice::gpu
