#include "server/config/config.h"

#include <toml++/toml.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "core/path.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/table.h"
#include "serde/files/tensor_file.h"

namespace sluice {
namespace {

// Takes the keys of one TOML table, and keeps the first error.
class ConfigSection {
 public:
  explicit ConfigSection(const toml::table& table) : table_(table) {}

  // Null if the key is absent.
  const toml::node* Take(std::string_view key) {
    known_.push_back(key);
    return table_.get(key);
  }

  // Leaves `out` as it is, and returns false, if the key is absent or has the wrong type.
  template <typename T>
  bool Read(std::string_view key, T& out) {
    const toml::node* node = Take(key);
    if (node == nullptr) return false;
    const std::string_view expected = Convert(*node, out);
    if (!expected.empty()) status_.Update(At(*node, InvalidArgument(key, " must be ", expected)));
    return expected.empty();
  }

  // Also refuses the keys that nobody took.
  absl::Status Finish() const {
    for (const auto& [key, node] : table_) {
      if (std::find(known_.begin(), known_.end(), key.str()) != known_.end()) continue;
      std::string list;
      for (const std::string_view name : known_) list += Cat(list.empty() ? "" : ", ", name);
      return At(node,
                InvalidArgument("unknown key ", Quote(key.str()), "; the keys here are ", list));
    }
    return status_;
  }

  template <typename... Args>
  static absl::Status At(const toml::node& node, const absl::Status& status, const Args&... what) {
    // Only text that is no file has a source's name, and it has no lines to speak of.
    if (node.source().path != nullptr) return status;
    return Annotate(status, "line ", node.source().begin.line, what...);
  }

 private:
  // Each returns what it expected, or nothing on success.

  static std::string_view Convert(const toml::node& node, std::string& out) {
    out = node.value_or(out);
    return node.is_string() ? "" : "a string in quotes";
  }

  static std::string_view Convert(const toml::node& node, bool& out) {
    out = node.value_or(out);
    return node.is_boolean() ? "" : "true or false";
  }

  static std::string_view Convert(const toml::node& node, double& out) {
    out = node.value_or(out);
    return node.value<double>() ? "" : "a number";
  }

  template <std::integral T>
  static std::string_view Convert(const toml::node& node, T& out) {
    const std::optional<T> value = node.is_integer() ? node.value<T>() : std::nullopt;
    out = value.value_or(out);
    return value ? "" : node.is_integer() ? "within its range" : "a whole number";
  }

  static std::string_view Convert(const toml::node& node, std::vector<int64_t>& out) {
    const toml::array* array = node.as_array();
    if (array == nullptr || !(array->empty() || array->is_homogeneous<int64_t>())) {
      return "a list of whole numbers";
    }
    for (const toml::node& item : *array) out.push_back(item.value_or(int64_t{0}));
    return "";
  }

  static std::string_view Convert(const toml::node& node, std::vector<std::string>& out) {
    const toml::array* array = node.as_array();
    if (array == nullptr || !array->is_homogeneous<std::string>()) {
      return "a list of one or more strings in quotes";
    }
    for (const toml::node& item : *array) out.push_back(item.value_or(std::string()));
    return "";
  }

