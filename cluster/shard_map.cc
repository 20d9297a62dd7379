#include "cluster/shard_map.h"

#include "core/path.h"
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

}  // namespace sluice
