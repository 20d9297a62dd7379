#include "tests/support/testing.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <thread>

#if SLUICE_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include "core/hash.h"
#include "core/tensor/copy.h"
#include "core/text.h"

namespace sluice::test {
namespace {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

AssertionResult SameTensor(const LoDTensor& actual, const LoDTensor& expected) {
  if (actual.dtype() != expected.dtype() || actual.dims() != expected.dims()) {
    return AssertionFailure() << FormatShape(actual.dtype(), actual.dims()) << " is not "
                              << FormatShape(expected.dtype(), expected.dims());
  }
  if (actual.lod() != expected.lod()) return AssertionFailure() << "the LoD differs";
  const Buffer a = Must(ToHost(actual)).buffer();
  const Buffer b = Must(ToHost(expected)).buffer();
  if (a.size() == 0 || std::memcmp(a.data(), b.data(), a.size()) == 0) return AssertionSuccess();
  const size_t byte = std::mismatch(a.data(), a.data() + a.size(), b.data()).first - a.data();
  return AssertionFailure() << "element " << byte / SizeOf(actual.dtype()) << " differs";
}

}  // namespace

AssertionResult IsOk(const absl::Status& status) {
  return status.ok() ? AssertionSuccess() : AssertionFailure() << status;
}

AssertionResult IsError(const absl::Status& status, absl::StatusCode code,
                        const std::vector<std::string>& words) {
  if (status.code() != code) return AssertionFailure() << status << " is not " << code;
  for (const std::string& word : words) {
    if (status.message().find(word) == std::string::npos) {
      return AssertionFailure() << status << " does not say " << word;
    }
  }
  return AssertionSuccess();
}

bool HasGpu() {
  if (GpuCount() > 0) return true;
  if (std::getenv("SLUICE_REQUIRE_GPU") != nullptr) ADD_FAILURE() << "no GPU was found";
  return false;
}

void StallStream([[maybe_unused]] Stream stream, [[maybe_unused]] int milliseconds) {
#if SLUICE_WITH_CUDA
  auto stall = [](void* time) {
    std::this_thread::sleep_for(std::chrono::milliseconds(reinterpret_cast<intptr_t>(time)));
  };
  ASSERT_EQ(cudaLaunchHostFunc(stream, stall, reinterpret_cast<void*>(intptr_t{milliseconds})),
            cudaSuccess);
#endif
}

std::filesystem::path DataFile(const std::string& relative) {
  const char* root = std::getenv("SLUICE_TEST_DATA");
  return (root != nullptr ? root : std::filesystem::path(SLUICE_SOURCE_DIR) / "../shared/data") /
         relative;
}

std::filesystem::path Binary(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / name;
}

TempDir::TempDir() : path_(std::filesystem::temp_directory_path() / Cat("sluice-", RandomId())) {
  std::filesystem::create_directory(path_);
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

LoDTensor Floats(std::vector<float> values, Dims dims) {
  return Must(LoDTensor::FromVector(std::move(values)).Reshape(std::move(dims)));
}

LoDTensor Filled(Dims dims, float value) {
  LoDTensor tensor = Must(LoDTensor::Allocate(DType::kFloat32, std::move(dims)));
  for (float& element : tensor.span<float>()) element = value;
  return tensor;
}

LoDTensor Ramp(Dims dims, float start) {
  LoDTensor tensor = Must(LoDTensor::Allocate(DType::kFloat32, std::move(dims)));
  const std::span<float> elements = tensor.span<float>();
  for (size_t i = 0; i < elements.size(); ++i) elements[i] = start + static_cast<float>(i);
  return tensor;
}

LoDTensor Pattern(DType dtype, Dims dims, uint64_t seed) {
  LoDTensor tensor = Must(LoDTensor::Allocate(dtype, std::move(dims)));
  const Buffer& buffer = tensor.buffer();
  const uint64_t mask = dtype == DType::kBool ? 0x0101010101010101 : ~uint64_t{0};
  const uint64_t start = Mix(seed + 1);
  const std::span<uint64_t> words = tensor.span<uint64_t>();
  for (size_t i = 0; i < words.size(); ++i) words[i] = Mix(start + i) & mask;
  for (size_t i = words.size_bytes(); i < buffer.size(); ++i) {
    buffer.data()[i] = static_cast<std::byte>(Mix(start + i) & mask);
  }
  return tensor;
}

std::vector<float> ToFloats(const LoDTensor& tensor) {
  const LoDTensor host = Must(ToHost(tensor));
  return {host.span<float>().begin(), host.span<float>().end()};
}

AssertionResult Same(const Variable& actual, const Variable& expected) {
  if (KindOf(actual) != KindOf(expected)) {
    return AssertionFailure() << NameOf(KindOf(actual)) << " is not " << NameOf(KindOf(expected));
  }
  if (const auto* tensor = std::get_if<LoDTensor>(&actual)) {
    return SameTensor(*tensor, std::get<LoDTensor>(expected));
  }
  if (const auto* a = std::get_if<SelectedRows>(&actual)) {
    const auto& b = std::get<SelectedRows>(expected);
    if (a->height() != b.height()) return AssertionFailure() << "the height is " << a->height();
    if (!std::equal(a->rows().begin(), a->rows().end(), b.rows().begin(), b.rows().end())) {
      return AssertionFailure() << "the row lists differ";
    }
    return SameTensor(a->value(), b.value());
  }
  if (std::get<NcclId>(actual) == std::get<NcclId>(expected)) return AssertionSuccess();
  return AssertionFailure() << "the ids differ";
}

}  // namespace sluice::test
