#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "server/store/declared_parameter.h"

// A server's state as plain values, on its way into a checkpoint or out of one. Tensors are shared,
// not copied.
namespace sluice {

namespace checkpoint {
struct SavedArray;
}

using SavedPart = std::shared_ptr<const checkpoint::SavedArray>;
// Where a checkpoint's file has each upload's parts, by id and name.
using SavedUploads = std::map<uint64_t, std::map<std::string, SavedPart>>;

struct TrainerImage {
  int rank = 0;
  // What has been applied of its work: whole steps, then pushes of the next one.
  uint64_t steps = 0;
  uint64_t open_pushes = 0;
  std::string position;
  bool finished = false;
};

struct JobImage {
  uint64_t step = 0;
  std::vector<TrainerImage> trainers;
};

struct StoredImage {
  std::string name;
  std::variant<Variable, v1::Placement> content;
  uint64_t version = 0;
};

struct UploadImage {
  struct Part {
    NamedVariable variable;
    uint64_t changed = 0;
    // The value is a delta against the part of that name in `base`.
    bool is_delta = false;
    // If one of these is set, the value comes from there and is not in `variable`.
    SavedPart saved;
    std::function<absl::StatusOr<Variable>()> read;
    uint64_t bytes_to_read = 0;
  };

  uint64_t id = 0;
  std::string subject;
  uint64_t commit = 0;
  std::vector<Part> parts;
  // It is kept only as an earlier version. A restore leaves the values of such an upload in the
  // file.
  bool superseded = false;
  // Of a published scope. The base comes earlier in the image, or is 0.
  uint64_t version = 0;
  uint64_t base = 0;
};

// One version of a stored variable or of a published scope.
struct StoredVersion {
  // The upload that has its parts, or 0 if it needs none.
  uint64_t upload() const { return placements.empty() ? 0 : placements[0].upload(); }

  uint64_t version = 0;
  // False before the first put, and after a deletion.
  bool exists = false;
  std::optional<Variable> whole;
  // The one of a split variable, or those of a scope's variables.
  google::protobuf::RepeatedPtrField<v1::Placement> placements;
};

struct PublicationImage {
  std::string scope;
  uint64_t version = 0;
  bool dropped = false;
  google::protobuf::RepeatedPtrField<v1::Placement> variables;
  // How many versions the scope keeps, and the earlier ones of those, the newest first.
  uint32_t keep = 1;
  std::vector<StoredVersion> history;
};

struct ServerImage {
  JobImage job;
  uint64_t commits = 0;
  std::vector<StoredImage> stored;
  std::vector<PublicationImage> publications;
  std::vector<UploadImage> uploads;
  // By subject, the newest first. See EarlierVersions.
  std::map<std::string, std::vector<StoredVersion>> earlier;
  // These are the live objects, which training goes on changing. checkpoint::Snapshot freezes them.
  std::vector<ParameterPtr> parameters;
};

}  // namespace sluice
