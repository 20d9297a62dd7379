#include "server/checkpoint/summary.h"

#include <algorithm>
#include <filesystem>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "server/checkpoint/reading.h"
#include "transport/messages/declarations.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

absl::Status SummarizeValue(const std::string& name, const v1::Value& shape,
                            CheckpointSummary& summary) {
  RETURN_IF_ERROR(ElementBytes(shape).status());
  summary.variables[name] = {static_cast<VariableKind>(shape.kind()),
                             static_cast<DType>(shape.dtype()), DimsOf(shape)};
  return absl::OkStatus();
}

// `saved` is a table or a part of a dense parameter.
absl::StatusOr<CheckpointSummary::Item*> SummarizeParameter(const auto& saved,
                                                            CheckpointSummary& summary) {
  CheckpointSummary::Item& item = summary.variables[saved.declaration().name()];
  item.trainable = true;
  if (!saved.declaration().imported()) {
    ASSIGN_OR_RETURN(item.optimizer, DecodeOptimizer(saved.optimizer()));
  }
  return &item;
}

absl::Status SummarizeVariables(const checkpoint::v1::Manifest& manifest,
                                CheckpointSummary& summary) {
  for (const auto& stored : manifest.stored()) {
    const v1::Value& shape = stored.has_split() ? stored.split().shape() : stored.whole().shape();
    RETURN_IF_ERROR(SummarizeValue(shape.name(), shape, summary));
  }
  for (const auto& publication : manifest.publications()) {
    for (const v1::Placement& variable : publication.variables()) {
      RETURN_IF_ERROR(SummarizeValue(publication.scope() + '/' + variable.shape().name(),
                                     variable.shape(), summary));
    }
  }
  for (const auto& dense : manifest.dense()) {
    ASSIGN_OR_RETURN(CheckpointSummary::Item * item, SummarizeParameter(dense, summary));
    item->dims.assign(dense.declaration().dims().begin(), dense.declaration().dims().end());
  }
  for (const auto& table : manifest.tables()) {
    ASSIGN_OR_RETURN(CheckpointSummary::Item * item, SummarizeParameter(table, summary));
    uint64_t rows = table.rows() + (item->dims.empty() ? 0 : item->dims[0]);
    for (const auto& shard : table.shards()) {
      if (!table.has_rows()) rows += RowCount(DimsOf(shard.ids().shape()));
    }
    item->kind = VariableKind::kSelectedRows;
    item->dims = {static_cast<int64_t>(rows), table.declaration().table().width()};
  }
  return absl::OkStatus();
}

absl::Status SummarizeFile(const std::string& path, CheckpointSummary& summary) {
  ASSIGN_OR_RETURN(const checkpoint::FileReader file, checkpoint::FileReader::Open(path));
  summary.files.push_back({std::filesystem::path(path).filename(), file.version(), file.size()});
  for (const auto& base : file.preamble().bases())
    summary.files.back().bases.push_back(base.name());
  const checkpoint::v1::Manifest& manifest = file.manifest();
  summary.step = std::max(summary.step, manifest.step());
  summary.servers = manifest.server_count();
  for (const auto& trainer : manifest.trainers()) {
    summary.trainers.try_emplace(trainer.rank(),
                                 CheckpointSummary::Trainer{trainer.steps(), trainer.finished()});
  }
  return SummarizeVariables(manifest, summary);
}

}  // namespace

bool IsCheckpointPath(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored) ||
         checkpoint::FileName::Parse(std::filesystem::path(path).filename()) ||
         (std::filesystem::is_regular_file(path, ignored) &&
          checkpoint::FileReader::ReadPreambleOf(path).ok());
}

absl::StatusOr<CheckpointSummary> SummarizeCheckpoint(const std::string& path) {
  CheckpointSummary summary;
  if (std::error_code ignored; !std::filesystem::is_directory(path, ignored)) {
    RETURN_IF_ERROR(Annotate(SummarizeFile(path, summary), path));
    return summary;
  }
  const checkpoint::Folder folder(path);
  ASSIGN_OR_RETURN(const checkpoint::Catalog catalog, folder.Scan());
  WarnOfIncomplete(folder, catalog);
  ASSIGN_OR_RETURN(const checkpoint::FileNames files, catalog.Newest({0, 1}));
  if (files.empty()) return NotFound(path, " holds no complete checkpoint");
  for (const checkpoint::FileName& file : files) {
    RETURN_IF_ERROR(Annotate(SummarizeFile(folder.PathOf(file), summary), folder.PathOf(file)));
  }
  if (folder.ReadNote(checkpoint::Folder::Note::kEnded, files[0])) {
    for (auto& [rank, trainer] : summary.trainers) trainer.finished = true;
  }
  return summary;
}

}  // namespace sluice
