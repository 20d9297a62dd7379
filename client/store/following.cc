#include "client/store/following.h"

#include <algorithm>

#include "client/store/changed_rows.h"
#include "client/store/part_assembler.h"
#include "client/store/two_round_read.h"
#include "core/path.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "transport/messages/published.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

using internal::ClientState;

absl::StatusOr<Box> BoxOfRanges(const v1::Value& shape, const Selection::Ranges& ranges) {
  RETURN_IF_ERROR(ElementBytes(shape).status());
  Box box = Box::All(DimsOf(shape));
  if (!ranges.empty() && shape.kind() != v1::Value::LOD_TENSOR)
    return InvalidArgument("only a dense tensor can be sliced");
  if (ranges.size() > box.dims.size()) {
    return InvalidArgument("it is ", FormatDims(box.dims), ", so it has no slice in ",
                           ranges.size(), " dimensions");
  }
  for (size_t i = 0; i < ranges.size(); ++i) {
    const auto clamp = [size = box.dims[i]](int64_t index) {
      return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size);
    };
    box.offsets[i] = clamp(ranges[i].first);
    box.dims[i] = std::max<int64_t>(clamp(ranges[i].second) - box.offsets[i], 0);
  }
  return box;
}

// Reads a selection of the next version of a published scope.
class VersionRead : public TwoRoundRead {
 public:
  struct Query {
    std::string scope;
    HeldVersion held;
    Selection selection;
    GetOptions options;
  };

  VersionRead(ClientState& client, Query query)
      : VersionRead(client, client.sessions[client.map.HomeOf(query.scope)]->instance(), query) {}

  Pending Start(Fence fence) {
    operation()->client().store_order.Run(operation(), {}, false, std::move(fence),
                                          [self = shared_from_this()] {
                                            self->Locate();
                                            return absl::OkStatus();
                                          });
    return Pending(operation());
  }

 protected:
  // Calls want(name, placement, box) for each selected variable of the version that was located.
  template <typename Want>
  absl::Status Select(const v1::Response& located, const Want& want) {
    found_.version = located.step();
    found_.upload = UploadOfVersion(located.placements());
    const Selection& selection = query_.selection;
    std::map<std::string, Selection::Ranges> unseen = selection.names;
    for (const v1::Placement& variable : located.placements()) {
      const std::string& published = PublishedName(variable);
      const std::string name = selection.rename ? selection.rename(published) : published;
      const auto named = unseen.extract(name);
      if (named.empty() && !selection.all) continue;
      absl::StatusOr<Box> box =
          BoxOfRanges(variable.shape(), named.empty() ? Selection::Ranges() : named.mapped());
      RETURN_IF_ERROR(Annotate(box.status(), Quote(name)));
      RETURN_IF_ERROR(want(name, variable, *box));
    }
    if (unseen.empty() || selection.all) return absl::OkStatus();
    return NotFound("version ", found_.version, " of ", Quote(query_.scope), " has no ",
                    Quote(unseen.begin()->first));
  }

  std::shared_ptr<TensorDownloads> NewDownloads() const {
    return std::make_shared<TensorDownloads>(
        query_.held.upload, query_.options.place.is_cuda() ? Place::Pinned() : Place::Host());
  }
  const Query& query() const { return query_; }
  const HeldVersion& found() const { return found_; }

 private:
  VersionRead(ClientState& client, uint64_t instance, Query& query)
      : TwoRoundRead(Operation::Start(client, "follow",
                                      query.options.timeout.value_or(client.options.timeout)),
                     Question(client, instance, query)),
        query_(std::move(query)),
        found_{.instance = instance} {}

  static std::vector<Exchange> Question(const ClientState& client, uint64_t instance,
                                        const Query& query) {
    std::vector<Exchange> question = {{client.map.HomeOf(query.scope)}};
    v1::Follow& follow = *question[0].request.mutable_follow();
    follow.set_scope(query.scope);
    const bool restarted = query.held.instance != 0 && query.held.instance != instance;
    follow.set_min_version(
        std::max(restarted ? 1 : query.held.version + 1, query.options.min_version));
    follow.set_version(query.options.version);
    return question;
  }

  const Query query_;
  HeldVersion found_;
};

class FollowIntoScope final : public VersionRead {
 public:
  FollowIntoScope(ClientState& client, Query query, const Scope& into)
      : VersionRead(client, std::move(query)),
        destination_{into, this->query().options.place, this->query().options.in_place} {}

