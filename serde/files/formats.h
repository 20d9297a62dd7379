#pragma once

#include <bit>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/status.h"
#include "serde/files/safetensors_writer.h"
#include "serde/files/tensor_file.h"

// Each format's parser and encoder, and what they share.
namespace sluice::files {

static_assert(std::endian::native == std::endian::little, "numbers are copied as they lie");

using Bytes = std::span<const std::byte>;
using Records = std::vector<TensorRecord>;
// A file is these host buffers, one after another.
using Pieces = std::vector<Buffer>;

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

absl::StatusOr<Records> ParseNpy(Bytes bytes);
// Its records have their `source`.
absl::StatusOr<Records> ParseNpz(Bytes bytes);
// `metadata` gets a JSON object, if the file has one that is not empty.
absl::StatusOr<Records> ParseSafetensors(Bytes bytes, std::string& metadata);
absl::StatusOr<Records> ParsePaddle(Bytes bytes);

// The encoders require variables that are in host memory, and that are not NCCL ids.
absl::StatusOr<Pieces> EncodeNpy(const std::vector<NamedVariable>& variables);
absl::StatusOr<Pieces> EncodeSafetensors(const std::vector<NamedVariable>& variables);
absl::StatusOr<Pieces> EncodePaddle(const std::vector<NamedVariable>& variables);

// A safetensors file is `header`, then the elements of the tensors with these indices.
struct SafetensorsLayout {
  std::string header;
  std::vector<size_t> order;
};
absl::StatusOr<SafetensorsLayout> LayOutSafetensors(const std::vector<StreamedTensor>& tensors);

// For formats that have neither rows nor LoD. Returns the variable's tensor, or an error if it has
// either.
absl::StatusOr<LoDTensor> PlainTensor(const NamedVariable& variable, FileFormat format);

inline std::string_view TextOf(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline Buffer PieceOf(std::string text) {
  auto owner = std::make_shared<std::string>(std::move(text));
  return {owner->data(), owner->size(), Place::Host(), owner};
}

template <typename T>
void AppendRaw(std::string& out, T value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

// Takes bytes from the front of a file. Errors name `what` was being read.
class Cursor {
 public:
  explicit Cursor(Bytes bytes) : rest_(bytes) {}

  Bytes rest() const { return rest_; }

  absl::StatusOr<Bytes> Take(uint64_t size, std::string_view what) {
    if (size > rest_.size()) {
      return InvalidArgument("the file is cut short: ", size, " bytes are needed for ", what,
                             " but ", rest_.size(), " are left");
    }
    const Bytes taken = rest_.first(size);
    rest_ = rest_.subspan(size);
    return taken;
  }

  template <typename T>
  absl::StatusOr<T> Number(std::string_view what) {
    ASSIGN_OR_RETURN(const Bytes bytes, Take(sizeof(T), what));
    T value;
    std::memcpy(&value, bytes.data(), sizeof(T));
    return value;
  }

 private:
  Bytes rest_;
};

}  // namespace sluice::files
