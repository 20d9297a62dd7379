// Loads a server's dense blocks and table shards.

#include <algorithm>
#include <map>

#include "cluster/shard_map.h"
#include "core/hash.h"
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

// What one file holds of a parameter.
template <typename Saved>
struct Piece {
  size_t file;
  const Saved* saved;
};
template <typename Saved>
using Pieces = std::vector<Piece<Saved>>;

absl::StatusOr<DenseSnapshot> ReadDense(const FileReader& file, const v1::Dense& saved,
                                        bool with_state) {
  Dims dims(saved.declaration().dims().begin(), saved.declaration().dims().end());
  ASSIGN_OR_RETURN(const auto rows, RowsOf(saved.declaration()));
  DenseSnapshot snapshot{.steps = saved.steps(), .first_row = rows.first, .height = RowCount(dims)};
  ASSIGN_OR_RETURN(snapshot.optimizer, DecodeOptimizer(saved.optimizer()));
  ASSIGN_OR_RETURN(snapshot.value, file.ReadTensor(saved.value(), MemoryBudget()));
  if (!dims.empty()) dims[0] = rows.second - rows.first;
  if (snapshot.value.dims() != dims) return DataLoss("its values do not fit its declaration");
  for (const v1::Array& state : saved.state()) {
    // State that is not wanted is read for its checksum.
    ASSIGN_OR_RETURN(LoDTensor tensor, file.ReadTensor(state, MemoryBudget()));
    if (with_state) snapshot.state.push_back(std::move(tensor));
  }
  if (!with_state) snapshot.optimizer = Sgd{};
  return snapshot;
}

absl::Status LoadDense(LoadSource& source, const Pieces<v1::Dense>& pieces, ServerImage& image) {
  source.Use(pieces[0].file);
  sluice::v1::Declare declaration = pieces[0].saved->declaration();
  RETURN_IF_ERROR(RowsOf(declaration).status());
  if (source.resharding) {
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
  std::vector<DenseSnapshot> snapshots;
  for (const Piece<v1::Dense>& piece : pieces) {
    const FileReader& file = source.Use(piece.file);
    ASSIGN_OR_RETURN(const auto held, RowsOf(piece.saved->declaration()));
    if (held != wanted && (held.second <= wanted.first || held.first >= wanted.second)) continue;
    const auto& dims = piece.saved->declaration().dims();
    if (!std::equal(dims.begin(), dims.end(), declaration.dims().begin(),
                    declaration.dims().end())) {
      return DataLoss("its parts were declared with different dims");
    }
    ASSIGN_OR_RETURN(DenseSnapshot snapshot,
                     ReadDense(file, *piece.saved, /*with_state=*/source.table_sink == nullptr));
    // A config gives every server a copy, of which clients train the one at home.
    snapshots.insert(piece.file == old_home ? snapshots.begin() : snapshots.end(),
                     std::move(snapshot));
  }
  // Outside synchronous mode, the parts of one parameter count their own steps.
  for (DenseSnapshot& snapshot : snapshots) {
    snapshot.steps = snapshots[0].steps;
    snapshot.optimizer = snapshots[0].optimizer;
  }
  ASSIGN_OR_RETURN(auto parameter,
                   DenseBlock::Restore(snapshots, wanted.first, wanted.second, source.budget));
  image.parameters.push_back(
      std::make_shared<DeclaredParameter>(std::move(declaration), std::move(parameter)));
  return absl::OkStatus();
}

absl::StatusOr<ShardImage> ReadShard(const FileReader& file, const v1::Table::Shard& shard) {
  const MemoryBudget passing;
  ShardImage image;
  ASSIGN_OR_RETURN(image.ids, file.ReadTensor(shard.ids(), passing));
  ASSIGN_OR_RETURN(image.idle, file.ReadTensor(shard.idle(), passing));
  ASSIGN_OR_RETURN(image.rows, file.ReadTensor(shard.rows(), passing));
  ASSIGN_OR_RETURN(image.candidates, file.ReadTensor(shard.candidates(), passing));
  return image;
}

// Passes each of this server's shards of a table to `use`.
absl::Status ForEachSavedShard(LoadSource& source, const Pieces<v1::Table>& pieces,
                               absl::FunctionRef<absl::Status(const ShardImage&)> use) {
  for (const Piece<v1::Table>& piece : pieces) {
    const FileReader& file = source.Use(piece.file);
    for (const v1::Table::Shard& shard : piece.saved->shards()) {
      if (shard.number() >= kShards) return DataLoss("it has no shard ", shard.number());
      const int server = source.map.ServerOfShard(shard.number());
      if (source.resharding && server != source.server.index) continue;
      ASSIGN_OR_RETURN(const ShardImage image, ReadShard(file, shard));
      RETURN_IF_ERROR(use(image));
    }
  }
  return absl::OkStatus();
}

absl::Status PassTableToSink(LoadSource& source, const Pieces<v1::Table>& pieces,
                             const TableOptions& options) {
  RETURN_IF_ERROR(CheckTableOptions(options));
  const params::TableContext context(options, source.budget);
  const std::string& name = pieces[0].saved->declaration().name();
  source.table_sink->AddTable(name, options);
  return ForEachSavedShard(source, pieces, [&](const ShardImage& shard) {
    RETURN_IF_ERROR(params::TableShard::CheckImage(shard, context));
    return source.table_sink->AddShard(name, shard);
  });
}

absl::Status LoadTable(LoadSource& source, const Pieces<v1::Table>& pieces, ServerImage& image) {
  source.Use(pieces[0].file);
  const v1::Table& first = *pieces[0].saved;
  ASSIGN_OR_RETURN(TableOptions options, DecodeTable(first.declaration()));
  ASSIGN_OR_RETURN(options.optimizer, DecodeOptimizer(first.optimizer()));
  if (source.table_sink != nullptr) return PassTableToSink(source, pieces, options);
  uint64_t steps = 0;
  for (const Piece<v1::Table>& piece : pieces) steps = std::max(steps, piece.saved->steps());
  ASSIGN_OR_RETURN(std::unique_ptr<Table> table, Table::Restore(options, steps, source.budget));
  RETURN_IF_ERROR(ForEachSavedShard(
      source, pieces, [&](const ShardImage& shard) { return table->RestoreShard(shard); }));
  image.parameters.push_back(
      std::make_shared<DeclaredParameter>(first.declaration(), std::move(table)));
  return absl::OkStatus();
}

}  // namespace

absl::Status LoadParameters(LoadSource& source, ServerImage& image) {
  std::map<std::string, Pieces<v1::Dense>> dense;
  std::map<std::string, Pieces<v1::Table>> tables;
  for (size_t file = 0; file < source.files.size(); ++file) {
    const v1::Manifest& manifest = source.Use(file).manifest();
    for (const v1::Dense& saved : manifest.dense()) {
      RETURN_IF_ERROR(CheckPath(saved.declaration().name()));
      dense[saved.declaration().name()].push_back({file, &saved});
    }
    for (const v1::Table& saved : manifest.tables()) {
      RETURN_IF_ERROR(CheckPath(saved.declaration().name()));
      tables[saved.declaration().name()].push_back({file, &saved});
    }
  }
  for (const auto& [name, pieces] : dense) {
    RETURN_IF_ERROR(Annotate(LoadDense(source, pieces, image), Quote(name)));
  }
  for (const auto& [name, pieces] : tables) {
    RETURN_IF_ERROR(Annotate(LoadTable(source, pieces, image), Quote(name)));
  }
  return absl::OkStatus();
}

}  // namespace sluice::checkpoint
