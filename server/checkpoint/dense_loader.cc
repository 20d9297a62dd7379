// Loads a server's dense blocks.

#include <algorithm>
#include <map>
#include <set>

#include "cluster/shard_map.h"
#include "core/hash.h"
#include "core/log.h"
#include "core/path.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "server/checkpoint/loader.h"
#include "transport/messages/declarations.h"
#include "transport/messages/values.h"

namespace sluice::checkpoint {
namespace {

// Rows [first, second) of the whole parameter.
absl::StatusOr<std::pair<int64_t, int64_t>> RowsOf(const sluice::v1::Declare& declaration) {
  const Dims dims(declaration.dims().begin(), declaration.dims().end());
  RETURN_IF_ERROR(ByteSize(DType::kFloat32, dims).status());
  const uint32_t parts = std::max(1U, declaration.parts());
  if (declaration.has_table() || parts > kShards || declaration.part() >= parts) {
    return DataLoss("its declaration is malformed");
  }
  return std::pair(FirstRowOfPart(RowCount(dims), parts, declaration.part()),
                   FirstRowOfPart(RowCount(dims), parts, declaration.part() + 1));
}

// What one server's file holds of a dense parameter.
struct DensePiece {
  size_t file;
  const v1::Dense* saved;
};

absl::StatusOr<DenseSnapshot> ReadDense(const FileReader& file, const v1::Dense& saved,
                                        bool with_state, const MemoryBudget& budget) {
  Dims dims(saved.declaration().dims().begin(), saved.declaration().dims().end());
  ASSIGN_OR_RETURN(const auto rows, RowsOf(saved.declaration()));
  DenseSnapshot snapshot{.steps = saved.steps(),
                         .first_row = rows.first,
                         .height = RowCount(dims),
                         .optimizer_start = saved.optimizer_start()};
  ASSIGN_OR_RETURN(snapshot.optimizer, DecodeOptimizer(saved.optimizer()));
  ASSIGN_OR_RETURN(snapshot.value, file.ReadTensor(saved.value(), budget));
  if (!dims.empty()) dims[0] = rows.second - rows.first;
  if (snapshot.value.dims() != dims ||
      StepsOfOptimizer(snapshot.steps, snapshot.optimizer_start) < 0 ||
      saved.state_size() != params::LayoutFor(snapshot.optimizer, RowWidth(dims)).arrays) {
    return DataLoss("its values do not fit its declaration");
  }
  for (const v1::Array& state : saved.state()) {
    // State that is not wanted is read for its checksum.
    ASSIGN_OR_RETURN(LoDTensor tensor, file.ReadTensor(state, budget));
    if (with_state) snapshot.state.push_back(std::move(tensor));
  }
  if (!with_state) snapshot.optimizer = Sgd{};
  return snapshot;
}

// Servers that save on their own may have done so on either side of a declaration or a drop.
bool HasEveryPart(const std::vector<DensePiece>& pieces) {
  std::set<uint32_t> parts;
  for (const DensePiece& piece : pieces) parts.insert(piece.saved->declaration().part());
  return parts.size() >= pieces[0].saved->declaration().parts();
}

// Outside synchronous mode the parts of one parameter count their own steps, and may have been
// saved on either side of a change of optimizer. The first decides.
absl::StatusOr<std::unique_ptr<DenseBlock>> JoinParts(std::vector<DenseSnapshot> parts,
                                                      std::pair<int64_t, int64_t> rows,
                                                      const MemoryBudget& budget) {
  for (DenseSnapshot& part : parts) {
    const bool keeps_state = params::KeepsState(part.optimizer, parts[0].optimizer);
    part.steps = parts[0].steps;
    part.optimizer_start = parts[0].optimizer_start;
    part.optimizer = parts[0].optimizer;
    if (keeps_state) continue;
    part.state.clear();
    ASSIGN_OR_RETURN(const auto fresh, DenseBlock::Adopt(part, MemoryBudget()));
    part = fresh->Snapshot();
  }
  return DenseBlock::Restore(parts, rows.first, rows.second, budget);
}

absl::Status LoadDense(LoadSource& source, const std::vector<DensePiece>& pieces,
                       ServerImage& image) {
  source.Use(pieces[0].file);
  sluice::v1::Declare declaration = pieces[0].saved->declaration();
  RETURN_IF_ERROR(RowsOf(declaration).status());
  if (source.resharding) {
    if (!HasEveryPart(pieces)) {
      LogWarning(Cat(Quote(declaration.name()), " is left out: some servers saved before it was ",
                     "declared, or after it was dropped"));
      return absl::OkStatus();
    }
    const bool splits =
        (declaration.splits() || declaration.parts() > 1) && !declaration.dims().empty();
    declaration.set_parts(splits ? source.map.PartsFor(declaration.dims(0)) : 1);
    const std::optional<uint32_t> part =
        source.map.PartOn(source.server.index, declaration.name(), declaration.parts());
    if (!part) return absl::OkStatus();
    declaration.set_part(*part);
  }
  ASSIGN_OR_RETURN(const auto wanted, RowsOf(declaration));
  const int old_home = source.old_map.HomeOf(declaration.name());
  // A server's own part is read straight into the memory that it keeps.
  const bool is_own = !source.resharding && pieces.size() == 1;
  std::vector<DenseSnapshot> snapshots;
  for (const DensePiece& piece : pieces) {
    const FileReader& file = source.Use(piece.file);
    ASSIGN_OR_RETURN(const auto held, RowsOf(piece.saved->declaration()));
    if (held != wanted && (held.second <= wanted.first || held.first >= wanted.second)) continue;
    const auto& dims = piece.saved->declaration().dims();
    if (!std::equal(dims.begin(), dims.end(), declaration.dims().begin(),
                    declaration.dims().end())) {
      return DataLoss("its parts were declared with different dims");
    }
    ASSIGN_OR_RETURN(DenseSnapshot snapshot,
                     ReadDense(file, *piece.saved, /*with_state=*/!source.weights_only,
                               is_own ? source.budget : MemoryBudget()));
    // A config gives every server a copy, of which clients train the one at home.
    snapshots.insert(piece.file == old_home ? snapshots.begin() : snapshots.end(),
                     std::move(snapshot));
  }
  ASSIGN_OR_RETURN(auto parameter, is_own ? DenseBlock::Adopt(snapshots[0], source.budget)
                                          : JoinParts(std::move(snapshots), wanted, source.budget));
  image.parameters.push_back(std::make_shared<DeclaredParameter>(
      std::move(declaration), std::move(parameter), /*inherited=*/true));
  return absl::OkStatus();
}

}  // namespace

absl::Status LoadDenseBlocks(LoadSource& source, ServerImage& image) {
  std::map<std::string, std::vector<DensePiece>> dense;
  for (size_t file = 0; file < source.files.size(); ++file) {
    for (const v1::Dense& saved : source.Use(file).manifest().dense()) {
      RETURN_IF_ERROR(CheckPath(saved.declaration().name()));
      dense[saved.declaration().name()].push_back({file, &saved});
    }
  }
  for (const auto& [name, pieces] : dense) {
    RETURN_IF_ERROR(Annotate(LoadDense(source, pieces, image), Quote(name)));
  }
  return absl::OkStatus();
}

}  // namespace sluice::checkpoint
