#pragma once

#include <cstdint>

struct CUstream_st;

// Compiled by nvcc as C++17, so it includes no other header of the project.
namespace sluice::collective {

// Output row r is the sum of the input rows order[starts[r]] to order[starts[r + 1] - 1].
struct RowSums {
  // Integers wrap around, so their sign does not matter.
  enum Element { kBool, kInt8, kInt16, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64 };

  Element element;
  const void* in;
  void* out;
  const int64_t* starts;
  const int64_t* order;
  int64_t rows;
  int64_t width;
};

// Queues the sums on the current GPU, which holds all four arrays. Returns a cudaError_t.
int LaunchRowSums(const RowSums& sums, CUstream_st* stream);

}  // namespace sluice::collective
