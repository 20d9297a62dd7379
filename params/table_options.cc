#include "params/table_options.h"

#include <algorithm>

#include "core/hash.h"
#include "core/status.h"
#include "core/text.h"
#include "params/gradient.h"
#include "params/kernels.h"
#include "params/optimizers.h"

namespace sluice {
namespace params {
namespace {

constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxIdleSteps = 1 << 30;
// What an id's index entry counts against TableOptions::max_bytes. It is a fixed average, so that
// the limits do not depend on how full an index happens to be.
constexpr uint64_t kIndexBytesPerId = 28;

uint64_t BytesPerRow(const TableOptions& options) {
  return StrideOf(options) * sizeof(float) + kIndexBytesPerId;
}

// A quarter of a budget is kept for ids that wait for admission, so that they never displace rows.
uint64_t CandidateBytes(const TableOptions& options) {
  return options.admit_after > 1 ? options.max_bytes / 4 : 0;
}

}  // namespace

int64_t StrideOf(const TableOptions& options) {
  const StateLayout layout = LayoutFor(options.optimizer, options.width);
  return options.width + layout.arrays * layout.width;
}

int64_t RowsPerShard(const TableOptions& options) {
  if (options.max_bytes == 0) return INT64_MAX;
  return (options.max_bytes - CandidateBytes(options)) / kShards / BytesPerRow(options);
}

int64_t CandidatesPerShard(const TableOptions& options) {
  if (CandidateBytes(options) == 0) return INT64_MAX;
  return std::max<int64_t>(1, CandidateBytes(options) / kShards / kIndexBytesPerId);
}

}  // namespace params

void InitialRow(const TableOptions& options, int64_t id, float* out) {
  if (id == options.padding_id) return std::fill(out, out + options.width, 0.0F);
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  params::FillUniform(Mix(Mix(options.seed + kGoldenRatio) ^ id), options.init_scale, options.width,
                      out);
}

absl::Status CheckTableOptions(const TableOptions& options) {
  if (options.width < 1 || options.width > params::kMaxWidth) {
    return InvalidArgument("width is ", options.width, " but must be from 1 to ",
                           params::kMaxWidth);
  }
  if (options.height < 0) return InvalidArgument("height ", options.height, " is negative");
  RETURN_IF_ERROR(CheckOptimizer(options.optimizer));
  if (!(options.init_scale >= 0 && options.init_scale <= 1e38)) {
    return InvalidArgument("init_scale is ", options.init_scale,
                           " but must be finite and not negative");
  }
  if (options.admit_after < 1) {
    return InvalidArgument("admit_after is ", options.admit_after, " but must be at least 1");
  }
  if (options.evict_after_idle_steps < 0 ||
      options.evict_after_idle_steps > params::kMaxIdleSteps) {
    return InvalidArgument("evict_after_idle_steps is ", options.evict_after_idle_steps,
                           " but must be from 0 to ", params::kMaxIdleSteps);
  }
  if (options.max_bytes == 0 && options.when_full == TableOptions::WhenFull::kEvict) {
    return InvalidArgument("a table that evicts when full needs max_bytes");
  }
  if (options.max_bytes != 0 && params::RowsPerShard(options) == 0) {
    return InvalidArgument("max_bytes of ", FormatBytes(options.max_bytes),
                           " is too small to give each of the ", kShards, " shards a row of ",
                           params::BytesPerRow(options), " bytes");
  }
  return absl::OkStatus();
}

}  // namespace sluice
