#include "server/rpc/compression.h"

#include <zlib.h>

#include <memory>
#include <vector>

#include "core/status.h"
#include "core/text.h"

// The one class that gRPC lets look inside a ByteBuffer, and leaves to its users to define.
class grpc::internal::GrpcByteBufferPeer {
 public:
  static bool IsCompressed(ByteBuffer& message) {
    return message.Valid() && message.c_buffer()->data.raw.compression != GRPC_COMPRESS_NONE;
  }
};

namespace sluice {

absl::Status Decompress(grpc::ByteBuffer& message, MemoryAccount& account, uint64_t most_bytes) {
  if (!grpc::internal::GrpcByteBufferPeer::IsCompressed(message)) return absl::OkStatus();
  constexpr size_t kPieceBytes = 64 * kKiB;
  constexpr int kDeflateOrGzip = MAX_WBITS + 32;
  std::vector<grpc::Slice> packed;
  z_stream stream{};
  if (!message.Dump(&packed).ok() || inflateInit2(&stream, kDeflateOrGzip) != Z_OK) {
    return Internal("cannot begin to unpack a message");
  }
  const std::unique_ptr<z_stream, int (*)(z_stream*)> owner(&stream, inflateEnd);
  const MemoryBudget::Spending spending({.yields = true});
  const std::shared_ptr<MemoryAccount::Entry> memory = account.NewEntry();
  std::vector<grpc::Slice> pieces;
  auto next = packed.begin();
  for (int result = Z_OK; result != Z_STREAM_END;) {
    for (; stream.avail_in == 0 && next != packed.end(); ++next) {
      stream.next_in = const_cast<uint8_t*>(next->begin());
      stream.avail_in = next->size();
    }
    if (stream.avail_out == 0) {
      RETURN_IF_ERROR(Annotate(memory->Charge(kPieceBytes, kOverdraftOfReaders),
                               "to unpack a compressed message"));
      stream.next_out = const_cast<uint8_t*>(pieces.emplace_back(kPieceBytes).begin());
      stream.avail_out = kPieceBytes;
    }
    result = inflate(&stream, Z_NO_FLUSH);
    if (result != Z_OK && result != Z_STREAM_END) {
      return InvalidArgument("a compressed message is malformed");
    }
    if (stream.total_out > most_bytes) {
      return ResourceExhausted("a compressed message unpacks to over ", FormatBytes(most_bytes));
    }
  }
  pieces.back() = pieces.back().sub(0, kPieceBytes - stream.avail_out);
  message = {pieces.data(), pieces.size()};
  return absl::OkStatus();
}

}  // namespace sluice
