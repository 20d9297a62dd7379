#pragma once

// The arithmetic of the ops, written once for the CPU and the GPU. A kernel is called for every
// (row, column) of a grid, in any order. Matrices are row-major float32. nvcc compiles this file as
// C++17, so it includes only those files of the project that are written for that.

#include <cmath>
#include <cstdint>

#include "params/rule.h"

#ifdef __CUDACC__
#define SLUICE_HOST_DEVICE __host__ __device__
#else
#define SLUICE_HOST_DEVICE
#endif

struct CUstream_st;

namespace sluice::ops {

struct Grid {
  int64_t rows;
  int64_t columns;
};

// These queue work on `stream` and return a cudaError_t. kernels.cu lists the kernels.
template <typename Kernel>
int LaunchOnGpu(const Kernel& kernel, Grid grid, CUstream_st* stream);
int SumRowsOnGpu(const float* matrix, Grid grid, float* sums, CUstream_st* stream);

struct CopyColumns {
  SLUICE_HOST_DEVICE void operator()(int64_t row, int64_t column) const {
    const int64_t source = picks == nullptr ? row : picks[row];
    to[row * to_stride + column] = from[source * from_stride + column];
  }

  const float* from;
  int64_t from_stride;
  float* to;
  int64_t to_stride;
  const int32_t* picks;  // The row of `from` for each row of `to`, or null for the same.
};

// Sequences of embedding rows: element k of a sequence is row index[k]. A sample has `slots`
// sequences. A row is a wide weight and then `dim` deep values.
struct Sequences {
  // Where a sequence's sum starts in the matrix of features.
  SLUICE_HOST_DEVICE int64_t FeatureOf(int64_t sequence, int64_t stride) const {
    const auto narrow = static_cast<int32_t>(sequence);  // Divides faster.
    return narrow / slots * stride + narrow % slots * dim;
  }

  const int32_t* offsets;
  const int32_t* index;
  int32_t slots;
  int64_t dim;
};

// Grid: sequences, dim.
struct PoolDeep {
  SLUICE_HOST_DEVICE void operator()(int64_t sequence, int64_t column) const {
    float sum = 0;
    for (int32_t k = in.offsets[sequence]; k < in.offsets[sequence + 1]; ++k) {
      sum += rows[in.index[k] * (in.dim + 1) + 1 + column];
    }
    features[in.FeatureOf(sequence, stride) + column] = sum;
  }

  Sequences in;
  const float* rows;
  float* features;
  int64_t stride;
};

// Grid: samples, 1.
struct PoolWide {
  SLUICE_HOST_DEVICE void operator()(int64_t sample, int64_t /*column*/) const {
    float sum = 0;
    for (int32_t k = in.offsets[sample * in.slots]; k < in.offsets[(sample + 1) * in.slots]; ++k) {
      sum += rows[in.index[k] * (in.dim + 1)];
    }
    wide[sample] = sum;
  }

  Sequences in;
  const float* rows;
  float* wide;
};

// Grid: sequences, dim + 1. Adds to `rows`; on a GPU, in no fixed order.
struct Unpool {
  SLUICE_HOST_DEVICE void operator()(int64_t sequence, int64_t column) const {
    const float gradient = column == 0 ? wide[static_cast<int32_t>(sequence) / in.slots]
                                       : features[in.FeatureOf(sequence, stride) + column - 1];
    for (int32_t k = in.offsets[sequence]; k < in.offsets[sequence + 1]; ++k) {
      float* sum = rows + in.index[k] * (in.dim + 1) + column;
#ifdef __CUDA_ARCH__
      atomicAdd(sum, gradient);
#else
      *sum += gradient;
#endif
    }
  }

  Sequences in;
  const float* features;
  int64_t stride;
  const float* wide;
  float* rows;
};

struct AddBias {
  SLUICE_HOST_DEVICE void operator()(int64_t row, int64_t column) const {
    const float sum = values[row * width + column] + bias[column];
    values[row * width + column] = sum < floor ? floor : sum;
  }

