#include "server/store/uploads.h"

#include <cstring>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice {
namespace {

// A narrower row costs less to send than its id and its version cost to keep.
constexpr size_t kMinTrackedRowBytes = 32;

absl::StatusOr<SelectedRows> PickRows(const LoDTensor& tensor, std::vector<int64_t> rows) {
  Dims dims = tensor.dims();
  const size_t row_bytes = tensor.buffer().size() / dims[0];
  dims[0] = static_cast<int64_t>(rows.size());
  ASSIGN_OR_RETURN(const LoDTensor picked, LoDTensor::Allocate(tensor.dtype(), dims));
  for (size_t i = 0; i < rows.size(); ++i) {
    std::memcpy(picked.buffer().data() + i * row_bytes,
                tensor.buffer().data() + rows[i] * row_bytes, row_bytes);
  }
  return SelectedRows::Create(std::move(rows), tensor.dims()[0], picked);
}

}  // namespace

Uploads::Parts Uploads::CompareWithBase(StageCommand& stage) const {
  Parts parts;
  for (NamedVariable& part : stage.parts) {
    parts[part.name] = Compare(std::move(part.value), stage.version, Find(stage.base, part.name));
  }
  return parts;
}

absl::StatusOr<Change> Uploads::PrepareStage(const StageCommand& stage, uint64_t client,
                                             Parts parts) {
  MutexLock lock(mutex_);
  if (uploads_.contains(stage.upload)) {
    return AlreadyExists("upload ", stage.upload, " is staged already");
  }
  Upload upload{.subject = stage.subject,
                .client = client,
                .version = stage.version,
                .parts = std::move(parts)};
  return [this, id = stage.upload, upload = std::move(upload)]() mutable {
    MutexLock committing(mutex_);
    uploads_.emplace(id, std::move(upload));
  };
}

Change Uploads::PrepareSettle(const SettleCommand& settle) {
  return [this, &settle, freed = std::map<uint64_t, Upload>()]() mutable {
    const Clock::time_point began = Clock::now() - absl::ToChronoNanoseconds(settle.elapsed);
    MutexLock lock(mutex_);
    for (const SettleCommand::Outcome& outcome : settle.outcomes) {
      for (auto next = uploads_.begin(); next != uploads_.end();) {
        const auto current = next++;
        auto& [id, upload] = *current;
        if (upload.subject != outcome.subject) continue;
        if (id == outcome.upload) upload.commit = outcome.commit;
        if (IsUseless(id, upload, outcome, began)) freed.insert(uploads_.extract(current));
      }
    }
  };
}

bool Uploads::IsUseless(uint64_t id, const Upload& upload, const SettleCommand::Outcome& outcome,
                        Clock::time_point began) {
  if (id == outcome.upload) return outcome.commit == 0;
  if (upload.commit != 0) return upload.commit < outcome.commit;
  // A writer that died may have committed first, but then before this change began.
  return outcome.commit != 0 && upload.orphaned && *upload.orphaned < began;
}

absl::Status Uploads::Read(const FetchCommand::Part& wanted, uint64_t since, Reply& reply) const {
  const PartPtr part = Find(wanted.upload, wanted.name);
  if (part == nullptr) return NotFound("this server has no part of ", Quote(wanted.name));
  if (since != 0 && MayBeUndone(wanted.upload, since)) since = 0;
  if (since != 0 && part->changed <= since) return absl::OkStatus();
  Variable value = part->value;
  if (since != 0 && !part->row_changed.empty()) {
    std::vector<int64_t> rows;
    for (size_t row = 0; row < part->row_changed.size(); ++row) {
      if (part->row_changed[row] > since) rows.push_back(static_cast<int64_t>(row));
    }
    if (rows.size() <= part->row_changed.size() / 2) {
      ASSIGN_OR_RETURN(value, PickRows(std::get<LoDTensor>(part->value), std::move(rows)));
    }
  }
  reply.values.push_back({wanted.name, std::move(value)});
  reply.response.add_versions(part->changed);
  return absl::OkStatus();
}

void Uploads::Orphan(uint64_t client) {
  MutexLock lock(mutex_);
  for (auto& [id, upload] : uploads_) {
    if (upload.client == client) upload.orphaned = Clock::now();
  }
}

std::vector<UploadImage> Uploads::Export() const {
  std::vector<UploadImage> images;
  MutexLock lock(mutex_);
  for (const auto& [id, upload] : uploads_) {
    UploadImage& image = images.emplace_back(UploadImage{id, upload.subject, upload.commit});
    for (const auto& [name, part] : upload.parts) {
      image.parts.push_back({{name, part->value}, part->changed});
    }
  }
  return images;
}

void Uploads::Import(const std::vector<UploadImage>& images) {
  MutexLock lock(mutex_);
  for (const UploadImage& image : images) {
    Upload& upload = uploads_[image.id];
    upload = {.subject = image.subject, .commit = image.commit, .orphaned = Clock::now()};
    for (const auto& [variable, changed] : image.parts) {
      upload.parts[variable.name] = std::make_shared<Part>(Part{variable.value, changed});
    }
  }
}

void Uploads::Clear() {
  MutexLock lock(mutex_);
  for (const auto& [id, upload] : uploads_) {
    if (upload.version == 0) continue;
    undone_[upload.subject] = std::max(undone_[upload.subject], upload.version);
  }
  uploads_.clear();
}

bool Uploads::MayBeUndone(uint64_t upload, uint64_t version) const {
  MutexLock lock(mutex_);
  const auto found = uploads_.find(upload);
  const auto undone = found != uploads_.end() ? undone_.find(found->second.subject) : undone_.end();
  return undone != undone_.end() && version <= undone->second;
}

Uploads::PartPtr Uploads::Compare(Variable value, uint64_t version, const PartPtr& before) {
  auto part = std::make_shared<Part>(Part{std::move(value), version});
  const auto* now = std::get_if<LoDTensor>(&part->value);
  const auto* old = before != nullptr ? std::get_if<LoDTensor>(&before->value) : nullptr;
  if (now == nullptr || old == nullptr || now->dtype() != old->dtype() ||
      now->dims() != old->dims() || now->numel() == 0) {
    return part;
  }
  const std::byte* a = now->buffer().data();
  const std::byte* b = old->buffer().data();
  if (std::memcmp(a, b, now->buffer().size()) == 0) return before;
  const int64_t rows = RowCount(now->dims());
  const size_t row_bytes = now->buffer().size() / rows;
  if (row_bytes < kMinTrackedRowBytes) return part;
  part->row_changed = before->row_changed;
  part->row_changed.resize(rows, before->changed);
  for (int64_t row = 0; row < rows; ++row) {
    if (std::memcmp(a + row * row_bytes, b + row * row_bytes, row_bytes) != 0) {
      part->row_changed[row] = version;
    }
  }
  return part;
}

Uploads::PartPtr Uploads::Find(uint64_t upload, const std::string& name) const {
  MutexLock lock(mutex_);
  const auto found = uploads_.find(upload);
  if (found == uploads_.end()) return nullptr;
  const auto part = found->second.parts.find(name);
  return part != found->second.parts.end() ? part->second : nullptr;
}

}  // namespace sluice