  const toml::table& table_;
  std::vector<std::string_view> known_;
  absl::Status status_;
};

void ReadSettings(ConfigSection& section, Sgd& sgd) {
  section.Read("momentum", sgd.momentum);
  section.Read("nesterov", sgd.nesterov);
  section.Read("weight_decay", sgd.weight_decay);
}

void ReadSettings(ConfigSection& section, Adagrad& adagrad) {
  section.Read("eps", adagrad.eps);
  section.Read("initial_accumulator", adagrad.initial_accumulator);
  section.Read("row_wise", adagrad.row_wise);
}

template <typename AnyAdam>
void ReadSettings(ConfigSection& section, AnyAdam& adam) {
  section.Read("beta1", adam.beta1);
  section.Read("beta2", adam.beta2);
  section.Read("eps", adam.eps);
  section.Read("weight_decay", adam.weight_decay);
  if constexpr (std::is_same_v<AnyAdam, Adam>) section.Read("fluid_epsilon", adam.fluid_epsilon);
}

void ReadSettings(ConfigSection& section, Ftrl& ftrl) {
  section.Read("l1", ftrl.l1);
  section.Read("l2", ftrl.l2);
  section.Read("lr_power", ftrl.lr_power);
}

absl::StatusOr<Optimizer> ParseOptimizer(const toml::node& node) {
  const std::map<std::string, Optimizer> defaults = {{"sgd", Sgd{}},
                                                     {"adagrad", Adagrad{}},
                                                     {"adam", Adam{}},
                                                     {"adamw", AdamW{}},
                                                     {"ftrl", Ftrl{}}};
  const auto found = defaults.find(toml::node_view(node)["type"].value_or(std::string()));
  if (found == defaults.end()) {
    return ConfigSection::At(
        node, InvalidArgument(
                  R"(an optimizer needs type = "sgd", "adagrad", "adam", "adamw" or "ftrl")"));
  }
  ConfigSection section(*node.as_table());
  section.Take("type");
  Optimizer optimizer = found->second;
  std::visit(
      [&](auto& chosen) {
        section.Read("lr", chosen.lr);
        ReadSettings(section, chosen);
      },
      optimizer);
  RETURN_IF_ERROR(section.Finish());
  RETURN_IF_ERROR(ConfigSection::At(node, CheckOptimizer(optimizer)));
  return optimizer;
}

// The keys of a [[variables]] entry that say where its value comes from.
struct ValueSource {
  std::optional<Dims> dims;
  std::optional<double> value;
  std::optional<std::string> file;
  std::optional<std::string> tensor;
  std::optional<std::vector<int64_t>> rows;
};

absl::StatusOr<const TensorRecord*> PickRecord(const TensorFile& file, const std::string& name,
                                               const ValueSource& source) {
  if (!source.tensor && file.records().size() == 1) return &file.records()[0];
  const std::string wanted = source.tensor.value_or(name);
  for (const TensorRecord& record : file.records()) {
    if (record.name == wanted) return &record;
  }
  return NotFound(Quote(*source.file), " has no tensor ", Quote(wanted),
                  "; set tensor to a name that `sluice inspect` lists");
}

absl::StatusOr<Variable> ReadRows(const TensorFile& file, const TensorRecord& record,
                                  const std::vector<int64_t>& rows) {
  RETURN_IF_ERROR(record.fault);
  if (record.kind != VariableKind::kLoDTensor || rows.size() != 2 || rows[0] < 0 ||
      rows[0] > rows[1] || rows[1] > RowCount(record.dims) || record.dims.empty()) {
    return InvalidArgument("rows is ", FormatDims(rows),
                           " but must be [begin, end] within a dense tensor; the file has ",
                           NameOf(record.kind), " ", FormatDims(record.dims));
  }
  ASSIGN_OR_RETURN(const Variable whole, file.View(record));
  return SliceRows(std::get<LoDTensor>(whole), rows[0], rows[1]).CopyTo(Place::Host());
}

class ConfigReader {
 public:
  ConfigReader(std::filesystem::path folder, uint64_t max_bytes)
      : folder_(std::move(folder)), bytes_left_(max_bytes) {}

  absl::StatusOr<ServerConfig> Read(const toml::table& root) && {
    ConfigSection section(root);
    const toml::node* optimizers = section.Take("optimizers");
    const toml::node* variables = section.Take("variables");
    const toml::node* tables = section.Take("tables");
    const toml::node* imports = section.Take("imports");
    RETURN_IF_ERROR(section.Finish());
    if (optimizers != nullptr) RETURN_IF_ERROR(ReadOptimizers(*optimizers));
    RETURN_IF_ERROR(ReadEntries(variables, "variables", &ConfigReader::ReadVariable));
    RETURN_IF_ERROR(ReadEntries(tables, "tables", &ConfigReader::ReadTable));
    RETURN_IF_ERROR(ReadEntries(imports, "imports", &ConfigReader::ReadImport));
    return std::move(config_);
  }

 private:
  absl::Status ReadOptimizers(const toml::node& node) {
    if (!node.is_table()) {
      return ConfigSection::At(node, InvalidArgument("write each optimizer as [optimizers.NAME]"));
    }
    for (const auto& [name, settings] : *node.as_table()) {
      ASSIGN_OR_RETURN(optimizers_[std::string(name.str())], ParseOptimizer(settings));
    }
    return absl::OkStatus();
  }

