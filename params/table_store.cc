#include "params/table_store.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <tuple>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/sum.h"

namespace sluice {
namespace params {
namespace {

constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxIdleSteps = 1 << 30;
constexpr size_t kRowPageBytes = 32 * kKiB;
constexpr size_t kBulkRows = 16384;

int64_t StrideOf(const TableOptions& options) {
  const StateLayout layout = LayoutFor(options.optimizer, options.width);
  return options.width + layout.arrays * layout.width;
}

// A quarter of a budget is kept for ids that wait for admission, so that they never displace rows.
uint64_t CandidateBytes(const TableOptions& options) {
  return options.admit_after > 1 ? options.max_bytes / 4 : 0;
}

int64_t RowsPerShard(const TableOptions& options) {
  return (options.max_bytes - CandidateBytes(options)) / kShards / BytesPerRow(options);
}

// Calls visit(i, entry or null) for each of `ids`.
template <typename Visit>
void VisitEntries(const IdIndex& index, std::span<const int64_t> ids, const Visit& visit) {
  std::array<IndexEntry*, kRowBatch> entries;
  for (size_t begin = 0; begin < ids.size(); begin += kRowBatch) {
    const auto batch = ids.subspan(begin, std::min<size_t>(kRowBatch, ids.size() - begin));
    index.Find(batch, entries.data());
    for (size_t i = 0; i < batch.size(); ++i) visit(begin + i, entries[i]);
  }
}

IndexEntry* FindEntry(const IdIndex& index, int64_t id) {
  IndexEntry* entry = nullptr;
  index.Find({&id, 1}, &entry);
  return entry;
}

absl::Status CheckImage(const ShardImage& image, int64_t stride) {
  const int64_t count = image.ids.numel();
  const auto is = [](const LoDTensor& tensor, DType dtype, const Dims& dims) {
    return tensor.dtype() == dtype && tensor.dims() == dims;
  };
  if (is(image.ids, DType::kInt64, {count}) && is(image.idle, DType::kInt32, {count}) &&
      is(image.rows, DType::kFloat32, {count, stride}) &&
      is(image.candidates, DType::kInt64, {image.candidates.numel() / 3, 3})) {
    return absl::OkStatus();
  }
  return InvalidArgument("the shard does not fit a table with ", stride, " floats a row");
}

}  // namespace

uint64_t BytesPerRow(const TableOptions& options) {
  return StrideOf(options) * sizeof(float) + kIndexBytesPerId;
}

TableData::TableData(const TableOptions& table_options, const MemoryBudget& budget)
    : options(table_options),
      layout(LayoutFor(options.optimizer, options.width)),
      stride(StrideOf(options)),
      page_shift(std::bit_width((kRowPageBytes / sizeof(float) / stride) | 1) - 1),
      index(budget),
      pages(stride * sizeof(float) << page_shift, budget) {}

absl::StatusOr<ShardImage> TableData::ReadShard(int shard) const {
  ShardImage image;
  ASSIGN_OR_RETURN(image.ids, LoDTensor::Allocate(DType::kInt64, {rows[shard]}));
  ASSIGN_OR_RETURN(image.idle, LoDTensor::Allocate(DType::kInt32, {rows[shard]}));
  ASSIGN_OR_RETURN(image.rows, LoDTensor::Allocate(DType::kFloat32, {rows[shard], stride}));
  ASSIGN_OR_RETURN(image.candidates, LoDTensor::Allocate(DType::kInt64, {candidates[shard], 3}));
  std::vector<const float*> sources;
  sources.reserve(rows[shard]);
  int64_t* candidate = image.candidates.span<int64_t>().data();
  index.ForEach(ShardSet().set(shard), [&](const IndexEntry& entry) {
    const uint32_t idle = tracks_use() ? IdleSteps(entry) : 0;
    if (entry.holding.is_row()) {
      image.ids.span<int64_t>()[sources.size()] = entry.id;
      image.idle.span<uint32_t>()[sources.size()] = idle;
      sources.push_back(Row(entry.holding.slot()));
      return;
    }
    const auto open = open_sightings.find(entry.id);
    const int64_t sightings =
        entry.holding.sightings() - (open != open_sightings.end() ? open->second : 0);
    if (sightings == 0) return;
    *candidate++ = entry.id;
    *candidate++ = sightings;
    *candidate++ = idle;
  });
  const int64_t listed = (candidate - image.candidates.span<int64_t>().data()) / 3;
  image.candidates = SliceRows(image.candidates, 0, listed);
  GatherRows(sources, stride, image.rows.span<float>().data());
  return image;
}

TableStore::TableStore(const TableOptions& options, uint64_t steps, const MemoryBudget& budget)
    : data_(options, budget) {
  data_.steps = steps;
  if (options.max_bytes == 0) return;
  row_limit_ = RowsPerShard(options);
  candidate_limit_ = std::max<int64_t>(1, CandidateBytes(options) / kShards / kIndexBytesPerId);
}

bool TableStore::MayRefuse(int64_t count) const {
  return data_.options.max_bytes != 0 &&
         data_.options.when_full == TableOptions::WhenFull::kRefuse &&
         count > row_limit_ - *std::max_element(data_.rows.begin(), data_.rows.end());
}

absl::Status TableStore::CheckRoom(std::span<const int64_t> ids) const {
  return CheckRoomFor(NewcomersAmong(ids));
}

std::vector<TableStore::Newcomer> TableStore::NewcomersAmong(
    std::span<const int64_t> ids, std::span<const uint32_t> counts) const {
  std::vector<Newcomer> newcomers;
  newcomers.reserve(ids.size());
  VisitEntries(data_.index, ids, [&](size_t i, const IndexEntry* entry) {
    const Holding holding = entry ? entry->holding : Holding();
    if (!holding.is_row())
      newcomers.push_back({ids[i], holding.sightings(), counts.empty() ? 1 : counts[i]});
  });
  return newcomers;
}

absl::Status TableStore::CheckRoomFor(std::span<const Newcomer> newcomers) const {
  if (!MayRefuse(std::ssize(newcomers))) return absl::OkStatus();
  std::array<int64_t, kShards> rows = data_.rows;
  for (const Newcomer& newcomer : newcomers) {
    if (!Admits(newcomer) || ++rows[ShardOf(newcomer.id)] <= row_limit_) continue;
    return ResourceExhausted("the table is full: max_bytes of ",
                             FormatBytes(data_.options.max_bytes), " gives each of its ", kShards,
                             " shards ", row_limit_, " rows, and id ", newcomer.id,
                             " needs one more; raise max_bytes or set when_full to evict");
  }
  return absl::OkStatus();
}

void TableStore::SetGrowingInBulk(bool bulk) {
  data_.pages.set_growing_in_bulk(bulk);
  data_.index.set_growing_in_bulk(bulk);
}

absl::Status TableStore::ReserveSlots(size_t count) {
  const uint32_t page_rows = 1u << data_.page_shift;
  while (free_slots_.size() < count) {
    const uint64_t first = data_.pages.size() * page_rows;
    if (first >= Holding::kMaxSlots) {
      return ResourceExhausted("one server holds at most ", first, " rows of a table; add servers");
    }
    RETURN_IF_ERROR(data_.pages.Append());
    for (uint32_t i = page_rows; i-- > 0;) free_slots_.push_back(first + i);
  }
  if (!data_.pages.shared()) return absl::OkStatus();
  for (const uint32_t slot : std::span(free_slots_).last(count)) {
    RETURN_IF_ERROR(data_.pages.Own(slot >> data_.page_shift));
  }
  return absl::OkStatus();
}

// Gives the unseen ids their entries.
absl::Status TableStore::Enter(std::span<const Newcomer> newcomers) {
  for (size_t i = 0; i < newcomers.size(); ++i) {
    if (i + 16 < newcomers.size()) data_.index.Prefetch(newcomers[i + 16].id);
    if (newcomers[i].sightings > 0) continue;
    const Holding holding = Holding::Sightings(1);
    absl::Status status =
        data_.index.Insert({newcomers[i].id, holding, static_cast<uint32_t>(data_.steps)});
    if (status.ok()) continue;
    CancelSightings(newcomers.first(i));
    return status;
  }
  return absl::OkStatus();
}

void TableStore::CancelSightings(std::span<const Newcomer> newcomers) {
  for (const Newcomer& entered : newcomers) {
    if (entered.sightings == 0) data_.index.Erase(entered.id);
  }
}

absl::Status TableStore::ReserveSightings(std::span<const Newcomer> newcomers) {
  RETURN_IF_ERROR(CheckRoomFor(newcomers));
  SetGrowingInBulk(newcomers.size() >= kBulkRows);
  RETURN_IF_ERROR(ReserveSlots(std::count_if(newcomers.begin(), newcomers.end(),
                                             [&](const Newcomer& id) { return Admits(id); })));
  RETURN_IF_ERROR(OwnIndex());
  return Enter(newcomers);
}

void TableStore::CommitSightings(std::span<const Newcomer> newcomers) {
  for (const Newcomer& newcomer : newcomers) {
    const int shard = ShardOf(newcomer.id);
    Holding holding = Holding::Sightings(newcomer.sightings + newcomer.added);
    if (Admits(newcomer)) {
      holding = Holding::Row(free_slots_.back());
      free_slots_.pop_back();
      float* row = data_.Row(holding.slot());
      InitialRow(data_.options, newcomer.id, row);
      std::fill(row + data_.options.width, row + data_.stride, data_.layout.initial);
      ++data_.rows[shard];
    }
    if (!holding.is_row()) data_.open_sightings[newcomer.id] += newcomer.added;
    data_.candidates[shard] += int{!holding.is_row()} - int{newcomer.sightings > 0};
    FindEntry(data_.index, newcomer.id)->holding = holding;
  }
}

absl::Status TableStore::OwnRows(std::span<const Holding> holdings) {
  if (!data_.pages.shared()) return absl::OkStatus();
  for (const Holding holding : holdings) {
    if (holding.is_row()) RETURN_IF_ERROR(data_.pages.Own(holding.slot() >> data_.page_shift));
  }
  return absl::OkStatus();
}

absl::Status TableStore::OwnIndex() {
  return data_.tracks_use() ? data_.index.OwnAll() : absl::OkStatus();
}

void TableStore::MarkUsed(std::span<const int64_t> ids) {
  if (!data_.tracks_use()) return;
  VisitEntries(data_.index, ids, [&](size_t, IndexEntry* entry) {
    if (entry != nullptr) entry->last_used = data_.steps;
  });
}

void TableStore::EndStep() {
  ++data_.steps;
  KeepSightings();
  if (data_.options.evict_after_idle_steps > 0) EvictIdle();
  if (data_.options.when_full == TableOptions::WhenFull::kEvict) EvictOverLimit(/*rows=*/true);
  if (CandidateBytes(data_.options) > 0) EvictOverLimit(/*rows=*/false);
}

void TableStore::Remove(const IndexEntry& entry) {
  if (entry.holding.is_row()) free_slots_.push_back(entry.holding.slot());
  --(entry.holding.is_row() ? data_.rows : data_.candidates)[ShardOf(entry.id)];
  data_.index.Erase(entry.id);
}

// Shards take turns, so a step's share of the scan follows the batch size and not the table's.
void TableStore::EvictIdle() {
  const int64_t limit = data_.options.evict_after_idle_steps;
  const int64_t period = std::max<int64_t>(1, limit / 8);
  ShardSet due;
  for (int shard = 0; shard < kShards; ++shard) due[shard] = (data_.steps + shard) % period == 0;
  std::vector<IndexEntry> idle;
  data_.index.ForEach(due, [&](const IndexEntry& entry) {
    // The step of the last use is not an idle one.
    if (data_.IdleSteps(entry) > limit) idle.push_back(entry);
  });
  for (const IndexEntry& entry : idle) Remove(entry);
}

// Goes a sixteenth below the limit, which spares the next steps the scan.
void TableStore::EvictOverLimit(bool rows) {
  const int64_t limit = rows ? row_limit_ : candidate_limit_;
  const auto more_recent = [&](const IndexEntry& a, const IndexEntry& b) {
    return std::tuple(data_.IdleSteps(a), Mix(a.id)) < std::tuple(data_.IdleSteps(b), Mix(b.id));
  };
  std::vector<IndexEntry> entries;
  for (int shard = 0; shard < kShards; ++shard) {
    if ((rows ? data_.rows : data_.candidates)[shard] <= limit) continue;
    entries.clear();
    data_.index.ForEach(ShardSet().set(shard), [&](const IndexEntry& entry) {
      if (entry.holding.is_row() == rows) entries.push_back(entry);
    });
    const auto cut = entries.begin() + (limit - limit / 16);
    std::nth_element(entries.begin(), cut, entries.end(), more_recent);
    for (const IndexEntry& entry : std::span(cut, entries.end())) Remove(entry);
  }
}

absl::Status TableStore::RestoreShard(const ShardImage& image) {
  RETURN_IF_ERROR(CheckImage(image, data_.stride));
  const auto add = [&](int64_t id, Holding holding, uint32_t idle) {
    if (FindEntry(data_.index, id)) return InvalidArgument("id ", id, " is restored twice");
    ++(holding.is_row() ? data_.rows : data_.candidates)[ShardOf(id)];
    return data_.index.Insert({id, holding, static_cast<uint32_t>(data_.steps) - idle});
  };
  const auto ids = image.ids.span<const int64_t>();
  RETURN_IF_ERROR(CheckHeight(ids, data_.options.height));
  SetGrowingInBulk(true);
  RETURN_IF_ERROR(ReserveSlots(ids.size()));
  for (size_t i = 0; i < ids.size(); ++i) {
    const uint32_t slot = free_slots_.back();
    free_slots_.pop_back();
    std::copy_n(image.rows.span<float>().data() + i * data_.stride, data_.stride, data_.Row(slot));
    RETURN_IF_ERROR(add(ids[i], Holding::Row(slot), image.idle.span<uint32_t>()[i]));
  }
  for (auto rest = image.candidates.span<const int64_t>(); !rest.empty(); rest = rest.subspan(3)) {
    if (rest[1] < 1 || rest[1] >= data_.options.admit_after) {
      return InvalidArgument("id ", rest[0], " cannot have ", rest[1], " sightings");
    }
    RETURN_IF_ERROR(add(rest[0], Holding::Sightings(rest[1]), rest[2]));
  }
  return absl::OkStatus();
}

}  // namespace params

void InitialRow(const TableOptions& options, int64_t id, float* out) {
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
