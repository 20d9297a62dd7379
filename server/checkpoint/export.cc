#include "server/checkpoint/export.h"

#include <map>

#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/reading.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

// On a lone server, a staged variable has one part, which lacks only the LoD.
absl::StatusOr<Variable> FindUploaded(const ServerImage& image, const v1::Placement& placement) {
  for (const UploadImage& upload : image.uploads) {
    if (upload.id != placement.upload()) continue;
    for (const UploadImage::Part& part : upload.parts) {
      if (part.variable.name == placement.shape().name()) return part.variable.value;
    }
  }
  return DataLoss(Quote(placement.shape().name()), " changed between two servers' saves");
}

}  // namespace

absl::StatusOr<CheckpointValues> ReadCheckpointValues(const std::string& dir) {
  ASSIGN_OR_RETURN(
      checkpoint::Restored restored,
      ReadNewest(checkpoint::Folder(dir), {0, 1}, MemoryBudget(), checkpoint::OnDamage::kLeave));
  if (restored.files.empty()) return NotFound(dir, " holds no complete checkpoint");
  ServerImage& image = restored.image;
  std::map<std::string, Variable> values;
  for (ParameterPtr& declared : image.parameters) {
    ASSIGN_OR_RETURN(values[declared->declaration().name()], declared->Read());
    declared = nullptr;
  }
  for (const StoredImage& stored : image.stored) {
    const auto* split = std::get_if<v1::Placement>(&stored.content);
    ASSIGN_OR_RETURN(values[stored.name], split != nullptr ? FindUploaded(image, *split)
                                                           : std::get<Variable>(stored.content));
  }
  for (const PublicationImage& publication : image.publications) {
    for (const v1::Placement& variable : publication.variables) {
      ASSIGN_OR_RETURN(values[publication.scope + '/' + variable.shape().name()],
                       FindUploaded(image, variable));
    }
  }
  CheckpointValues result{restored.files[0].ToString(), image.job.step};
  for (auto& [name, value] : values) result.variables.push_back({name, std::move(value)});
  return result;
}

}  // namespace sluice
