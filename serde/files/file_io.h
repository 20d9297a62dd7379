#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/file.h"
#include "sluice/buffer.h"

namespace sluice::files {

// The bytes of a file, read-only: mapped if it is a regular one, and read to its end if it is a
// pipe. Unless `mapped` is null, it is set for the first.
absl::StatusOr<Buffer> MapFile(const std::string& path, bool* mapped = nullptr);

// Writes `pieces` beside `path`, syncs them and renames, so that a reader or a crash finds the old
// file or the new one. A link is followed, and a pipe or device is written directly.
absl::Status ReplaceFile(const std::string& path, const std::vector<Buffer>& pieces);
// Does the same with whatever `write` appends to the file.
absl::Status ReplaceFileWith(const std::string& path,
                             const std::function<absl::Status(const File&)>& write);

// Opens an empty file for reading and writing, which has no name and so vanishes when it is closed.
// It is in the folder where ReplaceFile would write `output`. If `output` is a pipe, a device or
// empty, it is in $TMPDIR or /tmp, and in memory, with a warning, if that cannot be written.
absl::StatusOr<File> OpenScratchFile(const std::string& output);

}  // namespace sluice::files
