#pragma once

#include <string>

#include "absl/status/statusor.h"

// A token is the secret with which a client proves its access to a server. No error shows one.
namespace sluice {

// A token travels in a gRPC header, so it must be printable ASCII.
absl::Status CheckToken(const std::string& token);

// Returns the file's text without surrounding space. An empty file is an error.
absl::StatusOr<std::string> ReadTokenFile(const std::string& path);

// Reads SLUICE_TOKEN, or else the file that SLUICE_TOKEN_FILE names. Returns "" if neither is set.
absl::StatusOr<std::string> TokenFromEnvironment();

}  // namespace sluice
