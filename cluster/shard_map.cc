#include "cluster/shard_map.h"

#include "core/path.h"
#include "core/status.h"
#include "core/tensor/shape.h"

namespace sluice {

ShardMap::ShardMap(int servers) : servers_(servers) {
  for (int shard = 0; shard < kShards; ++shard) server_of_shard_[shard] = shard % servers;
}

int ShardMap::HomeOf(std::string_view path) const {
  return servers_ == 1 ? 0 : static_cast<int>(HashBytes(LeafOf(path)) % servers_);
}

int ShardMap::ServerOfPart(std::string_view path, uint32_t part) const {
  return static_cast<int>((HomeOf(path) + part) % servers_);
}

std::optional<uint32_t> ShardMap::PartOn(int server, std::string_view path, uint32_t parts) const {
  const uint32_t part = (server + servers_ - HomeOf(path)) % servers_;
  return part < parts ? std::optional(part) : std::nullopt;
}

LoDTensor PartOfTensor(const LoDTensor& tensor, int64_t parts, int64_t part) {
  const int64_t rows = RowCount(tensor.dims());
  return SliceRows(tensor, FirstRowOfPart(rows, parts, part),
                   FirstRowOfPart(rows, parts, part + 1));
}

std::vector<BoxInPart> CutBoxByParts(const Box& box, const Dims& whole, uint32_t parts) {
  std::vector<BoxInPart> pieces;
  for (uint32_t part = 0; part < parts; ++part) {
    const int64_t begin = FirstRowOfPart(RowCount(whole), parts, part);
    const int64_t end = FirstRowOfPart(RowCount(whole), parts, part + 1);
    std::optional<Box> there = box.InRows(begin, end);
    if (!there) continue;
    pieces.push_back({part, whole, *std::move(there)});
    if (!whole.empty()) pieces.back().dims_of_part[0] = end - begin;
  }
  return pieces;
}

absl::StatusOr<SelectedRows> RowsOnServer(const ShardMap& map, int server,
                                          const SelectedRows& rows) {
  const auto is_there = [&](int64_t id) { return map.ServerOfId(id) == server; };
  Dims dims = rows.value().dims();
  dims[0] = std::ranges::count_if(rows.rows(), is_there);
  if (dims[0] == std::ssize(rows.rows())) return rows;
  ASSIGN_OR_RETURN(LoDTensor values, LoDTensor::Allocate(rows.value().dtype(), dims));
  const size_t row_bytes = RowWidth(dims) * SizeOf(values.dtype());
  std::vector<int64_t> ids;
  ids.reserve(dims[0]);
  const std::byte* from = rows.value().buffer().data();
  std::byte* to = values.buffer().data();
  for (const int64_t id : rows.rows()) {
    if (is_there(id)) {
      ids.push_back(id);
      to = std::copy_n(from, row_bytes, to);
    }
    from += row_bytes;
  }
  return SelectedRows::Create(std::move(ids), rows.height(), std::move(values));
}

}  // namespace sluice
