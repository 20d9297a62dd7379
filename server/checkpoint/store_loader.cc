#include <algorithm>
#include <map>
#include <optional>
#include <tuple>

#include "cluster/shard_map.h"
#include "core/hash.h"
#include "core/log.h"
#include "core/path.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "server/checkpoint/loader.h"
#include "transport/messages/values.h"

namespace sluice::checkpoint {
namespace {

using sluice::v1::Placement;

absl::Status CheckPlacement(const Placement& placement) {
  RETURN_IF_ERROR(CheckPath(placement.shape().name()));
  RETURN_IF_ERROR(ElementBytes(placement.shape()).status());
  const sluice::v1::Value& shape = placement.shape();
  const bool has_rows = shape.kind() != sluice::v1::Value::NCCL_ID && !shape.dims().empty();
  const bool fits = placement.parts() >= 1 && placement.parts() <= (has_rows ? kShards : 1) &&
                    (has_rows || shape.dims().empty());
  return fits ? absl::OkStatus() : DataLoss("a variable has ", placement.parts(), " parts");
}

// Rows of one variable, from `first` on: their elements, and for SelectedRows their ids.
struct RowRange {
  int64_t first;
  int64_t count;
  Buffer elements;
  Buffer ids;
};

void CopyOverlap(const RowRange& from, const RowRange& to) {
  const int64_t begin = std::max(from.first, to.first);
  const int64_t end = std::min(from.first + from.count, to.first + to.count);
  if (begin >= end) return;
  for (const auto member : {&RowRange::elements, &RowRange::ids}) {
    const size_t row_bytes = (to.*member).size() / to.count;
    std::copy_n((from.*member).data() + (begin - from.first) * row_bytes, (end - begin) * row_bytes,
                (to.*member).data() + (begin - to.first) * row_bytes);
  }
}

// The shape of `count` of the variable's rows.
sluice::v1::Value ShapeOfRows(sluice::v1::Value shape, int64_t count) {
  if (count == RowCount(DimsOf(shape))) return shape;
  shape.set_dims(0, count);
  shape.clear_lod();
  return shape;
}

// Loads a server's stored and published variables. When the number of servers has changed, it cuts
// the split ones anew.
class StoreLoader {
 public:
  StoreLoader(LoadSource& source, ServerImage& image) : source_(source), image_(image) {
    if (source_.resharding) IndexStaged();
  }

  absl::Status LoadFile(size_t file);

 private:
  absl::Status LoadUploads(const FileReader& file);
  absl::Status LoadStored(size_t file, const v1::Stored& stored);
  // Stages this server's part of a variable for the new number of servers, and updates `placement`.
  absl::Status Restage(const std::string& subject, Placement& placement);
  // Rows [begin, end) of a staged variable. Nothing if a server saved no part of it.
  absl::StatusOr<std::optional<Variable>> Gather(const Placement& placement, int64_t begin,
                                                 int64_t end);
  void IndexStaged();
  const v1::Array* FindStaged(size_t file, uint64_t upload, const std::string& name) const;