  absl::Status ReadEntries(const toml::node* node, std::string_view key,
                           absl::Status (ConfigReader::*read)(const toml::table&)) {
    if (node == nullptr || (node->is_array() && node->as_array()->empty())) return absl::OkStatus();
    if (!node->is_array_of_tables()) {
      return ConfigSection::At(*node, InvalidArgument("begin each entry with [[", key, "]]"));
    }
    for (const toml::node& entry : *node->as_array()) {
      RETURN_IF_ERROR((this->*read)(*entry.as_table()));
    }
    return absl::OkStatus();
  }

  absl::Status Claim(const std::string& name) {
    if (name.empty()) return InvalidArgument("the entry needs a name");
    RETURN_IF_ERROR(CheckPath(name));
    if (!names_.insert(name).second) return InvalidArgument(Quote(name), " is declared twice");
    return absl::OkStatus();
  }

  // A name from [optimizers], or the settings themselves.
  absl::StatusOr<Optimizer> FindOptimizer(const toml::node& node) const {
    if (!node.is_string()) return ParseOptimizer(node);
    const std::string& name = node.as_string()->get();
    if (const auto found = optimizers_.find(name); found != optimizers_.end()) return found->second;
    return ConfigSection::At(
        node, InvalidArgument("optimizer ", Quote(name), " has no section under [optimizers]"));
  }

  absl::Status ReadVariable(const toml::table& table) {
    ConfigSection section(table);
    ServerConfig::VariableEntry entry;
    ValueSource source;
    const auto read = [&]<typename T>(std::string_view key, std::optional<T>& out) {
      if (T value{}; section.Read(key, value)) out = std::move(value);
    };
    section.Read("name", entry.name);
    read("dims", source.dims);
    read("value", source.value);
    read("file", source.file);
    read("tensor", source.tensor);
    read("rows", source.rows);
    const toml::node* optimizer = section.Take("optimizer");
    RETURN_IF_ERROR(section.Finish());
    RETURN_IF_ERROR(ConfigSection::At(table, Claim(entry.name)));
    if (optimizer != nullptr) {
      ASSIGN_OR_RETURN(entry.optimizer, FindOptimizer(*optimizer));
    }
    RETURN_IF_ERROR(ConfigSection::At(table, Load(source, entry), ": ", Quote(entry.name)));
    config_.variables.push_back(std::move(entry));
    return absl::OkStatus();
  }

  absl::Status Load(const ValueSource& source, ServerConfig::VariableEntry& entry) {
    ASSIGN_OR_RETURN(entry.value, source.file ? FromFile(source, entry.name) : Constant(source));
    auto* dense = std::get_if<LoDTensor>(&entry.value);
    const LoDTensor& values = dense ? *dense : std::get<SelectedRows>(entry.value).value();
    if (source.dims && *source.dims != values.dims()) {
      return InvalidArgument("dims is ", FormatDims(*source.dims), " but the file gives ",
                             FormatDims(values.dims()));
    }
    if (!entry.optimizer) return absl::OkStatus();
    if (dense == nullptr) return InvalidArgument("a parameter must be dense, not selected_rows");
    ASSIGN_OR_RETURN(*dense, ConvertFloats(*dense, DType::kFloat32));
    if (!AllFinite(*dense)) return InvalidArgument("the initial value holds NaN or infinity");
    return absl::OkStatus();
  }

  absl::StatusOr<Variable> Constant(const ValueSource& source) {
    if (source.tensor || source.rows) return InvalidArgument("tensor and rows need a file");
    if (!source.dims) return InvalidArgument("the variable needs dims or a file");
    ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(DType::kFloat32, *source.dims));
    if (bytes > bytes_left_) {
      return ResourceExhausted("dims ", FormatDims(*source.dims), " take ", FormatBytes(bytes),
                               " but the server has ", FormatBytes(bytes_left_),
                               " left; raise --max-memory");
    }
    bytes_left_ -= bytes;
    ASSIGN_OR_RETURN(LoDTensor tensor, LoDTensor::Allocate(DType::kFloat32, *source.dims));
    std::fill_n(tensor.span<float>().data(), tensor.numel(), source.value.value_or(0));
    return tensor;
  }

  absl::StatusOr<Variable> FromFile(const ValueSource& source, const std::string& name) const {
    if (source.value) return InvalidArgument("give either value or file, not both");
    ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(folder_ / *source.file));
    ASSIGN_OR_RETURN(const TensorRecord* record, PickRecord(file, name, source));
    return source.rows ? ReadRows(file, *record, *source.rows) : file.Read(*record);
  }

