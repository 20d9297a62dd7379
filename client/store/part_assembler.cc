#include "client/store/part_assembler.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "transport/messages/values.h"

namespace sluice {

absl::Status CheckParts(const internal::ClientState& client, const std::string& name,
                        uint32_t parts) {
  if (parts > 0 && parts <= client.servers()) return absl::OkStatus();
  return FailedPrecondition(Quote(name), " is spread over ", parts,
                            " servers, but this client has ", client.servers(),
                            "; list all of the job's servers");
}

absl::Status BadPart() { return DataLoss("a server sent a part that does not fit the variable"); }

absl::Status PartAssembler::Add(std::string name, const v1::Placement& placement) {
  const uint32_t parts = placement.table() ? client_.servers() : placement.parts();
  RETURN_IF_ERROR(CheckParts(client_, name, parts));
  Item& item = items_.emplace_back(Item{std::move(name), placement});
  item.parts.resize(parts);
  const v1::Value& shape = placement.shape();
  if (placement.table()) return absl::OkStatus();
  absl::StatusOr<Buffer> whole = destination_.For(item.name, shape);
  if (!whole.ok()) return Annotate(whole.status(), Quote(item.name));
  item.whole = *std::move(whole);
  return absl::OkStatus();
}

std::vector<Exchange> PartAssembler::Requests() {
  std::vector<Exchange> exchanges;
  // By server, and by whether the parts are a table's, which are received apart.
  std::map<std::pair<int, bool>, size_t> index;
  for (size_t i = 0; i < items_.size(); ++i) {
    const Item& item = items_[i];
    const bool apart = item.placement.table();
    for (uint32_t part = 0; part < item.parts.size(); ++part) {
      const int server = client_.map.ServerOfPart(item.placement.shape().name(), part);
      const auto [slot, added] = index.try_emplace({server, apart}, exchanges.size());
      const size_t request = slot->second;
      if (added) {
        exchanges.push_back({server});
        requested_.emplace_back();
      }
      v1::Fetch::Part& asked = *exchanges[request].request.mutable_fetch()->add_parts();
      asked.set_name(item.placement.shape().name());
      asked.set_upload(item.placement.upload());
      requested_[request].push_back({i, part});
      if (!added || apart) continue;
      exchanges[request].memory_for = [self = shared_from_this(), request](
                                          const v1::Value&, int value,
                                          size_t size) -> absl::StatusOr<Buffer> {
        if (value >= self->requested_[request].size()) return BadPart();
        const RequestedPart wanted = self->requested_[request][value];
        Buffer range = RangeOfPart(self->items_[wanted.item], wanted.part);
        if (range.size() != size) return BadPart();
        return range;
      };
    }
  }
  return exchanges;
}

absl::StatusOr<std::pair<uint64_t, uint64_t>> PartAssembler::Take(std::span<Answer> answers) {
  uint64_t oldest = UINT64_MAX;
  uint64_t newest = 0;
  for (size_t request = 0; request < answers.size(); ++request) {
    Answer& answer = answers[request];
    int next = 0;
    for (const RequestedPart& wanted : requested_[request]) {
      Item& item = items_[wanted.item];
      if (next == answer.values.size() ||
          answer.values[next].name != item.placement.shape().name()) {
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

Buffer PartAssembler::RangeOfPart(const Item& item, uint32_t part) {
  const Buffer& whole = item.whole;
  const int64_t rows = RowCount(DimsOf(item.placement.shape()));
  if (item.parts.size() == 1 || rows == 0) return whole;
  const size_t row_bytes = whole.size() / rows;
  const int64_t begin = FirstRowOfPart(rows, item.parts.size(), part);
  const int64_t end = FirstRowOfPart(rows, item.parts.size(), part + 1);
  return whole.Slice(begin * row_bytes, (end - begin) * row_bytes);
}

absl::StatusOr<Variable> PartAssembler::Join(const Item& item) {
  const v1::Value& shape = item.placement.shape();
  if (shape.kind() == v1::Value::NCCL_ID) return item.parts[0];
  std::vector<int64_t> rows;
  for (const Variable& part : item.parts) {
    if (shape.kind() != v1::Value::SELECTED_ROWS) break;
    const auto* sparse = std::get_if<SelectedRows>(&part);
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
  for (const Variable& part : item.parts) {
    const auto* rows = std::get_if<SelectedRows>(&part);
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

}  // namespace sluice
