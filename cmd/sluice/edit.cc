// The commands that edit parameters and look at rows.
#include <algorithm>
#include <array>
#include <charconv>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/listing.h"
#include "cmd/sluice/subcommand.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/gradient.h"
#include "serde/files/file_io.h"
#include "serde/files/tensor_file.h"
#include "server/config/config.h"

namespace sluice {
namespace {

absl::StatusOr<LoDTensor> ReadOnlyTensor(const std::string& path) {
  ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(path));
  if (file.records().size() != 1 || file.records()[0].kind != VariableKind::kLoDTensor) {
    return InvalidArgument(path,
                           " must hold one dense tensor; `sluice import` reads files of several");
  }
  ASSIGN_OR_RETURN(Variable tensor, file.View(file.records()[0]));
  return std::get<LoDTensor>(std::move(tensor));
}

// NumPy saves float64 unless it is told otherwise.
absl::StatusOr<LoDTensor> ReadFloats(const std::string& path) {
  ASSIGN_OR_RETURN(const LoDTensor tensor, ReadOnlyTensor(path));
  if (tensor.dtype() == DType::kFloat64) {
    ASSIGN_OR_RETURN(LoDTensor rounded, LoDTensor::Allocate(DType::kFloat32, tensor.dims()));
    std::ranges::copy(tensor.span<const double>(), rounded.span<float>().begin());
    return rounded;
  }
  absl::StatusOr<LoDTensor> floats = ConvertFloats(tensor, DType::kFloat32);
  RETURN_IF_ERROR(Annotate(floats.status(), path));
  return floats;
}

absl::StatusOr<LoDTensor> ParseIds(const std::vector<std::string>& words) {
  std::vector<int64_t> ids;
  for (const std::string& word : words) {
    // An unsigned id keeps its bits.
    if (uint64_t bits = 0; absl::SimpleAtoi(word, &bits)) {
      ids.push_back(static_cast<int64_t>(bits));
    } else if (!absl::SimpleAtoi(word, &ids.emplace_back())) {
      return InvalidArgument(Quote(word),
                             " is not an id, which is a whole number of up to 64 bits");
    }
  }
  return LoDTensor::FromVector(std::move(ids));
}

absl::StatusOr<LoDTensor> ReadIdsAsText(const std::string& path) {
  ASSIGN_OR_RETURN(const Buffer bytes, files::MapFile(path));
  const std::string text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (!IsUtf8(text)) return InvalidArgument("it is not UTF-8 text");
  const std::vector<std::string> lines = absl::StrSplit(
      absl::StripPrefix(text, "\xEF\xBB\xBF"), absl::ByAnyChar("\r\n"), absl::SkipWhitespace());
  return lines.empty() ? InvalidArgument("it has no ids") : ParseIds(lines);
}

class ServersCommand : public Command {
 public:
  void Define(FlagSet& flags) final {
    DefineOwn(flags);
    AddClientFlags(flags, &options_);
  }

  absl::Status Run(FlagSet& flags) final {
    RETURN_IF_ERROR(CheckOwn(flags));
    RETURN_IF_ERROR(RequireServers(options_));
    ASSIGN_OR_RETURN(Client client, Client::Connect(options_));
    return RunWith(client);
  }

 private:
  virtual void DefineOwn(FlagSet& flags) = 0;
  virtual absl::Status CheckOwn(const FlagSet&) const { return absl::OkStatus(); }
  virtual absl::Status RunWith(Client& client) = 0;

  ClientOptions options_;
};

class RowsCommand : public ServersCommand {
 protected:
  void DefineRows(FlagSet& flags) {
    flags.Add("TABLE", &table_, "The table's name").Required();
    flags.Add("ID", &words_, "Ids of up to 64 bits. Put -- before negative ones");
    flags
        .Add("--ids", &ids_path_,
             "The ids in a .npy or .safetensors file, or in a text file with one in each line")
        .Takes("FILE");
  }

  absl::StatusOr<LoDTensor> ReadIds() const {
    if (words_.empty() == ids_path_.empty())
      return InvalidArgument("give either ids or --ids FILE");
    if (!words_.empty()) return ParseIds(words_);
    if (FormatOfPath(ids_path_).value_or(FileFormat::kPaddle) != FileFormat::kPaddle)
      return ReadOnlyTensor(ids_path_);
    absl::StatusOr<LoDTensor> ids = ReadIdsAsText(ids_path_);
    RETURN_IF_ERROR(Annotate(ids.status(), ids_path_));
    return ids;
  }

  std::string table_;

 private:
  std::vector<std::string> words_;
  std::string ids_path_;
};

class SetRowsCommand : public RowsCommand {
  void DefineOwn(FlagSet& flags) override {
    DefineRows(flags);
    flags.Add("--values", &path_, "A tensor file, such as .npy, with one row for each id")
        .Takes("FILE")
        .Required();
  }

