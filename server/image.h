#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "server/store/declared_parameter.h"

// A server's state as plain values, on its way into a checkpoint or out of one. Tensors are shared,
// not copied.
namespace sluice {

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

struct PublicationImage {
  std::string scope;
  uint64_t version = 0;
  bool dropped = false;
  google::protobuf::RepeatedPtrField<v1::Placement> variables;
};

struct UploadImage {
  struct Part {
    NamedVariable variable;
    uint64_t changed = 0;
  };

  uint64_t id = 0;
  std::string subject;
  uint64_t commit = 0;
  std::vector<Part> parts;
};

struct ServerImage {
  JobImage job;
  uint64_t commits = 0;
  std::vector<StoredImage> stored;
  std::vector<PublicationImage> publications;
  std::vector<UploadImage> uploads;
  // These are the live objects, which training goes on changing. checkpoint::Snapshot freezes them.
  std::vector<ParameterPtr> parameters;
};

}  // namespace sluice
