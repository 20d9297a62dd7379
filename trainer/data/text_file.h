#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace sluice::data {

// Text as UTF-8, readable at any offset. A file that is gzipped, or in another encoding, is
// converted once, into a temporary file. Reads are thread-safe.
class TextFile {
 public:
  // A byte-order mark overrides `encoding`.
  static absl::StatusOr<TextFile> Open(const std::string& path, const std::string& encoding);
  static absl::StatusOr<TextFile> FromBytes(std::string name, std::string bytes,
                                            const std::string& encoding);

  const std::string& name() const { return name_; }
  // The text lies between these offsets.
  uint64_t begin() const { return begin_; }
  uint64_t end() const { return end_; }

  // Appends exactly `size` bytes to `out`.
  absl::Status Read(uint64_t offset, size_t size, std::string& out) const;

 private:
  struct Closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };
  using File = std::unique_ptr<std::FILE, Closer>;

  // Returns a file with no name in TMPDIR, or null with errno set.
  static File OpenTemporary();

  absl::Status Unpack();
  absl::Status Decode(std::string encoding);
  absl::Status Convert(const std::string& encoding);
  absl::Status CannotWriteCopy() const;
  // Reads from `copy` from now on, which has just been written.
  absl::Status SwitchTo(File copy);

  std::string name_;
  // The text is in `file_` if there is one, and otherwise in `bytes_`.
  File file_;
  std::string bytes_;
  uint64_t begin_ = 0;
  uint64_t end_ = 0;
};

}  // namespace sluice::data
