#include "server/checkpoint/snapshot.h"

#include <utility>

#include "core/hash.h"
#include "core/log.h"
#include "core/status.h"
#include "core/text.h"
#include "params/sum.h"
#include "server/checkpoint/file_format.h"
#include "transport/messages/declarations.h"

namespace sluice::checkpoint {
namespace {

void WriteJob(const JobImage& job, v1::Manifest& manifest) {
  manifest.set_step(job.step);
  for (const TrainerImage& image : job.trainers) {
    v1::Trainer& trainer = *manifest.add_trainers();
    trainer.set_rank(image.rank);
    trainer.set_steps(image.steps);
    trainer.set_open_pushes(image.open_pushes);
    trainer.set_position(image.position);
    trainer.set_finished(image.finished);
  }
}

absl::StatusOr<v1::Upload> WriteUpload(const UploadImage& staged, FileWriter& writer) {
  v1::Upload upload;
  upload.set_id(staged.id);
  upload.set_subject(staged.subject);
  upload.set_commit(staged.commit);
  upload.set_superseded(staged.superseded);
  upload.set_version(staged.version);
  upload.set_base(staged.base);
  for (const UploadImage::Part& image : staged.parts) {
    v1::Upload::Part& part = *upload.add_parts();
    part.set_changed(image.changed);
    part.set_is_delta(image.is_delta);
    if (image.saved != nullptr) {
      ASSIGN_OR_RETURN(*part.mutable_value(), writer.Copy(*image.saved->file, image.saved->array));
    } else {
      ASSIGN_OR_RETURN(const Variable value, image.read ? image.read() : image.variable.value);
      *part.mutable_value() = writer.Add(image.variable.name, value);
    }
  }
  return upload;
}

void WriteVersion(const std::string& subject, const StoredVersion& one, FileWriter& writer,
                  v1::Earlier::Version& version) {
  version.set_version(one.version);
  version.set_exists(one.exists);
  if (one.whole) *version.mutable_whole() = writer.Add(subject, *one.whole);
  *version.mutable_placements() = one.placements;
}

absl::Status WriteStore(const ServerImage& image, FileWriter& writer, v1::Manifest& manifest) {
  manifest.set_commits(image.commits);
  for (const StoredImage& variable : image.stored) {
    v1::Stored& stored = *manifest.add_stored();
    stored.set_version(variable.version);
    if (const auto* whole = std::get_if<Variable>(&variable.content)) {
      *stored.mutable_whole() = writer.Add(variable.name, *whole);
    } else {
      *stored.mutable_split() = std::get<sluice::v1::Placement>(variable.content);
    }
  }
  for (const PublicationImage& published : image.publications) {
    v1::Publication& publication = *manifest.add_publications();
    publication.set_scope(published.scope);
    publication.set_version(published.version);
    publication.set_dropped(published.dropped);
    *publication.mutable_variables() = published.variables;
    publication.set_keep(published.keep);
    for (const StoredVersion& one : published.history)
      WriteVersion(published.scope, one, writer, *publication.add_history());
  }
  for (const UploadImage& staged : image.uploads) {
    absl::StatusOr<v1::Upload> upload = WriteUpload(staged, writer);
    if (upload.ok()) {
      *manifest.add_uploads() = *std::move(upload);
    } else if (!absl::IsDataLoss(upload.status()) && !staged.superseded) {
      return upload.status();
    } else {
      LogWarning(Cat("an earlier version of ", Quote(staged.subject),
                     " is left out of the checkpoint: ", upload.status().message()));
    }
  }
  for (const auto& [subject, versions] : image.earlier) {
    v1::Earlier& earlier = *manifest.add_earlier();
    earlier.set_subject(subject);
    for (const StoredVersion& one : versions)
      WriteVersion(subject, one, writer, *earlier.add_versions());
  }
  return absl::OkStatus();
}

void WriteDense(const DenseSnapshot& snapshot, FileWriter& writer, v1::Dense& dense) {
  const std::string& name = dense.declaration().name();
  *dense.mutable_optimizer() = EncodeOptimizer(snapshot.optimizer);
  dense.set_steps(snapshot.steps);
  dense.set_optimizer_start(snapshot.optimizer_start);
  *dense.mutable_value() = writer.Add(name, snapshot.value);
  for (const LoDTensor& state : snapshot.state) *dense.add_state() = writer.Add(name, state);
}

// Nothing if the table is better saved whole.
std::optional<uint64_t> BytesOfIncrement(const TableSnapshot& table) {
  // Reading a file's pieces of every shard takes about as long as this many bytes of rows.
  constexpr uint64_t kBytesOfOverhead = 32 * kKiB;
  if (!table.knows_changes()) return std::nullopt;
  const uint64_t bytes = table.BytesOfChanges() + kBytesOfOverhead;
  return bytes < table.BytesOfAll() / 2 ? std::optional(bytes) : std::nullopt;
}

absl::Status WriteTable(const TableSnapshot& snapshot, FileWriter& writer, v1::Table& table) {
  *table.mutable_optimizer() = EncodeOptimizer(snapshot.options().optimizer);
  table.set_steps(snapshot.steps());
  table.set_optimizer_start(snapshot.optimizer_start());
  table.set_rows(snapshot.rows());
  for (int number = 0; number < kShards && writer.ok(); ++number) {
    RETURN_IF_ERROR(snapshot.ReadPieces(number, table.incremental(), [&](const ShardImage& piece) {
      if (piece.empty()) return absl::OkStatus();
      v1::Table::Shard& shard = *table.add_shards();
      shard.set_number(number);
      *shard.mutable_ids() = writer.Add("ids", piece.ids);
      *shard.mutable_idle() = writer.Add("idle", piece.idle);
      *shard.mutable_rows() = writer.Add("rows", piece.rows);
      *shard.mutable_candidates() = writer.Add("candidates", piece.candidates);
      return absl::OkStatus();
    }));
    const std::span<const int64_t> ids = snapshot.RemovedIds(number);
    if (!table.incremental() || ids.empty()) continue;
    v1::Table::Removed& removed = *table.add_removed();
    removed.set_shard(number);
    *removed.mutable_ids() =
        writer.Add("removed", LoDTensor::FromVector<int64_t>({ids.begin(), ids.end()}));
  }
  return absl::OkStatus();
}

}  // namespace

Snapshot::Snapshot(ServerImage image, Purpose purpose) : image_(std::move(image)) {
  for (const ParameterPtr& declared : image_.parameters) {
    const std::shared_ptr<Table> table = declared->table();
    declarations_.push_back(declared->declaration());
    dense_.push_back(table == nullptr ? declared->dense()->Snapshot() : DenseSnapshot());
    tables_.emplace_back();
    if (table == nullptr) continue;
    tables_.back() = purpose == Purpose::kCopy ? table->Snapshot() : table->SnapshotWithChanges();
  }
}

Snapshot::Increment Snapshot::MeasureIncrement() const {
  Increment increment;
  for (const std::unique_ptr<TableSnapshot>& table : tables_) {
    const std::optional<uint64_t> changes = table ? BytesOfIncrement(*table) : std::nullopt;
    if (!changes) continue;
    increment.all_rows += table->BytesOfAll();
    increment.changes += *changes;
  }
  return increment;
}

uint64_t Snapshot::ParameterBytes() const {
  uint64_t bytes = 0;
  for (const ParameterPtr& declared : image_.parameters) bytes += declared->parameter()->bytes();
  return bytes;
}

uint64_t Snapshot::DenseValueBytes() const {
  uint64_t bytes = 0;
  for (const DenseSnapshot& block : dense_) bytes += block.value.buffer().size();
  return bytes;
}

uint64_t Snapshot::StoredBytes() const {
  uint64_t bytes = 0;
  for (const StoredImage& stored : image_.stored) {
    if (const auto* value = std::get_if<Variable>(&stored.content))
      bytes += params::BytesOf(*value);
  }
  for (const UploadImage& upload : image_.uploads) {
    for (const UploadImage::Part& part : upload.parts)
      bytes += params::BytesOf(part.variable.value) + part.bytes_to_read;
  }
  return bytes;
}

absl::StatusOr<WrittenFile> Snapshot::Write(ServerIndex server, const v1::Preamble& preamble,
                                            BufferedWriter out) && {
  FileWriter writer(std::move(out), preamble);
  v1::Manifest manifest;
  manifest.set_server_index(server.index);
  manifest.set_server_count(server.count);
  WriteJob(image_.job, manifest);
  for (size_t i = 0; i < dense_.size(); ++i) {
    const sluice::v1::Declare& declaration = declarations_[i];
    if (const std::unique_ptr<TableSnapshot> snapshot = std::move(tables_[i])) {
      v1::Table& table = *manifest.add_tables();
      *table.mutable_declaration() = declaration;
      table.set_incremental(preamble.bases_size() > 0 && BytesOfIncrement(*snapshot));
      RETURN_IF_ERROR(WriteTable(*snapshot, writer, table));
    } else {
      v1::Dense& dense = *manifest.add_dense();
      *dense.mutable_declaration() = declaration;
      WriteDense(std::exchange(dense_[i], {}), writer, dense);
    }
  }
  RETURN_IF_ERROR(WriteStore(std::exchange(image_, {}), writer, manifest));
  return writer.Finish(manifest);
}

}  // namespace sluice::checkpoint
