#include "params/row_digests.h"

#include <array>

#include "core/hash.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "params/sum.h"

namespace sluice::params {

absl::StatusOr<LoDTensor> DigestRows(const RowPointers& rows, const MemoryBudget& budget,
                                     ThreadPool& pool) {
  constexpr int64_t kAhead = 8;
  const auto list = rows.rows();
  const size_t bytes = rows.width * sizeof(float);
  ASSIGN_OR_RETURN(LoDTensor digests, AllocateIn(budget, DType::kInt64, {std::ssize(list)}));
  uint64_t* const out = digests.span<uint64_t>().data();
  ForRowBatches(&pool, std::ssize(list), rows.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (i + kAhead < std::ssize(list)) {
        for (int64_t j = 0; j < std::min<int64_t>(rows.width, 64); j += 16)
          __builtin_prefetch(list[i + kAhead] + j);
      }
      out[i] = HashBytes({reinterpret_cast<const char*>(list[i]), bytes});
    }
  });
  return digests;
}

absl::StatusOr<ChangedRows> FindChangedRows(const RowPointers& rows, std::span<const int64_t> known,
                                            const MemoryBudget& budget, ThreadPool& pool) {
  ASSIGN_OR_RETURN(const LoDTensor digests, DigestRows(rows, budget, pool));
  ASSIGN_OR_RETURN(const LoDTensor places, AllocateIn(budget, DType::kInt64, digests.dims()));
  int64_t* const now = digests.span<int64_t>().data();
  int64_t* const list = places.span<int64_t>().data();
  int64_t count = 0;
  for (int64_t i = 0; i < std::ssize(known); ++i) {
    now[count] = now[i];
    list[count] = i;
    count += now[i] != known[i] ? 1 : 0;
  }
  const int64_t width = rows.width;
  ASSIGN_OR_RETURN(const LoDTensor changed, AllocateIn(budget, DType::kFloat32, {count, width}));
  ForRowBatches(&pool, count, width, [&](int64_t begin, int64_t end) {
    std::array<const float*, kRowBatch> batch;
    for (int64_t i = begin; i < end; ++i) batch[i - begin] = rows.rows()[list[i]];
    GatherRows(std::span(batch).first(end - begin), width,
               changed.span<float>().data() + begin * width);
  });
  return ChangedRows{changed, SliceRows(places, 0, count), SliceRows(digests, 0, count)};
}

}  // namespace sluice::params
