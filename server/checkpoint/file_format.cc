#include "server/checkpoint/file_format.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <vector>

#include "core/hash.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/messages/values.h"

namespace sluice::checkpoint {
namespace {

constexpr std::array<char, 8> kMagic = {'S', 'L', 'U', 'I', 'C', 'E', 'C', 'K'};
// Part of the format. A block stays in the cache between its hash and its copy.
constexpr size_t kBlockBytes = kMiB;
constexpr uint32_t kFirstVersionWithPreamble = 2;

struct FileHeader {
  std::array<char, 8> magic = kMagic;
  uint32_t version = kFormatVersion;
  // Tells a newer version from a damaged one.
  uint32_t checksum = 0;
};

// Describes the preamble, which follows it.
struct PreambleHeader {
  uint64_t size;
  uint64_t checksum;
};

// Describes the manifest.
struct FileTrailer {
  uint64_t offset;
  uint64_t size;
  uint64_t checksum;
};

uint64_t HashBlock(std::span<const std::byte> block, uint64_t seed) {
  return HashBytes({reinterpret_cast<const char*>(block.data()), block.size()}, seed);
}

uint32_t ChecksumOf(const FileHeader& header) {
  return HashBlock(std::as_bytes(std::span(&header, 1)).first(offsetof(FileHeader, checksum)), 0);
}

}  // namespace

FileWriter::FileWriter(BufferedWriter out, const v1::Preamble& preamble) : out_(std::move(out)) {
  FileHeader header;
  header.checksum = ChecksumOf(header);
  Write(std::as_bytes(std::span(&header, 1)));
  const std::string text = preamble.SerializeAsString();
  const auto bytes = std::as_bytes(std::span(text));
  const PreambleHeader described = {bytes.size(), bytes.empty() ? 0 : HashBlock(bytes, 0)};
  Write(std::as_bytes(std::span(&described, 1)));
  Write(bytes);
}

v1::Array FileWriter::Add(const std::string& name, const Variable& variable) {
  Values values;
  const std::vector<Buffer> blobs = EncodeValues({{name, variable}}, values);
  v1::Array array;
  array.mutable_shape()->Swap(&values[0]);
  *array.mutable_elements() = AddBlob({blobs[0].data(), blobs[0].size()});
  if (blobs.size() > 1) *array.mutable_rows() = AddBlob({blobs[1].data(), blobs[1].size()});
  return array;
}

absl::StatusOr<v1::Array> FileWriter::Copy(const FileReader& from, v1::Array array) {
  std::vector<std::byte> block(
      std::min<uint64_t>(kBlockBytes, std::max(array.elements().size(), array.rows().size())));
  for (v1::Blob* blob : {array.mutable_elements(), array.mutable_rows()}) {
    const uint64_t offset = out_.size();
    RETURN_IF_ERROR(from.ReadBlocks(
        *blob, [&](uint64_t) { return block.data(); },
        [this](std::span<const std::byte> bytes) { Write(bytes); }));
    blob->set_offset(offset);
  }
  return array;
}

absl::StatusOr<WrittenFile> FileWriter::Finish(const v1::Manifest& manifest) {
  if (manifest.ByteSizeLong() > INT32_MAX) {
    return ResourceExhausted("the variables' names, dims and LoD take more than 2 GiB");
  }
  const std::string bytes = manifest.SerializeAsString();
  const v1::Blob blob = AddBlob(std::as_bytes(std::span(bytes)));
  const FileTrailer trailer = {blob.offset(), blob.size(), blob.checksum()};
  Write(std::as_bytes(std::span(&trailer, 1)));
  RETURN_IF_ERROR(status_);
  RETURN_IF_ERROR(out_.Flush());
  return WrittenFile{out_.size(), blob.checksum()};
}

v1::Blob FileWriter::AddBlob(std::span<const std::byte> bytes) {
  v1::Blob blob;
  blob.set_offset(out_.size());
  blob.set_size(bytes.size());
  for (size_t done = 0; done < bytes.size() && ok(); done += kBlockBytes) {
    const auto block = bytes.subspan(done, std::min(kBlockBytes, bytes.size() - done));
    blob.set_checksum(HashBlock(block, blob.checksum()));
    Write(block);
  }
  return blob;
}

void FileWriter::Write(std::span<const std::byte> bytes) {
  if (ok()) status_ = out_.Append(bytes);
}

absl::StatusOr<FileReader> FileReader::Open(const std::string& path, Checksums checksums) {
  ASSIGN_OR_RETURN(FileReader reader, OpenFront(path, checksums));
  RETURN_IF_ERROR(reader.ReadManifest());
  return reader;
}

absl::StatusOr<v1::Preamble> FileReader::ReadPreambleOf(const std::string& path) {
  ASSIGN_OR_RETURN(FileReader reader, OpenFront(path, Checksums::kVerify));
  return std::move(reader.preamble_);
}

absl::StatusOr<FileReader> FileReader::OpenFront(const std::string& path, Checksums checksums) {
  ASSIGN_OR_RETURN(File file, File::Open(path, O_RDONLY));
  ASSIGN_OR_RETURN(const uint64_t size, file.Size());
  FileReader reader(std::move(file), size, checksums);
  RETURN_IF_ERROR(reader.ReadHeader());
  if (reader.version_ >= kFirstVersionWithPreamble) RETURN_IF_ERROR(reader.ReadPreamble());
  return reader;
}

absl::Status FileReader::VerifyBlobsIn(const google::protobuf::Message& message) const {
  if (const auto* blob = dynamic_cast<const v1::Blob*>(&message)) {
    std::vector<std::byte> block(std::min<uint64_t>(kBlockBytes, blob->size()));
    return ReadBlocks(
        *blob, [&](uint64_t) { return block.data(); }, [](std::span<const std::byte>) {});
  }
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const google::protobuf::FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated())
      RETURN_IF_ERROR(VerifyBlobsIn(reflection.GetMessage(message, field)));
    for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i) {
      RETURN_IF_ERROR(VerifyBlobsIn(reflection.GetRepeatedMessage(message, field, i)));
    }
  }
  return absl::OkStatus();
}

