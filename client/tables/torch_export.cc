#include "client/tables/torch_export.h"

#include <nlohmann/json.hpp>

#include "core/resume_scope.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/table_options.h"

namespace sluice {
namespace {

using Json = nlohmann::json;

std::string NameOfRecord(int model) { return Cat(kResumeScope, "torch.model", model - 1); }

// Gives every row up to the table's height, with the first values where it has none.
absl::Status ProduceWholeTable(const SortedRows& table, const TableOptions& options,
                               const ByteSink& sink) {
  std::vector<float> first(options.width);
  int64_t next = 0;
  const auto fill_up_to = [&](int64_t end) {
    for (; next < end; ++next) {
      InitialRow(options, next, first.data());
      RETURN_IF_ERROR(sink(std::as_bytes(std::span(first))));
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(table.ReadRows([&](int64_t id, std::span<const std::byte> values) {
    if (id < 0 || id >= options.height)
      return OutOfRange("row ", id, " is outside height ", options.height);
    RETURN_IF_ERROR(fill_up_to(id));
    ++next;
    return sink(values);
  }));
  return fill_up_to(options.height);
}

class StateDict {
 public:
  StateDict(const Weights& weights, std::string record)
      : weights_(weights), record_(std::move(record)) {}

  absl::StatusOr<std::vector<StreamedTensor>> Assemble() && {
    ASSIGN_OR_RETURN(const LoDTensor text, FindTensor(record_));
    const auto characters = text.span<const char>();
    try {
      const Json record = Json::parse(characters.begin(), characters.end());
      for (const Json& entry : record.at("tensors")) {
        const std::string key = entry.at("key");
        if (entry.at("saved")) RETURN_IF_ERROR(Annotate(Add(key, entry), Quote(key)));
      }
    } catch (const Json::exception& error) {
      return DataLoss(Quote(record_), " is malformed: ", error.what());
    }
    return std::move(tensors_);
  }

 private:
  absl::StatusOr<LoDTensor> FindTensor(const std::string& name) const {
    const auto found = weights_.find(name);
    const auto* value = found != weights_.end() ? std::get_if<Variable>(&found->second) : nullptr;
    if (value == nullptr || !std::holds_alternative<LoDTensor>(*value))
      return NotFound("the job has no tensor ", Quote(name));
    return std::get<LoDTensor>(*value);
  }

  static absl::StatusOr<DType> DTypeOf(const Json& entry) {
    const std::string name = entry.at("dtype");
    if (absl::StatusOr<DType> dtype = DTypeFromName(name); dtype.ok()) return dtype;
    return Unimplemented("it is ", name,
                         ", which cannot be exported; save the model's state_dict instead");
  }

  absl::Status Add(const std::string& key, const Json& entry) {
    ASSIGN_OR_RETURN(const DType dtype, DTypeOf(entry));
    const Dims dims = entry.at("dims");
    if (entry.contains("parameter")) return AddParameter(key, entry, dtype, dims);
    if (!entry.contains("offset") && !entry.contains("stored")) {
      return FailedPrecondition(
          "the servers do not keep it, as it is sparse or the frozen weights are too large; ",
          "save the model's state_dict, or train with a higher sluice.torch.set_max_copy_bytes");
    }
    ASSIGN_OR_RETURN(const LoDTensor bytes,
                     FindTensor(entry.value("stored", record_ + ".buffers")));
    ASSIGN_OR_RETURN(const uint64_t size, ByteSize(dtype, dims));
    const uint64_t offset = entry.value("offset", uint64_t{0});
    const Buffer& all = bytes.buffer();
    if (offset > all.size() || size > all.size() - offset) return DataLoss("its bytes are missing");
    tensors_.push_back({key, dtype, dims, [part = all.Slice(offset, size)](const ByteSink& sink) {
                          return sink({part.data(), part.size()});
                        }});
    return absl::OkStatus();
  }

  absl::Status AddParameter(const std::string& key, const Json& entry, DType dtype,
                            const Dims& dims) {
    const std::string name = entry.at("parameter");
    const auto found = weights_.find(name);
    const auto* table = found != weights_.end() ? std::get_if<SortedRows>(&found->second) : nullptr;
    if (table == nullptr) {
      ASSIGN_OR_RETURN(LoDTensor value, FindTensor(name));
      if (dtype == DType::kComplex64 || dtype == DType::kComplex128) {
        // It trains as pairs of float32.
        ASSIGN_OR_RETURN(value, LoDTensor::Wrap(DType::kComplex64, dims, value.buffer()));
      }
      tensors_.push_back(StreamedTensor::Of(key, value));
    } else if (RowCount(dims) == 0) {
      AppendSortedTable(key, *table, tensors_);
    } else {
      TableOptions options = {.width = table->width(),
                              .height = RowCount(dims),
                              .init_scale = entry.at("init_scale"),
                              .seed = entry.at("seed")};
      if (!entry.at("padding_id").is_null())
        options.padding_id = entry.at("padding_id").get<int64_t>();
      tensors_.push_back({key, DType::kFloat32, Dims{options.height, options.width},
                          [table, options](const ByteSink& sink) {
                            return ProduceWholeTable(*table, options, sink);
                          }});
    }
    return absl::OkStatus();
  }

  const Weights& weights_;
  const std::string record_;
  std::vector<StreamedTensor> tensors_;
};

}  // namespace

absl::StatusOr<std::vector<VariableInfo>> WriteTorchExport(const std::string& path,
                                                           const Weights& weights,
                                                           std::optional<int> model) {
  if (!weights.contains(NameOfRecord(model.value_or(1)))) {
    return NotFound("sluice.torch has left no description of ",
                    model ? Cat("model ", *model) : "a model",
                    " in this job; one that release 1 trained gets it when it is resumed");
  }
  if (!model && weights.contains(NameOfRecord(2))) {
    return InvalidArgument(
        "the job has several models; choose one with --model, in the order of their optimizers");
  }
  ASSIGN_OR_RETURN(const std::vector<StreamedTensor> tensors,
                   StateDict(weights, NameOfRecord(model.value_or(1))).Assemble());
  RETURN_IF_ERROR(WriteSafetensors(path, tensors));
  return InfosOf(tensors);
}

}  // namespace sluice
