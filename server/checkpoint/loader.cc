#include "server/checkpoint/loader.h"

#include <algorithm>

#include "cluster/shard_map.h"
#include "core/hash.h"
#include "core/path.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "transport/messages/declarations.h"
#include "transport/messages/values.h"

namespace sluice::checkpoint {
namespace {

// Far beyond any job, and far from overflow.
constexpr uint64_t kMostSteps = uint64_t{1} << 60;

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

}  // namespace

Loader::Loader(const std::vector<PartReader>& parts, ServerIndex seat, MemoryBudget budget)
    : parts_(parts),
      seat_(seat),
      budget_(std::move(budget)),
      regroups_(parts[0].manifest().server_count() != seat.count) {}

absl::StatusOr<ServerImage> Loader::Load() {
  const absl::Status status = LoadAll();
  if (status.ok()) return std::move(image_);
  // What a running server would refuse cannot have been in one.
  const bool malformed = absl::IsInvalidArgument(status) || absl::IsOutOfRange(status) ||
                         absl::IsUnimplemented(status);
  return malformed ? DataLoss(status.message()) : status;
}

absl::Status Loader::LoadAll() {
  RETURN_IF_ERROR(LoadJob());
  if (regroups_) IndexStaged();
  Pieces<v1::Dense> dense;
  Pieces<v1::Table> tables;
  for (size_t part = 0; part < parts_.size(); ++part) {
    culprit_ = part;
    for (const v1::Dense& saved : parts_[part].manifest().dense()) {
      RETURN_IF_ERROR(CheckPath(saved.declaration().name()));
      dense[saved.declaration().name()].push_back({part, &saved});
    }
    for (const v1::Table& saved : parts_[part].manifest().tables()) {
      RETURN_IF_ERROR(CheckPath(saved.declaration().name()));
      tables[saved.declaration().name()].push_back({part, &saved});
    }
    RETURN_IF_ERROR(LoadStore(part));
  }
  // A config gives every server a copy of a variable. The one that clients changed must come last.
  std::stable_sort(
      image_.stored.begin(), image_.stored.end(),
      [](const StoredImage& a, const StoredImage& b) { return a.version < b.version; });
  for (const auto& [name, pieces] : dense)
    RETURN_IF_ERROR(Annotate(LoadDense(pieces), Quote(name)));
  for (const auto& [name, pieces] : tables) {
    RETURN_IF_ERROR(Annotate(LoadTable(pieces), Quote(name)));
  }
  return absl::OkStatus();
}

// Servers that saved on their own may disagree. Each trainer then goes on from its earliest place.
absl::Status Loader::LoadJob() {
  std::map<int, TrainerImage> trainers;
  image_.job.step = UINT64_MAX;
  for (culprit_ = 0; culprit_ < parts_.size(); ++culprit_) {
    const v1::Manifest& manifest = parts_[culprit_].manifest();
    const ServerIndex expected =
        regroups_ ? ServerIndex{static_cast<int>(culprit_), static_cast<int>(parts_.size())}
                  : seat_;
    if (manifest.server_index() != expected.index || manifest.server_count() != expected.count) {
      return DataLoss("it was not written by server ", expected);
    }
    if (std::max(manifest.step(), manifest.commits()) > kMostSteps) {
      return DataLoss("its step is out of range");
    }
    image_.job.step = std::min(image_.job.step, manifest.step());
    image_.commits = std::max(image_.commits, manifest.commits());
    for (const v1::Trainer& saved : manifest.trainers()) {
      if (saved.rank() < 0 || saved.steps() > kMostSteps) return DataLoss("a trainer is malformed");
      const TrainerImage image{saved.rank(), saved.steps(), saved.open_pushes(), saved.position(),
                               saved.finished()};
      TrainerImage& known = trainers.try_emplace(saved.rank(), image).first->second;
      if (image.steps < known.steps) known = image;
    }
  }
  for (auto& [rank, trainer] : trainers) image_.job.trainers.push_back(std::move(trainer));
  return absl::OkStatus();
}

uint32_t Loader::PartHere(const std::string& name) const {
  return *ShardMap(seat_.count).PartOn(seat_.index, name, seat_.count);
}

absl::Status Loader::LoadDense(const std::vector<Piece<v1::Dense>>& pieces) {
  culprit_ = pieces[0].part;
  sluice::v1::Declare declaration = pieces[0].saved->declaration();
  RETURN_IF_ERROR(RowsOf(declaration).status());
  if (regroups_) {
    const bool splits =
        (declaration.splits() || declaration.parts() > 1) && !declaration.dims().empty();
    declaration.set_parts(splits ? std::clamp<int64_t>(declaration.dims(0), 1, seat_.count) : 1);
    declaration.set_part(PartHere(declaration.name()));
    if (declaration.part() >= declaration.parts()) return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const auto wanted, RowsOf(declaration));
  const int old_home = ShardMap(parts_.size()).HomeOf(declaration.name());
  std::vector<DenseSnapshot> snapshots;
  for (const Piece<v1::Dense>& piece : pieces) {
    culprit_ = piece.part;
    ASSIGN_OR_RETURN(const auto held, RowsOf(piece.saved->declaration()));
    if (held != wanted && (held.second <= wanted.first || held.first >= wanted.second)) continue;
    const auto& dims = piece.saved->declaration().dims();
    if (!std::equal(dims.begin(), dims.end(), declaration.dims().begin(),
                    declaration.dims().end())) {
      return DataLoss("its parts were declared with different dims");
    }
    ASSIGN_OR_RETURN(DenseSnapshot snapshot, ReadDense(piece));
    // A config gives every server a copy, of which clients train the one at home.
    snapshots.insert(piece.part == old_home ? snapshots.begin() : snapshots.end(),
                     std::move(snapshot));
  }
  // Outside synchronous mode, the parts of one parameter count their own steps.
  for (DenseSnapshot& snapshot : snapshots) {
    snapshot.steps = snapshots[0].steps;
    snapshot.optimizer = snapshots[0].optimizer;
  }
  ASSIGN_OR_RETURN(auto parameter,
                   DenseBlock::Restore(snapshots, wanted.first, wanted.second, budget_));
  image_.trainables.push_back(
      std::make_shared<DeclaredParameter>(std::move(declaration), std::move(parameter)));
  return absl::OkStatus();
}

absl::StatusOr<DenseSnapshot> Loader::ReadDense(const Piece<v1::Dense>& piece) {
  const v1::Dense& saved = *piece.saved;
  const PartReader& part = parts_[piece.part];
  Dims dims(saved.declaration().dims().begin(), saved.declaration().dims().end());
  ASSIGN_OR_RETURN(const auto rows, RowsOf(saved.declaration()));
  DenseSnapshot snapshot{.steps = saved.steps(), .first_row = rows.first, .height = RowCount(dims)};
  ASSIGN_OR_RETURN(snapshot.optimizer, DecodeOptimizer(saved.optimizer()));
  ASSIGN_OR_RETURN(snapshot.value, part.ReadTensor(saved.value(), MemoryBudget()));
  if (!dims.empty()) dims[0] = rows.second - rows.first;
  if (snapshot.value.dims() != dims) return DataLoss("its values do not fit its declaration");
  for (const v1::Array& state : saved.state()) {
    ASSIGN_OR_RETURN(snapshot.state.emplace_back(), part.ReadTensor(state, MemoryBudget()));
  }
  return snapshot;
}

absl::Status Loader::LoadTable(const std::vector<Piece<v1::Table>>& pieces) {
  culprit_ = pieces[0].part;
  const v1::Table& first = *pieces[0].saved;
  ASSIGN_OR_RETURN(TableOptions options, DecodeTable(first.declaration()));
  ASSIGN_OR_RETURN(options.optimizer, DecodeOptimizer(first.optimizer()));
  uint64_t steps = 0;
  for (const Piece<v1::Table>& piece : pieces) steps = std::max(steps, piece.saved->steps());
  ASSIGN_OR_RETURN(std::unique_ptr<Table> table, Table::Restore(options, steps, budget_));
  for (const Piece<v1::Table>& piece : pieces) {
    culprit_ = piece.part;
    for (const v1::Table::Shard& shard : piece.saved->shards()) {
      if (shard.number() >= kShards) return DataLoss("it has no shard ", shard.number());
      const int server = ShardMap(seat_.count).ServerOfShard(shard.number());
      if (regroups_ && server != seat_.index) continue;
      RETURN_IF_ERROR(LoadShard(parts_[piece.part], shard, *table));
    }
  }
  image_.trainables.push_back(
      std::make_shared<DeclaredParameter>(first.declaration(), std::move(table)));
  return absl::OkStatus();
}

absl::Status Loader::LoadShard(const PartReader& part, const v1::Table::Shard& shard,
                               Table& table) {
  const MemoryBudget passing;
  ShardImage image;
  ASSIGN_OR_RETURN(image.ids, part.ReadTensor(shard.ids(), passing));
  ASSIGN_OR_RETURN(image.idle, part.ReadTensor(shard.idle(), passing));
  ASSIGN_OR_RETURN(image.rows, part.ReadTensor(shard.rows(), passing));
  ASSIGN_OR_RETURN(image.candidates, part.ReadTensor(shard.candidates(), passing));
  return table.RestoreShard(image);
}

}  // namespace sluice::checkpoint
