#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <string>
#include <vector>

#include "core/status.h"
#include "sluice/variable.h"

namespace sluice::test {

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

::testing::AssertionResult IsOk(const absl::Status& status);
// Whether `status` has `code`, and every one of `words` in its message.
::testing::AssertionResult IsError(const absl::Status& status, absl::StatusCode code,
                                   const std::vector<std::string>& words);

#define EXPECT_OK(...) EXPECT_TRUE(::sluice::test::IsOk(::sluice::test::StatusOf(__VA_ARGS__)))
#define ASSERT_OK(...) ASSERT_TRUE(::sluice::test::IsOk(::sluice::test::StatusOf(__VA_ARGS__)))
// EXPECT_ERROR(client.Delete("w"), kNotFound, "\"w\"");
#define EXPECT_ERROR(result, code, ...)                                                           \
  EXPECT_TRUE(::sluice::test::IsError(::sluice::test::StatusOf(result), ::absl::StatusCode::code, \
                                      {__VA_ARGS__}))

// The value, or an exception that fails the test with the status.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

// Whether a GPU is there. Without one, SLUICE_REQUIRE_GPU=1 fails the test.
bool HasGpu();
#define SKIP_WITHOUT_GPU() \
  if (!::sluice::test::HasGpu()) GTEST_SKIP() << "no GPU"

// Keeps `stream` on GPU 0 busy for about that long, as a slow kernel would.
void StallStream(Stream stream, int milliseconds);

// A file under $SLUICE_TEST_DATA, by default ../shared/data. Skip the test if it does not exist.
std::filesystem::path DataFile(const std::string& relative);

// One of the project's programs, beside the running test.
std::filesystem::path Binary(const std::string& name);

// A fresh folder, removed with its contents on destruction.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::filesystem::path& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

LoDTensor Floats(std::vector<float> values, Dims dims);
LoDTensor Filled(Dims dims, float value);
// float32 whose element i is start + i.
LoDTensor Ramp(Dims dims, float start = 0);
// Bytes that differ by position and by seed.
LoDTensor Pattern(DType dtype, Dims dims, uint64_t seed = 0);
// The elements of a float32 tensor in any place.
std::vector<float> ToFloats(const LoDTensor& tensor);

// Compares kind, dtype, dims, LoD, rows, height and bytes, in any place.
::testing::AssertionResult Same(const Variable& actual, const Variable& expected);

}  // namespace sluice::test
