#include "transport/messages/published.h"

#include <map>
#include <string_view>

#include "core/status.h"

namespace sluice {
namespace {

std::map<std::string_view, std::string_view> TiesOf(const Placements& variables) {
  std::map<std::string_view, std::string_view> ties;
  for (const v1::Placement& variable : variables) {
    if (!variable.asked().empty()) ties[variable.asked()] = variable.shape().name();
  }
  return ties;
}

}  // namespace

absl::Status CheckKeep(int64_t keep) {
  if (keep >= 0 && keep <= kMostKeptVersions) return absl::OkStatus();
  return InvalidArgument("a scope keeps 1 to ", kMostKeptVersions, " versions, not ", keep);
}

Box DecodeBox(const v1::Box& box) {
  return {{box.offsets().begin(), box.offsets().end()}, {box.dims().begin(), box.dims().end()}};
}

v1::Box EncodeBox(const Box& box) {
  v1::Box encoded;
  encoded.mutable_offsets()->Assign(box.offsets.begin(), box.offsets.end());
  encoded.mutable_dims()->Assign(box.dims.begin(), box.dims.end());
  return encoded;
}

uint64_t BaseOfVersion(const Placements& current, const Placements& next) {
  return TiesOf(current) == TiesOf(next) ? UploadOfVersion(current) : 0;
}

}  // namespace sluice
