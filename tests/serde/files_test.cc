#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <random>

#include "core/tensor/shape.h"
#include "serde/files/file_io.h"
#include "serde/files/formats.h"
#include "serde/files/safetensors_writer.h"
#include "serde/files/tensor_file.h"
#include "tests/serde/messages.h"
#include "tests/support/process.h"

namespace sluice::test {
namespace {

using std::string_literals::operator""s;
namespace fs = std::filesystem;

absl::StatusOr<TensorFile> ParseText(const std::string& bytes) {
  // A vector has no spare byte at its end, so AddressSanitizer sees any read past it.
  return TensorFile::Parse(
      LoDTensor::FromVector(std::vector<uint8_t>(bytes.begin(), bytes.end())).buffer());
}

std::string Npy(const std::string& header, const std::string& data) {
  std::string bytes = "\x93NUMPY\x01\x00"s;
  files::AppendRaw<uint16_t>(bytes, header.size());
  return bytes + header + data;
}

std::string Safetensors(const std::string& header, size_t data_bytes) {
  std::string bytes;
  files::AppendRaw<uint64_t>(bytes, header.size());
  return bytes + header + std::string(data_bytes, '\1');
}

class TensorFiles : public ::testing::Test {
 protected:
  std::string Written(const std::string& name, const std::vector<NamedVariable>& variables) {
    EXPECT_OK(WriteTensorFile(dir_ / name, variables));
    return ReadFile(dir_ / name);
  }

  void ExpectRoundTrip(const std::string& name, const Variable& value) {
    ASSERT_OK(WriteTensorFile(dir_ / name, {{"v", value}}));
    const TensorFile file = Must(TensorFile::Open(dir_ / name));
    ASSERT_EQ(file.records().size(), 1);
    EXPECT_TRUE(Same(Must(file.Read(file.records()[0])), value)) << name;
    EXPECT_TRUE(Same(Must(file.View(file.records()[0])), value)) << name;
  }

  std::vector<std::string> Samples() {
    return {Written("a.npy", {{"a", Ramp({2, 3})}}),
            Written("a.safetensors", {{"a", Ramp({2})}, {"b", Pattern(DType::kInt8, {3})}}),
            Written("dense", {{"a", WithLoD(Ramp({3, 1}), {{0, 1, 3}})}}),
            Written("sparse", {{"a", Sparse({4, 1}, 5, Ramp({2, 2}))}})};
  }

  TempDir dir_;
};

TEST_F(TensorFiles, EveryDTypeAndShapeRoundTrips) {
  for (const DType dtype : kEveryDType) {
    for (const Dims& dims : {Dims{}, Dims{0}, Dims{5}, Dims{2, 0, 3}, Dims{2, 3, 4}}) {
      if (dtype != DType::kBFloat16 && !NameOf(dtype).starts_with("float8"))
        ExpectRoundTrip("v.npy", Pattern(dtype, dims));
      if (dtype != DType::kComplex128) ExpectRoundTrip("v.safetensors", Pattern(dtype, dims));
      ExpectRoundTrip("fc_0.w_0", Pattern(dtype, dims));
    }
  }
}

TEST_F(TensorFiles, PaddlesKindsAreToldApart) {
  ExpectRoundTrip("v", WithLoD(Ramp({3, 2}), {{0, 2}, {0, 1, 3}}));
  for (const int64_t height : {int64_t{0}, int64_t{9}, int64_t{6} << 32}) {
    ExpectRoundTrip("v", Sparse({}, height, Ramp({0, 2})));
    ExpectRoundTrip("v", Sparse({8}, height, Ramp({1, 2})));
    ExpectRoundTrip("v", Sparse({8, 0, 8}, height, Ramp({3, 2})));
  }
}

TEST_F(TensorFiles, PaddlesLayoutByteForByte) {
  EXPECT_EQ(Written("v", {{"v", Filled({2, 3}, 0)}}),
            std::string(16, '\0') + "\x06\0\0\0\x08\x05\x10\x02\x10\x03"s + std::string(24, '\0'));
}

TEST_F(TensorFiles, NumberedRecordsSortInFileOrder) {
  std::vector<NamedVariable> variables;
  variables.reserve(12);
  for (int i = 0; i < 12; ++i) variables.push_back({"", Filled({1}, i)});
  Written("m.pdiparams", variables);
  const std::vector<NamedVariable> read = Must(ReadTensorFile(dir_ / "m.pdiparams"));
  ASSERT_EQ(read.size(), 12);
  EXPECT_EQ(read[2].name, "02");
  EXPECT_EQ(read[11].name, "11");
  EXPECT_TRUE(Same(read[11].value, Filled({1}, 11)));
}

TEST_F(TensorFiles, AFileSavedByPaddleReadsAndIsWrittenBackByteForByte) {
  const std::string path = DataFile("paddle/conv_bn.pdiparams");
  if (!fs::exists(path)) GTEST_SKIP() << path << " is missing";
  const std::vector<NamedVariable> variables = Must(ReadTensorFile(path));
  const std::vector<double> sums = {0, 64, 0, 64, 8.722663};
  ASSERT_EQ(variables.size(), sums.size());
  for (size_t i = 0; i < sums.size(); ++i) {
    const auto& tensor = std::get<LoDTensor>(variables[i].value);
    const std::vector<float> values = ToFloats(tensor);
    EXPECT_EQ(tensor.dims(), (i < 4 ? Dims{64} : Dims{64, 3, 7, 7}));
    EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0), sums[i], 1e-5);
  }
  EXPECT_TRUE(Written("copy.pdiparams", variables) == ReadFile(path));
}

