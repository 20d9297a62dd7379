#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "core/tensor/shape.h"
#include "core/text.h"
#include "serde/files/formats.h"

namespace sluice::files {
namespace {

constexpr size_t kNpyAlignment = 64;

using NpyCode = std::pair<std::string_view, DType>;
constexpr std::array<NpyCode, 14> kNpyCodes = {{{"b1", DType::kBool},
                                                {"i1", DType::kInt8},
                                                {"u1", DType::kUInt8},
                                                {"u2", DType::kUInt16},
                                                {"u4", DType::kUInt32},
                                                {"u8", DType::kUInt64},
                                                {"i2", DType::kInt16},
                                                {"i4", DType::kInt32},
                                                {"i8", DType::kInt64},
                                                {"f2", DType::kFloat16},
                                                {"f4", DType::kFloat32},
                                                {"f8", DType::kFloat64},
                                                {"c8", DType::kComplex64},
                                                {"c16", DType::kComplex128}}};

// Reads the Python literal {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
class NpyHeaderParser {
 public:
  explicit NpyHeaderParser(std::string_view text) : text_(text) {}

  absl::StatusOr<TensorRecord> Parse() {
    if (!Eat("{")) return Expected("{");
    std::set<std::string_view> keys;
    while (!Eat("}")) {
      ASSIGN_OR_RETURN(const std::string_view key, String());
      if (!Eat(":")) return Expected("a colon");
      RETURN_IF_ERROR(Value(key));
      keys.insert(key);
      if (!Eat(",") && !text_.starts_with('}')) return Expected("a comma");
    }
    if (keys.size() != 3) {
      return InvalidArgument("the .npy header lacks one of descr, fortran_order and shape");
    }
    return record_;
  }

 private:
  absl::Status Value(std::string_view key) {
    if (key == "descr") return Descr();
    if (key == "shape") return Shape();
    if (key != "fortran_order") return InvalidArgument("unknown .npy header key ", Quote(key));
    record_.column_major = Eat("True");
    return record_.column_major || Eat("False") ? absl::OkStatus() : Expected("True or False");
  }

  absl::Status Descr() {
    if (Eat("[")) return InvalidArgument("the array has named fields; save each one by itself");
    ASSIGN_OR_RETURN(const std::string_view descr, String());
    record_.big_endian = descr.starts_with('>');
    const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
    for (const NpyCode& known : kNpyCodes) {
      if (known.first != code) continue;
      record_.dtype = known.second;
      return absl::OkStatus();
    }
    return InvalidArgument("NumPy dtype ", Quote(descr),
                           " is not supported; convert it with astype() to bool, an integer, "
                           "float16 to float64, complex64 or complex128");
  }

  absl::Status Shape() {
    if (!Eat("(")) return Expected("a tuple");
    record_.dims.clear();
    while (!Eat(")")) {
      int64_t dim = 0;
      const auto parsed = std::from_chars(text_.data(), text_.data() + text_.size(), dim);
      if (parsed.ec != std::errc() || record_.dims.size() > kMaxRank) return Expected("a size");
      text_.remove_prefix(parsed.ptr - text_.data());
      record_.dims.push_back(dim);
      Eat("L");  // Python 2 marks long integers.
      if (!Eat(",") && !text_.starts_with(')')) return Expected("a comma");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::string_view> String() {
    const char quote = Eat("'") ? '\'' : '"';
    if (quote == '"' && !Eat("\"")) return Expected("a string");
    const size_t end = text_.find(quote);
    if (end == std::string_view::npos) return Expected("a closing quote");
    const std::string_view value = text_.substr(0, end);
    text_.remove_prefix(end + 1);
    return value;
  }

  // Skips white space, and then `token` if it is there.
  bool Eat(std::string_view token) {
    text_.remove_prefix(std::min(text_.find_first_not_of(" \t\r\n"), text_.size()));
    if (!text_.starts_with(token)) return false;
    text_.remove_prefix(token.size());
    return true;
  }

  absl::Status Expected(std::string_view what) const {
    return InvalidArgument("the .npy header is damaged: expected ", what, " at ",
                           Quote(text_.substr(0, 20)));
  }

  std::string_view text_;
  TensorRecord record_;
};

absl::StatusOr<TensorRecord> ParseNpyArray(Cursor& in) {
  RETURN_IF_ERROR(in.Take(kNpyMagic.size(), "the magic").status());
  ASSIGN_OR_RETURN(const uint16_t version, in.Number<uint16_t>("the version"));
  uint32_t length = 0;
  if (version == 1) {
    ASSIGN_OR_RETURN(length, in.Number<uint16_t>("the header's length"));
  } else if (version == 2 || version == 3) {
    ASSIGN_OR_RETURN(length, in.Number<uint32_t>("the header's length"));
  } else {
    return InvalidArgument(".npy version ", version & 0xff, ".", version >> 8, " is unknown");
  }
  ASSIGN_OR_RETURN(const Bytes header, in.Take(length, "the header"));
  ASSIGN_OR_RETURN(TensorRecord record, NpyHeaderParser(TextOf(header)).Parse());
  ASSIGN_OR_RETURN(const uint64_t size, ByteSize(record.dtype, record.dims));
  ASSIGN_OR_RETURN(record.elements, in.Take(size, FormatShape(record.dtype, record.dims)));
  return record;
}

}  // namespace

// Calling numpy.save twice on one open file leaves two arrays in it.
absl::StatusOr<Records> ParseNpy(Bytes bytes) {
  Cursor in(bytes);
  Records records;
  while (TextOf(in.rest()).starts_with(kNpyMagic)) {
    ASSIGN_OR_RETURN(TensorRecord record, ParseNpyArray(in));
    records.push_back(std::move(record));
  }
  if (!in.rest().empty()) {
    return InvalidArgument(in.rest().size(), " bytes follow the array that the header describes");
  }
  return records;
}

absl::StatusOr<Pieces> EncodeNpy(const std::vector<NamedVariable>& variables) {
  if (variables.size() != 1) {
    return InvalidArgument("a .npy file holds one array, not ", variables.size(),
                           "; write .safetensors or .pdiparams");
  }
  ASSIGN_OR_RETURN(const LoDTensor tensor, PlainTensor(variables[0], FileFormat::kNpy));
  const auto* code = std::find_if(kNpyCodes.begin(), kNpyCodes.end(), [&](const NpyCode& known) {
    return known.second == tensor.dtype();
  });
  if (code == kNpyCodes.end()) {
    return InvalidArgument(Quote(variables[0].name), " is ", NameOf(tensor.dtype()),
                           ", which NumPy lacks; write .safetensors");
  }
  std::string shape;
  for (const int64_t dim : tensor.dims()) shape += Cat(shape.empty() ? "" : ", ", dim);
  if (tensor.dims().size() == 1) shape += ',';
  std::string text = Cat("{'descr': '", SizeOf(tensor.dtype()) == 1 ? '|' : '<', code->first,
                         "', 'fortran_order': False, 'shape': (", shape, "), }");
  std::string head(kNpyMagic);
  AppendRaw<uint16_t>(head, 1);
  const size_t unpadded = head.size() + sizeof(uint16_t) + text.size() + 1;
  text.append((kNpyAlignment - unpadded % kNpyAlignment) % kNpyAlignment, ' ');
  text += '\n';
  AppendRaw<uint16_t>(head, text.size());
  return Pieces{PieceOf(head + text), tensor.buffer()};
}

}  // namespace sluice::files
