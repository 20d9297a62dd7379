#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/buffer.h"

namespace sluice::files {

// The bytes of a file, read-only: mapped if it is a regular one, and read to its end if it is a
// pipe.
absl::StatusOr<Buffer> MapFile(const std::string& path);

// Writes `pieces` beside `path`, syncs them and renames, so that a reader or a crash finds the old
// file or the new one. A link is followed, and a pipe or device is written directly.
absl::Status ReplaceFile(const std::string& path, const std::vector<Buffer>& pieces);

}  // namespace sluice::files
