// Loads a server's table shards, each from a file and its bases.

#include <algorithm>
#include <array>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "core/hash.h"
#include "core/path.h"
#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/loader.h"
#include "transport/messages/declarations.h"

namespace sluice::checkpoint {
namespace {

absl::StatusOr<TableOptions> OptionsOf(const v1::Table& saved) {
  ASSIGN_OR_RETURN(TableOptions options, DecodeTable(saved.declaration()));
  ASSIGN_OR_RETURN(options.optimizer, DecodeOptimizer(saved.optimizer()));
  RETURN_IF_ERROR(CheckTableOptions(options));
  if (StepsOfOptimizer(saved.steps(), saved.optimizer_start()) < 0)
    return DataLoss("its steps are out of range");
  return options;
}

// What one server saved of a table: a layer from its file, and from each base that it needs.
class TableLayers {
 public:
  TableLayers(LoadSource& source, size_t file) : source_(source), file_(file) {}

  absl::Status Open(const v1::Table& newest);
  const TableOptions& options() const { return options_; }

  // Passes on the newest that the layers know of each id.
  absl::Status ReadShard(int number, ShardSink sink);

 private:
  struct Layer {
    uint64_t steps = 0;
    std::array<std::vector<const v1::Table::Shard*>, kShards> pieces;
    std::array<std::vector<const v1::Array*>, kShards> removed;
  };

  absl::Status AddLayer(const v1::Table& saved);
  absl::StatusOr<ShardImage> ReadPiece(const v1::Table::Shard& saved, size_t depth);

