#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/tensor/merge_rows.h"
#include "params/rule.h"
#include "sluice/tensor.h"

// SIMD loops, chosen for the processor at run time. They use only operations that IEEE 754 rounds
// exactly, one at a time, so every instruction set gives the same bits.
namespace sluice::params {

// Elements of one of the three float types, and their factor in a sum.
struct Term {
  const std::byte* data;
  DType dtype;
  float weight;
};

// Weights, and as many arrays of optimizer state as the rule has.
struct Arrays {
  float* value;
  std::array<float*, 2> state;
};

// Sums elements [begin, end) of `terms` and steps on them, reading `from` and writing `to`, which
// may be the same. Requires a term, and a formula other than kRowAdagrad.
void StepElements(const Rule& rule, std::span<const Term> terms, size_t begin, size_t end,
                  const Arrays& from, const Arrays& to);

// Steps rows[i] in place on weight * (row i of `gradient`). Skips rows whose value is null.
void StepRows(const Rule& rule, std::span<const Arrays> rows, size_t width, const float* gradient,
              float weight);

// Sums start from this. Adding to it changes no bit, not even a zero's sign.
inline constexpr float kEmptySum = -0.0f;

// Adds `count` elements of `term`, from `begin` on, to `sum`.
void AddElements(const Term& term, size_t begin, size_t count, float* sum);

// `sum` holds rows [begin, end). Adds row i of `term` to row targets[i], if that is one of them.
void AddRows(const Term& term, std::span<const int64_t> targets, size_t width, int64_t begin,
             int64_t end, float* sum);

// For each pair in order, adds weight * `from` to the float32 row `to`, which starts as an empty
// sum if the pair is a first one. The rows at `from` have `dtype`.
void SumRowPairs(DType dtype, float weight, size_t width, std::span<const RowPair> pairs);

// Sets row b of `out` to the sum of weights[i] * rows[sources[i]], for i from starts[b] to
// starts[b + 1] - 1 in that order. Null weights are all 1.
void SumListedRows(const float* const* rows, size_t width, std::span<const uint32_t> sources,
                   const float* weights, std::span<const int64_t> starts, float* out);

// Copies the rows that `rows` points at to consecutive rows of `out`. Skips null ones. If `out` is
// `uncached`, it is written past the cache where that is possible, which saves reading it first.
void GatherRows(std::span<const float* const> rows, size_t width, float* out,
                bool uncached = false);

// Values in (-scale, scale) that depend on `seed` and their position alone.
void FillUniform(uint64_t seed, float scale, size_t count, float* out);

void ConvertElements(const std::byte* in, DType from, size_t count, std::byte* out, DType to);

bool ElementsFinite(const std::byte* data, DType dtype, size_t count);

}  // namespace sluice::params
