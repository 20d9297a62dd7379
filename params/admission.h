#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/thread/thread_pool.h"
#include "params/shard_array.h"

namespace sluice::params {

// `added` sightings of each of `ids` that has no row.
std::vector<Sighting> SightingsOf(std::span<const int64_t> ids,
                                  const ShardArray::Location* locations, uint32_t added);
// The same for ids that are not located yet.
std::vector<Sighting> SightingsOf(std::span<const int64_t> ids, const ShardArray& shards,
                                  ThreadPool* pool, uint32_t added);

// The part of a table's change that sights ids without a row, and creates the rows that are due.
// It is undone if it is destroyed before Commit. Its owner holds the exclusive locks of the ids'
// shards until then. Many ids are handled in parallel, with each shard on one thread.
class Admission {
 public:
  explicit Admission(ShardArray& shards) : shards_(shards) {}
  Admission(const Admission&) = delete;
  Admission& operator=(const Admission&) = delete;
  ~Admission();

  // Fails if the table refuses when full, and a shard has no room for the rows that are due
  // and those that are promised.
  static absl::Status CheckRoom(const ShardArray& shards, std::span<const Sighting> sightings);

  // Checks for room, and reserves index entries and rows. Requires distinct ids. Call it once.
  absl::Status Reserve(std::vector<Sighting> sightings, uint64_t steps, ThreadPool& pool);

  // Calls visit(sighting) for each reserved one, in no fixed order.
  template <typename Visit>
  void ForEach(const Visit& visit) const {
    for (const Sighting& sighting : sightings_) visit(sighting);
  }

  // Counts the sightings, and gives the new rows their first values.
  void Commit(ThreadPool& pool);

 private:
  // The sightings in one range of shards.
  struct Part {
    std::span<Sighting> sightings;
    // How many of them are reserved.
    size_t reserved = 0;
  };

  // Sorts the sightings by shard, and cuts them into `count` parts.
  void GroupByShard(size_t count);
  absl::Status ReservePart(Part& part, uint64_t steps);
  void CommitPart(const Part& part);

  ShardArray& shards_;
  std::vector<Sighting> sightings_;
  std::vector<Part> parts_;
};

}  // namespace sluice::params
