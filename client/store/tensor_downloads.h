#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "client/call/client_state.h"
#include "client/call/destination.h"
#include "core/tensor/changes.h"

namespace sluice {

// Fetches tensors of one published version, or slices of them, and later brings the reader's own
// tensors to that version. What each server sends of a tensor is either values or a delta.
class TensorDownloads : public std::enable_shared_from_this<TensorDownloads> {
 public:
  struct Tensor {
    std::string name;
    // Of the whole variable.
    v1::Value shape;
    Box box;
    // Tied tensors share one download, which is that of the first of them.
    size_t download;
    size_t first;
  };

  // Deltas are against the upload `base`, and arrive in `place_of_deltas`.
  TensorDownloads(uint64_t base, Place place_of_deltas)
      : base_(base), place_of_deltas_(place_of_deltas) {}

  // Asks for a box of a dense variable. Its values go where `destination` says.
  absl::Status Add(const internal::ClientState& client, std::string name,
                   const v1::Placement& placement, const Box& box, bool has_base,
                   const Destination& destination);
  std::vector<Exchange> Requests();
  absl::Status Take(std::span<Answer> answers);

  // The rest is for afterwards. A tensor is known by its place in this list.
  const std::vector<Tensor>& tensors() const { return tensors_; }
  bool HasDeltas(size_t tensor) const;
  bool IsUnchanged(size_t tensor) const;
  bool HaveSameValues(size_t a, size_t b) const { return ChecksumsOf(a) == ChecksumsOf(b); }
  // Memory of the tensor's size that has those of its parts that came as values, if any did.
  Buffer ValuesOf(size_t tensor) const;
  // Copies the parts that came as deltas.
  absl::Status CopyBase(size_t tensor, const Buffer& from, const Buffer& to) const;

  // These take the reader's memory for each tensor, or an empty buffer to leave one out. Of several
  // tensors with the same memory, the last counts.

  // Applies the deltas, and returns the tensors that do not then have their checksums. Doing it
  // again takes it back.
  absl::StatusOr<std::vector<size_t>> Patch(std::span<const Buffer> targets,
                                            const DeltaWorkers& workers) const;
  absl::Status CopyValues(std::span<const Buffer> targets, std::optional<Stream> stream) const;

 private:
  // What one server has of a download: a range of its bytes.
  struct Piece {
    int server;
    v1::Fetch::Part request;
    uint64_t offset;
    uint64_t size;
    std::optional<CheckedDelta> change;
  };
  struct Download {
    size_t first_tensor;
    DType dtype;
    bool has_base;
    Destination destination;
    std::vector<Piece> pieces;
  };
  struct PieceIndex {
    size_t download;
    size_t piece;
  };

  // Those that its pieces have in this version.
  std::vector<uint64_t> ChecksumsOf(size_t tensor) const;
  // Allocates on first use.
  absl::StatusOr<Buffer> MemoryForValues(size_t download);
  absl::StatusOr<Buffer> MemoryFor(size_t request, size_t value, size_t size);
  // Calls visit(tensor, piece, its range of the target) for each piece that counts.
  template <typename Visit>
  absl::Status ForEachPiece(std::span<const Buffer> targets, const Visit& visit) const;

  const uint64_t base_;
  const Place place_of_deltas_;
  std::vector<Tensor> tensors_;
  std::vector<Download> downloads_;
  std::map<std::tuple<std::string, Box, bool>, size_t> known_;
  // For each request, the pieces that it asks for, in order.
  std::vector<std::vector<PieceIndex>> requested_;

  // The servers' answers arrive side by side.
  mutable Mutex mutex_;
  // By download.
  std::vector<Buffer> values_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
