#include "trainer/data/text_file.h"

#include <iconv.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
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

constexpr std::array<Signature, 7> kBinaryFormats = {
    {{"\x1F\x8B", "compressed with gzip; unpack it first"},
     {"BZh91AY", "compressed with bzip2; unpack it first"},
     {"\xFD\x37zXZ", "compressed with xz; unpack it first"},
     {"\x28\xB5\x2F\xFD", "compressed with zstd; unpack it first"},
     {"PK\x03\x04", "a zip archive or a spreadsheet; unpack it, or save it as CSV"},
     {"\xD0\xCF\x11\xE0", "a spreadsheet; save it as CSV"},
     {"PAR1\x15", "a Parquet file; save it as CSV"}}};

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
  const auto no_copy = [this] {
    return ResourceExhausted(name_, ": cannot write a UTF-8 copy: ", std::strerror(errno));
  };
  std::unique_ptr<std::FILE, Closer> copy(std::tmpfile());
  if (!copy) return no_copy();
  std::string input;
  std::string output(1 << 18, '\0');
  uint64_t written = 0;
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
    if (std::fwrite(output.data(), 1, made, copy.get()) != made) return no_copy();
    written += made;
  }
  if (std::fflush(copy.get()) != 0) return no_copy();
  file_ = std::move(copy);
  bytes_ = {};
  begin_ = 0;
  end_ = written;
  return absl::OkStatus();
}

}  // namespace sluice::data
