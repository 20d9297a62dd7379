// Stock protobuf is the reference for the wire format.
#include <algorithm>
#include <numeric>
#include <random>

#include "core/tensor/shape.h"
#include "core/text.h"
#include "proto/send_recv.pb.h"
#include "serde/message.h"
#include "serde/wire.h"
#include "tests/serde/messages.h"

namespace sluice::test {
namespace {

using sendrecv::VariableMessage;
using Random = std::mt19937_64;

std::string BytesOf(const Buffer& buffer) {
  return buffer.size() == 0 ? ""
                            : std::string(reinterpret_cast<char*>(buffer.data()), buffer.size());
}

std::string Rest(SliceReader reader) {
  std::string bytes(reader.remaining(), '\0');
  reader.Read(bytes.data(), bytes.size());
  return bytes;
}

VariableMessage Stock(const MessageFields& fields) {
  VariableMessage message;
  message.set_varname(fields.header.name);
  message.set_out_varname(fields.header.output_name);
  message.set_table_name(fields.header.table_name);
  message.set_trainer_id(fields.header.trainer_id);
  message.set_profile(fields.header.profile);
  message.set_type(static_cast<sendrecv::VarType>(fields.kind));
  message.set_data_type(static_cast<VariableMessage::Type>(fields.dtype));
  message.mutable_dims()->Add(fields.dims.begin(), fields.dims.end());
  message.set_lod_level(fields.lod_levels);
  for (const std::vector<uint64_t>& level : fields.lod) {
    message.add_lod()->mutable_lod_data()->Add(level.begin(), level.end());
  }
  message.set_slr_height(fields.height);
  message.set_serialized(Rest(fields.payload));
  message.set_rows(Rest(fields.rows));
  return message;
}

VariableMessage Stock(const MessageHeader& header, const Variable& value) {
  MessageFields fields{.header = header, .kind = static_cast<int32_t>(KindOf(value))};
  if (const auto* id = std::get_if<NcclId>(&value)) {
    VariableMessage message = Stock(fields);
    message.set_serialized(id->bytes.data(), id->bytes.size());
    return message;
  }
  const auto* sparse = std::get_if<SelectedRows>(&value);
  const LoDTensor& tensor = sparse != nullptr ? sparse->value() : std::get<LoDTensor>(value);
  fields.dtype = static_cast<int32_t>(tensor.dtype());
  fields.dims = tensor.dims();
  fields.lod = tensor.lod();
  fields.lod_levels = fields.lod.size();
  fields.height = sparse != nullptr ? sparse->height() : 0;
  VariableMessage message = Stock(fields);
  message.set_serialized(BytesOf(tensor.buffer()));
  if (sparse != nullptr) message.set_rows(BytesOf(sparse->rows_buffer()));
  return message;
}

Variable RandomVariable(Random& random) {
  const uint64_t kind = random() % 5;
  if (kind == 0) {
    NcclId id;
    for (std::byte& byte : id.bytes) byte = static_cast<std::byte>(random() % 3);
    return id;
  }
  Dims dims(random() % 4 + (kind == 1 ? 1 : 0));
  for (int64_t& dim : dims) dim = random() % 6;
  LoDTensor tensor = Pattern(kEveryDType[random() % kEveryDType.size()], dims, random());
  if (kind == 1) {
    const int64_t height = random() % 2 == 0 ? 0 : (random() >> 20) + 1;
    std::vector<int64_t> rows(dims[0]);
    for (int64_t& row : rows) row = height == 0 ? random() : random() % height;
    return Sparse(rows, height, tensor);
  }
  LoD lod(dims.empty() ? 0 : random() % 4);
  for (size_t level = lod.size(); level-- > 0;) {
    const uint64_t below = level + 1 == lod.size() ? dims[0] : lod[level + 1].size() - 1;
    lod[level].resize(random() % 5 + 1);
    for (uint64_t& offset : lod[level]) offset = random() % (below + 1);
    std::sort(lod[level].begin(), lod[level].end());
  }
  return WithLoD(tensor, lod);
}

MessageHeader RandomHeader(Random& random) {
  const auto name = [&] { return random() % 3 == 0 ? "" : Cat("é/", random() >> random() % 64); };
  return {name(), name(), name(), static_cast<int64_t>(random() % 4) - 1,
          static_cast<int64_t>(random() % 3)};
}

// A field with any number and wire type, so that it is known, unknown or mistyped.
std::string RandomField(Random& random, int depth = 0) {
  const uint32_t id = depth > 0 && random() % 2 == 0 ? 1 : random() % 16 + 1;
  const auto type = std::array{wire::Type::kVarint,    wire::Type::kVarint,  wire::Type::kBytes,
                               wire::Type::kBytes,     wire::Type::kFixed32, wire::Type::kFixed64,
                               wire::Type::kStartGroup}[random() % (depth < 2 ? 7 : 6)];
  std::string field;
  std::string body;
  wire::AppendVarint(field, wire::Tag(id, type));
  if (type == wire::Type::kVarint) {
    wire::AppendVarint(field, random() >> random() % 64);
  } else if (type == wire::Type::kBytes) {
    for (int n = random() % 4; n > 0; --n) {
      body += id == 6 && depth == 0 ? RandomField(random, 1) : std::string(1, random() % 128);
    }
    wire::AppendVarint(field, body.size());
  } else if (type == wire::Type::kStartGroup) {
    body = RandomField(random, depth + 1);
    wire::AppendVarint(body, wire::Tag(id, wire::Type::kEndGroup));
  } else {
    body.assign(type == wire::Type::kFixed32 ? 4 : 8, static_cast<char>(random()));
  }
  return field + body;
}

std::string KnownFields(VariableMessage message) {
  message.DiscardUnknownFields();
  return message.SerializeAsString();
}

TEST(StockProtobuf, ParsesWhatWeEncodeAndWeParseWhatItEncodes) {
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const MessageHeader header = RandomHeader(random);
    const Variable value = RandomVariable(random);
    const std::string expected = Stock(header, value).SerializeAsString();

    VariableMessage parsed;
    ASSERT_TRUE(parsed.ParseFromString(Flatten(Must(Encode(header, value)))));
    ASSERT_EQ(parsed.SerializeAsString(), expected);

    const DecodedMessage decoded = Must(Decode(MessageOf(expected, {random() % expected.size()})));
    ASSERT_EQ(decoded.header, header);
    ASSERT_TRUE(Same(decoded.value.value(), value));
  }
}

TEST(StockProtobuf, AgreesOnFieldsInAnyOrderRepeatedUnpackedUnknownOrCutShort) {
  int accepted = 0;
  for (int seed = 0; seed < 5000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    std::string bytes;
    for (int n = random() % 14; n > 0; --n) bytes += RandomField(random);
    if (seed % 4 == 0) bytes.resize(random() % (bytes.size() + 1));
    VariableMessage stock;
    const absl::StatusOr<MessageFields> ours = ParseMessage(MessageOf(bytes));
    ASSERT_EQ(ours.ok(), stock.ParseFromString(bytes)) << ours.status() << Quote(bytes);
    if (!ours.ok()) continue;
    ASSERT_EQ(KnownFields(Stock(*ours)), KnownFields(stock)) << Quote(bytes);
    ++accepted;
  }
  EXPECT_GT(accepted, 3750);
}

TEST(StockProtobuf, PayloadMayComeBeforeWhatDescribesIt) {
  const Variable sparse = Sparse({3, 1}, 4, Ramp({2, 2}));
  VariableMessage description = Stock({"v"}, sparse);
  VariableMessage payload;
  payload.mutable_serialized()->swap(*description.mutable_serialized());
  payload.mutable_rows()->swap(*description.mutable_rows());
  const std::string bytes = payload.SerializeAsString() + description.SerializeAsString();
  EXPECT_TRUE(Same(ValueOf(MessageOf(bytes)), sparse));
}

TEST(Decode, FieldsThatDisagreeLeaveTheScopeAlone) {
  const VariableMessage dense = Stock({"v"}, WithLoD(Ramp({3, 2}), {{0, 1, 3}}));
  const VariableMessage sparse = Stock({"v"}, Sparse({0, 1, 8}, 9, Ramp({3, 2})));
  const Scope scope;
  scope.Set("v", Ramp({1}));
  const auto expect = [&](VariableMessage message, auto damage, const std::string& words) {
    damage(message);
    const absl::Status status = DecodeInto(MessageOf(message.SerializeAsString()), scope).status();
    EXPECT_THAT(status.ToString(), ::testing::HasSubstr(words));
    EXPECT_THAT(std::string(status.message()), ::testing::StartsWith("\"v\": "));
    EXPECT_TRUE(Same(Must(scope.Find("v")), Ramp({1})));
  };
  using M = VariableMessage;
  expect(
      dense, [](M& m) { m.set_dims(1, 3); }, "needs 36 bytes but the payload has 24");
  expect(
      dense, [](M& m) { m.set_dims(1, int64_t{1} << 40); }, "the payload has 24");
  expect(
      dense, [](M& m) { m.set_dims(1, INT64_MAX); }, "overflow");
  expect(
      dense, [](M& m) { m.set_dims(1, -2); }, "negative");
  expect(
      dense, [](M& m) { m.mutable_dims()->Resize(1000, 1); }, "too many dims");
  expect(
      dense, [](M& m) { m.clear_serialized(); }, "the payload has 0");
  expect(
      dense, [](M& m) { m.set_lod_level(2); }, "lod_level is 2");
  expect(
      dense, [](M& m) { m.mutable_lod(0)->set_lod_data(2, 4); }, "ends at 4");
  expect(
      dense, [](M& m) { m.mutable_lod(0)->set_lod_data(1, -1); }, "decrease");
  expect(
      dense, [](M& m) { m.set_rows("12345678"); }, "not SELECTED_ROWS");
  expect(
      dense, [](M& m) { m.set_data_type(static_cast<M::Type>(7)); }, "dtype number 7");
  expect(
      dense, [](M& m) { m.set_type(static_cast<sendrecv::VarType>(3)); }, "type 3");
  expect(
      dense, [](M& m) { m.set_type(sendrecv::NCCL_ID); }, "128 bytes");
  expect(
      sparse, [](M& m) { m.mutable_rows()->resize(16); }, "2 rows are listed");
  expect(
      sparse, [](M& m) { m.mutable_rows()->resize(23); }, "23 bytes");
  expect(
      sparse, [](M& m) { m.set_slr_height(8); }, "row 8 is outside height 8");
}

TEST(PaddleValues, Dense) {
  const LoDTensor tensor = WithLoD(Filled({512, 8, 4, 2}, 31.9F), {{1, 3, 8}});
  const MessageHeader header{"myvar", "outvar", "table_name"};
  const grpc::ByteBuffer message = Must(Encode(header, tensor));
  VariableMessage stock;
  ASSERT_TRUE(stock.ParseFromString(Flatten(message)));
  EXPECT_EQ(stock.varname(), "myvar");
  EXPECT_EQ(stock.data_type(), VariableMessage::FP32);
  EXPECT_THAT(stock.dims(), ::testing::ElementsAre(512, 8, 4, 2));
  EXPECT_THAT(stock.lod(0).lod_data(), ::testing::ElementsAre(1, 3, 8));
  for (const grpc::ByteBuffer& either : {message, MessageOf(stock.SerializeAsString())}) {
    EXPECT_EQ(Must(Decode(either)).header, header);
    EXPECT_TRUE(Same(ValueOf(either), tensor));
  }
}

TEST(PaddleValues, SparseByteForByte) {
  std::vector<int64_t> rows(564);
  std::iota(rows.begin(), rows.end(), 0);
  const SelectedRows sparse = Sparse(rows, 1000, Filled({564, 128}, 32.7F));
  const grpc::ByteBuffer message = Must(Encode({"myvar"}, sparse));
  const std::string expected =
      "\x0a\x05myvar\x10\x01\x18\x05\x22\x04\xb4\x04\x80\x01\x38\xe8\x07\x42\x80\xd0\x11" +
      BytesOf(sparse.value().buffer()) + "\x4a\xa0\x23" + BytesOf(sparse.rows_buffer());
  EXPECT_TRUE(Flatten(message) == expected);
  EXPECT_TRUE(Same(ValueOf(message), sparse));
}

}  // namespace
}  // namespace sluice::test