absl::Status FileReader::ReadHeader() {
  FileHeader header;
  RETURN_IF_ERROR(file_.ReadAt(0, std::as_writable_bytes(std::span(&header, 1))));
  const bool intact = checksums_ == Checksums::kIgnore || header.checksum == ChecksumOf(header);
  if (header.magic != kMagic || !intact || header.version == 0) {
    return DataLoss("it does not begin as a checkpoint does");
  }
  version_ = header.version;
  if (header.version <= kFormatVersion) return absl::OkStatus();
  return FailedPrecondition("checkpoint ", file_.path(), " has format version ", header.version,
                            ", and this Sluice reads up to ", kFormatVersion, "; upgrade it");
}

absl::Status FileReader::ReadPreamble() {
  PreambleHeader header = {};
  RETURN_IF_ERROR(file_.ReadAt(sizeof(FileHeader), std::as_writable_bytes(std::span(&header, 1))));
  if (header.size > kBlockBytes) return DataLoss("its preamble is malformed");
  return ReadMessage(sizeof(FileHeader) + sizeof(header), header.size, header.checksum,
                     "its preamble", preamble_);
}

absl::Status FileReader::ReadManifest() {
  FileTrailer trailer = {};
  if (size_ < sizeof(FileHeader) + sizeof(trailer)) return DataLoss("it is cut short");
  const uint64_t end = size_ - sizeof(trailer);
  RETURN_IF_ERROR(file_.ReadAt(end, std::as_writable_bytes(std::span(&trailer, 1))));
  if (trailer.size > std::min<uint64_t>(end, INT32_MAX) || trailer.offset != end - trailer.size) {
    return DataLoss("it does not end as a checkpoint does, so it may be cut short");
  }
  manifest_checksum_ = trailer.checksum;
  return ReadMessage(trailer.offset, trailer.size, trailer.checksum, "its manifest", manifest_);
}

