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
  // A seat's right to write there, until it is destroyed.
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
  std::string PathOf(const PartName& part) const { return path_ + '/' + part.ToString(); }

  // Creates the folder if need be. Returns a number that is the same for all who share it.
  absl::StatusOr<uint64_t> Prepare() const;
  // Fails if another server holds that seat. Removes what an earlier one left half written.
  absl::StatusOr<Claim> ClaimSeat(ServerIndex seat) const;

  absl::StatusOr<Catalog> Scan() const;
  // The name of a file that SetAside renamed, and that `seat` would have needed. Empty if none.
  std::string FindDamaged(ServerIndex seat) const;

  // After a crash, the part is there whole or not at all.
  absl::Status Commit(const PartName& part,
                      const std::function<absl::Status(const File&)>& write) const;
  // Keeps a damaged part out of every server's choice.
  absl::Status SetAside(const PartName& part) const;
  void Prune(int keep) const;

 private:
  // The parts whose file has this after its name.
  absl::StatusOr<PartNames> List(std::string_view suffix) const;

  const std::string path_;
};

}  // namespace sluice::checkpoint
