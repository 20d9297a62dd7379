#include <numeric>

#include "core/gpu/gpu.h"
#include "core/memory/block_pool.h"
#include "serde/message.h"
#include "tests/serde/messages.h"

namespace sluice::test {
namespace {

NcclId IdWithZeros() {
  NcclId id;
  for (size_t i = 0; i < id.bytes.size(); i += 3) id.bytes[i] = static_cast<std::byte>(i);
  return id;
}

std::vector<Variable> SmallVariables() {
  return {WithLoD(Ramp({3, 2}), {{0, 2}, {0, 1, 3}}), Sparse({7, 0, 7}, 9, Ramp({3, 2})),
          IdWithZeros()};
}

TEST(Encode, UsesTwoFourAndOneSlices) {
  const std::vector<Variable> variables = SmallVariables();
  EXPECT_EQ(SlicesOf(Must(Encode({"v"}, variables[0]))).size(), 2);
  EXPECT_EQ(SlicesOf(Must(Encode({"v"}, variables[1]))).size(), 4);
  EXPECT_EQ(SlicesOf(Must(Encode({"v"}, variables[2]))).size(), 1);
}

TEST(Encode, PayloadSlicesPointAtTheVariable) {
  const SelectedRows sparse = Sparse({1, 2}, 5, Ramp({2, 3}));
  const std::vector<grpc::Slice> slices = SlicesOf(Must(Encode({"v"}, sparse)));
  EXPECT_EQ(static_cast<const void*>(slices[1].begin()), sparse.value().buffer().data());
  EXPECT_EQ(static_cast<const void*>(slices[3].begin()), sparse.rows().data());
}

TEST(Encode, SliceOutlivesItsTensorAndRowList) {
  Variable variable = Sparse({4, 2}, 5, Ramp({2, 300}));
  const grpc::ByteBuffer message = Must(Encode({"v"}, variable));
  variable = Sparse({1, 1, 1}, 5, Filled({3, 300}, -1));
  EXPECT_TRUE(Same(ValueOf(message), Sparse({4, 2}, 5, Ramp({2, 300}))));
}

TEST(Encode, DroppingTheMessageReleasesTheTensor) {
  const LoDTensor tensor = Ramp({100});
  grpc::ByteBuffer message = Must(Encode({"v"}, tensor));
  EXPECT_FALSE(tensor.buffer().unique());
  message.Clear();
  EXPECT_TRUE(tensor.buffer().unique());
}

TEST(Encode, WritesEmptyPayloadAndRows) {
  EXPECT_TRUE(Flatten(Must(Encode({"v"}, Sparse({}, 5, Ramp({0, 2})))))
                  .ends_with(std::string("\x42\x00\x4a\x00", 4)));
}

TEST(Encode, RefusesWhatOneMessageCannotCarry) {
  // The pages are never touched.
  const LoDTensor huge = Must(LoDTensor::Allocate(DType::kUInt8, {INT32_MAX - 4}));
  EXPECT_ERROR(Encode({"big"}, huge), kResourceExhausted, "\"big\"", "2 GiB");
  EXPECT_ERROR(Encode({"\xff"}, Ramp({1})), kInvalidArgument, "UTF-8");
}

TEST(Codec, CarriesALongNameAndManyOffsets) {
  std::vector<uint64_t> offsets(10'000);
  std::iota(offsets.begin(), offsets.end(), 0);
  const LoDTensor tensor = WithLoD(Ramp({9'999}), {offsets});
  const MessageHeader header{std::string(4096, 'n'), "out", "table", 3, 1};
  const DecodedMessage decoded = Must(Decode(Must(Encode(header, tensor))));
  EXPECT_EQ(decoded.header, header);
  EXPECT_TRUE(Same(decoded.value.value(), tensor));
}

TEST(Codec, EmptyAndScalarValuesReplaceOldContents) {
  const std::vector<Variable> values = {Ramp({0, 4}), Sparse({}, 9, Ramp({0, 2})), Filled({}, 2.5),
                                        Pattern(DType::kBool, {}), Pattern(DType::kBool, {0})};
  for (const Variable& value : values) {
    for (const Variable& old : SmallVariables()) {
      const Scope scope;
      scope.Set("v", old);
      ASSERT_OK(DecodeInto(Must(Encode({"v"}, value)), scope));
      EXPECT_TRUE(Same(Must(scope.Find("v")), value));
    }
  }
}

TEST(Codec, CarriesANameAlone) {
  const grpc::ByteBuffer message = Must(Encode({.name = "w", .output_name = "out"}));
  const DecodedMessage decoded = Must(Decode(message));
  EXPECT_EQ(decoded.header.output_name, "out");
  EXPECT_FALSE(decoded.value.has_value());
  EXPECT_ERROR(DecodeInto(message, Scope()), kInvalidArgument, "\"w\"", "no variable");
  EXPECT_FALSE(Must(Decode(grpc::ByteBuffer())).value.has_value());
}

TEST(Decode, GivesTheSameWhereverSlicesEnd) {
  for (const Variable& variable : SmallVariables()) {
    const std::string bytes = Flatten(Must(Encode({"name", "out"}, variable)));
    std::vector<size_t> every_byte;
    for (size_t cut = 0; cut <= bytes.size(); ++cut) {
      EXPECT_TRUE(Same(ValueOf(MessageOf(bytes, {cut})), variable)) << cut;
      every_byte.push_back(cut);
    }
    EXPECT_TRUE(Same(ValueOf(MessageOf(bytes, every_byte)), variable));
  }
}

TEST(Decode, AMessageCutShortLeavesTheScopeAlone) {
  const Scope scope;
  scope.Set("v", Ramp({2}));
  for (const Variable& variable : SmallVariables()) {
    const std::string bytes = Flatten(Must(Encode({"v"}, variable)));
    for (size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_ERROR(DecodeInto(MessageOf(bytes.substr(0, size)), scope), kInvalidArgument) << size;
    }
  }
  EXPECT_THAT(scope.Names(), ::testing::ElementsAre("v"));
  EXPECT_TRUE(Same(Must(scope.Find("v")), Ramp({2})));
}

TEST(Decode, FillsAnExistingTensor) {
  LoDTensor target = WithLoD(Filled({3, 2}, -1), {{0, 3}});
  const std::byte* memory = target.buffer().data();
  EXPECT_ERROR(DecodeInto(Must(Encode({"v"}, Ramp({2, 3}))), target), kInvalidArgument, "[2, 3]");
  EXPECT_ERROR(DecodeInto(Must(Encode({"v"}, SmallVariables()[1])), target), kInvalidArgument,
               "selected_rows");
  EXPECT_ERROR(DecodeInto(Must(Encode({"v"}, NcclId())), target), kInvalidArgument, "not a tensor");
  EXPECT_TRUE(Same(target, WithLoD(Filled({3, 2}, -1), {{0, 3}})));
  ASSERT_OK(DecodeInto(Must(Encode({"v"}, Ramp({3, 2}))), target));
  EXPECT_TRUE(Same(target, Ramp({3, 2})));
  EXPECT_EQ(target.buffer().data(), memory);
}

TEST(Decode, ChargesTheBudgetWhileTheVariableLives) {
  const MessageFields fields =
      Must(ParseMessage(Must(Encode({"v"}, Sparse({1, 2}, 5, Ramp({2, 10}))))));
  const MemoryBudget budget(100);
  {
    const Variable held = Must(ReadVariable(fields, budget));
    EXPECT_EQ(budget.used(), 96);
    EXPECT_ERROR(ReadVariable(fields, budget), kResourceExhausted, "\"v\"");
  }
  EXPECT_EQ(budget.used(), 0);
}

size_t PinnedLent() { return BlockPool::Pinned().usage().lent_bytes; }

TEST(GpuCodec, MovesDenseAndSparseValuesFromGpuToGpu) {
  SKIP_WITHOUT_GPU();
  for (const int64_t width : {0, 1, 1'000'003}) {
    const LoDTensor value = Must(Pattern(DType::kFloat32, {3, width}).CopyTo(Place::Cuda()));
    const LoDTensor dense = WithLoD(value, {{0, 1, 3}});
    const Variable received = ValueOf(Must(Encode({"v"}, dense)), Place::Cuda());
    EXPECT_TRUE(Same(received, dense));
    EXPECT_TRUE(std::get<LoDTensor>(received).place().is_cuda());
    const SelectedRows sparse = Sparse({5, 1, 5}, 6, value);
    const std::string bytes = Flatten(Must(Encode({"v"}, sparse)));
    const grpc::ByteBuffer cut = MessageOf(bytes, {bytes.size() / 3, bytes.size() / 2 + 1});
    EXPECT_TRUE(Same(ValueOf(cut, Place::Cuda()), sparse));
  }
  EXPECT_EQ(PinnedLent(), 0);
}

TEST(GpuCodec, PinnedBytesReturnWithTheLastSliceOfAnUnsentMessage) {
  SKIP_WITHOUT_GPU();
  grpc::ByteBuffer message = Must(Encode({"v"}, Must(Ramp({1 << 20}).CopyTo(Place::Cuda()))));
  std::vector<grpc::Slice> slices = SlicesOf(message);
  message.Clear();
  EXPECT_GE(PinnedLent(), 4 * kMiB);
  slices.clear();
  EXPECT_EQ(PinnedLent(), 0);
}

TEST(GpuCodec, FollowsSlowWorkOnTheCallersStream) {
  SKIP_WITHOUT_GPU();
  const auto stream = Must(gpu::NewStream(0));
  LoDTensor tensor = Must(Filled({4096}, 7).CopyTo(Place::Cuda()));
  const auto zero_late = [&] {
    StallStream(stream.get(), 200);
    ASSERT_OK(gpu::ZeroAsync(0, tensor.buffer().data(), tensor.buffer().size(), stream.get()));
  };
  zero_late();
  EXPECT_TRUE(Same(ValueOf(Must(Encode({"v"}, tensor, stream.get()))), Filled({4096}, 0)));
  zero_late();
  ASSERT_OK(DecodeInto(Must(Encode({"v"}, Ramp({4096}))), tensor, stream.get()));
  ASSERT_OK(gpu::Synchronize(0, stream.get()));
  EXPECT_TRUE(Same(tensor, Ramp({4096})));
}

}  // namespace
}  // namespace sluice::test