TEST_F(TensorFiles, NpyMayBeColumnMajorBigEndianAndFromPython2) {
  const TensorFile file = Must(ParseText(Npy(
      "{\"shape\":(2L,3L),'fortran_order':True,'descr':'>i2'}\n", "\0\0\0\3\0\1\0\4\0\2\1\5"s)));
  const LoDTensor expected = LoDTensor::FromVector<int16_t>({0, 1, 2, 3, 4, 261});
  EXPECT_TRUE(Same(Must(file.View(file.records()[0])), Must(expected.Reshape({2, 3}))));
}

TEST_F(TensorFiles, DamageIsNamed) {
  const auto npy = [](const std::string& descr, const std::string& shape) {
    return Npy(Cat("{'descr': ", descr, ", 'fortran_order': False, 'shape': ", shape, "}"), "abcd");
  };
  const auto entry = [](const std::string& name, const std::string& dtype, int begin, int end) {
    return Cat('"', name, R"(":{"dtype":")", dtype, R"(","shape":[4],"data_offsets":[)", begin, ",",
               end, "]}");
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "empty"},
      {"PK\3\4", ".npz"},
      {"\x80\x04", "pickle"},
      {"1,2,3\n4,5,6\n", "starts with \"1,2,3"},
      {npy("'<U1'", "(1,)"), "\"<U1\" is not supported"},
      {npy("''", "(1,)"), "not supported"},
      {npy("[('a', '<f4')]", "(1,)"), "named fields"},
      {npy("'<f4'", "(2,)"), "8 bytes are needed for float32 [2] but 4"},
      {npy("'|u1'", "(3,)"), "1 bytes follow"},
      {npy("'<f4'", "(4611686018427387904, 4)"), "overflow"},
      {Npy("{'descr': '<f4'}", "abcd"), "lacks"},
      {Safetensors("{nonsense", 0), "JSON"},
      {Safetensors("{" + entry("w", "F4", 4, 0) + "}", 4), R"(tensor "w": data_offsets)"},
      {Safetensors("{" + entry("w", "I8", 0, 5) + "}", 5), "needs 4 bytes"},
      {Safetensors("{" + entry("w", "I8", -4, 0) + "}", 4), "not a size"},
      {Safetensors("{" + entry("a", "I8", 0, 4) + "," + entry("b", "I8", 2, 6) + "}", 6),
       "\"b\" overlaps"},
      {Written("v", {{"v", Ramp({2})}}) + "x", "record 1"}};
  for (const auto& [bytes, words] : cases) EXPECT_ERROR(ParseText(bytes), kInvalidArgument, words);
  EXPECT_ERROR(TensorFile::Open(dir_ / "absent.npy"), kNotFound, "absent.npy");
  EXPECT_ERROR(TensorFile::Open(dir_.path()), kFailedPrecondition, "directory");
}

