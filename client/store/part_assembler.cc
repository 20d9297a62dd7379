#include "client/store/part_assembler.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "transport/messages/values.h"
#include "transport/payload.h"

namespace sluice {
namespace {

absl::Status BadPart() { return DataLoss("a server sent a part that does not fit the variable"); }

// Writes the rows of `changed` into `part`, which may be on a GPU.
absl::Status WriteRows(const Buffer& part, const SelectedRows& changed) {
  if (changed.rows().empty()) return absl::OkStatus();
  const size_t row_bytes = changed.value().buffer().size() / changed.rows().size();
  if (changed.height() == 0 || changed.height() * row_bytes != part.size()) return BadPart();
  std::vector<Buffer> rows;
  rows.reserve(changed.rows().size());
  for (const int64_t row : changed.rows()) rows.push_back(part.Slice(row * row_bytes, row_bytes));
  return Payload(std::move(rows)).Scatter(0, changed.value().buffer());
}

}  // namespace

absl::Status PartAssembler::Add(std::string name, const v1::Placement& placement) {
  const uint32_t parts = placement.table() ? client_.servers() : placement.parts();
  if (parts == 0 || parts > client_.servers()) {
    return FailedPrecondition(Quote(name), " is spread over ", parts,
                              " servers, but this client has ", client_.servers(),
                              "; list all of the job's servers");
  }
  Item& item = items_.emplace_back(Item{std::move(name), placement});
  item.parts.resize(parts);
  const v1::Value& shape = placement.shape();
  if (since_ != 0 && shape.kind() == v1::Value::LOD_TENSOR) {
    const absl::StatusOr<LoDTensor> had =
        Destination{destination_.scope, {}, /*in_place=*/true}.Existing(item.name);
    if (had.ok() && static_cast<int>(had->dtype()) == shape.dtype() &&
        had->dims() == DimsOf(shape)) {
      item.base = *had;
    }
  }
  if (item.base || placement.table()) return absl::OkStatus();
  absl::StatusOr<Buffer> whole = destination_.For(item.name, shape);
  if (!whole.ok()) return Annotate(whole.status(), Quote(item.name));
  item.whole = *std::move(whole);
  return absl::OkStatus();
}

std::vector<Exchange> PartAssembler::Requests() {
  std::vector<Exchange> exchanges;
  std::map<std::pair<int, bool>, size_t>
      // The key is the server, and whether its parts are received apart from the whole tensor.
      index;
  for (size_t i = 0; i < items_.size(); ++i) {
    const Item& item = items_[i];
    const bool apart = item.base || item.placement.table();
    for (uint32_t part = 0; part < item.parts.size(); ++part) {
      const int server = client_.map.ServerOfPart(item.placement.shape().name(), part);
      const auto [slot, added] = index.try_emplace({server, apart}, exchanges.size());
      const size_t request = slot->second;
      if (added) {
        exchanges.push_back({server});
        requested_.emplace_back();
      }
      v1::Fetch& fetch = *exchanges[request].request.mutable_fetch();
      fetch.set_since(apart ? since_ : 0);
      v1::Fetch::Part& asked = *fetch.add_parts();
      asked.set_name(item.placement.shape().name());
      asked.set_upload(item.placement.upload());
      requested_[request].push_back({i, part});
      if (!added || apart) continue;
      exchanges[request].memory_for = [self = shared_from_this(), request](
                                          const v1::Value&, int value,
                                          size_t size) -> absl::StatusOr<Buffer> {
        if (value >= self->requested_[request].size()) return BadPart();
        const RequestedPart wanted = self->requested_[request][value];
        const Item& target = self->items_[wanted.item];
        Buffer range = RangeOfPart(target, target.whole, wanted.part);
        if (range.size() != size) return BadPart();
        return range;
      };
    }
  }
  return exchanges;
}

absl::StatusOr<std::pair<uint64_t, uint64_t>> PartAssembler::Take(std::vector<Answer>& answers) {
  uint64_t oldest = UINT64_MAX;
  uint64_t newest = 0;
  for (size_t request = 0; request < answers.size(); ++request) {
    Answer& answer = answers[request];
    int next = 0;
    for (const RequestedPart& wanted : requested_[request]) {
      Item& item = items_[wanted.item];
      if (next == answer.values.size() ||
          answer.values[next].name != item.placement.shape().name()) {
        if (item.base) continue;
        return BadPart();
      }
      if (item.placement.trainable()) {
        if (next >= answer.response.versions_size()) return BadPart();
        oldest = std::min(oldest, answer.response.step());
        newest = std::max(newest, answer.response.step());
        item.placement.set_version(answer.response.versions(next));
      }
      item.parts[wanted.part] = std::move(answer.values[next++].value);
    }
  }
  return std::pair(std::min(oldest, newest), newest);
}

absl::Status PartAssembler::Deliver(internal::Completion::Versions& versions) {
  std::vector<Variable> joined;
  joined.reserve(items_.size());
  for (Item& item : items_) {
    absl::StatusOr<Variable> variable = item.placement.table() ? JoinTable(item) : Join(item);
    if (!variable.ok()) return Annotate(variable.status(), Quote(item.name));
    joined.push_back(*std::move(variable));
  }
  for (size_t i = 0; i < items_.size(); ++i) {
    destination_.scope.Set(items_[i].name, std::move(joined[i]));
    versions.emplace_back(items_[i].name, items_[i].placement.version());
  }
  return absl::OkStatus();
}

Buffer PartAssembler::RangeOfPart(const Item& item, const Buffer& whole, uint32_t part) {
  const int64_t rows = RowCount(DimsOf(item.placement.shape()));
  if (item.parts.size() == 1 || rows == 0) return whole;
  const size_t row_bytes = whole.size() / rows;
  const int64_t begin = FirstRowOfPart(rows, item.parts.size(), part);
  const int64_t end = FirstRowOfPart(rows, item.parts.size(), part + 1);
  return whole.Slice(begin * row_bytes, (end - begin) * row_bytes);
}

absl::StatusOr<Variable> PartAssembler::Join(Item& item) const {
  const v1::Value& shape = item.placement.shape();
  if (shape.kind() == v1::Value::NCCL_ID) return *item.parts[0];
  if (item.base) {
    ASSIGN_OR_RETURN(item.whole, Patch(item));
  }
  std::vector<int64_t> rows;
  for (const std::optional<Variable>& part : item.parts) {
    if (shape.kind() != v1::Value::SELECTED_ROWS) break;
    const auto* sparse = std::get_if<SelectedRows>(&*part);
    if (sparse == nullptr) return BadPart();
    rows.insert(rows.end(), sparse->rows().begin(), sparse->rows().end());
  }
  return DecodeValue(shape, item.whole, LoDTensor::FromVector(std::move(rows)).buffer());
}

absl::StatusOr<Variable> PartAssembler::JoinTable(const Item& item) const {
  const v1::Value& shape = item.placement.shape();
  if (shape.dims_size() != 2) return BadPart();
  const int64_t width = shape.dims(1);
  std::vector<std::pair<int64_t, const float*>> found;
  for (const std::optional<Variable>& part : item.parts) {
    const auto* rows = std::get_if<SelectedRows>(&*part);
    if (rows == nullptr || rows->value().span<float>().size() != rows->rows().size() * width) {
      return BadPart();
    }
    for (size_t i = 0; i < rows->rows().size(); ++i) {
      found.emplace_back(rows->rows()[i], rows->value().span<float>().data() + i * width);
    }
  }
  std::sort(found.begin(), found.end());
  ASSIGN_OR_RETURN(
      LoDTensor value,
      LoDTensor::Allocate(DType::kFloat32, {static_cast<int64_t>(found.size()), width}));
  std::vector<int64_t> ids(found.size());
  for (size_t i = 0; i < found.size(); ++i) {
    ids[i] = found[i].first;
    std::memcpy(value.span<float>().data() + i * width, found[i].second, width * sizeof(float));
  }
  if (destination_.place != Place::Host()) {
    ASSIGN_OR_RETURN(value, value.CopyTo(destination_.place));
  }
  return SelectedRows::Create(std::move(ids), shape.height(), std::move(value));
}

absl::StatusOr<Buffer> PartAssembler::Patch(const Item& item) const {
  const Buffer& base = item.base->buffer();
  if (std::none_of(item.parts.begin(), item.parts.end(), [](const auto& p) { return !!p; })) {
    return base;
  }
  Buffer whole = base;
  if (!destination_.in_place) {
    ASSIGN_OR_RETURN(whole, Buffer::Allocate(base.size(), destination_.place));
  }
  for (uint32_t part = 0; part < item.parts.size(); ++part) {
    const Buffer range = RangeOfPart(item, whole, part);
    const Variable* sent = item.parts[part] ? &*item.parts[part] : nullptr;
    if (const auto* dense = std::get_if<LoDTensor>(sent)) {
      if (dense->buffer().size() != range.size()) return BadPart();
      RETURN_IF_ERROR(CopySettledBytes(range, dense->buffer()));
      continue;
    }
    if (!destination_.in_place) {
      RETURN_IF_ERROR(CopySettledBytes(range, RangeOfPart(item, base, part)));
    }
    if (const auto* rows = std::get_if<SelectedRows>(sent))
      RETURN_IF_ERROR(WriteRows(range, *rows));
  }
  return whole;
}

}  // namespace sluice