  absl::Status RunWith(Client& client) override {
    ASSIGN_OR_RETURN(const LoDTensor ids, ReadIds());
    ASSIGN_OR_RETURN(const LoDTensor values, ReadFloats(path_));
    return client.SetRows(table_, ids, values);
  }

  std::string path_;
};

class DeleteRowsCommand : public RowsCommand {
  void DefineOwn(FlagSet& flags) override { DefineRows(flags); }

  absl::Status RunWith(Client& client) override {
    ASSIGN_OR_RETURN(const LoDTensor ids, ReadIds());
    return client.DeleteRows(table_, ids);
  }
};

class HasRowsCommand : public RowsCommand {
  void DefineOwn(FlagSet& flags) override {
    DefineRows(flags);
    flags.Add("--json", &json_, "Print a JSON list of true and false");
  }

  absl::Status RunWith(Client& client) override {
    ASSIGN_OR_RETURN(const LoDTensor ids, ReadIds());
    ASSIGN_OR_RETURN(const LoDTensor answer, client.HasRows(table_, ids));
    const auto found = answer.span<const bool>();
    if (json_) PrintJsonLine(std::vector(found.begin(), found.end()));
    for (size_t i = 0; i < found.size() && !json_; ++i) {
      std::cout << ids.span<const int64_t>()[i] << (found[i] ? "\tyes\n" : "\tno\n");
    }
    return absl::OkStatus();
  }

  bool json_ = false;
};

class ScanRowsCommand : public ServersCommand {
  void DefineOwn(FlagSet& flags) override {
    flags.Add("TABLE", &table_, "The table's name").Required();
  }

  absl::Status RunWith(Client& client) override {
    for (ScanCursor cursor; !cursor.done() && std::cout;) {
      ASSIGN_OR_RETURN(const SelectedRows rows, client.ScanRows(table_, cursor));
      const int64_t width = RowWidth(rows.value().dims());
      for (size_t i = 0; i < rows.rows().size(); ++i) {
        PrintRow(rows.rows()[i], rows.value().span<const float>().subspan(i * width, width));
      }
    }
    return std::cout.flush() ? absl::OkStatus() : Unavailable("cannot write to standard output");
  }

  // Each value has the fewest digits that read back as the same float32.
  static void PrintRow(int64_t id, std::span<const float> values) {
    std::string line = std::to_string(id);
    std::array<char, 32> digits{};
    for (const float value : values) {
      line += '\t';
      line.append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
    }
    std::cout << line << '\n';
  }

  std::string table_;
};

class DropCommand : public ServersCommand {
  void DefineOwn(FlagSet& flags) override {
    flags.Add("NAME", &name_, "A table or a dense parameter").Required();
  }

  absl::Status RunWith(Client& client) override { return client.Drop(name_); }

  std::string name_;
};

class SetParameterCommand : public ServersCommand {
  void DefineOwn(FlagSet& flags) override {
    flags.Add("NAME", &name_, "A dense parameter").Required();
    flags.Add("FILE", &path_, "A tensor file, such as .npy, with its new values").Required();
  }

  absl::Status RunWith(Client& client) override {
    ASSIGN_OR_RETURN(const LoDTensor value, ReadFloats(path_));
    return client.SetParameter(name_, value);
  }

  std::string name_;
  std::string path_;
};

class SetOptimizerCommand : public ServersCommand {
  void DefineOwn(FlagSet& flags) override {
    flags.Add("TYPE", &type_, "sgd, adagrad, adam, adamw or ftrl").Required();
    flags.Add("SETTING", &settings_,
              "Such as lr=0.01. Those that are left out take their defaults");
    flags.Add("--names", &names_, "Only for these tables and parameters");
  }

  absl::Status CheckOwn(const FlagSet& flags) const override {
    return RefuseEmptyNames(flags, names_);
  }

  absl::Status RunWith(Client& client) override {
    ASSIGN_OR_RETURN(const Optimizer optimizer,
                     ParseOptimizerWords(absl::AsciiStrToLower(type_), settings_));
    return client.SetOptimizer(optimizer, names_);
  }

  std::string type_;
  std::vector<std::string> settings_;
  std::vector<std::string> names_;
};

const Subcommand<SetRowsCommand> kSetRows("set-rows", "Create or replace rows of a table");
const Subcommand<DeleteRowsCommand> kDeleteRows("delete-rows", "Erase rows of a table");
const Subcommand<HasRowsCommand> kHasRows("has-rows", "Say which ids have a row in a table");
const Subcommand<ScanRowsCommand> kScanRows("scan-rows", "Print a table's rows, one in each line");
const Subcommand<DropCommand> kDrop("drop", "Remove a table or a parameter");
const Subcommand<SetParameterCommand> kSetParameter("set-parameter",
                                                    "Replace the values of a dense parameter");
const Subcommand<SetOptimizerCommand> kSetOptimizer("set-optimizer",
                                                    "Change the optimizer of a running job");

}  // namespace
}  // namespace sluice
