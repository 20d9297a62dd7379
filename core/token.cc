#include "core/token.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <system_error>

#include "absl/strings/ascii.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {

absl::StatusOr<std::string> ReadTokenFile(const std::string& path) {
  std::ifstream file(path);
  std::string token(4 * kKiB, '\0');
  file.read(token.data(), static_cast<std::streamsize>(token.size()));
  if (!file.is_open() || file.bad()) {
    return InvalidArgument("cannot read ", Quote(path), ": ",
                           std::generic_category().message(errno));
  }
  if (!file.eof()) return InvalidArgument(Quote(path), " is too long for a token");
  token.resize(file.gcount());
  if (token.starts_with("\xEF\xBB\xBF")) token.erase(0, 3);
  absl::StripAsciiWhitespace(&token);
  if (token.empty()) return InvalidArgument(Quote(path), " is empty");
  RETURN_IF_ERROR(Annotate(CheckToken(token), Quote(path)));
  return token;
}

absl::Status CheckToken(const std::string& token) {
  constexpr size_t kMaxTokenBytes = 1024;
  auto printable = [](char c) { return c > ' ' && c <= '~'; };
  if (token.size() <= kMaxTokenBytes && std::all_of(token.begin(), token.end(), printable)) {
    return absl::OkStatus();
  }
  return InvalidArgument("a token must be at most ", kMaxTokenBytes,
                         " printable ASCII characters, with no space");
}

absl::StatusOr<std::string> TokenFromEnvironment() {
  const char* token = std::getenv("SLUICE_TOKEN");
  if (token != nullptr && *token != '\0') return token;
  const char* path = std::getenv("SLUICE_TOKEN_FILE");
  if (path == nullptr || *path == '\0') return "";
  absl::StatusOr<std::string> read = ReadTokenFile(path);
  return read.ok() ? read : Annotate(read.status(), "SLUICE_TOKEN_FILE");
}

}  // namespace sluice
