#include "fuzz/harness.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <numeric>

namespace sluice::fuzz {
namespace {

LoDTensor Counting(DType dtype, const Dims& dims) {
  LoDTensor tensor = Must(LoDTensor::Allocate(dtype, dims));
  const std::span<uint8_t> bytes = tensor.span<uint8_t>();
  std::iota(bytes.begin(), bytes.end(), 1);
  return tensor;
}

bool SameBytes(const Buffer& a, const Buffer& b) {
  return std::equal(a.data(), a.data() + a.size(), b.data(), b.data() + b.size());
}

bool SameTensor(const LoDTensor& a, const LoDTensor& b) {
  return a.dtype() == b.dtype() && a.dims() == b.dims() && a.lod() == b.lod() &&
         SameBytes(a.buffer(), b.buffer());
}

void WriteSeeds(const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  int index = 0;
  for (const std::string& seed : Seeds()) {
    std::ofstream(folder / Cat("seed-", index++), std::ios::binary) << seed;
  }
}

struct Scratch {
  Scratch() { Require(mkdtemp(path.data()) != nullptr, "a temporary folder can be made"); }
  ~Scratch() { std::filesystem::remove_all(path); }

  std::string path = std::filesystem::temp_directory_path() / "sluice-fuzz-XXXXXX";
};

}  // namespace

void Require(bool holds, std::string_view what) {
  if (holds) return;
  std::cout << "does not hold: " << what << std::endl;
  std::abort();
}

void RequireOk(const absl::Status& status) {
  if (!status.ok()) Require(false, Cat("no error, but there is ", status));
}

uint8_t TakeByte(std::string_view& input) {
  if (input.empty()) return 0;
  const auto first = static_cast<uint8_t>(input.front());
  input.remove_prefix(1);
  return first;
}

std::string_view TakeUntil(std::string_view& input, std::string_view separator) {
  const std::string_view taken = input.substr(0, input.find(separator));
  input.remove_prefix(std::min(input.size(), taken.size() + separator.size()));
  return taken;
}

Buffer ExactCopy(std::string_view bytes) {
  auto owner = std::make_shared<std::vector<char>>(bytes.begin(), bytes.end());
  return {owner->data(), owner->size(), Place::Host(), owner};
}

std::vector<NamedVariable> SampleVariables() {
  LoDTensor sequences = Counting(DType::kInt64, {3, 1});
  RequireOk(sequences.SetLoD({{0, 2}, {0, 1, 3}}));
  return {{"w", Counting(DType::kFloat32, {2, 3})},
          {"scalar", Counting(DType::kFloat64, {})},
          {"empty", Counting(DType::kInt16, {0, 4})},
          {"half", Counting(DType::kBFloat16, {2, 1, 2})},
          {"ids", sequences},
          {"rows", Must(SelectedRows::Create({4, 1}, 5, Counting(DType::kFloat32, {2, 3})))}};
}

bool Identical(const Variable& a, const Variable& b) {
  if (a.index() != b.index()) return false;
  if (const auto* id = std::get_if<NcclId>(&a)) return *id == std::get<NcclId>(b);
  if (const auto* dense = std::get_if<LoDTensor>(&a)) {
    return SameTensor(*dense, std::get<LoDTensor>(b));
  }
  const auto& left = std::get<SelectedRows>(a);
  const auto& right = std::get<SelectedRows>(b);
  return left.height() == right.height() && SameBytes(left.rows_buffer(), right.rows_buffer()) &&
         SameTensor(left.value(), right.value());
}

const std::string& ScratchFolder() {
  static const Scratch scratch;
  return scratch.path;
}

}  // namespace sluice::fuzz

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  char** const end = *arguments + *count;
  char** const corpus = std::find_if(*arguments + 1, end, [](char* text) { return *text != '-'; });
  // A file is an input to run again.
  if (corpus != end && !std::filesystem::is_regular_file(*corpus)) {
    sluice::fuzz::WriteSeeds(*corpus);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  sluice::fuzz::TestOne({reinterpret_cast<const char*>(data), size});
  return 0;
}
