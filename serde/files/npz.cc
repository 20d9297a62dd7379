#include <zip.h>

#include <memory>

#include "core/text.h"
#include "serde/files/formats.h"

namespace sluice::files {
namespace {

// Deflate packs no better than this, so a larger size is false and must not be allocated.
constexpr uint64_t kBestDeflateRatio = 1032;

using ZipArchive = std::unique_ptr<zip_t, decltype(&zip_discard)>;

absl::StatusOr<ZipArchive> OpenZip(Bytes bytes) {
  zip_error_t error;
  zip_error_init(&error);
  zip_source_t* source = zip_source_buffer_create(bytes.data(), bytes.size(), 0, &error);
  zip_t* archive = source != nullptr ? zip_open_from_source(source, ZIP_RDONLY, &error) : nullptr;
  const std::string why = zip_error_strerror(&error);
  zip_error_fini(&error);
  if (archive != nullptr) return ZipArchive(archive, zip_discard);
  zip_source_free(source);
  return InvalidArgument("this .npz file is damaged or cut short: ", why);
}

absl::StatusOr<Buffer> Unzip(zip_t* archive, const zip_stat_t& entry, uint64_t archive_bytes) {
  if (entry.size / kBestDeflateRatio > std::min(entry.comp_size, archive_bytes))
    return InvalidArgument("it claims to have ", FormatBytes(entry.size));
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(
      zip_fopen_index(archive, entry.index, 0), zip_fclose);
  if (file == nullptr) return InvalidArgument("it cannot be unpacked: ", zip_strerror(archive));
  ASSIGN_OR_RETURN(Buffer bytes, Buffer::Allocate(entry.size));
  // The read that finds the end compares the checksum.
  char beyond = 0;
  if (zip_fread(file.get(), bytes.data(), bytes.size()) != static_cast<int64_t>(bytes.size()) ||
      zip_fread(file.get(), &beyond, 1) != 0) {
    return InvalidArgument("it is damaged: ", zip_file_strerror(file.get()));
  }
  return bytes;
}

absl::StatusOr<TensorRecord> ParseArrayIn(zip_t* archive, const zip_stat_t& entry,
                                          uint64_t archive_bytes) {
  ASSIGN_OR_RETURN(Buffer bytes, Unzip(archive, entry, archive_bytes));
  ASSIGN_OR_RETURN(Records arrays, ParseNpy({bytes.data(), bytes.size()}));
  if (arrays.size() != 1) return InvalidArgument("it holds ", arrays.size(), " arrays");
  arrays[0].source = std::move(bytes);
  return std::move(arrays[0]);
}

}  // namespace

absl::StatusOr<Records> ParseNpz(Bytes bytes) {
  constexpr std::string_view kSuffix = ".npy";
  ASSIGN_OR_RETURN(const ZipArchive archive, OpenZip(bytes));
  const int64_t entries = zip_get_num_entries(archive.get(), 0);
  Records records;
  for (int64_t index = 0; index < entries; ++index) {
    zip_stat_t entry;
    if (zip_stat_index(archive.get(), index, 0, &entry) != 0)
      return InvalidArgument("this .npz file is damaged: ", zip_strerror(archive.get()));
    std::string_view name = entry.name;
    // macOS adds that folder to the archives that it makes.
    if (!name.ends_with(kSuffix) || name.starts_with("__MACOSX/")) continue;
    name.remove_suffix(kSuffix.size());
    absl::StatusOr<TensorRecord> array = ParseArrayIn(archive.get(), entry, bytes.size());
    const absl::Status fault = Annotate(array.status(), "tensor ", Quote(name));
    records.push_back(std::move(array).value_or(TensorRecord{.fault = fault}));
    records.back().name = name;
  }
  if (records.empty() && entries > 0) {
    return InvalidArgument("this zip archive, which may be a .pt file, holds no .npy arrays; ",
                           "save its tensors as .npz or .safetensors");
  }
  return records;
}

}  // namespace sluice::files