  LoadSource& source_;
  const size_t file_;
  TableOptions options_;
  // The newest first.
  std::vector<Layer> layers_;
  // The ids of the shard that newer layers have replaced or removed.
  absl::flat_hash_set<int64_t> settled_;
};

absl::Status TableLayers::Open(const v1::Table& newest) {
  source_.Use(file_);
  ASSIGN_OR_RETURN(options_, OptionsOf(newest));
  RETURN_IF_ERROR(AddLayer(newest));
  for (const v1::Table* saved = &newest; saved->incremental();) {
    if (layers_.size() == source_.files[file_].size()) return DataLoss("it names no base");
    const auto& tables = source_.Use(file_, layers_.size()).manifest().tables();
    const auto base = std::find_if(tables.begin(), tables.end(), [&](const v1::Table& table) {
      return table.declaration().name() == newest.declaration().name();
    });
    if (base == tables.end()) return DataLoss("a later file builds on it, but it is missing");
    saved = &*base;
    RETURN_IF_ERROR(AddLayer(*saved));
  }
  return absl::OkStatus();
}

absl::Status TableLayers::AddLayer(const v1::Table& saved) {
  Layer& layer = layers_.emplace_back();
  layer.steps = saved.steps();
  for (const v1::Table::Shard& piece : saved.shards()) {
    if (piece.number() >= kShards) return DataLoss("it has no shard ", piece.number());
    layer.pieces[piece.number()].push_back(&piece);
  }
  for (const v1::Table::Removed& removed : saved.removed()) {
    if (removed.shard() >= kShards) return DataLoss("it has no shard ", removed.shard());
    layer.removed[removed.shard()].push_back(&removed.ids());
  }
  return absl::OkStatus();
}

absl::StatusOr<ShardImage> TableLayers::ReadPiece(const v1::Table::Shard& saved, size_t depth) {
  const FileReader& file = source_.Use(file_, depth);
  const MemoryBudget passing;
  ShardImage piece;
  ASSIGN_OR_RETURN(piece.ids, file.ReadTensor(saved.ids(), passing));
  ASSIGN_OR_RETURN(piece.idle, file.ReadTensor(saved.idle(), passing));
  ASSIGN_OR_RETURN(piece.rows, file.ReadTensor(saved.rows(), passing));
  ASSIGN_OR_RETURN(piece.candidates, file.ReadTensor(saved.candidates(), passing));
  RETURN_IF_ERROR(piece.Check(options_));
  if (depth == 0) return piece;
  if (params::TracksUse(options_)) piece.AddIdleSteps(layers_[0].steps - layers_[depth].steps);
  return piece;
}

absl::Status TableLayers::ReadShard(int number, ShardSink sink) {
  // Unlike clear(), this keeps the set's memory for the next shard.
  settled_.erase(settled_.begin(), settled_.end());
  for (size_t depth = 0; depth < layers_.size(); ++depth) {
    const bool is_oldest = depth + 1 == layers_.size();
    for (const v1::Table::Shard* saved : layers_[depth].pieces[number]) {
      ASSIGN_OR_RETURN(ShardImage piece, ReadPiece(*saved, depth));
      if (!is_oldest) {
        piece.Filter([&](int64_t id) { return settled_.insert(id).second; });
      } else if (!settled_.empty()) {
        piece.Filter([&](int64_t id) { return !settled_.contains(id); });
      }
      RETURN_IF_ERROR(sink(std::move(piece)));
    }
    for (const v1::Array* removed : layers_[depth].removed[number]) {
      ASSIGN_OR_RETURN(const LoDTensor ids,
                       source_.Use(file_, depth).ReadTensor(*removed, MemoryBudget()));
      if (ids.dtype() != DType::kInt64) return DataLoss("its removed ids are not int64");
      settled_.insert(ids.span<const int64_t>().begin(), ids.span<const int64_t>().end());
    }
  }
  return absl::OkStatus();
}

// What one server's file holds of a table.
struct TablePiece {
  size_t file;
  const v1::Table* saved;
};

// Passes this server's shards to `sink`, with the optimizer state of `options`.
absl::Status ReadShards(LoadSource& source, const TablePiece& piece, const TableOptions& options,
                        ShardSink sink) {
  TableLayers layers(source, piece.file);
  RETURN_IF_ERROR(layers.Open(*piece.saved));
  if (layers.options().width != options.width) return DataLoss("it has two widths");
  // Servers that save on their own may have done so on either side of a change of optimizer.
  const bool keeps_state = params::KeepsState(layers.options().optimizer, options.optimizer);
  for (int number = 0; number < kShards; ++number) {
    if (source.resharding && source.map.ServerOfShard(number) != source.server.index) continue;
    RETURN_IF_ERROR(layers.ReadShard(number, [&](ShardImage shard) {
      if (!keeps_state) {
        ASSIGN_OR_RETURN(shard, shard.WithFreshState(options));
      }
      return sink(std::move(shard));
    }));
  }
  return absl::OkStatus();
}

absl::Status LoadTable(LoadSource& source, const std::vector<TablePiece>& pieces,
                       ServerImage& image) {
  source.Use(pieces[0].file);
  const v1::Table& first = *pieces[0].saved;
  const std::string& name = first.declaration().name();
  ASSIGN_OR_RETURN(TableOptions options, OptionsOf(first));
  // A sink passes over the state by itself, which saves a copy.
  if (source.weights_only && source.table_sink == nullptr) options.optimizer = Sgd{};
  std::unique_ptr<Table> table;
  if (source.table_sink != nullptr) {
    if (!source.table_sink->BeginTable(name, options)) return absl::OkStatus();
  } else {
    uint64_t steps = 0;
    for (const TablePiece& piece : pieces) steps = std::max(steps, piece.saved->steps());
    ASSIGN_OR_RETURN(table, Table::Restore(options, steps, source.budget, first.optimizer_start()));
  }
  for (const TablePiece& piece : pieces) {
    RETURN_IF_ERROR(ReadShards(source, piece, options, [&](const ShardImage& shard) {
      return table != nullptr ? table->RestoreShard(shard) : source.table_sink->AddShard(shard);
    }));
  }
  if (table == nullptr) return source.table_sink->EndTable(name);
  image.parameters.push_back(std::make_shared<DeclaredParameter>(
      first.declaration(), std::move(table), /*inherited=*/true));
  return absl::OkStatus();
}

}  // namespace

absl::Status LoadTables(LoadSource& source, ServerImage& image) {
  std::map<std::string, std::vector<TablePiece>> tables;
  for (size_t file = 0; file < source.files.size(); ++file) {
    for (const v1::Table& saved : source.Use(file).manifest().tables()) {
      RETURN_IF_ERROR(CheckPath(saved.declaration().name()));
      tables[saved.declaration().name()].push_back({file, &saved});
    }
  }
  for (const auto& [name, pieces] : tables) {
    RETURN_IF_ERROR(Annotate(LoadTable(source, pieces, image), Quote(name)));
  }
  return absl::OkStatus();
}

}  // namespace sluice::checkpoint
