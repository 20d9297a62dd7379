#include "client/store/tensor_downloads.h"

#include <algorithm>

#include "client/store/part_assembler.h"
#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "transport/messages/published.h"
#include "transport/messages/values.h"

namespace sluice {

absl::Status TensorDownloads::Add(const internal::ClientState& client, std::string name,
                                  const v1::Placement& placement, const Box& box, bool has_base,
                                  const Destination& destination) {
  const v1::Value& shape = placement.shape();
  RETURN_IF_ERROR(CheckParts(client, name, placement.parts()));
  has_base = has_base && base_ != 0;
  const auto [known, is_new] = known_.try_emplace({shape.name(), box, has_base}, downloads_.size());
  const size_t first = is_new ? tensors_.size() : downloads_[known->second].first_tensor;
  tensors_.push_back({std::move(name), shape, box, known->second, first});
  if (!is_new) return absl::OkStatus();
  Download& download = downloads_.emplace_back(
      Download{first, static_cast<DType>(shape.dtype()), has_base, destination});
  uint64_t offset = 0;
  for (const auto& [part, dims, there] : CutBoxByParts(box, DimsOf(shape), placement.parts())) {
    const uint64_t size = there.numel() * SizeOf(download.dtype);
    Piece& piece = download.pieces.emplace_back(
        Piece{client.map.ServerOfPart(shape.name(), part), {}, offset, size});
    offset += size;
    piece.request.set_name(shape.name());
    piece.request.set_upload(placement.upload());
    if (there.dims != dims) *piece.request.mutable_box() = EncodeBox(there);
  }
  {
    MutexLock lock(mutex_);
    values_.emplace_back();
  }
  return has_base ? absl::OkStatus() : MemoryForValues(known->second).status();
}

absl::StatusOr<Buffer> TensorDownloads::MemoryForValues(size_t download) {
  MutexLock lock(mutex_);
  if (values_[download].size() > 0) return values_[download];
  const Download& wanted = downloads_[download];
  const Tensor& tensor = tensors_[wanted.first_tensor];
  absl::StatusOr<Buffer> memory =
      wanted.destination.ForDense(tensor.name, wanted.dtype, tensor.box.dims);
  RETURN_IF_ERROR(Annotate(memory.status(), Quote(tensor.name)));
  return values_[download] = *std::move(memory);
}

absl::StatusOr<Buffer> TensorDownloads::MemoryFor(size_t request, size_t value, size_t size) {
  if (value >= requested_[request].size()) return BadPart();
  const PieceIndex index = requested_[request][value];
  const Download& download = downloads_[index.download];
  const Piece& piece = download.pieces[index.piece];
  if (size < piece.size && download.has_base) return Buffer::Allocate(size, place_of_deltas_);
  if (size != piece.size) return BadPart();
  ASSIGN_OR_RETURN(const Buffer values, MemoryForValues(index.download));
  return values.Slice(piece.offset, piece.size);
}

std::vector<Exchange> TensorDownloads::Requests() {
  std::vector<Exchange> exchanges;
  // By server, and by whether the reader has a base.
  std::map<std::pair<int, bool>, size_t> requests;
  for (size_t i = 0; i < downloads_.size(); ++i) {
    const Download& download = downloads_[i];
    for (size_t k = 0; k < download.pieces.size(); ++k) {
      const Piece& piece = download.pieces[k];
      const auto [slot, added] =
          requests.try_emplace({piece.server, download.has_base}, exchanges.size());
      const size_t request = slot->second;
      if (added) {
        requested_.emplace_back();
        Exchange& exchange = exchanges.emplace_back(Exchange{piece.server});
        exchange.request.mutable_fetch()->set_base(download.has_base ? base_ : 0);
        exchange.memory_for = [self = shared_from_this(), request](const v1::Value&, int value,
                                                                   size_t size) {
          return self->MemoryFor(request, value, size);
        };
      }
      *exchanges[request].request.mutable_fetch()->add_parts() = piece.request;
      requested_[request].push_back({i, k});
    }
  }
  return exchanges;
}

absl::Status TensorDownloads::Take(std::span<Answer> answers) {
  for (size_t request = 0; request < requested_.size(); ++request) {
    const Answer& answer = answers[request];
    if (answer.values.size() != requested_[request].size()) return BadPart();
    for (int i = 0; i < answer.values.size(); ++i) {
      const PieceIndex index = requested_[request][i];
      Download& download = downloads_[index.download];
      Piece& piece = download.pieces[index.piece];
      const auto* sent = std::get_if<LoDTensor>(&answer.values[i].value);
      if (sent == nullptr) return BadPart();
      if (sent->buffer().size() == piece.size) continue;
      const absl::StatusOr<Delta> delta = Delta(download.dtype, piece.size).Parse(sent->buffer());
      if (!delta.ok() || i >= answer.response.checksums_size()) return BadPart();
      piece.change = {*delta, answer.response.checksums(i)};
    }
  }
  return absl::OkStatus();
}

bool TensorDownloads::HasDeltas(size_t tensor) const {
  return std::ranges::any_of(downloads_[tensors_[tensor].download].pieces,
                             [](const Piece& piece) { return piece.change.has_value(); });
}

bool TensorDownloads::IsUnchanged(size_t tensor) const {
  return HasDeltas(tensor) &&
         std::ranges::all_of(downloads_[tensors_[tensor].download].pieces, [](const Piece& piece) {
           return piece.change && piece.change->delta.changes() == 0;
         });
}

std::vector<uint64_t> TensorDownloads::ChecksumsOf(size_t tensor) const {
  std::vector<uint64_t> checksums;
  for (const Piece& piece : downloads_[tensors_.at(tensor).download].pieces) {
    const Dims bytes = {static_cast<int64_t>(piece.size)};
    checksums.push_back(piece.change
                            ? piece.change->checksum
                            : ChecksumOfBox(ValuesOf(tensor).Slice(piece.offset, piece.size),
                                            {DType::kUInt8, bytes, Box::All(bytes)}, nullptr));
  }
  return checksums;
}

Buffer TensorDownloads::ValuesOf(size_t tensor) const {
  MutexLock lock(mutex_);
  return values_[tensors_[tensor].download];
}

absl::Status TensorDownloads::CopyBase(size_t tensor, const Buffer& from, const Buffer& to) const {
  for (const Piece& piece : downloads_[tensors_[tensor].download].pieces) {
    if (!piece.change) continue;
    RETURN_IF_ERROR(
        CopySettledBytes(to.Slice(piece.offset, piece.size), from.Slice(piece.offset, piece.size)));
  }
  return absl::OkStatus();
}

template <typename Visit>
absl::Status TensorDownloads::ForEachPiece(std::span<const Buffer> targets,
                                           const Visit& visit) const {
  if (targets.size() != tensors_.size()) return InvalidArgument("each tensor needs a target");
  std::map<std::pair<const std::byte*, size_t>, size_t> last_with_memory;
  for (size_t i = 0; i < targets.size(); ++i) {
    const Download& download = downloads_[tensors_[i].download];
    if (targets[i].size() == 0) continue;
    if (targets[i].size() != tensors_[i].box.numel() * SizeOf(download.dtype))
      return InvalidArgument(Quote(tensors_[i].name), " does not fit the tensor to fill");
    last_with_memory[{targets[i].data(), targets[i].size()}] = i;
  }
  for (const auto& [memory, i] : last_with_memory) {
    for (const Piece& piece : downloads_[tensors_[i].download].pieces)
      RETURN_IF_ERROR(visit(i, piece, targets[i].Slice(piece.offset, piece.size)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<size_t>> TensorDownloads::Patch(std::span<const Buffer> targets,
                                                           const DeltaWorkers& workers) const {
  std::vector<sluice::Patch> patches;
  std::vector<std::pair<size_t, uint64_t>> expected;
  RETURN_IF_ERROR(ForEachPiece(targets, [&](size_t tensor, const Piece& piece, Buffer range) {
    if (!piece.change) return absl::OkStatus();
    patches.push_back({std::move(range), piece.change->delta});
    expected.emplace_back(tensor, piece.change->checksum);
    return absl::OkStatus();
  }));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> checksums, ApplyDeltas(patches, workers));
  std::vector<size_t> wrong;
  for (size_t i = 0; i < checksums.size(); ++i) {
    if (checksums[i] != expected[i].second) wrong.push_back(expected[i].first);
  }
  return wrong;
}

absl::Status TensorDownloads::CopyValues(std::span<const Buffer> targets,
                                         std::optional<Stream> stream) const {
  return ForEachPiece(targets, [&](size_t tensor, const Piece& piece, const Buffer& range) {
    if (piece.change) return absl::OkStatus();
    const Buffer values = ValuesOf(tensor).Slice(piece.offset, piece.size);
    if (values.data() == range.data()) return absl::OkStatus();
    return stream ? CopyBytes(range, values, *stream) : CopySettledBytes(range, values);
  });
}

}  // namespace sluice