  LoadSource& source_;
  ServerImage& image_;
  // By file, upload and name.
  std::map<std::tuple<size_t, uint64_t, std::string>, const v1::Array*> staged_;
};

absl::Status StoreLoader::LoadFile(size_t file) {
  const v1::Manifest& manifest = source_.Use(file).manifest();
  if (!source_.resharding) RETURN_IF_ERROR(LoadUploads(source_.files[file]));
  for (const v1::Stored& stored : manifest.stored()) RETURN_IF_ERROR(LoadStored(file, stored));
  for (const v1::Publication& saved : manifest.publications()) {
    PublicationImage image{saved.scope(), saved.version(), saved.dropped(), saved.variables()};
    for (Placement& placement : image.variables) {
      source_.Use(file);
      RETURN_IF_ERROR(CheckPlacement(placement));
      placement.set_version(saved.version());
      if (source_.resharding) RETURN_IF_ERROR(Restage(saved.scope() + '/', placement));
    }
    if (!source_.IsHome(saved.scope())) continue;
    image_.publications.push_back(std::move(image));
  }
  return absl::OkStatus();
}

absl::Status StoreLoader::LoadUploads(const FileReader& file) {
  for (const v1::Upload& saved : file.manifest().uploads()) {
    UploadImage& upload =
        image_.uploads.emplace_back(UploadImage{saved.id(), saved.subject(), saved.commit()});
    for (const v1::Upload::Part& staged : saved.parts()) {
      ASSIGN_OR_RETURN(Variable value, file.Read(staged.value(), source_.budget));
      upload.parts.push_back({{staged.value().shape().name(), std::move(value)}, staged.changed()});
    }
  }
  return absl::OkStatus();
}

absl::Status StoreLoader::LoadStored(size_t file, const v1::Stored& stored) {
  source_.Use(file);
  const std::string& name =
      (stored.has_split() ? stored.split().shape() : stored.whole().shape()).name();
  RETURN_IF_ERROR(CheckPath(name));
  const bool at_home = source_.IsHome(name);
  if (!stored.has_split()) {
    if (!at_home) return absl::OkStatus();
    ASSIGN_OR_RETURN(Variable value, source_.files[file].Read(stored.whole(), source_.budget));
    image_.stored.push_back({name, std::move(value), stored.version()});
    return absl::OkStatus();
  }
  Placement placement = stored.split();
  RETURN_IF_ERROR(CheckPlacement(placement));
  if (source_.resharding && source_.server.count == 1) {
    ASSIGN_OR_RETURN(std::optional<Variable> whole,
                     Gather(placement, 0, RowCount(DimsOf(placement.shape()))));
    if (whole) {
      image_.stored.push_back({name, *std::move(whole), stored.version()});
      return absl::OkStatus();
    }
    placement.set_parts(1);
  } else if (source_.resharding) {
    RETURN_IF_ERROR(Restage(name, placement));
  }
  if (at_home) image_.stored.push_back({name, std::move(placement), stored.version()});
  return absl::OkStatus();
}

absl::Status StoreLoader::Restage(const std::string& subject, Placement& placement) {
  const Placement old = placement;
  const std::string& name = old.shape().name();
  const int64_t rows = RowCount(DimsOf(old.shape()));
  if (old.parts() > 1) placement.set_parts(source_.map.PartsFor(rows));
  const std::optional<uint32_t> here =
      source_.map.PartOn(source_.server.index, name, placement.parts());
  if (!here) return absl::OkStatus();
  ASSIGN_OR_RETURN(std::optional<Variable> value,
                   Gather(old, FirstRowOfPart(rows, placement.parts(), *here),
                          FirstRowOfPart(rows, placement.parts(), *here + 1)));
  if (!value) return absl::OkStatus();
  if (image_.uploads.empty() || image_.uploads.back().id != old.upload()) {
    image_.uploads.push_back({old.upload(), subject, image_.commits});
  }
  image_.uploads.back().parts.push_back({{name, *std::move(value)}, old.version()});
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Variable>> StoreLoader::Gather(const Placement& placement,
                                                            int64_t begin, int64_t end) {
  const sluice::v1::Value shape = ShapeOfRows(placement.shape(), end - begin);
  const int64_t rows = RowCount(DimsOf(placement.shape()));
  const bool sparse = shape.kind() == sluice::v1::Value::SELECTED_ROWS;
  std::vector<std::pair<RowRange, size_t>> sources;
  for (uint32_t part = 0; part < placement.parts(); ++part) {
    const int64_t first = FirstRowOfPart(rows, placement.parts(), part);
    const int64_t count = FirstRowOfPart(rows, placement.parts(), part + 1) - first;
    if (first + count <= begin || first >= end) continue;
    const size_t holder = source_.old_map.ServerOfPart(shape.name(), part);
    const v1::Array* array = FindStaged(holder, placement.upload(), shape.name());
    if (array == nullptr) {
      LogWarning(Cat(Quote(shape.name()), " changed between two servers' saves; put it again"));
      return std::nullopt;
    }
    ASSIGN_OR_RETURN(const uint64_t bytes, ElementBytes(ShapeOfRows(placement.shape(), count)));
    if (array->elements().size() != bytes || bytes > source_.files[holder].size() ||
        array->rows().size() != (sparse ? count * sizeof(int64_t) : 0)) {
      return DataLoss(Quote(shape.name()), ": its parts do not fit it");
    }
    sources.emplace_back(RowRange{first, count}, holder);
  }
  RowRange result{begin, end - begin};
  ASSIGN_OR_RETURN(const uint64_t bytes, ElementBytes(shape));
  ASSIGN_OR_RETURN(result.elements, source_.budget.Allocate(bytes));
  ASSIGN_OR_RETURN(result.ids,
                   source_.budget.Allocate(sparse ? result.count * sizeof(int64_t) : 0));
  for (auto& [range, holder] : sources) {
    const v1::Array& array = *FindStaged(holder, placement.upload(), shape.name());
    ASSIGN_OR_RETURN(const Variable part, source_.Use(holder).Read(array, MemoryBudget()));
    Values described;
    const std::vector<Buffer> blobs = EncodeValues({{shape.name(), part}}, described);
    if (described[0].kind() != shape.kind()) return DataLoss(Quote(shape.name()), " changes kind");
    CopyOverlap({range.first, range.count, blobs[0], sparse ? blobs[1] : Buffer()}, result);
  }
  return DecodeValue(shape, result.elements, result.ids);
}

void StoreLoader::IndexStaged() {
  for (size_t file = 0; file < source_.files.size(); ++file) {
    for (const v1::Upload& saved : source_.files[file].manifest().uploads()) {
      for (const v1::Upload::Part& staged : saved.parts()) {
        staged_[{file, saved.id(), staged.value().shape().name()}] = &staged.value();
      }
    }
  }
}

const v1::Array* StoreLoader::FindStaged(size_t file, uint64_t upload,
                                         const std::string& name) const {
  const auto found = staged_.find({file, upload, name});
  return found != staged_.end() ? found->second : nullptr;
}

}  // namespace

absl::Status LoadStore(LoadSource& source, ServerImage& image) {
  StoreLoader loader(source, image);
  for (size_t file = 0; file < source.files.size(); ++file) RETURN_IF_ERROR(loader.LoadFile(file));
  // A config gives every server a copy of a variable. The one that clients changed must come last.
  std::stable_sort(
      image.stored.begin(), image.stored.end(),
      [](const StoredImage& a, const StoredImage& b) { return a.version < b.version; });
  return absl::OkStatus();
}

}  // namespace sluice::checkpoint