 private:
  absl::StatusOr<std::vector<Exchange>> Plan(std::vector<Answer> located) override {
    const ClientState& client = operation()->client();
    tensors_ = NewDownloads();
    others_ = std::make_shared<PartAssembler>(client, destination_);
    rows_.emplace(client, query().held.version);
    const bool has_only_rows =
        !client.AllServersHave(kDeltas) && query().held.instance == found().instance;
    RETURN_IF_ERROR(Select(located[0].response, [&](const std::string& name,
                                                    const v1::Placement& variable, const Box& box) {
      if (variable.shape().kind() != v1::Value::LOD_TENSOR) return others_->Add(name, variable);
      const absl::StatusOr<LoDTensor> had = Had(name);
      const bool has_base = query().held.upload != 0 && had.ok() && had->dims() == box.dims &&
                            static_cast<int>(had->dtype()) == variable.shape().dtype();
      if (has_base && has_only_rows && box.dims == DimsOf(variable.shape()))
        return rows_->Add(name, variable, *had);
      // A base stays as it is until all has come.
      const Destination apart = {destination_.scope,
                                 destination_.in_place ? Place::Host() : destination_.place};
      return tensors_->Add(client, name, variable, box, has_base, has_base ? apart : destination_);
    }));
    std::vector<Exchange> fetches = tensors_->Requests();
    fetches_of_tensors_ = fetches.size();
    std::ranges::move(rows_->Requests(), std::back_inserter(fetches));
    fetches_of_dense_ = fetches.size();
    std::ranges::move(others_->Requests(), std::back_inserter(fetches));
    return fetches;
  }

  absl::Status Take(std::vector<Answer>& parts) override {
    RETURN_IF_ERROR(tensors_->Take(parts));
    RETURN_IF_ERROR(rows_->Take(std::span(parts).subspan(fetches_of_tensors_)));
    RETURN_IF_ERROR(others_->Take(std::span(parts).subspan(fetches_of_dense_)).status());
    operation()->Succeed([this](Operation::Versions& versions) {
      RETURN_IF_ERROR(Deliver());
      operation()->client().followed.Note(query().scope, found());
      versions = {{query().scope, found().version}};
      return absl::OkStatus();
    });
    return absl::OkStatus();
  }

  absl::StatusOr<LoDTensor> Had(const std::string& name) const {
    return Destination{destination_.scope, {}, /*in_place=*/true}.Existing(name);
  }

  // The memory that the tensor ends up in, with its base there.
  absl::StatusOr<Buffer> TargetOf(size_t i) const {
    const TensorDownloads::Tensor& tensor = tensors_->tensors()[i];
    const auto dtype = static_cast<DType>(tensor.shape.dtype());
    const bool in_place = destination_.Existing(tensor.name).ok();
    const Buffer base = Had(tensor.name).value_or(LoDTensor()).buffer();
    if (tensors_->HasDeltas(i) && base.size() != tensor.box.numel() * SizeOf(dtype))
      return FailedPrecondition("it has changed in the scope during the call");
    if (tensors_->IsUnchanged(i)) return base;
    Buffer target = tensors_->ValuesOf(i);
    if (in_place || target.size() == 0 || tensor.first != i) {
      ASSIGN_OR_RETURN(target, destination_.ForDense(tensor.name, dtype, tensor.box.dims));
    }
    if (!in_place) RETURN_IF_ERROR(tensors_->CopyBase(i, base, target));
    return target;
  }

