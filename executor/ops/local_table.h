#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "executor/replica.h"
#include "sluice/optimizer.h"
#include "sluice/program.h"

namespace sluice::ops {

// An embedding table that grows, with a copy on each of an executor's places. The rows and their
// optimizer state stay on the place; the index from id to row is on the host.
//
// It must stay where it is while its ops exist. Use Export and Import only between runs.
class LocalTable {
 public:
  struct Options {
    std::string name;
    int64_t width = 1;
    Optimizer optimizer;
    // Writes the first value of an id's row.
    std::function<void(int64_t id, float* row)> initialize;
  };

  static absl::StatusOr<LocalTable> Create(Options options, const std::vector<Place>& places);

  // `ids` is int64 on the host. Absent rows read as their first value, and are kept unless
  // `read_only`.
  Op Lookup(const std::string& ids, const std::string& rows, bool read_only = false);
  // Applies the table's gradient, whose rows may repeat. `step` is as for ops::Update.
  Op Update(const std::string& step);

  // On the host, sorted by id. With the state, a row is its values and then each kind of state.
  absl::StatusOr<SelectedRows> Export(bool with_state) const;
  // Replaces the contents with host rows as Export(true) gives them.
  absl::Status Import(const SelectedRows& rows);

 private:
  struct Copy {
    Place place;
    absl::flat_hash_map<int64_t, int32_t> slots;
    std::vector<int64_t> ids;  // By slot.
    LoDTensor rows;            // [capacity, stride].
    // The latest lookup, whose ids the gradient usually has.
    Buffer latest_ids;
    std::vector<int32_t> latest_slots;
    std::vector<int32_t> chain_ends;  // By slot; -1 between updates.
    executor::Recycler lookup_indexes;
    executor::Recycler update_indexes;
  };

  LocalTable(Options options, int64_t stride) : options_(std::move(options)), stride_(stride) {}

  absl::Status RunLookup(OpContext& context, bool read_only);
  absl::Status RunUpdate(OpContext& context);
  absl::StatusOr<std::vector<int32_t>> FindOrAdd(Copy& copy, std::span<const int64_t> ids,
                                                 Stream stream) const;
  absl::Status WriteNewRows(Copy& copy, size_t first, Stream stream) const;
  static void Truncate(Copy& copy, size_t rows);
  std::string token() const { return "@" + options_.name; }

  Options options_;
  int64_t stride_;
  std::vector<Copy> copies_;
};

}  // namespace sluice::ops
