#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/checkpoint/part_file.h"
#include "server/image.h"
#include "server/server_index.h"

namespace sluice::checkpoint {

// Builds one server's state from the parts of a checkpoint. Not thread-safe.
class Loader {
 public:
  // `parts` is either the one that this seat wrote, which is taken as it is, or those of all the
  // servers that wrote the checkpoint, in order, from which this seat's share is gathered.
  Loader(const std::vector<PartReader>& parts, ServerIndex seat, MemoryBudget budget);

  // Damage is DATA_LOSS.
  absl::StatusOr<ServerImage> Load();
  // After damage: in which of the parts.
  size_t culprit() const { return culprit_; }

 private:
  // One part's share of a parameter.
  template <typename Saved>
  struct Piece {
    size_t part;
    const Saved* saved;
  };
  template <typename Saved>
  using Pieces = std::map<std::string, std::vector<Piece<Saved>>>;

  // loader.cc: the job and its parameters.
  absl::Status LoadAll();
  absl::Status LoadJob();
  absl::Status LoadDense(const std::vector<Piece<v1::Dense>>& pieces);
  absl::StatusOr<DenseSnapshot> ReadDense(const Piece<v1::Dense>& piece);
  absl::Status LoadTable(const std::vector<Piece<v1::Table>>& pieces);
  absl::Status LoadShard(const PartReader& part, const v1::Table::Shard& shard, Table& table);
  // Which part of that variable this seat gets, if it is cut into more parts than that.
  uint32_t PartHere(const std::string& name) const;

  // loader_store.cc: stored and published variables.
  absl::Status LoadStore(size_t part);
  absl::Status LoadUploads(const PartReader& part);
  absl::Status LoadStored(size_t part, const v1::Stored& stored);
  // Stages this seat's part of a variable for the new number of servers, and updates `placement`.
  absl::Status Restage(const std::string& subject, sluice::v1::Placement& placement);
  // Rows [begin, end) of a staged variable. Nothing if a server saved no part of it.
  absl::StatusOr<std::optional<Variable>> Gather(const sluice::v1::Placement& placement,
                                                 int64_t begin, int64_t end);
  const v1::Array* FindStaged(size_t part, uint64_t upload, const std::string& name) const;
  void IndexStaged();

  const std::vector<PartReader>& parts_;
  const ServerIndex seat_;
  const MemoryBudget budget_;
  const bool regroups_;  // The number of servers has changed.
  size_t culprit_ = 0;
  ServerImage image_;
  std::map<std::tuple<size_t, uint64_t, std::string>, const v1::Array*> staged_;
};

}  // namespace sluice::checkpoint