TEST_F(TensorFiles, AFileCutShortAnywhereIsRefused) {
  for (const std::string& bytes : Samples()) {
    for (size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_ERROR(ParseText(bytes.substr(0, size)), kInvalidArgument) << size;
    }
  }
}

TEST_F(TensorFiles, ChangedBytesGiveAnErrorOrAValueNoLargerThanTheFile) {
  std::mt19937 random(1);
  for (const std::string& sample : Samples()) {
    for (int round = 0; round < 2000; ++round) {
      std::string bytes = sample;
      for (int n = 0; n <= round % 3; ++n) bytes[random() % bytes.size()] ^= 1 << random() % 8;
      const absl::StatusOr<TensorFile> file = ParseText(bytes);
      if (!file.ok()) continue;
      for (const TensorRecord& record : file->records()) {
        ASSERT_LE(record.elements.size(), bytes.size());
        ASSERT_EQ(file->Read(record).status(), file->View(record).status());
      }
    }
  }
}

TEST_F(TensorFiles, WhatAFormatCannotHoldIsRefusedAndNothingIsWritten) {
  const NamedVariable dense{"d", Ramp({2})};
  const NamedVariable sparse{"s", Sparse({1}, 2, Ramp({1, 2}))};
  const auto write = [&](const std::string& name, const std::vector<NamedVariable>& variables) {
    return WriteTensorFile(dir_ / name, variables);
  };
  EXPECT_ERROR(write("a.npy", {dense, dense}), kInvalidArgument, "a.npy", "one array");
  EXPECT_ERROR(write("a.npy", {{"h", Pattern(DType::kBFloat16, {1})}}), kInvalidArgument, "bfloat");
  EXPECT_ERROR(write("a.npy", {{"l", WithLoD(Ramp({2}), {{0, 2}})}}), kInvalidArgument, "LoD");
  EXPECT_ERROR(write("a.safetensors", {sparse}), kInvalidArgument, "\"s\" is SelectedRows");
  EXPECT_ERROR(write("a.safetensors", {dense, dense}), kInvalidArgument, "repeated");
  EXPECT_ERROR(write("a.pdiparams", {dense, sparse}), kInvalidArgument, "file of its own");
  EXPECT_ERROR(write("a", {{"id", NcclId()}}), kInvalidArgument, "NCCL");
  EXPECT_ERROR(write("a.NPZ", {dense}), kInvalidArgument, ".npz");
  EXPECT_ERROR(write("absent/a.npy", {dense}), kNotFound, "absent/a.npy");
  EXPECT_TRUE(fs::is_empty(dir_.path()));
}

