#include "params/row_digests.h"

#include <cstring>

#include "core/hash.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "params/sum.h"

namespace sluice::params {

absl::StatusOr<LoDTensor> DigestRows(const LoDTensor& rows, const MemoryBudget& budget,
                                     ThreadPool& pool) {
  const int64_t count = RowCount(rows.dims());
  const int64_t width = RowWidth(rows.dims());
  const size_t bytes = width * SizeOf(rows.dtype());
  ASSIGN_OR_RETURN(LoDTensor digests, AllocateIn(budget, DType::kInt64, {count}));
  ForRowBatches(&pool, count, width, [&](int64_t begin, int64_t end) {
    const char* first = rows.span<const char>().data();
    uint64_t* out = digests.span<uint64_t>().data();
    for (int64_t i = begin; i < end; ++i) out[i] = HashBytes({first + i * bytes, bytes});
  });
  return digests;
}

absl::StatusOr<ChangedRows> FindChangedRows(const LoDTensor& rows, std::span<const int64_t> known,
                                            const MemoryBudget& budget, ThreadPool& pool) {
  ASSIGN_OR_RETURN(const LoDTensor digests, DigestRows(rows, budget, pool));
  // The places take the memory of the digests that have been compared.
  int64_t* const list = digests.span<int64_t>().data();
  int64_t count = 0;
  for (int64_t i = 0; i < std::ssize(known); ++i) {
    const bool differs = list[i] != known[i];
    list[count] = i;
    count += differs ? 1 : 0;
  }
  const int64_t width = RowWidth(rows.dims());
  const size_t bytes = width * SizeOf(rows.dtype());
  ASSIGN_OR_RETURN(const LoDTensor changed, AllocateIn(budget, rows.dtype(), {count, width}));
  ForRowBatches(&pool, count, width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      std::memcpy(changed.buffer().data() + i * bytes, rows.buffer().data() + list[i] * bytes,
                  bytes);
    }
  });
  return ChangedRows{changed, SliceRows(digests, 0, count)};
}

}  // namespace sluice::params
