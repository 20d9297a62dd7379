#pragma once

#include <string>

#include "absl/status/statusor.h"

// No error shows a token.
namespace sluice {

// A token travels in a header, so it must be printable ASCII.
absl::Status CheckToken(const std::string& token);

// The file's text without surrounding space. An empty file is an error.
absl::StatusOr<std::string> ReadTokenFile(const std::string& path);

// From SLUICE_TOKEN, or the file that SLUICE_TOKEN_FILE names. Empty if neither is set.
absl::StatusOr<std::string> TokenFromEnvironment();

}  // namespace sluice
