#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "core/text.h"
#include "serde/files/file_io.h"
#include "serde/files/formats.h"
#include "serde/files/tensor_file.h"

namespace sluice {
namespace {

absl::StatusOr<FileFormat> FormatOfBytes(std::string_view bytes) {
  using std::string_view_literals::operator""sv;
  if (bytes.empty()) return InvalidArgument("the file is empty");
  if (bytes.starts_with(files::kNpyMagic)) return FileFormat::kNpy;
  if (bytes.starts_with("\0\0\0\0"sv)) return FileFormat::kPaddle;
  if (bytes.size() > 8 && bytes.substr(4, 5) == "\0\0\0\0{"sv) return FileFormat::kSafetensors;
  if (bytes.starts_with("PK")) return FileFormat::kNpz;
  if (bytes.starts_with('\x80')) {
    return InvalidArgument("this is a Python pickle, such as .pdparams; ",
                           "save its arrays as .npz or .safetensors");
  }
  if (bytes.starts_with("\x1f\x8b")) return InvalidArgument("this is a gzip file; unpack it first");
  if (bytes.starts_with("version https://git-lfs")) {
    return InvalidArgument("this is a Git LFS pointer; fetch the file with `git lfs pull`");
  }
  return InvalidArgument("this is not a .npy, .npz, safetensors or Paddle file: it starts with ",
                         Quote(bytes.substr(0, 12)));
}

absl::StatusOr<files::Records> ParseAs(FileFormat format, files::Bytes bytes,
                                       std::string& metadata) {
  if (format == FileFormat::kSafetensors) return files::ParseSafetensors(bytes, metadata);
  if (format == FileFormat::kNpz) return files::ParseNpz(bytes);
  ASSIGN_OR_RETURN(files::Records records,
                   format == FileFormat::kNpy ? files::ParseNpy(bytes) : files::ParsePaddle(bytes));
  const size_t digits = std::to_string(records.size() - 1).size();
  for (size_t i = 0; i < records.size(); ++i) {
    records[i].name = std::to_string(i);
    records[i].name.insert(0, digits - records[i].name.size(), '0');
  }
  return records;
}

// Walks the destination in order, counting through the indices like an odometer.
template <typename Element>
void CopyFromColumnMajor(const TensorRecord& record, std::span<Element> to) {
  const Dims& dims = record.dims;
  Dims strides(dims.size(), 1);
  for (size_t axis = 1; axis < dims.size(); ++axis) {
    strides[axis] = strides[axis - 1] * dims[axis - 1];
  }
  Dims index(dims.size(), 0);
  int64_t from = 0;
  for (Element& element : to) {
    std::memcpy(&element, record.elements.data() + from * sizeof(Element), sizeof(Element));
    for (size_t axis = dims.size(); axis-- > 0;) {
      from += strides[axis];
      if (++index[axis] < dims[axis]) break;
      from -= strides[axis] * dims[axis];
      index[axis] = 0;
    }
  }
}

template <size_t kSize>
void CopyElements(const TensorRecord& record, const LoDTensor& tensor) {
  const auto to = tensor.span<std::array<std::byte, kSize>>();
  if (record.column_major) {
    CopyFromColumnMajor(record, to);
  } else {
    std::copy(record.elements.begin(), record.elements.end(), tensor.buffer().data());
  }
  if (!record.big_endian) return;
  const bool complex = record.dtype == DType::kComplex64 || record.dtype == DType::kComplex128;
  for (auto& element : to) {
    std::reverse(element.begin(), element.end());
    if (complex) std::rotate(element.begin(), element.begin() + kSize / 2, element.end());
  }
}

absl::StatusOr<Variable> VariableOfRecord(const TensorRecord& record, LoDTensor tensor) {
  RETURN_IF_ERROR(tensor.SetLoD(record.lod));
  if (record.kind == VariableKind::kLoDTensor) return tensor;
  ASSIGN_OR_RETURN(Buffer rows, Buffer::Allocate(record.rows.size()));
  std::copy(record.rows.begin(), record.rows.end(), rows.data());
  return SelectedRows::Wrap(std::move(rows), record.height, std::move(tensor));
}

}  // namespace

absl::StatusOr<TensorFile> TensorFile::Open(const std::string& path) {
  const std::string file = FindModelIn(path).value_or(path);
  return file.ends_with(".json") ? OpenShards(file) : OpenOne(file);
}

absl::StatusOr<TensorFile> TensorFile::OpenOne(const std::string& path) {
  bool mapped = false;
  absl::StatusOr<Buffer> bytes = files::MapFile(path, &mapped);
  if (!bytes.ok()) return Annotate(bytes.status(), path);
  absl::StatusOr<TensorFile> file = Parse(*bytes);
  if (!file.ok()) return Annotate(file.status(), path);
  for (TensorRecord& record : file->records_)
    record.mapped = mapped && file->format_ != FileFormat::kNpz;
  return file;
}

absl::StatusOr<TensorFile> TensorFile::Parse(const Buffer& bytes) {
  const files::Bytes span(bytes.data(), bytes.size());
  TensorFile file;
  ASSIGN_OR_RETURN(file.format_, FormatOfBytes(files::TextOf(span)));
  ASSIGN_OR_RETURN(file.records_, ParseAs(file.format_, span, file.metadata_));
  if (file.format_ == FileFormat::kNpz) return file;
  for (TensorRecord& record : file.records_) record.source = bytes;
  return file;
}

std::optional<LoDTensor> TensorFile::metadata() const {
  if (metadata_.empty()) return std::nullopt;
  return LoDTensor::FromVector<uint8_t>({metadata_.begin(), metadata_.end()});
}

absl::StatusOr<Variable> TensorFile::Read(const TensorRecord& record) const {
  RETURN_IF_ERROR(record.fault);
  ASSIGN_OR_RETURN(LoDTensor tensor, LoDTensor::Allocate(record.dtype, record.dims));
  switch (SizeOf(record.dtype)) {
    case 1:
      CopyElements<1>(record, tensor);
      break;
    case 2:
      CopyElements<2>(record, tensor);
      break;
    case 4:
      CopyElements<4>(record, tensor);
      break;
    case 8:
      CopyElements<8>(record, tensor);
      break;
    default:
      CopyElements<16>(record, tensor);
  }
  return VariableOfRecord(record, std::move(tensor));
}

absl::StatusOr<Variable> TensorFile::View(const TensorRecord& record) const {
  const bool aligned =
      reinterpret_cast<uintptr_t>(record.elements.data()) % SizeOf(record.dtype) == 0;
  if (!record.fault.ok() || !aligned || record.big_endian || record.column_major)
    return Read(record);
  Buffer elements =
      record.source.Slice(record.elements.data() - record.source.data(), record.elements.size());
  ASSIGN_OR_RETURN(LoDTensor tensor,
                   LoDTensor::Wrap(record.dtype, record.dims, std::move(elements)));
  return VariableOfRecord(record, std::move(tensor));
}

void TensorFile::Unload(const TensorRecord& record) const {
  if (!record.mapped) return;
  const size_t begin = record.elements.data() - record.source.data();
  const size_t into_page = begin % sysconf(_SC_PAGESIZE);
  madvise(record.source.data() + begin - into_page, into_page + record.elements.size(),
          MADV_DONTNEED);
}

absl::StatusOr<std::vector<NamedVariable>> ReadTensorFile(const std::string& path) {
  ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(path));
  std::vector<NamedVariable> variables;
  for (const TensorRecord& record : file.records()) {
    absl::StatusOr<Variable> value = file.Read(record);
    if (!value.ok()) return Annotate(value.status(), path);
    variables.push_back({record.name, *std::move(value)});
  }
  return variables;
}

}  // namespace sluice
