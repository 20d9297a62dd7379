// Sharded safetensors: an index whose "weight_map" has the file of each tensor.
#include <algorithm>
#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/text.h"
#include "serde/files/file_io.h"
#include "serde/files/formats.h"

namespace sluice {
namespace {

using WeightMap = std::map<std::string, std::string>;

absl::StatusOr<WeightMap> ReadWeightMap(const std::string& index) {
  ASSIGN_OR_RETURN(const Buffer bytes, files::MapFile(index));
  nlohmann::json json;
  try {
    json = nlohmann::json::parse(files::TextOf({bytes.data(), bytes.size()}));
  } catch (const nlohmann::json::exception& error) {
    return InvalidArgument("this is not JSON: ", Quote(error.what()));
  }
  const auto listed = json.find("weight_map");
  if (listed == json.end() || !listed->is_object())
    return InvalidArgument("it has no weight_map, so it is no index of sharded safetensors");
  WeightMap map;
  for (const auto& item : listed->items()) {
    const std::filesystem::path shard =
        item.value().is_string() ? item.value().get<std::string>() : "";
    if (shard.empty() || shard.is_absolute() ||
        std::find(shard.begin(), shard.end(), "..") != shard.end())
      return InvalidArgument("tensor ", Quote(item.key()), " needs a file in the index's folder");
    map[item.key()] = shard;
  }
  return map;
}

}  // namespace

std::optional<std::string> FindModelIn(const std::string& folder) {
  std::vector<std::string> indexes;
  std::optional<std::string> unsharded;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.ends_with(".safetensors.index.json") && !name.starts_with('.'))
      indexes.push_back(entry->path());
    if (name == "model.safetensors") unsharded = entry->path();
  }
  if (indexes.empty()) return unsharded;
  return indexes.size() == 1 ? std::optional(indexes[0]) : std::nullopt;
}

absl::StatusOr<TensorFile> TensorFile::OpenShards(const std::string& index) {
  const absl::StatusOr<WeightMap> map = ReadWeightMap(index);
  if (!map.ok()) return Annotate(map.status(), index);
  std::set<std::string> shards;
  for (const auto& [name, shard] : *map) shards.insert(shard);
  TensorFile whole;
  whole.format_ = FileFormat::kSafetensors;
  std::map<std::string, TensorRecord> by_name;
  for (const std::string& shard : shards) {
    const std::string path = std::filesystem::path(index).parent_path() / shard;
    ASSIGN_OR_RETURN(TensorFile part, OpenOne(path));
    if (part.format_ != FileFormat::kSafetensors)
      return InvalidArgument(path, ": a shard must be safetensors, not ", NameOf(part.format_));
    if (whole.metadata_.empty()) whole.metadata_ = part.metadata_;
    for (const TensorRecord& record : part.records_) {
      const auto listed = map->find(record.name);
      if (listed == map->end() || listed->second == shard) by_name.emplace(record.name, record);
    }
  }
  for (const auto& [name, shard] : *map) {
    if (!by_name.contains(name))
      return InvalidArgument(index, ": it lists ", Quote(name), " in ", Quote(shard),
                             ", which lacks it");
  }
  for (auto& [name, record] : by_name) whole.records_.push_back(std::move(record));
  return whole;
}

}  // namespace sluice
