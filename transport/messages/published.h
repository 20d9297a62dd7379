#pragma once

#include <cstdint>
#include <string>

#include "core/tensor/box.h"
#include "proto/sluice.pb.h"

// What clients and servers both know of published versions.
namespace sluice {

using Placements = google::protobuf::RepeatedPtrField<v1::Placement>;

inline constexpr int kMostKeptVersions = 1000;
inline constexpr int kMostWriters = 16384;

// For Publish.keep.
absl::Status CheckKeep(int64_t keep);

Box DecodeBox(const v1::Box& box);
v1::Box EncodeBox(const Box& box);

// The name under which a published variable is read. Tied variables have the parts of one of them,
// which `shape` names.
inline const std::string& PublishedName(const v1::Placement& variable) {
  return variable.asked().empty() ? variable.shape().name() : variable.asked();
}

// The upload that has a version's parts, or 0 if it has no variable.
inline uint64_t UploadOfVersion(const Placements& variables) {
  return variables.empty() ? 0 : variables[0].upload();
}

// The upload against which the `next` version has deltas. It is 0 if other variables are tied in
// that version, since a reader would then apply a delta to another variable than it is for.
uint64_t BaseOfVersion(const Placements& current, const Placements& next);

}  // namespace sluice
