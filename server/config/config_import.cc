#include <algorithm>

#include "cluster/shard_map.h"
#include "core/log.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "serde/files/weights_reader.h"
#include "server/config/installing.h"
#include "transport/messages/declarations.h"

namespace sluice {
namespace {

class ShareImporter {
 public:
  ShareImporter(Engine& engine, const WeightsReader& reader, ServerIndex server)
      : engine_(engine), reader_(reader), server_(server.index), map_(server.count) {}

  absl::Status Import(const WeightsReader::Entry& entry) {
    using enum WeightsReader::Entry::Role;
    if (entry.role == kTable) return ImportTable(entry);
    ASSIGN_OR_RETURN(const Variable whole, reader_.ReadWhole(entry));
    if (entry.role == kParameter) return ImportParameter(entry.name, std::get<LoDTensor>(whole));
    v1::Request put;
    put.mutable_put();
    return map_.HomeOf(entry.name) == server_ ? Ask(put, entry.name, whole) : absl::OkStatus();
  }

 private:
  absl::Status Ask(const v1::Request& request, const std::string& name, const Variable& value) {
    std::vector<NamedVariable> values = {{name}};
    ASSIGN_OR_RETURN(values[0].value, ChargedCopy(value, engine_.budget()));
    return AskEngine(engine_, request, std::move(values));
  }

  absl::Status ImportParameter(const std::string& name, const LoDTensor& value) {
    const bool splits = value.buffer().size() >= kDefaultSplitBytes;
    const uint32_t parts = splits ? map_.PartsFor(RowCount(value.dims())) : 1;
    const std::optional<uint32_t> part = map_.PartOn(server_, name, parts);
    if (!part) return absl::OkStatus();
    v1::Request request;
    v1::Declare& declare = *request.mutable_declare() = EncodeDense(name, value.dims(), Sgd());
    declare.set_imported(true);
    declare.set_splits(splits);
    declare.set_parts(parts);
    declare.set_part(*part);
    return Ask(request, name, PartOfTensor(value, parts, *part));
  }

  absl::Status ImportTable(const WeightsReader::Entry& table) {
    const int64_t width = table.values.dims[1];
    v1::Request request;
    *request.mutable_declare() = EncodeTable(table.name, {.width = width});
    request.mutable_declare()->set_imported(true);
    RETURN_IF_ERROR(AskEngine(engine_, request, {}));
    request.mutable_edit()->set_kind(v1::Edit::SET_ROWS);
    request.mutable_edit()->add_names(table.name);
    return reader_.ReadBatches(table, [&](const SelectedRows& rows) {
      ASSIGN_OR_RETURN(SelectedRows own, RowsOnServer(map_, server_, rows));
      return AskEngine(engine_, request, {{table.name, std::move(own)}});
    });
  }

  Engine& engine_;
  const WeightsReader& reader_;
  const int server_;
  const ShardMap map_;
};

}  // namespace

absl::Status InstallImport(Engine& engine, const ServerConfig::ImportEntry& import) {
  ASSIGN_OR_RETURN(const WeightsReader reader, WeightsReader::Open(import.file, import.names));
  const ServerIndex server = engine.SettleIndex({0, 1});
  ShareImporter importer(engine, reader, server);
  for (const WeightsReader::Entry& entry : reader.entries()) {
    RETURN_IF_ERROR(Annotate(importer.Import(entry), import.file));
  }
  LogInfo(server.count > 1 ? Cat("imported its share of ", import.file)
                           : Cat("imported all of ", import.file,
                                 " as the job's only server; each of several needs --server-index "
                                 "and --server-count"));
  return absl::OkStatus();
}

}  // namespace sluice
