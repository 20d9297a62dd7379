#include "trainer/learn/model_file.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/hash.h"
#include "core/resume_scope.h"
#include "core/status.h"
#include "core/text.h"
#include "serde/files/file_io.h"
#include "serde/files/tensor_file.h"
#include "server/checkpoint/export.h"

namespace sluice::trainer {
namespace {

constexpr int64_t kModelFormat = 1;
// This int64 tensor holds the format, the seed, the embedding's dim, and the widths of the hidden
// layers.
constexpr const char* kSettings = "settings";
constexpr size_t kFixedSettings = 3;
// This uint8 tensor holds the schema as JSON text.
constexpr const char* kSchema = "schema";

// Checkpoints hold those two under this prefix.
std::string CheckpointPrefix() { return Cat(kResumeScope, "model."); }

std::string_view BytesOf(const LoDTensor& tensor) {
  return {tensor.span<char>().data(), tensor.buffer().size()};
}

LoDTensor IdsOfTable(const SelectedRows& table) {
  return LoDTensor::FromVector(std::vector<int64_t>(table.rows().begin(), table.rows().end()));
}

std::vector<NamedVariable> SortedWeights(const Model& model) {
  std::vector<NamedVariable> weights = {{kTable, model.table.value()},
                                        {kTableIds, IdsOfTable(model.table)}};
  for (const Parameter& parameter : model.dense)
    weights.push_back({parameter.name, parameter.value});
  std::sort(weights.begin(), weights.end(),
            [](const NamedVariable& a, const NamedVariable& b) { return a.name < b.name; });
  return weights;
}

std::vector<NamedVariable> ArchitectureTensors(const Architecture& architecture,
                                               const std::string& prefix) {
  std::vector<int64_t> settings = architecture.hidden;
  settings.insert(settings.begin(), {kModelFormat, static_cast<int64_t>(architecture.seed),
                                     architecture.embedding_dim});
  const std::string json = architecture.schema.ToJson();
  return {
      {prefix + kSettings, LoDTensor::FromVector(std::move(settings))},
      {prefix + kSchema, LoDTensor::FromVector(std::vector<uint8_t>(json.begin(), json.end()))}};
}

// Gives a checkpoint's variables the names and forms that they have in a model file.
std::vector<NamedVariable> AsInModelFile(std::vector<NamedVariable> checkpoint) {
  const std::string prefix = CheckpointPrefix();
  std::vector<NamedVariable> file;
  for (NamedVariable& variable : checkpoint) {
    if (variable.name.starts_with(prefix)) variable.name.erase(0, prefix.size());
    const auto* table = std::get_if<SelectedRows>(&variable.value);
    if (table == nullptr || variable.name != kTable) {
      file.push_back(std::move(variable));
      continue;
    }
    file.push_back({kTable, table->value()});
    file.push_back({kTableIds, IdsOfTable(*table)});
  }
  return file;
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
  const absl::StatusOr<LoDTensor> found = SavedTensor(file, kSettings, DType::kInt64);
  if (!found.ok()) {
    return InvalidArgument(found.status().message(),
                           "; a file of `sluice export` has no schema, so give the file of --save");
  }
  const LoDTensor& tensor = *found;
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
  std::vector<NamedVariable> file = SortedWeights(model);
  for (NamedVariable& tensor : ArchitectureTensors(model.architecture, "")) {
    file.push_back(std::move(tensor));
  }
  return WriteTensorFile(path, file, FileFormat::kSafetensors);
}

absl::StatusOr<Model> LoadModel(const std::string& path) {
  ASSIGN_OR_RETURN(const std::vector<NamedVariable> file, ReadTensorFile(path));
  absl::StatusOr<Model> model = SavedModel(file);
  if (!model.ok()) return Annotate(model.status(), path);
  return model;
}

std::vector<NamedVariable> ArchitectureForCheckpoints(const Architecture& architecture) {
  return ArchitectureTensors(architecture, CheckpointPrefix());
}

absl::StatusOr<Model> LoadCheckpointModel(const std::string& dir) {
  ASSIGN_OR_RETURN(CheckpointValues checkpoint, ReadCheckpointValues(dir));
  const std::vector<NamedVariable> file = AsInModelFile(std::move(checkpoint.variables));
  if (!SavedTensor(file, kSchema, DType::kUInt8).ok()) {
    return FailedPrecondition(dir, ": ", checkpoint.name,
                              " does not say how rows become features, ",
                              "because release 1 or another program wrote it; run that trainer's ",
                              "command again with --save FILE, and start from that file");
  }
  absl::StatusOr<Model> model = SavedModel(file);
  if (!model.ok()) return Annotate(model.status(), dir, ": ", checkpoint.name);
  return model;
}

absl::Status WriteText(const std::string& path, std::string text) {
  return files::ReplaceFile(path, {Buffer(text.data(), text.size(), Place::Host(), nullptr)});
}

}  // namespace sluice::trainer
