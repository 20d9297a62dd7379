#include "client/store/outgoing_version.h"

#include <map>
#include <set>
#include <tuple>

#include "client/store/staging.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "transport/messages/values.h"
#include "transport/messages/version.h"

namespace sluice {
namespace {

// The whole variable's shape and parts, and what `value` has of it.
absl::StatusOr<v1::Join::Offer> OfferOf(const internal::ClientState& client,
                                        const PublishedValue& value, bool alone) {
  const auto& [name, variable] = value.variable;
  v1::Join::Offer offer;
  v1::Value& shape = *offer.mutable_placement()->mutable_shape();
  DescribeValue(name, variable, shape);
  Box box = Box::All(DimsOf(shape));
  const auto* tensor = std::get_if<LoDTensor>(&variable);
  if (value.position) {
    if (tensor == nullptr || !tensor->lod().empty())
      return InvalidArgument("only a tensor without LoD can be a slice");
    box.offsets = value.position->offsets;
    shape.mutable_dims()->Assign(value.position->whole.begin(), value.position->whole.end());
  }
  ASSIGN_OR_RETURN(const uint64_t bytes, ElementBytes(shape));
  const Dims whole = DimsOf(shape);
  RETURN_IF_ERROR(CheckBox(box, whole));
  if (alone && box.numel() != Box::All(whole).numel()) {
    return InvalidArgument("this writer has only ", box.ToString(), " of ", FormatDims(whole),
                           "; say which writers have the rest");
  }
  if (value.previous && (tensor == nullptr || value.previous->place() != tensor->place() ||
                         value.previous->buffer().size() != tensor->buffer().size()))
    return InvalidArgument("its copy from the version before does not fit it");
  offer.mutable_placement()->set_parts(client.PartsFor(bytes, RowCount(whole)));
  *offer.mutable_box() = EncodeBox(bytes > 0 ? box : Box::All(whole));
  return offer;
}

// For each value, the one with the first name among those that are the same memory.
std::vector<const PublishedValue*> FindTies(const std::vector<PublishedValue>& values) {
  std::map<std::pair<const std::byte*, size_t>, const PublishedValue*> firsts;
  const auto first_of = [&](const PublishedValue& value) {
    const auto* tensor = std::get_if<LoDTensor>(&value.variable.value);
    if (tensor == nullptr || tensor->numel() == 0 || !tensor->lod().empty()) return &value;
    const Buffer& bytes = tensor->buffer();
    auto& first = firsts.try_emplace({bytes.data(), bytes.size()}, &value).first->second;
    const auto& other = std::get<LoDTensor>(first->variable.value);
    if (other.dtype() != tensor->dtype() || other.dims() != tensor->dims() ||
        first->position != value.position)
      return &value;
    if (value.variable.name < first->variable.name) first = &value;
    return first;
  };
  std::ranges::for_each(values, first_of);
  std::vector<const PublishedValue*> ties(values.size());
  std::ranges::transform(values, ties.begin(), first_of);
  return ties;
}

}  // namespace

absl::StatusOr<OutgoingVersion> OutgoingVersion::Cut(const internal::ClientState& client,
                                                     const std::vector<PublishedValue>& values,
                                                     bool alone) {
  OutgoingVersion version;
  version.takes_deltas_ = client.AllServersHave(kDeltas);
  const std::vector<const PublishedValue*> ties = FindTies(values);
  for (size_t i = 0; i < values.size(); ++i) {
    const auto& [name, variable] = values[i].variable;
    absl::StatusOr<v1::Join::Offer> offer = OfferOf(client, values[i], alone);
    RETURN_IF_ERROR(Annotate(offer.status(), Quote(name)));
    const Box box = DecodeBox(offer->box());
    const bool has_elements = Box::All(DimsOf(offer->placement().shape())).numel() > 0;
    if (has_elements && box.numel() == 0) continue;
    v1::Placement& placement = *version.offers_.emplace_back(*std::move(offer)).mutable_placement();
    const auto* tensor = std::get_if<LoDTensor>(&variable);
    if (version.takes_deltas_ && ties[i] != &values[i]) {
      placement.set_asked(name);
      placement.mutable_shape()->set_name(ties[i]->variable.name);
    } else if (tensor != nullptr && has_elements) {
      version.CutTensor(client.map, values[i], box);
    } else {
      const Variable whole = values[i].position ? *tensor->Reshape(box.dims) : variable;
      for (uint32_t part = 0; part < placement.parts(); ++part) {
        version.pieces_.push_back({version.offers_.size() - 1, client.map.ServerOfPart(name, part),
                                   PartOfVariable(whole, placement.parts(), part)});
      }
    }
  }
  version.skipped_.resize(version.offers_.size());
  return version;
}

void OutgoingVersion::CutTensor(const ShardMap& map, const PublishedValue& value, const Box& box) {
  const auto& tensor = std::get<LoDTensor>(value.variable.value);
  const v1::Placement& placement = offers_.back().placement();
  int64_t taken = 0;
  for (const auto& [part, dims, there] :
       CutBoxByParts(box, DimsOf(placement.shape()), placement.parts())) {
    const LoDTensor own = SliceRows(tensor, taken, taken + RowCount(there.dims));
    taken += RowCount(there.dims);
    Piece& piece = pieces_.emplace_back(
        Piece{offers_.size() - 1, map.ServerOfPart(value.variable.name, part), own});
    piece.within.mutable_part()->set_dtype(placement.shape().dtype());
    piece.within.mutable_part()->mutable_dims()->Assign(dims.begin(), dims.end());
    *piece.within.mutable_box() = EncodeBox(there);
    if (!value.previous) continue;
    piece.previous = value.previous->buffer().Slice(own.buffer().data() - tensor.buffer().data(),
                                                    own.buffer().size());
  }
}

absl::Status OutgoingVersion::FindChanges(uint64_t base, const DeltaWorkers& workers) {
  base_ = base;
  std::vector<Comparison> comparisons;
  for (const Piece& piece : pieces_) {
    if (piece.previous.size() == 0) continue;
    const auto& now = std::get<LoDTensor>(piece.value);
    comparisons.push_back({now.dtype(), now.buffer(), piece.previous});
  }
  ASSIGN_OR_RETURN(auto found, FindDeltas(comparisons, true, MemoryBudget(), workers));
  auto next = found.begin();
  for (Piece& piece : pieces_) {
    if (piece.previous.size() > 0) piece.change = std::move(*next++);
  }
  return absl::OkStatus();
}

void OutgoingVersion::Skip(size_t offer) {
  if (offer < skipped_.size()) skipped_[offer] = true;
}

std::vector<std::string> OutgoingVersion::NamesOfTensors() const {
  std::set<std::string> names;
  for (const Piece& piece : pieces_) {
    if (takes_deltas_ && piece.within.has_part() && !skipped_[piece.offer])
      names.insert(offers_[piece.offer].placement().shape().name());
  }
  return {names.begin(), names.end()};
}

std::vector<Exchange> OutgoingVersion::Stage(const internal::ClientState& client,
                                             const v1::Stage& stage) const {
  const bool has_base = takes_deltas_ && base_ != 0 && base_ == stage.base();
  internal::ByServer staging(client);
  for (const Piece& piece : pieces_) {
    if (skipped_[piece.offer]) continue;
    Exchange& exchange = staging[piece.server];
    const bool is_delta = has_base && piece.change;
    exchange.values.push_back({offers_[piece.offer].placement().shape().name(),
                               is_delta ? piece.change->delta.AsTensor() : piece.value});
    if (!has_base && !stage.has_writer()) continue;
    v1::Stage::Piece& within = *exchange.request.mutable_stage()->add_pieces();
    if (is_delta || DecodeBox(piece.within.box()).dims != DimsOf(piece.within.part()))
      within = piece.within;
    if (is_delta) within.set_checksum(piece.change->checksum);
  }
  return StageRequests(client, stage, std::move(staging));
}

}  // namespace sluice
