// .npy, .npz, safetensors and Paddle's files. Whatever can be read and written again must read back
// the same.
#include <zip.h>

#include <algorithm>

#include "fuzz/harness.h"
#include "serde/files/file_io.h"
#include "serde/files/formats.h"
#include "serde/files/tensor_file.h"

namespace sluice::fuzz {
namespace {

constexpr std::array kFileEncoders = {files::EncodeNpy, files::EncodeSafetensors,
                                      files::EncodePaddle};

std::string Joined(const files::Pieces& pieces) {
  std::string bytes;
  for (const Buffer& piece : pieces) bytes += files::TextOf({piece.data(), piece.size()});
  return bytes;
}

// A file with a header of `length_bytes` for its length, and 24 bytes of elements.
std::string WithHeader(std::string_view magic, size_t length_bytes, std::string_view header) {
  std::string length;
  files::AppendRaw<uint64_t>(length, header.size());
  return Cat(magic, length.substr(0, length_bytes), header, std::string(24, '\1'));
}

// A .npz file of one array.
std::string Zipped(const std::string& npy) {
  const std::string path = ScratchFolder() + "/seed.npz";
  zip_t* archive = zip_open(path.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
  zip_file_add(archive, "a.npy", zip_source_buffer(archive, npy.data(), npy.size(), 0), 0);
  Require(zip_close(archive) == 0, "a seed is written");
  return Joined({Must(files::MapFile(path))});
}

void CheckRoundTrips(const NamedVariable& variable) {
  for (const auto encode : kFileEncoders) {
    const absl::StatusOr<files::Pieces> pieces = encode({variable});
    if (!pieces.ok() || variable.name == kMetadataVariable) continue;
    const TensorFile file = Must(TensorFile::Parse(ExactCopy(Joined(*pieces))));
    Require(file.records().size() == 1, "one variable makes one record");
    Require(Identical(Must(file.Read(file.records()[0])), variable.value), "it reads back");
  }
}

}  // namespace

std::vector<std::string> Seeds() {
  using std::string_view_literals::operator""sv;
  std::vector<std::string> seeds = {
      WithHeader("\x93NUMPY\2\0"sv, 4, "{'descr': '>i4', 'fortran_order': True, 'shape': (2, 3)}"),
      WithHeader(
          "", 8,
          R"({"__metadata__":{"k":"v"},"a":{"dtype":"U8","shape":[8],"data_offsets":[16,24]},)"
          R"("b":{"dtype":"F16","shape":[2,4],"data_offsets":[0,16]}})")};
  seeds.push_back(Zipped(seeds[0]));
  for (const auto encode : kFileEncoders) {
    for (const NamedVariable& variable : SampleVariables()) {
      const absl::StatusOr<files::Pieces> pieces = encode({variable});
      if (!pieces.ok()) continue;
      seeds.push_back(Joined(*pieces));
      seeds.push_back(Joined(*pieces) + Joined(*pieces));
    }
  }
  return seeds;
}

void TestOne(std::string_view input) {
  const absl::StatusOr<TensorFile> file = TensorFile::Parse(ExactCopy(input));
  if (!file.ok()) return;
  for (const TensorRecord& record : file->records()) {
    const absl::StatusOr<Variable> read = file->Read(record);
    const absl::StatusOr<Variable> view = file->View(record);
    Require(read.ok() == view.ok(), "Read and View accept the same records");
    if (!read.ok()) continue;
    Require(Identical(*read, *view), "Read and View agree");
    if (&record == &file->records().back()) CheckRoundTrips({record.name, *read});
  }
}

}  // namespace sluice::fuzz