  absl::Status ReadTable(const toml::table& table) {
    ConfigSection section(table);
    ServerConfig::TableEntry entry;
    TableOptions& options = entry.options;
    std::string when_full = "refuse";
    section.Read("name", entry.name);
    section.Read("width", options.width);
    section.Read("height", options.height);
    section.Read("init_scale", options.init_scale);
    section.Read("seed", options.seed);
    section.Read("admit_after", options.admit_after);
    section.Read("evict_after_idle_steps", options.evict_after_idle_steps);
    section.Read("max_bytes", options.max_bytes);
    section.Read("when_full", when_full);
    if (int64_t id = 0; section.Read("padding_id", id)) options.padding_id = id;
    const toml::node* optimizer = section.Take("optimizer");
    RETURN_IF_ERROR(section.Finish());
    RETURN_IF_ERROR(ConfigSection::At(table, Claim(entry.name)));
    const auto in_entry = [&](const absl::Status& status) {
      return ConfigSection::At(table, status, ": ", Quote(entry.name));
    };
    if (optimizer == nullptr) return in_entry(InvalidArgument("a table needs an optimizer"));
    ASSIGN_OR_RETURN(options.optimizer, FindOptimizer(*optimizer));
    if (when_full == "evict") {
      options.when_full = TableOptions::WhenFull::kEvict;
    } else if (when_full != "refuse") {
      return in_entry(
          InvalidArgument(R"(when_full must be "refuse" or "evict", not )", Quote(when_full)));
    }
    RETURN_IF_ERROR(in_entry(CheckTableOptions(options)));
    config_.tables.push_back(std::move(entry));
    return absl::OkStatus();
  }

  absl::Status ReadImport(const toml::table& table) {
    ConfigSection section(table);
    ServerConfig::ImportEntry entry;
    section.Read("file", entry.file);
    section.Read("names", entry.names);
    RETURN_IF_ERROR(section.Finish());
    if (entry.file.empty())
      return ConfigSection::At(table, InvalidArgument("an import needs a file"));
    entry.file = folder_ / entry.file;
    config_.imports.push_back(std::move(entry));
    return absl::OkStatus();
  }

  const std::filesystem::path folder_;
  uint64_t bytes_left_;
  std::map<std::string, Optimizer> optimizers_;
  std::set<std::string> names_;
  ServerConfig config_;
};

absl::StatusOr<ServerConfig> ParseConfigFile(const std::string& path, uint64_t max_bytes) {
  std::ifstream file(path, std::ios::binary);
  if (std::error_code ignored; !file || std::filesystem::is_directory(path, ignored)) {
    return NotFound("cannot be read: ", std::generic_category().message(file ? EISDIR : errno));
  }
  // toml++ seeks in a stream, which a pipe cannot do.
  const std::string text(std::istreambuf_iterator<char>(file), {});
  if (!IsUtf8(text)) return InvalidArgument("is not UTF-8 text, as TOML must be");
  try {
    return ConfigReader(std::filesystem::path(path).parent_path(), max_bytes)
        .Read(toml::parse(text));
  } catch (const toml::parse_error& error) {
    return InvalidArgument("line ", error.source().begin.line, ": ", error.description());
  }
}

}  // namespace

absl::StatusOr<Optimizer> ParseOptimizerWords(const std::string& type,
                                              const std::vector<std::string>& settings) {
  std::string text = Cat("type = ", toml::value(type));
  try {
    for (const std::string& setting : settings) text += '\n' + setting;
    return ParseOptimizer(toml::parse(text, std::string_view("words")));
  } catch (const toml::parse_error& error) {
    const size_t word = std::clamp<size_t>(error.source().begin.line, 2, settings.size() + 1) - 2;
    return InvalidArgument(Quote(settings.at(word)),
                           " is not a new KEY=VALUE, such as lr=0.01: ", error.description());
  }
}

absl::StatusOr<ServerConfig> ReadServerConfig(const std::string& path, uint64_t max_bytes) {
  absl::StatusOr<ServerConfig> config = ParseConfigFile(path, max_bytes);
  RETURN_IF_ERROR(Annotate(config.status(), "config ", Quote(path)));
  return config;
}

}  // namespace sluice