absl::Status FileReader::ReadMessage(uint64_t offset, uint64_t size, uint64_t checksum,
                                     const char* what,
                                     google::protobuf::MessageLite& message) const {
  v1::Blob blob;
  blob.set_offset(offset);
  blob.set_size(size);
  blob.set_checksum(checksum);
  const absl::StatusOr<Buffer> bytes = ReadBlob(blob, MemoryBudget());
  RETURN_IF_ERROR(Annotate(bytes.status(), what));
  const bool parsed = message.ParseFromArray(bytes->data(), static_cast<int>(bytes->size()));
  return parsed ? absl::OkStatus() : DataLoss(what, " is malformed");
}

absl::Status FileReader::ReadBlocks(const v1::Blob& blob,
                                    absl::FunctionRef<std::byte*(uint64_t)> memory,
                                    absl::FunctionRef<void(std::span<const std::byte>)> use) const {
  uint64_t checksum = 0;
  for (uint64_t done = 0; done < blob.size(); done += kBlockBytes) {
    const std::span block(memory(done), std::min<uint64_t>(kBlockBytes, blob.size() - done));
    RETURN_IF_ERROR(file_.ReadAt(blob.offset() + done, block));
    checksum = HashBlock(block, checksum);
    use(block);
  }
  const bool intact = checksums_ == Checksums::kIgnore || checksum == blob.checksum();
  return intact ? absl::OkStatus() : DataLoss("its checksum is wrong");
}

absl::StatusOr<Buffer> FileReader::ReadBlob(const v1::Blob& blob,
                                            const MemoryBudget& budget) const {
  if (blob.size() > size_ || blob.offset() > size_ - blob.size()) {
    return DataLoss("its bytes lie beyond the end of the file");
  }
  ASSIGN_OR_RETURN(Buffer buffer, budget.Allocate(blob.size()));
  RETURN_IF_ERROR(ReadBlocks(
      blob, [&](uint64_t offset) { return buffer.data() + offset; },
      [](std::span<const std::byte>) {}));
  return buffer;
}

absl::StatusOr<Variable> FileReader::Read(const v1::Array& array,
                                          const MemoryBudget& budget) const {
  const std::string& name = array.shape().name();
  const absl::StatusOr<uint64_t> bytes = ElementBytes(array.shape());
  if (!bytes.ok() || *bytes != array.elements().size()) {
    return DataLoss(Quote(name), ": its shape and its size disagree");
  }
  absl::StatusOr<Buffer> elements = ReadBlob(array.elements(), budget);
  absl::StatusOr<Buffer> rows = elements.ok() ? ReadBlob(array.rows(), budget) : elements;
  if (!rows.ok()) return Annotate(rows.status(), Quote(name));
  absl::StatusOr<Variable> variable =
      DecodeValue(array.shape(), *std::move(elements), *std::move(rows));
  if (!variable.ok()) return DataLoss(Quote(name), ": ", variable.status().message());
  return variable;
}

absl::StatusOr<LoDTensor> FileReader::ReadTensor(const v1::Array& array,
                                                 const MemoryBudget& budget) const {
  ASSIGN_OR_RETURN(Variable variable, Read(array, budget));
  if (auto* tensor = std::get_if<LoDTensor>(&variable)) return std::move(*tensor);
  return DataLoss(Quote(array.shape().name()), " is not a dense tensor");
}

absl::StatusOr<Delta> ParseDelta(DType dtype, uint64_t tensor_bytes, const Variable& saved) {
  const auto* encoded = std::get_if<LoDTensor>(&saved);
  if (encoded != nullptr) {
    if (auto delta = Delta(dtype, tensor_bytes).Parse(encoded->buffer()); delta.ok()) return delta;
  }
  return DataLoss("a delta does not fit its base");
}

}  // namespace sluice::checkpoint
