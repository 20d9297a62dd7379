#include "trainer/data/text_file.h"

#include <fcntl.h>
#include <iconv.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice::data {
namespace {

struct Signature {
  std::string_view bytes;
  const char* meaning;
};

constexpr std::array<Signature, 5> kByteOrderMarks = {{{"\xEF\xBB\xBF", "UTF-8"},
                                                       {{"\xFF\xFE\0\0", 4}, "UTF-32LE"},
                                                       {{"\0\0\xFE\xFF", 4}, "UTF-32BE"},
                                                       {"\xFF\xFE", "UTF-16LE"},
                                                       {"\xFE\xFF", "UTF-16BE"}}};

constexpr std::array<Signature, 6> kBinaryFormats = {
    {{"BZh91AY", "compressed with bzip2; unpack it first"},
     {"\xFD\x37zXZ", "compressed with xz; unpack it first"},
     {"\x28\xB5\x2F\xFD", "compressed with zstd; unpack it first"},
     {"PK\x03\x04", "a zip archive or a spreadsheet; unpack it, or save it as CSV"},
     {"\xD0\xCF\x11\xE0", "a spreadsheet; save it as CSV"},
     {"PAR1\x15", "a Parquet file; save it as CSV"}}};

std::string TemporaryFolder() {
  const char* folder = std::getenv("TMPDIR");
  return folder != nullptr && *folder != '\0' ? folder : "/tmp";
}

}  // namespace

absl::StatusOr<TextFile> TextFile::Open(const std::string& path, const std::string& encoding) {
  TextFile text;
  text.name_ = path;
  struct stat about {};
  if (stat(path.c_str(), &about) != 0) return NotFound(path, ": ", std::strerror(errno));
  if (S_ISDIR(about.st_mode)) return InvalidArgument(path, " is a folder; name a file in it");
  if (!S_ISREG(about.st_mode)) {
    return InvalidArgument(path,
                           " is a pipe or a device, but is read several times; save it first");
  }
  text.file_.reset(std::fopen(path.c_str(), "rbe"));
  if (!text.file_) return PermissionDenied(path, ": ", std::strerror(errno));
  text.end_ = about.st_size;
  RETURN_IF_ERROR(text.Unpack());
  RETURN_IF_ERROR(text.Decode(encoding));
  return text;
}

absl::StatusOr<TextFile> TextFile::FromBytes(std::string name, std::string bytes,
                                             const std::string& encoding) {
  TextFile text;
  text.name_ = std::move(name);
  text.end_ = bytes.size();
  text.bytes_ = std::move(bytes);
  RETURN_IF_ERROR(text.Decode(encoding));
  return text;
}

absl::Status TextFile::Read(uint64_t offset, size_t size, std::string& out) const {
  if (!file_) {
    out.append(bytes_, offset, size);
    return absl::OkStatus();
  }
  out.resize(out.size() + size);
  while (size > 0) {
    const ssize_t got = pread(fileno(file_.get()), out.data() + out.size() - size, size,
                              static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) {
      return DataLoss(name_, ": ", got < 0 ? std::strerror(errno) : "changed while in use");
    }
    offset += got;
    size -= got;
  }
  return absl::OkStatus();
}

TextFile::File TextFile::OpenTemporary() {
  std::string path = TemporaryFolder() + "/sluice-text-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  unlink(path.c_str());
  File file(fdopen(descriptor, "w+b"));
  if (!file) close(descriptor);
  return file;
}

absl::Status TextFile::CannotWriteCopy() const {
  const char* cause = std::strerror(errno);
  return ResourceExhausted(name_, ": cannot write a copy as plain UTF-8 in ", TemporaryFolder(),
                           ": ", cause, "; set TMPDIR to a folder with room");
}

absl::Status TextFile::SwitchTo(File copy) {
  if (std::fflush(copy.get()) != 0) return CannotWriteCopy();
  begin_ = 0;
  end_ = ftello(copy.get());
  file_ = std::move(copy);
  bytes_ = {};
  return absl::OkStatus();
}

absl::Status TextFile::Unpack() {
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> packed(gzopen(name_.c_str(), "rbe"), gzclose);
  if (!packed) return PermissionDenied(name_, ": ", std::strerror(errno));
  // What zlib would pass through unchanged needs no copy.
  if (gzdirect(packed.get()) != 0) return absl::OkStatus();
  File copy = OpenTemporary();
  if (!copy) return CannotWriteCopy();
  std::string piece(1 << 18, '\0');
  while (const size_t got = gzfread(piece.data(), 1, piece.size(), packed.get())) {
    if (std::fwrite(piece.data(), 1, got, copy.get()) != got) return CannotWriteCopy();
  }
  int code = Z_OK;
  const char* cause = gzerror(packed.get(), &code);  // It begins with the path.
  if (code != Z_OK) return DataLoss(cause, "; the gzip file is cut short or damaged");
  return SwitchTo(std::move(copy));
}

absl::Status TextFile::Decode(std::string encoding) {
  std::string head;
  RETURN_IF_ERROR(Read(0, std::min<uint64_t>(end_, 1024), head));
  for (const Signature& format : kBinaryFormats) {
    if (head.starts_with(format.bytes)) return InvalidArgument(name_, " is ", format.meaning);
  }
  for (const Signature& mark : kByteOrderMarks) {
    if (!head.starts_with(mark.bytes)) continue;
    encoding = mark.meaning;
    begin_ = mark.bytes.size();
    break;
  }
  if (!absl::EqualsIgnoreCase(encoding, "UTF-8")) return Convert(encoding);
  if (std::count(head.begin(), head.end(), '\0') * 4 > head.size()) {
    return InvalidArgument(name_, " is not UTF-8 text; if it is UTF-16, pass --encoding UTF-16LE");
  }
  return absl::OkStatus();
}

absl::Status TextFile::Convert(const std::string& encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    return InvalidArgument("--encoding ", Quote(encoding), " is unknown; `iconv -l` lists them");
  }
  const absl::Cleanup close_converter = [converter] { iconv_close(converter); };
  File copy = OpenTemporary();
  if (!copy) return CannotWriteCopy();
  std::string input;
  std::string output(1 << 18, '\0');
  for (uint64_t offset = begin_; offset < end_;) {
    input.clear();
    RETURN_IF_ERROR(Read(offset, std::min<uint64_t>(end_ - offset, 1 << 16), input));
    char* from = input.data();
    char* to = output.data();
    size_t left = input.size();
    size_t room = output.size();
    // A character cut by the end of the piece is left for the next one.
    iconv(converter, &from, &left, &to, &room);
    if (left == input.size()) {
      return InvalidArgument(name_, ": byte ", offset, " is not ", encoding, " text");
    }
    offset += input.size() - left;
    const size_t made = output.size() - room;
    if (std::fwrite(output.data(), 1, made, copy.get()) != made) return CannotWriteCopy();
  }
  return SwitchTo(std::move(copy));
}

}  // namespace sluice::data
