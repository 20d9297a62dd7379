#include "server/checkpoint/export.h"

#include <map>

#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/reading.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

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

}  // namespace

absl::StatusOr<CheckpointValues> ReadCheckpointValues(const std::string& dir) {
  ASSIGN_OR_RETURN(
      checkpoint::Restored restored,
      ReadNewest(checkpoint::Folder(dir), {0, 1}, MemoryBudget(), checkpoint::OnDamage::kLeave));
  if (restored.files.empty()) return NotFound(dir, " holds no complete checkpoint");
  const checkpoint::Folder folder(dir);
  ASSIGN_OR_RETURN(const checkpoint::Catalog catalog, folder.Scan());
  WarnOfIncomplete(folder, catalog);
  ServerImage& image = restored.image;
  const UploadedParts parts = IndexParts(image);
  std::map<std::string, Variable> values;
  for (ParameterPtr& declared : image.parameters) {
    ASSIGN_OR_RETURN(values[declared->declaration().name()], declared->Read());
    declared = nullptr;
  }
  for (const StoredImage& stored : image.stored) {
    const auto* split = std::get_if<v1::Placement>(&stored.content);
    ASSIGN_OR_RETURN(values[stored.name], split != nullptr ? FindUploaded(parts, *split)
                                                           : std::get<Variable>(stored.content));
  }
  for (const PublicationImage& publication : image.publications) {
    for (const v1::Placement& variable : publication.variables) {
      ASSIGN_OR_RETURN(values[publication.scope + '/' + variable.shape().name()],
                       FindUploaded(parts, variable));
    }
  }
  CheckpointValues result{restored.files[0].ToString(), image.job.step};
  for (auto& [name, value] : values) result.variables.push_back({name, std::move(value)});
  return result;
}

}  // namespace sluice
