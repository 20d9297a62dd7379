#include "server/checkpoint/export.h"

#include <algorithm>
#include <map>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "serde/files/name_filter.h"
#include "server/checkpoint/reading.h"
#include "transport/messages/published.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

// Sorts the chosen tables of a checkpoint.
class SortingSink final : public checkpoint::TableSink {
 public:
  SortingSink(const std::string& output, NameFilter& filter) : sorter_(output), filter_(filter) {}

  bool BeginTable(const std::string& name, const TableOptions& options) override {
    sorter_.Begin(options.width, options.height);
    return filter_.Takes(name);
  }
  absl::Status AddShard(const ShardImage& shard) override {
    return sorter_.Add(shard.ids.span<const int64_t>(), shard.rows.span<const float>().data(),
                       RowWidth(shard.rows.dims()));
  }
  absl::Status EndTable(const std::string& name) override {
    ASSIGN_OR_RETURN(tables[name], sorter_.Finish());
    return absl::OkStatus();
  }

  Weights tables;

 private:
  RowSorter sorter_;
  NameFilter& filter_;
};

// By upload and name.
using UploadedParts = std::map<std::pair<uint64_t, std::string_view>, const Variable*>;

UploadedParts IndexParts(const ServerImage& image) {
  UploadedParts parts;
  for (const UploadImage& upload : image.uploads) {
    for (const UploadImage::Part& part : upload.parts) {
      parts[{upload.id, part.variable.name}] = &part.variable.value;
    }
  }
  return parts;
}

// On a lone server, a staged variable has one part, which lacks only the LoD.
absl::StatusOr<Variable> FindUploaded(const UploadedParts& parts, const v1::Placement& placement) {
  const auto found = parts.find({placement.upload(), placement.shape().name()});
  if (found != parts.end()) return *found->second;
  return DataLoss(Quote(placement.shape().name()), " changed between two servers' saves");
}

// Fills `tensor` from its start.
ByteSink SinkInto(const LoDTensor& tensor) {
  return [next = tensor.buffer().data()](std::span<const std::byte> bytes) mutable {
    next = std::copy(bytes.begin(), bytes.end(), next);
    return absl::OkStatus();
  };
}

absl::StatusOr<Variable> ReadWholeTable(const SortedRows& table) {
  ASSIGN_OR_RETURN(const LoDTensor ids, LoDTensor::Allocate(DType::kInt64, {table.rows()}));
  ASSIGN_OR_RETURN(LoDTensor values,
                   LoDTensor::Allocate(DType::kFloat32, {table.rows(), table.width()}));
  RETURN_IF_ERROR(table.ReadIds(SinkInto(ids)));
  RETURN_IF_ERROR(table.ReadValues(SinkInto(values)));
  return SelectedRows::Wrap(ids.buffer(), table.height(), std::move(values));
}

}  // namespace

absl::StatusOr<CheckpointWeights> ReadCheckpointWeights(const std::string& dir,
                                                        const std::string& output,
                                                        const std::vector<std::string>& names) {
  NameFilter filter(names);
  Weights values;
  const auto load_weights = [&](checkpoint::LoadSource& source) {
    SortingSink sink(output, filter);
    source.table_sink = &sink;
    source.newest_only = true;
    absl::StatusOr<ServerImage> image = LoadWeightsOnly(source);
    source.table_sink = nullptr;
    values = std::move(sink.tables);
    return image;
  };
  const checkpoint::Folder folder(dir);
  ASSIGN_OR_RETURN(
      checkpoint::Restored restored,
      ReadNewest(folder, {0, 1}, MemoryBudget(), checkpoint::OnDamage::kLeave, load_weights));
  if (restored.files.empty()) return NotFound(dir, " holds no complete checkpoint");
  ASSIGN_OR_RETURN(const checkpoint::Catalog catalog, folder.Scan());
  WarnOfIncomplete(folder, catalog);
  ServerImage& image = restored.image;
  const UploadedParts parts = IndexParts(image);

  for (const ParameterPtr& declared : image.parameters) {
    ASSIGN_OR_RETURN(values[declared->declaration().name()], declared->Read());
  }

  for (const StoredImage& stored : image.stored) {
    const auto* split = std::get_if<v1::Placement>(&stored.content);
    ASSIGN_OR_RETURN(values[stored.name], split != nullptr ? FindUploaded(parts, *split)
                                                           : std::get<Variable>(stored.content));
  }
  for (const PublicationImage& publication : image.publications) {
    for (const v1::Placement& variable : publication.variables) {
      ASSIGN_OR_RETURN(values[publication.scope + '/' + PublishedName(variable)],
                       FindUploaded(parts, variable));
    }
  }
  std::erase_if(values, [&](const auto& value) { return !filter.Takes(value.first); });
  RETURN_IF_ERROR(Annotate(filter.CheckAllFound(), dir));
  return CheckpointWeights{restored.files[0].ToString(), image.job.step, std::move(values)};
}

absl::StatusOr<CheckpointValues> ReadCheckpointValues(const std::string& dir) {
  ASSIGN_OR_RETURN(const CheckpointWeights weights, ReadCheckpointWeights(dir, /*output=*/""));
  CheckpointValues result{weights.name, weights.step};
  for (const auto& [name, value] : weights.variables) {
    const auto* table = std::get_if<SortedRows>(&value);
    ASSIGN_OR_RETURN(Variable whole,
                     table != nullptr ? ReadWholeTable(*table) : std::get<Variable>(value));
    result.variables.push_back({name, std::move(whole)});
  }
  return result;
}

}  // namespace sluice
