#include "trainer/learn/model_file.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/hash.h"
#include "core/status.h"
#include "core/text.h"
#include "serde/files/file_io.h"
#include "serde/files/tensor_file.h"

namespace sluice::trainer {
namespace {

constexpr int64_t kModelFormat = 1;
// This int64 tensor holds the format, the seed, the embedding's dim, and the widths of the hidden
// layers.
constexpr const char* kSettings = "settings";
constexpr size_t kFixedSettings = 3;
// This uint8 tensor holds the schema as JSON text.
constexpr const char* kSchema = "schema";

std::string_view BytesOf(const LoDTensor& tensor) {
  return {tensor.span<char>().data(), tensor.buffer().size()};
}

std::vector<NamedVariable> SortedWeights(const Model& model) {
  const std::span<const int64_t> ids = model.table.rows();
  std::vector<NamedVariable> weights = {
      {kTable, model.table.value()},
      {kTableIds, LoDTensor::FromVector(std::vector<int64_t>(ids.begin(), ids.end()))}};
  for (const Parameter& parameter : model.dense)
    weights.push_back({parameter.name, parameter.value});
  std::sort(weights.begin(), weights.end(),
            [](const NamedVariable& a, const NamedVariable& b) { return a.name < b.name; });
  return weights;
}

absl::StatusOr<LoDTensor> SavedTensor(const std::vector<NamedVariable>& file,
                                      const std::string& name, DType dtype) {
  for (const NamedVariable& variable : file) {
    const auto* tensor = std::get_if<LoDTensor>(&variable.value);
    if (variable.name == name && tensor != nullptr && tensor->dtype() == dtype) return *tensor;
  }
  return InvalidArgument("not a model that --save wrote: it has no ", NameOf(dtype), " tensor ",
                         Quote(name));
}

absl::StatusOr<LoDTensor> SavedWeights(const std::vector<NamedVariable>& file,
                                       const std::string& name, const Dims& dims) {
  ASSIGN_OR_RETURN(LoDTensor tensor, SavedTensor(file, name, DType::kFloat32));
  if (tensor.dims() == dims) return tensor;
  return InvalidArgument(Quote(name), " has dims ", FormatDims(tensor.dims()), ", not ",
                         FormatDims(dims));
}

absl::StatusOr<Architecture> SavedArchitecture(const std::vector<NamedVariable>& file) {
  ASSIGN_OR_RETURN(const LoDTensor tensor, SavedTensor(file, kSettings, DType::kInt64));
  const std::span<const int64_t> settings = tensor.span<int64_t>();
  if (settings.size() < kFixedSettings || settings[0] != kModelFormat) {
    return InvalidArgument("this trainer reads only models of format ", kModelFormat);
  }
  ASSIGN_OR_RETURN(const LoDTensor json, SavedTensor(file, kSchema, DType::kUInt8));
  ASSIGN_OR_RETURN(data::Schema schema, data::Schema::FromJson(BytesOf(json)));
  return Architecture{.schema = std::move(schema),
                      .embedding_dim = settings[2],
                      .hidden = {settings.begin() + kFixedSettings, settings.end()},
                      .seed = static_cast<uint64_t>(settings[1])};
}

absl::StatusOr<Model> SavedModel(const std::vector<NamedVariable>& file) {
  ASSIGN_OR_RETURN(const Architecture architecture, SavedArchitecture(file));
  ASSIGN_OR_RETURN(Model model, InitialModel(architecture));
  for (Parameter& parameter : model.dense) {
    ASSIGN_OR_RETURN(parameter.value, SavedWeights(file, parameter.name, parameter.value.dims()));
  }
  ASSIGN_OR_RETURN(const LoDTensor ids, SavedTensor(file, kTableIds, DType::kInt64));
  ASSIGN_OR_RETURN(LoDTensor rows,
                   SavedWeights(file, kTable, {ids.numel(), model.table.value().dims()[1]}));
  ASSIGN_OR_RETURN(model.table, SelectedRows::Wrap(ids.buffer(), 0, std::move(rows)));
  return model;
}

}  // namespace

std::string Digest(const Model& model) {
  uint64_t hash = 0;
  for (const NamedVariable& weight : SortedWeights(model)) {
    hash = HashBytes(BytesOf(std::get<LoDTensor>(weight.value)), HashBytes(weight.name, hash));
  }
  return absl::StrCat(absl::Hex(hash, absl::kZeroPad16));
}

absl::Status SaveModel(const Model& model, const std::string& path) {
  const Architecture& architecture = model.architecture;
  std::vector<int64_t> settings = architecture.hidden;
  settings.insert(settings.begin(), {kModelFormat, static_cast<int64_t>(architecture.seed),
                                     architecture.embedding_dim});
  const std::string json = architecture.schema.ToJson();
  std::vector<NamedVariable> file = SortedWeights(model);
  file.push_back({kSettings, LoDTensor::FromVector(std::move(settings))});
  file.push_back({kSchema, LoDTensor::FromVector(std::vector<uint8_t>(json.begin(), json.end()))});
  return WriteTensorFile(path, file, FileFormat::kSafetensors);
}

absl::StatusOr<Model> LoadModel(const std::string& path) {
  ASSIGN_OR_RETURN(const std::vector<NamedVariable> file, ReadTensorFile(path));
  absl::StatusOr<Model> model = SavedModel(file);
  if (!model.ok()) return Annotate(model.status(), path);
  return model;
}

absl::Status WriteText(const std::string& path, std::string text) {
  return files::ReplaceFile(path, {Buffer(text.data(), text.size(), Place::Host(), nullptr)});
}

}  // namespace sluice::trainer
