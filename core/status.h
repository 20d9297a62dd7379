#pragma once

#include <sstream>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define RETURN_IF_ERROR(expression)                \
  do {                                             \
    ::absl::Status sluice_status = (expression);   \
    if (!sluice_status.ok()) return sluice_status; \
  } while (false)

#define SLUICE_PASTE_TOKENS(a, b) a##b
#define SLUICE_PASTE(a, b) SLUICE_PASTE_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define SLUICE_ASSIGN_OR_RETURN(result, target, ...) \
  auto result = (__VA_ARGS__);                       \
  if (!result.ok()) return result.status();          \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define ASSIGN_OR_RETURN(target, ...) \
  SLUICE_ASSIGN_OR_RETURN(SLUICE_PASTE(sluice_result_, __LINE__), target, __VA_ARGS__)

namespace sluice {

// Joins whatever a stream prints. For messages, not for hot paths. Unlike absl::StrCat it takes
// std::string_view with every build of Abseil.
template <typename... Args>
std::string Cat(const Args&... args) {
  std::ostringstream out;
  (out << ... << args);
  return std::move(out).str();
}

template <absl::StatusCode kCode>
struct ErrorMaker {
  template <typename... Args>
  [[gnu::cold, gnu::noinline]] absl::Status operator()(const Args&... args) const {
    return absl::Status(kCode, Cat(args...));
  }
};

// Used as functions: InvalidArgument("row ", row, " is outside height ", height).
inline constexpr ErrorMaker<absl::StatusCode::kAborted> Aborted;
inline constexpr ErrorMaker<absl::StatusCode::kAlreadyExists> AlreadyExists;
inline constexpr ErrorMaker<absl::StatusCode::kCancelled> Cancelled;
inline constexpr ErrorMaker<absl::StatusCode::kDataLoss> DataLoss;
inline constexpr ErrorMaker<absl::StatusCode::kDeadlineExceeded> DeadlineExceeded;
inline constexpr ErrorMaker<absl::StatusCode::kFailedPrecondition> FailedPrecondition;
inline constexpr ErrorMaker<absl::StatusCode::kInternal> Internal;
inline constexpr ErrorMaker<absl::StatusCode::kInvalidArgument> InvalidArgument;
inline constexpr ErrorMaker<absl::StatusCode::kNotFound> NotFound;
inline constexpr ErrorMaker<absl::StatusCode::kOutOfRange> OutOfRange;
inline constexpr ErrorMaker<absl::StatusCode::kPermissionDenied> PermissionDenied;
inline constexpr ErrorMaker<absl::StatusCode::kResourceExhausted> ResourceExhausted;
inline constexpr ErrorMaker<absl::StatusCode::kUnauthenticated> Unauthenticated;
inline constexpr ErrorMaker<absl::StatusCode::kUnavailable> Unavailable;
inline constexpr ErrorMaker<absl::StatusCode::kUnimplemented> Unimplemented;

// Puts "<context>: " before the message of an error. OK stays OK.
template <typename... Args>
absl::Status Annotate(const absl::Status& status, const Args&... context) {
  if (status.ok()) return status;
  return {status.code(), Cat(context..., ": ", status.message())};
}

}  // namespace sluice
