#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/time/time.h"
#include "core/file.h"
#include "server/checkpoint/lineage_cache.h"
#include "server/checkpoint/term_fence.h"

namespace sluice::checkpoint {

// The folder that a job's servers share. Thread-safe.
class Folder {
 public:
  // What a server can note about its newest file of a synchronous job, to spare itself another
  // save.
  enum class Note : uint8_t {
    // The server stopped, or left its run, with nothing changed since.
    kFinal,
    // All trainers have finished since.
    kEnded,
  };

  // A copy of a cluster's partition gives the other two, as TermFence takes them.
  explicit Folder(std::string path, int partition = 0, uint64_t instance = 0)
      : path_(std::move(path)), fence_(path_, partition, instance) {}

  const std::string& path() const { return path_; }
  std::string PathOf(const FileName& file) const { return path_ + '/' + file.ToString(); }

  // Creates the folder if need be, and learns its id. Call it before any other thread has the
  // object.
  absl::Status Prepare();
  // The same for all who share the folder. It is 0 without Prepare.
  uint64_t id() const { return id_; }
  // For a folder that was emptied or made anew: gives it the id again, unless it has another.
  absl::Status RenewId() const;
  // Removes what an earlier server with that index left half written. Requires its IndexLock.
  void RemovePartial(ServerIndex server) const;
  // After this, no earlier primary of that partition can finish or begin a file or a note.
  absl::Status TakeOver(ServerIndex partition, uint64_t term);
  const TermFence& fence() const { return fence_; }

  absl::StatusOr<Catalog> Scan() const;
  // Nothing if the file is gone.
  std::optional<absl::Time> ModifiedAt(const FileName& file) const;
  bool IsSetAside(const FileName& file) const;
  // The name of a file that SetAside renamed, and that `server` would have needed. Empty if none.
  std::string FindDamaged(ServerIndex server) const;

  // After a crash, the file is there whole or not at all.
  absl::Status Commit(const FileName& file,
                      const std::function<absl::Status(const File&)>& write) const;
  // Keeps a damaged file out of every server's choice.
  absl::Status SetAside(const FileName& file) const;
  // Removes what newer checkpoints have made useless.
  void Prune(int keep) const;

  // A folder is marked from before its first file until it has a complete checkpoint. That tells a
  // first save that was cut short from a checkpoint that has lost a file.
  absl::Status MarkIncomplete() const;
  bool IsMarkedIncomplete() const;
  void UnmarkIfComplete(const Catalog& catalog) const;
  std::string PathOfMark() const { return path_ + "/.incomplete"; }

  // Each server has at most one note of a kind. The file stands for its step in `run`, which may
  // have begun with it.
  absl::Status WriteNote(Note note, const FileName& file, uint64_t run) const;
  void RemoveNote(Note note, ServerIndex server) const;
  // The file that the server's note names, if that stands for the step and run of `like`.
  std::optional<FileName> ReadNote(Note note, const FileName& like) const;

  // Completes the newest save of the step of `like` with the final files of the servers that it
  // lacks.
  void CompleteWithFinalFiles(const FileName& like) const;

 private:
  // Fails once a later primary has taken over.
  absl::Status Replace(const std::string& path,
                       const std::function<absl::Status(const File&)>& write) const;
  // Returns false if a file was removed before it could be linked.
  bool TryToComplete(const FileName& like) const;
  std::string PathOfNote(Note note, ServerIndex server) const;
  // The checkpoint files that have this after their name.
  absl::StatusOr<FileNames> List(std::string_view suffix) const;

  const std::string path_;
  uint64_t id_ = 0;
  TermFence fence_;
  mutable LineageCache lineages_;
};

}  // namespace sluice::checkpoint