  float* values;
  int64_t width;
  const float* bias;
  float floor;  // 0 for ReLU.
};

// Grid: 1, elements.
struct MaskInactive {
  SLUICE_HOST_DEVICE void operator()(int64_t /*row*/, int64_t i) const {
    const float passed = gradient[i];
    gradient[i] = activation[i] > 0 ? passed : 0;
  }

  const float* activation;
  float* gradient;
};

// Grid: 1, samples.
struct LogisticLoss {
  SLUICE_HOST_DEVICE void operator()(int64_t /*row*/, int64_t i) const {
    const float z = deep[i] + wide[i];
    logits[i] = z;
    terms[i] = (fmaxf(z, 0) - z * labels[i] + log1pf(expf(-fabsf(z)))) / samples;
  }

  const float* deep;
  const float* wide;
  const float* labels;
  float samples;
  float* logits;
  float* terms;
};

// Grid: 1, samples.
struct LogisticSlope {
  SLUICE_HOST_DEVICE void operator()(int64_t /*row*/, int64_t i) const {
    slopes[i] = (1 / (1 + expf(-logits[i])) - labels[i]) * (*scale / samples);
  }

  const float* logits;
  const float* labels;
  const float* scale;
  float samples;
  float* slopes;
};

// The servers' formulas, on single floats.
namespace scalar {

using params::Rule;

struct Tag {};

SLUICE_HOST_DEVICE inline float Set(Tag, float x) { return x; }
SLUICE_HOST_DEVICE inline float Add(float a, float b) { return a + b; }
SLUICE_HOST_DEVICE inline float Sub(float a, float b) { return a - b; }
SLUICE_HOST_DEVICE inline float Mul(float a, float b) { return a * b; }
SLUICE_HOST_DEVICE inline float Div(float a, float b) { return a / b; }
SLUICE_HOST_DEVICE inline float Sqrt(float x) { return sqrtf(x); }

#define SLUICE_FORMULA SLUICE_HOST_DEVICE inline
#include "params/formulas.inc"
#undef SLUICE_FORMULA

}  // namespace scalar

// One step of an optimizer that runs beside the model.
struct Rule {
  // Each is the number of state values that a weight has.
  enum Kind : uint8_t { kSgd = 0, kAdagrad = 1, kAdam = 2 };

  // A weight's state values lie `stride` apart.
  SLUICE_HOST_DEVICE void Apply(float gradient, float& weight, float* state, int64_t stride) const {
    const scalar::Tag tag{};
    if (kind == kSgd) {
      weight = scalar::SgdStep(tag, numbers, weight, gradient);
    } else if (kind == kAdagrad) {
      weight = scalar::AdagradStep(tag, numbers, weight, gradient, state[0]);
    } else {
      weight = scalar::UnfoldedAdamStep(tag, numbers, correction, weight, gradient, state[0],
                                        state[stride]);
    }
  }

  Kind kind;
  params::Rule numbers;  // Adam's rate has the first moment's bias correction only.
  float correction;      // For the bias in the root of Adam's second moment.
};

// Grid: 1, count.
struct UpdateDense {
  SLUICE_HOST_DEVICE void operator()(int64_t /*row*/, int64_t i) const {
    rule.Apply(gradient[i], weights[i], rule.kind == Rule::kSgd ? nullptr : state + i, count);
  }

  Rule rule;
  const float* gradient;
  float* weights;
  float* state;
  int64_t count;
};

// Grid: gradient rows, width. Rows of one id form a chain through `next`, and only the first has a
// slot. It adds them up in order, so every replica gets the same bits.
struct UpdateRows {
  SLUICE_HOST_DEVICE void operator()(int64_t row, int64_t column) const {
    if (slots[row] < 0) return;
    float sum = 0;
    for (int64_t i = row; i >= 0; i = next[i]) sum += gradient[i * width + column];
    float* weight = table + slots[row] * width * (1 + rule.kind) + column;
    rule.Apply(sum, *weight, rule.kind == Rule::kSgd ? nullptr : weight + width, width);
  }

  Rule rule;
  const float* gradient;
  const int32_t* slots;
  const int32_t* next;
  float* table;
  int64_t width;
};

}  // namespace sluice::ops

#undef SLUICE_HOST_DEVICE
