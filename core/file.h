#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/descriptor.h"

namespace sluice {

// An open file or folder.
class File {
 public:
  enum class ErrorStyle : uint8_t {
    // "cannot write PATH: REASON", as FileError makes it.
    kWithPath,
    // "cannot write it: REASON", as FileErrorWithoutPath makes it.
    kWithoutPath,
  };

  // `flags` are those of open(2). `style` holds for every later error of this file too.
  static absl::StatusOr<File> Open(std::string path, int flags,
                                   ErrorStyle style = ErrorStyle::kWithPath);

  int fd() const { return descriptor_.get(); }
  const std::string& path() const { return path_; }

  absl::StatusOr<uint64_t> Size() const;
  // Fills `out`. Fails with DATA_LOSS if the file ends too soon.
  absl::Status ReadAt(uint64_t offset, std::span<std::byte> out) const;
  absl::Status Append(std::span<const std::byte> bytes) const;
  absl::Status Append(std::string_view text) const {
    return Append(std::as_bytes(std::span(text)));
  }
  absl::Status Sync() const;

  // Has `write` fill this newly created file, syncs it, renames it to `target` in the same folder,
  // and syncs the folder. A reader, or a restart after a crash, therefore finds the old `target` or
  // the whole new one. If any step up to the rename fails, this file is removed.
  absl::Status ReplaceAtomically(const std::string& target,
                                 const std::function<absl::Status(const File&)>& write) const;

 private:
  File(int fd, std::string path, ErrorStyle style)
      : descriptor_(fd), path_(std::move(path)), style_(style) {}

  Descriptor descriptor_;
  std::string path_;
  ErrorStyle style_;
};

// Lets the process open as many files as its hard limit allows. The usual soft limit is only 1,024.
void RaiseLimitOnFiles();

// Appends to a file in large writes, whatever the size of the pieces, and has the disk start on
// them early. Not thread-safe.
class BufferedWriter {
 public:
  using Sink = std::function<absl::Status(std::span<const std::byte>)>;

  explicit BufferedWriter(const File& file);
  // For a file that goes somewhere else than to a disk.
  explicit BufferedWriter(Sink sink) : sink_(std::move(sink)) {}

  absl::Status Append(std::span<const std::byte> bytes);
  // Call it after the last Append.
  absl::Status Flush();

  // The bytes appended so far.
  uint64_t size() const { return written_ + pending_.size(); }

 private:
  absl::Status Write(std::span<const std::byte> bytes);

  Sink sink_;
  std::vector<std::byte> pending_;
  uint64_t written_ = 0;
};

// Turns errno into "cannot ACTION PATH: REASON". A missing file gives NOT_FOUND, a full disk gives
// RESOURCE_EXHAUSTED, an error of the disk or the file server that may pass gives UNAVAILABLE, and
// anything else gives FAILED_PRECONDITION.
absl::Status FileError(const char* action, const std::string& path);

// Turns errno into "cannot ACTION: REASON", for callers that put the path that the user gave before
// the message. The codes are FileError's, except that a lack of permission gives PERMISSION_DENIED.
absl::Status FileErrorWithoutPath(const char* action);

}  // namespace sluice