  absl::Status Deliver() {
    ClientState& client = operation()->client();
    const std::vector<TensorDownloads::Tensor>& tensors = tensors_->tensors();
    std::vector<Buffer> targets;
    targets.reserve(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      absl::StatusOr<Buffer> target = TargetOf(i);
      RETURN_IF_ERROR(Annotate(target.status(), Quote(tensors[i].name)));
      targets.push_back(*std::move(target));
    }
    const DeltaWorkers workers = {
        client.PoolFor(query().held.upload != 0 ? TotalBytes(targets) : 0)};
    ASSIGN_OR_RETURN(const std::vector<size_t> wrong, tensors_->Patch(targets, workers));
    if (!wrong.empty()) {
      RETURN_IF_ERROR(tensors_->Patch(targets, workers).status());
      client.followed.Note(query().scope, {query().held.version, 0, query().held.instance});
      return DataLoss(Quote(tensors[wrong[0]].name), " is no longer as in version ",
                      query().held.version, " of ", Quote(query().scope),
                      ", so its delta does not apply; follow again for a whole version");
    }
    RETURN_IF_ERROR(tensors_->CopyValues(targets, std::nullopt));
    std::vector<Variable> values;
    values.reserve(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      v1::Value shape = tensors[i].shape;
      const Dims& dims = tensors[i].box.dims;
      if (dims != DimsOf(shape)) shape.clear_lod();
      shape.mutable_dims()->Assign(dims.begin(), dims.end());
      ASSIGN_OR_RETURN(values.emplace_back(), DecodeValue(shape, targets[i], {}));
    }
    Operation::Versions others;
    RETURN_IF_ERROR(rows_->Deliver(destination_, others));
    RETURN_IF_ERROR(others_->Deliver(others));
    std::set<std::string_view> delivered;
    for (const auto& [name, version] : others) delivered.insert(name);
    for (size_t i = 0; i < tensors.size(); ++i) {
      destination_.scope.Set(tensors[i].name, std::move(values[i]));
      delivered.insert(tensors[i].name);
    }
    for (const std::string& name : destination_.scope.Names()) {
      if (query().held.version != 0 && !delivered.contains(name)) destination_.scope.Erase(name);
    }
    return absl::OkStatus();
  }

  const Destination destination_;
  std::shared_ptr<TensorDownloads> tensors_;
  std::shared_ptr<PartAssembler> others_;
  std::optional<ChangedRows> rows_;
  // The fetches come in that order: tensors, rows, others.
  size_t fetches_of_tensors_ = 0;
  size_t fetches_of_dense_ = 0;
};

class FetchForLater final : public VersionRead {
 public:
  FetchForLater(ClientState& client, Query query, std::set<std::string> lacking,
                std::shared_ptr<FetchedVersion> result)
      : VersionRead(client, std::move(query)),
        lacking_(std::move(lacking)),
        result_(std::move(result)) {}

 private:
  absl::StatusOr<std::vector<Exchange>> Plan(std::vector<Answer> located) override {
    tensors_ = NewDownloads();
    const Destination on_host;
    RETURN_IF_ERROR(Select(located[0].response, [&](const std::string& name,
                                                    const v1::Placement& variable, const Box& box) {
      if (variable.shape().kind() != v1::Value::LOD_TENSOR)
        return InvalidArgument(Quote(name), " is not a dense tensor");
      return tensors_->Add(operation()->client(), name, variable, box, !lacking_.contains(name),
                           on_host);
    }));
    return tensors_->Requests();
  }

  absl::Status Take(std::vector<Answer>& parts) override {
    RETURN_IF_ERROR(tensors_->Take(parts));
    operation()->Succeed([this](Operation::Versions&) {
      *result_ = {found(), tensors_};
      return absl::OkStatus();
    });
    return absl::OkStatus();
  }

  const std::set<std::string> lacking_;
  const std::shared_ptr<FetchedVersion> result_;
  std::shared_ptr<TensorDownloads> tensors_;
};

}  // namespace

Pending StartFollow(ClientState& client, const std::string& scope, uint64_t have, const Scope& into,
                    Selection selection, const GetOptions& options) {
  if (absl::Status status = CheckPath(scope); !status.ok()) return internal::Finished(status);
  Fence fence(options.stream);
  // What the scope holds is read as the base for changes, even when it is not written.
  const Destination held = {into, {}, options.in_place || have != 0};
  for (const std::string& name : into.Names()) held.Protect(name, fence);
  VersionRead::Query query = {scope, client.followed.Find(scope, have), std::move(selection),
                              options};
  return std::make_shared<FollowIntoScope>(client, std::move(query), into)->Start(std::move(fence));
}

Pending StartFetchingVersion(ClientState& client, const std::string& scope, const HeldVersion& held,
                             std::set<std::string> lacking, Selection selection,
                             const GetOptions& options, std::shared_ptr<FetchedVersion> result) {
  if (absl::Status status = CheckPath(scope); !status.ok()) return internal::Finished(status);
  VersionRead::Query query = {scope, held, std::move(selection), options};
  return std::make_shared<FetchForLater>(client, std::move(query), std::move(lacking),
                                         std::move(result))
      ->Start(Fence(nullptr));
}

Pending Client::Follow(const std::string& scope, uint64_t have, const Scope& into,
                       const GetOptions& options) {
  return StartFollow(*state_, scope, have, into, {}, options);
}

}  // namespace sluice
