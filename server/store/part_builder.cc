#include "server/store/part_builder.h"

#include <cstring>
#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "core/thread/parallel.h"
#include "params/sum.h"

namespace sluice {
namespace {

using Pieces = std::vector<StageCommand::Piece>;

const Buffer& BytesOfPiece(const StageCommand::Piece& piece) {
  return std::get<LoDTensor>(piece.variable.value).buffer();
}

absl::Status CheckPieces(const Pieces& pieces) {
  std::vector<Box> boxes;
  for (const auto& [variable, within] : pieces) {
    const auto& first = pieces[0].within;
    if (!within || !first || within->dtype != first->dtype || within->dims != first->dims)
      return InvalidArgument("its pieces do not fit each other");
    boxes.push_back(within->box);
  }
  return CheckTiling(std::move(boxes), pieces[0].within->dims);
}

// What those pieces that are deltas do to the whole part.
absl::StatusOr<Delta> JoinDeltas(const Pieces& pieces, const MemoryBudget& budget) {
  const StageCommand::Within& part = *pieces[0].within;
  std::vector<PlacedDelta> deltas;
  for (const StageCommand::Piece& piece : pieces) {
    if (!piece.within->checksum) continue;
    const BoxRuns where(part.dtype, part.dims, piece.within->box);
    ASSIGN_OR_RETURN(Delta delta, Delta(part.dtype, where.bytes()).Parse(BytesOfPiece(piece)));
    deltas.push_back({std::move(delta), where});
  }
  return CombineDeltas(part.dtype, deltas, {part.dtype, part.dims, Box::All(part.dims)}, budget);
}

// The part's values, where some pieces are values. The deltas have led to `patched`, if any.
absl::StatusOr<LoDTensor> JoinValues(const Pieces& pieces, const PartPtr& patched,
                                     const PartResources& resources) {
  const StageCommand::Within& part = *pieces[0].within;
  ASSIGN_OR_RETURN(LoDTensor joined, params::AllocateIn(resources.budget, part.dtype, part.dims));
  std::byte* const bytes = joined.buffer().data();
  if (patched != nullptr) {
    ASSIGN_OR_RETURN(const LoDTensor rest, patched->Slice(Box::All(part.dims), resources));
    std::memcpy(bytes, rest.buffer().data(), rest.buffer().size());
  }
  for (const StageCommand::Piece& piece : pieces) {
    if (piece.within->checksum) continue;
    BoxRuns(part.dtype, part.dims, piece.within->box).Scatter(BytesOfPiece(piece).data(), bytes);
  }
  return joined;
}

absl::StatusOr<PartPtr> ApplyDeltaPieces(const Pieces& pieces, const PartPtr& before,
                                         uint64_t version, const PartResources& resources) {
  const auto& [variable, part] = pieces[0];
  if (before == nullptr || !before->Is(part->dtype, part->dims))
    return DataLoss("this server lacks the version that its delta is against");
  ASSIGN_OR_RETURN(const Delta delta, JoinDeltas(pieces, resources.budget));
  ASSIGN_OR_RETURN(PartPtr patched,
                   StagedPart::Patched(before, variable.name, delta, version, resources));
  for (const StageCommand::Piece& piece : pieces) {
    if (!piece.within->checksum) continue;
    ASSIGN_OR_RETURN(const uint64_t checksum, patched->Checksum(piece.within->box, resources));
    if (checksum != *piece.within->checksum)
      return DataLoss("after its delta it does not have the writer's checksum");
  }
  return patched;
}

absl::StatusOr<PartPtr> BuildPart(const std::string& name, Pieces pieces, const PartPtr& before,
                                  uint64_t version, const PartResources& resources) {
  if (pieces.size() == 1 && !pieces[0].within)
    return StagedPart::After(before, name, std::move(pieces[0].variable.value), version, resources);
  RETURN_IF_ERROR(CheckPieces(pieces));
  const size_t deltas = std::ranges::count_if(
      pieces, [](const StageCommand::Piece& piece) { return piece.within->checksum.has_value(); });
  PartPtr patched;
  if (deltas > 0) {
    ASSIGN_OR_RETURN(patched, ApplyDeltaPieces(pieces, before, version, resources));
  }
  if (deltas == pieces.size()) return patched;
  ASSIGN_OR_RETURN(LoDTensor joined, JoinValues(pieces, patched, resources));
  pieces.clear();
  return StagedPart::After(before, name, std::move(joined), version, resources);
}

// One part at a time, since each needs a copy of itself for a moment.
absl::StatusOr<Uploads::Parts> CopyParts(const StageCommand& stage, const Uploads& uploads,
                                         const PartResources& resources) {
  const std::optional<std::vector<std::string>> names = uploads.NamesIn(stage.copy_of);
  if (!names) return DataLoss("this server has lost its parts of that version");
  Uploads::Parts parts;
  for (const std::string& name : *names) {
    const Uploads::Part source = uploads.Find(stage.copy_of, name);
    const PartPtr before = uploads.Find(stage.base, name).staged;
    if (before != nullptr && before == source.staged) {
      parts[name] = before;
      continue;
    }
    ASSIGN_OR_RETURN(Variable value, source.Value(resources));
    if (auto* tensor = std::get_if<LoDTensor>(&value)) {
      ASSIGN_OR_RETURN(LoDTensor copy,
                       params::AllocateIn(resources.budget, tensor->dtype(), tensor->dims()));
      std::copy_n(tensor->buffer().data(), tensor->buffer().size(), copy.buffer().data());
      *tensor = std::move(copy);
    }
    ASSIGN_OR_RETURN(parts[name],
                     StagedPart::After(before, name, std::move(value), stage.version, resources));
  }
  return parts;
}

}  // namespace

absl::StatusOr<Uploads::Parts> BuildParts(StageCommand& stage, const Uploads& uploads,
                                          const PartResources& resources) {
  if (stage.copy_of != 0) return CopyParts(stage, uploads, resources);
  std::map<std::string, Pieces> by_name;
  for (StageCommand::Piece& piece : std::exchange(stage.pieces, {}))
    by_name[piece.variable.name].push_back(std::move(piece));
  Uploads::Parts parts;
  std::vector<std::pair<Uploads::Parts::value_type*, Pieces*>> work;
  work.reserve(by_name.size());
  for (auto& [name, pieces] : by_name) work.emplace_back(&*parts.try_emplace(name).first, &pieces);
  ThreadPool* const pool = stage.base != 0 || stage.writer ? &resources.pool : nullptr;
  RETURN_IF_ERROR(RunTasks(pool, std::ssize(work), [&](int64_t i) {
    auto& [name, part] = *work[i].first;
    const PartPtr before = uploads.Find(stage.base, name).staged;
    absl::StatusOr<PartPtr> built =
        BuildPart(name, std::move(*work[i].second), before, stage.version, resources);
    part = built.value_or(nullptr);
    if (before != nullptr && part != before) before->ForgetReaders();
    return Annotate(built.status(), Quote(name));
  }));
  return parts;
}

}  // namespace sluice
