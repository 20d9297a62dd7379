#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "core/file.h"
#include "server/checkpoint/catalog.h"

namespace sluice::checkpoint {

// The folder that a job's servers share. Thread-safe.
class Folder {
 public:
  // The right to write the files of one server index, until it is destroyed.
  class Claim {
   public:
    explicit Claim(File lock) : lock_(std::move(lock)) {}
    Claim(Claim&&) = default;
    ~Claim();

   private:
    File lock_;
  };

  explicit Folder(std::string path) : path_(std::move(path)) {}

  const std::string& path() const { return path_; }
  std::string PathOf(const FileName& file) const { return path_ + '/' + file.ToString(); }

  // Creates the folder if need be. Returns a number that is the same for all who share it.
  absl::StatusOr<uint64_t> Prepare() const;
  // Fails if another server holds that index. Removes what an earlier one left half written.
  absl::StatusOr<Claim> ClaimIndex(ServerIndex server) const;

  absl::StatusOr<Catalog> Scan() const;
  // The name of a file that SetAside renamed, and that `server` would have needed. Empty if none.
  std::string FindDamaged(ServerIndex server) const;

  // After a crash, the file is there whole or not at all.
  absl::Status Commit(const FileName& file,
                      const std::function<absl::Status(const File&)>& write) const;
  // Keeps a damaged file out of every server's choice.
  absl::Status SetAside(const FileName& file) const;
  void Prune(int keep) const;

 private:
  // The checkpoint files that have this after their name.
  absl::StatusOr<FileNames> List(std::string_view suffix) const;

  const std::string path_;
};

}  // namespace sluice::checkpoint
