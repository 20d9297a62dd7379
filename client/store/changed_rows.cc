#include "client/store/changed_rows.h"

#include <algorithm>

#include "client/store/part_assembler.h"
#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "transport/messages/values.h"
#include "transport/payload.h"

namespace sluice {
namespace {

// `part` may be on a GPU.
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

absl::Status ChangedRows::Add(std::string name, const v1::Placement& placement, LoDTensor base) {
  RETURN_IF_ERROR(CheckParts(client_, name, placement.parts()));
  for (uint32_t part = 0; part < placement.parts(); ++part) {
    const int server = client_.map.ServerOfPart(placement.shape().name(), part);
    v1::Fetch& fetch = *requests_[server].request.mutable_fetch();
    fetch.set_since(since_);
    v1::Fetch::Part& asked = *fetch.add_parts();
    asked.set_name(placement.shape().name());
    asked.set_upload(placement.upload());
    requested_.resize(requests_.exchanges().size());
    requested_[requests_.IndexOf(server)].emplace_back(items_.size(), part);
  }
  items_.push_back({std::move(name), placement.shape(), std::move(base)});
  items_.back().parts.resize(placement.parts());
  return absl::OkStatus();
}

absl::Status ChangedRows::Take(std::span<const Answer> answers) {
  for (size_t request = 0; request < requested_.size(); ++request) {
    std::span<const NamedVariable> sent = answers[request].values;
    for (const auto& [item, part] : requested_[request]) {
      if (sent.empty() || sent[0].name != items_[item].shape.name()) continue;
      items_[item].parts[part] = sent[0].value;
      sent = sent.subspan(1);
    }
    if (!sent.empty()) return BadPart();
  }
  return absl::OkStatus();
}

absl::StatusOr<Buffer> ChangedRows::Patch(const Item& item, const Destination& destination) {
  if (std::ranges::none_of(item.parts, &std::optional<Variable>::has_value))
    return item.base.buffer();
  LoDTensor target = item.base;
  if (!destination.in_place) {
    ASSIGN_OR_RETURN(target, LoDTensor::Allocate(target.dtype(), target.dims(), destination.place));
  }
  const int64_t parts = std::ssize(item.parts);
  for (int64_t part = 0; part < parts; ++part) {
    const Buffer range = PartOfTensor(target, parts, part).buffer();
    const Variable* sent = item.parts[part] ? &*item.parts[part] : nullptr;
    const auto* whole = std::get_if<LoDTensor>(sent);
    const Buffer from = (whole != nullptr ? *whole : PartOfTensor(item.base, parts, part)).buffer();
    if (from.size() != range.size()) return BadPart();
    if (from.data() != range.data()) RETURN_IF_ERROR(CopySettledBytes(range, from));
    if (const auto* rows = std::get_if<SelectedRows>(sent))
      RETURN_IF_ERROR(WriteRows(range, *rows));
  }
  return target.buffer();
}

absl::Status ChangedRows::Deliver(const Destination& destination,
                                  internal::Completion::Versions& delivered) const {
  for (const Item& item : items_) {
    ASSIGN_OR_RETURN(const Buffer values, Patch(item, destination));
    ASSIGN_OR_RETURN(Variable tensor, DecodeValue(item.shape, values, {}));
    destination.scope.Set(item.name, std::move(tensor));
    delivered.emplace_back(item.name, 0);
  }
  return absl::OkStatus();
}

}  // namespace sluice
