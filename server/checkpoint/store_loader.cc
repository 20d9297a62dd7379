#include <algorithm>
#include <map>
#include <optional>
#include <tuple>

#include "cluster/shard_map.h"
#include "core/hash.h"
#include "core/log.h"
#include "core/path.h"
#include "core/status.h"
#include "core/tensor/changes.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "server/checkpoint/loader.h"
#include "transport/messages/published.h"
#include "transport/messages/values.h"

namespace sluice::checkpoint {
namespace {

using sluice::v1::Placement;

absl::Status CheckPlacement(const Placement& placement) {
  RETURN_IF_ERROR(CheckPath(placement.shape().name()));
  RETURN_IF_ERROR(CheckPath(PublishedName(placement)));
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

// Where a file has a part: in `whole`, or that far and then by the deltas up to this one's.
struct SavedValue {
  const v1::Array* whole;
  const v1::Array* delta = nullptr;
  const SavedValue* base = nullptr;
};

absl::StatusOr<StoredVersion> LoadVersion(const v1::Earlier::Version& saved, const FileReader& file,
                                          const MemoryBudget& budget) {
  for (const Placement& placement : saved.placements()) RETURN_IF_ERROR(CheckPlacement(placement));
  StoredVersion version = {saved.version(), saved.exists(), {}, saved.placements()};
  if (saved.has_whole()) {
    ASSIGN_OR_RETURN(version.whole, file.Read(saved.whole(), budget));
  }
  return version;
}

// Loads a server's stored and published variables. When the number of servers has changed, it cuts
// the split ones anew, and leaves out the earlier versions of published scopes.
class StoreLoader {
 public:
  StoreLoader(LoadSource& source, ServerImage& image)
      : source_(source), image_(image), restages_(source.resharding || source.newest_only) {
    if (restages_) IndexStaged();
  }

  absl::Status LoadFile(size_t file);

 private:
  absl::Status LoadUploads(const FileReader& file);
  absl::Status LoadEarlier(const FileReader& file);
  absl::Status LoadStored(size_t file, v1::Stored stored);
  absl::Status LoadPublication(size_t file, const v1::Publication& saved);
  // Whether the files have every part.
  bool IsWhole(const google::protobuf::RepeatedPtrField<Placement>& placements) const;
  // The newest earlier version of `subject` in that file that is whole, or null.
  const v1::Earlier::Version* FindWhole(size_t file, const std::string& subject) const;
  // Stages this server's part of a variable for the new number of servers, and updates `placement`.
  absl::Status Restage(const std::string& subject, Placement& placement);
  // Rows [begin, end) of a staged variable. Nothing if a server saved no part of it.
  absl::StatusOr<std::optional<Variable>> Gather(const Placement& placement, int64_t begin,
                                                 int64_t end);
  void IndexStaged();
  const SavedValue* FindStaged(size_t file, uint64_t upload, const std::string& name) const;
  absl::StatusOr<Variable> Read(size_t file, const SavedValue& saved);

  LoadSource& source_;
  ServerImage& image_;
  const bool restages_;
  // By file, upload and name.
  std::map<std::tuple<size_t, uint64_t, std::string>, SavedValue> staged_;
  std::map<std::pair<size_t, std::string>, const v1::Earlier*> earlier_;
};

absl::Status StoreLoader::LoadFile(size_t file) {
  const v1::Manifest& manifest = source_.Use(file).manifest();
  if (!restages_) {
    RETURN_IF_ERROR(LoadUploads(source_.files[file][0]));
    RETURN_IF_ERROR(LoadEarlier(source_.files[file][0]));
  }
  for (const v1::Stored& stored : manifest.stored()) RETURN_IF_ERROR(LoadStored(file, stored));
  for (const v1::Publication& saved : manifest.publications())
    RETURN_IF_ERROR(LoadPublication(file, saved));
  return absl::OkStatus();
}

absl::Status StoreLoader::LoadPublication(size_t file, const v1::Publication& saved) {
  const std::string subject = saved.scope() + '/';
  PublicationImage image{saved.scope(), saved.version(), saved.dropped(), saved.variables()};
  if (restages_ && !IsWhole(image.variables)) {
    if (const v1::Earlier::Version* earlier = FindWhole(file, subject)) {
      image = {saved.scope(), earlier->version(), !earlier->exists(), earlier->placements()};
    }
  }
  image.keep = std::clamp<uint32_t>(saved.keep(), 1, kMostKeptVersions);
  for (int i = 0; i < saved.history_size() && !restages_; ++i) {
    ASSIGN_OR_RETURN(image.history.emplace_back(),
                     LoadVersion(saved.history(i), source_.Use(file), source_.budget));
  }
  for (Placement& placement : image.variables) {
    source_.Use(file);
    RETURN_IF_ERROR(CheckPlacement(placement));
    placement.set_version(image.version);
    if (restages_) RETURN_IF_ERROR(Restage(subject, placement));
  }
  if (source_.IsHome(saved.scope())) image_.publications.push_back(std::move(image));
  return absl::OkStatus();
}

absl::Status StoreLoader::LoadEarlier(const FileReader& file) {
  for (const v1::Earlier& earlier : file.manifest().earlier()) {
    for (const v1::Earlier::Version& saved : earlier.versions()) {
      ASSIGN_OR_RETURN(image_.earlier[earlier.subject()].emplace_back(),
                       LoadVersion(saved, file, source_.budget));
    }
  }
  return absl::OkStatus();
}

bool StoreLoader::IsWhole(const google::protobuf::RepeatedPtrField<Placement>& placements) const {
  for (const Placement& placement : placements) {
    const std::string& name = placement.shape().name();
    for (uint32_t part = 0; part < std::min<uint32_t>(placement.parts(), kShards); ++part) {
      if (FindStaged(source_.old_map.ServerOfPart(name, part), placement.upload(), name) == nullptr)
        return false;
    }
  }
  return true;
}

const v1::Earlier::Version* StoreLoader::FindWhole(size_t file, const std::string& subject) const {
  const auto found = earlier_.find({file, subject});
  if (found == earlier_.end()) return nullptr;
  for (const v1::Earlier::Version& version : found->second->versions()) {
    if (IsWhole(version.placements())) return &version;
  }
  return nullptr;
}

absl::Status StoreLoader::LoadUploads(const FileReader& file) {
  for (const v1::Upload& saved : file.manifest().uploads()) {
    UploadImage& upload = image_.uploads.emplace_back(UploadImage{saved.id(),
                                                                  saved.subject(),
                                                                  saved.commit(),
                                                                  {},
                                                                  saved.superseded(),
                                                                  saved.version(),
                                                                  saved.base()});
    for (const v1::Upload::Part& staged : saved.parts()) {
      Variable value;
      if (!saved.superseded()) {
        ASSIGN_OR_RETURN(value, file.Read(staged.value(), source_.budget));
      }
      upload.parts.push_back(
          {{staged.value().shape().name(), std::move(value)}, staged.changed(), staged.is_delta()});
    }
  }
  return absl::OkStatus();
}

absl::Status StoreLoader::LoadStored(size_t file, v1::Stored stored) {
  source_.Use(file);
  const std::string name =
      (stored.has_split() ? stored.split().shape() : stored.whole().shape()).name();
  RETURN_IF_ERROR(CheckPath(name));
  if (restages_ && stored.has_split() && !IsWhole({&stored.split(), &stored.split() + 1})) {
    if (const v1::Earlier::Version* earlier = FindWhole(file, name)) {
      if (!earlier->exists()) return absl::OkStatus();
      stored.set_version(earlier->version());
      if (earlier->placements().empty()) {
        *stored.mutable_whole() = earlier->whole();
      } else {
        *stored.mutable_split() = earlier->placements(0);
      }
    }
  }
  const bool at_home = source_.IsHome(name);
  if (!stored.has_split()) {
    if (!at_home) return absl::OkStatus();
    ASSIGN_OR_RETURN(Variable value, source_.files[file][0].Read(stored.whole(), source_.budget));
    image_.stored.push_back({name, std::move(value), stored.version()});
    return absl::OkStatus();
  }
  Placement placement = stored.split();
  RETURN_IF_ERROR(CheckPlacement(placement));
  if (restages_ && source_.server.count == 1) {
    ASSIGN_OR_RETURN(std::optional<Variable> whole,
                     Gather(placement, 0, RowCount(DimsOf(placement.shape()))));
    if (whole) {
      image_.stored.push_back({name, *std::move(whole), stored.version()});
      return absl::OkStatus();
    }
    placement.set_parts(1);
  } else if (restages_) {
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
  if (!here || PublishedName(old) != name) return absl::OkStatus();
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
    const SavedValue* saved = FindStaged(holder, placement.upload(), shape.name());
    if (saved == nullptr) {
      LogWarning(Cat(Quote(shape.name()), " changed between two servers' saves; put it again"));
      return std::nullopt;
    }
    ASSIGN_OR_RETURN(const uint64_t bytes, ElementBytes(ShapeOfRows(placement.shape(), count)));
    const v1::Array* array = saved->whole;
    if (array->elements().size() != bytes || bytes > source_.files[holder][0].size() ||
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
    ASSIGN_OR_RETURN(const Variable part,
                     Read(holder, *FindStaged(holder, placement.upload(), shape.name())));
    Values described;
    const std::vector<Buffer> blobs = EncodeValues({{shape.name(), part}}, described);
    if (described[0].kind() != shape.kind()) return DataLoss(Quote(shape.name()), " changes kind");
    CopyOverlap({range.first, range.count, blobs[0], sparse ? blobs[1] : Buffer()}, result);
  }
  return DecodeValue(shape, result.elements, result.ids);
}

void StoreLoader::IndexStaged() {
  for (size_t file = 0; file < source_.files.size(); ++file) {
    for (const v1::Earlier& earlier : source_.files[file][0].manifest().earlier()) {
      earlier_[{file, earlier.subject()}] = &earlier;
    }
    for (const v1::Upload& saved : source_.files[file][0].manifest().uploads()) {
      for (const v1::Upload::Part& staged : saved.parts()) {
        const std::string& name = staged.value().shape().name();
        if (!staged.is_delta()) {
          staged_.insert({{file, saved.id(), name}, {&staged.value()}});
        } else if (const SavedValue* base = FindStaged(file, saved.base(), name)) {
          staged_.insert({{file, saved.id(), name}, {base->whole, &staged.value(), base}});
        }
      }
    }
  }
}

const SavedValue* StoreLoader::FindStaged(size_t file, uint64_t upload,
                                          const std::string& name) const {
  const auto found = staged_.find({file, upload, name});
  return found != staged_.end() ? &found->second : nullptr;
}

absl::StatusOr<Variable> StoreLoader::Read(size_t file, const SavedValue& saved) {
  const FileReader& reader = source_.Use(file);
  if (saved.delta == nullptr) return reader.Read(*saved.whole, MemoryBudget());
  ASSIGN_OR_RETURN(LoDTensor tensor, reader.ReadTensor(*saved.whole, MemoryBudget()));
  // Deltas apply in any order.
  for (const SavedValue* next = &saved; next->delta != nullptr; next = next->base) {
    ASSIGN_OR_RETURN(const Variable encoded, reader.Read(*next->delta, MemoryBudget()));
    ASSIGN_OR_RETURN(Delta delta, ParseDelta(tensor.dtype(), tensor.buffer().size(), encoded));
    const Patch patch = {tensor.buffer(), std::move(delta)};
    RETURN_IF_ERROR(ApplyDeltasUnchecked({&patch, 1}, {}));
  }
  return Variable(std::move(tensor));
}

}  // namespace

absl::StatusOr<SavedUploads> IndexUploads(const std::string& path) {
  ASSIGN_OR_RETURN(FileReader opened, FileReader::Open(path));
  const v1::Manifest manifest = opened.TakeManifest();
  const auto file = std::make_shared<const FileReader>(std::move(opened));
  SavedUploads saved;
  for (const v1::Upload& upload : manifest.uploads()) {
    auto& parts = saved[upload.id()];
    for (const v1::Upload::Part& part : upload.parts()) {
      if (part.is_delta()) continue;
      parts[part.value().shape().name()] =
          std::make_shared<SavedArray>(SavedArray{file, part.value()});
    }
  }
  return saved;
}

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