TEST_F(TensorFiles, AFailedWriteKeepsTheOldFile) {
  const std::string old = Written("w.npy", {{"w", Ramp({4})}});
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit small{1000, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  const absl::Status status = WriteTensorFile(dir_ / "w.npy", {{"w", Ramp({4000})}});
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_ERROR(status, kResourceExhausted, "w.npy");
  EXPECT_EQ(ReadFile(dir_ / "w.npy"), old);
  EXPECT_EQ(std::distance(fs::directory_iterator(dir_.path()), {}), 1);
}

TEST_F(TensorFiles, ReplacingFollowsALinkAndKeepsTheMode) {
  Written("real.npy", {{"w", Ramp({1})}});
  fs::permissions(dir_ / "real.npy", fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("real.npy", dir_ / "link.npy");
  Written("link.npy", {{"w", Ramp({2})}});
  EXPECT_TRUE(Same(Must(ReadTensorFile(dir_ / "real.npy"))[0].value, Ramp({2})));
  EXPECT_EQ(fs::status(dir_ / "real.npy").permissions() & fs::perms::others_read, fs::perms::none);
}

// Maps a file that is a hole but for its header and last byte.
LoDTensor HugeView(const TempDir& dir, uint64_t size) {
  const std::string head =
      Npy(Cat("{'descr': '|u1', 'fortran_order': False, 'shape': (", size, ",)}"), "");
  WriteFile(dir / "big.npy", head);
  fs::resize_file(dir / "big.npy", head.size() + size - 1);
  std::ofstream(dir / "big.npy", std::ios::app) << 'z';
  const TensorFile file = Must(TensorFile::Open(dir / "big.npy"));
  return std::get<LoDTensor>(Must(file.View(file.records()[0])));
}

TEST_F(TensorFiles, AFileOver4GiBIsReadToItsLastByte) {
  const LoDTensor tensor = HugeView(dir_, 4 * kGiB + 5);
  ASSERT_EQ(tensor.numel(), 4 * kGiB + 5);
  EXPECT_EQ(tensor.span<char>().back(), 'z');
}

TEST_F(TensorFiles, ATensorOver4GiBIsWrittenInEveryFormat) {
  if (std::getenv("SLUICE_LARGE_TESTS") == nullptr) GTEST_SKIP() << "set SLUICE_LARGE_TESTS=1";
  const LoDTensor tensor = HugeView(dir_, 4 * kGiB + 5);
  for (const char* name : {"copy.npy", "copy.safetensors", "copy.pdiparams"}) {
    ASSERT_OK(WriteTensorFile(dir_ / name, {{"big", tensor}}));
    const TensorFile copy = Must(TensorFile::Open(dir_ / name));
    EXPECT_TRUE(Same(Must(copy.View(copy.records()[0])), tensor)) << name;
    fs::remove(dir_ / name);
  }
}

TEST_F(TensorFiles, StreamedTensorsGiveTheSameFileAsWholeOnes) {
  const LoDTensor large = Ramp({300'000});
  const LoDTensor ids = LoDTensor::FromVector<int64_t>({7, -1, 3});
  const auto in_small_pieces = [&](const ByteSink& sink) {
    for (int64_t i = 0; i < large.numel(); i += 100) {
      RETURN_IF_ERROR(sink(std::as_bytes(large.span<float>().subspan(i, 100))));
    }
    return absl::OkStatus();
  };
  ASSERT_OK(
      WriteSafetensors(dir_ / "streamed", {{"b", DType::kFloat32, large.dims(), in_small_pieces},
                                           StreamedTensor::Of("a", large),
                                           StreamedTensor::Of("ids", ids)}));
  EXPECT_TRUE(ReadFile(dir_ / "streamed") ==
              Written("whole.safetensors", {{"b", large}, {"a", large}, {"ids", ids}}));
}

TEST_F(TensorFiles, AStreamThatFailsOrEndsEarlyLeavesOnlyTheOldFile) {
  const std::string old = Written("w.safetensors", {{"w", Ramp({2})}});
  StreamedTensor tensor = StreamedTensor::Of("w", Ramp({2}));
  tensor.dims = {3};
  EXPECT_ERROR(WriteSafetensors(dir_ / "w.safetensors", {tensor}), kInternal, "gave 8 bytes");
  tensor.produce = [](const ByteSink&) { return DataLoss("the source is gone"); };
  EXPECT_ERROR(WriteSafetensors(dir_ / "w.safetensors", {tensor}), kDataLoss, "source is gone");
  EXPECT_EQ(ReadFile(dir_ / "w.safetensors"), old);
  EXPECT_EQ(std::distance(fs::directory_iterator(dir_.path()), {}), 1);
}

TEST_F(TensorFiles, AScratchFileIsBesideTheOutputAndHasNoName) {
  const File scratch = Must(files::OpenScratchFile(dir_ / "w.safetensors"));
  EXPECT_EQ(fs::read_symlink(Cat("/proc/self/fd/", scratch.fd())).parent_path(),
            fs::canonical(dir_.path()));
  EXPECT_TRUE(fs::is_empty(dir_.path()));
}

TEST(GpuTensorFiles, GpuValuesAreSaved) {
  SKIP_WITHOUT_GPU();
  const TempDir dir;
  const Variable sparse = Sparse({3, 1}, 4, Must(Ramp({2, 5}).CopyTo(Place::Cuda())));
  ASSERT_OK(WriteTensorFile(dir / "v", {{"v", sparse}}));
  EXPECT_TRUE(Same(Must(ReadTensorFile(dir / "v"))[0].value, sparse));
}

}  // namespace
}  // namespace sluice::test
