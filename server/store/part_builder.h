#pragma once

#include "server/store/uploads.h"

namespace sluice {

// Makes this server's parts of an upload from the command's pieces, which it takes. That can take
// long and needs no lock, so it comes before the commit point.
//
// Fails with DATA_LOSS if a delta has no base here, or does not lead to its checksum. The writer
// then sends the values themselves.
absl::StatusOr<Uploads::Parts> BuildParts(StageCommand& stage, const Uploads& uploads,
                                          const PartResources& resources);

}  // namespace sluice
