#include "client/call/early_values.h"

#include <algorithm>
#include <set>

#include "core/status.h"

namespace sluice {

absl::StatusOr<std::shared_ptr<EarlyValues>> EarlyValues::Of(const v1::Response& head) {
  auto early = std::make_shared<EarlyValues>();
  early->indexes_.assign(head.early().begin(), head.early().end());
  const std::set distinct(early->indexes_.begin(), early->indexes_.end());
  if (std::ssize(distinct) != head.values_size() || head.early_size() != head.values_size() ||
      *distinct.begin() < 0) {
    return DataLoss("a server's early answer is malformed");
  }
  return early;
}

absl::StatusOr<std::vector<int>> EarlyValues::IndexesOfOthers(int count) const {
  std::vector<bool> is_early(indexes_.size() + count);
  for (const int index : indexes_) {
    if (index >= is_early.size()) return DataLoss("a server's early answer has a value too many");
    is_early[index] = true;
  }
  std::vector<int> others;
  for (int index = 0; index < is_early.size(); ++index) {
    if (!is_early[index]) others.push_back(index);
  }
  return others;
}

std::optional<Answer> EarlyValues::OnValues(absl::StatusOr<std::vector<NamedVariable>> values) {
  values_ = std::move(values);
  return Join();
}

std::optional<Answer> EarlyValues::OnConfirmed(Answer others) {
  others_ = std::move(others);
  return Join();
}

std::optional<Answer> EarlyValues::Join() {
  if (!values_ || !others_) return std::nullopt;
  if (!others_->status.ok()) return std::move(others_);
  const auto places = IndexesOfOthers(static_cast<int>(others_->values.size()));
  if (!values_->ok() || !places.ok())
    return Answer{places.ok() ? values_->status() : places.status()};
  std::vector<NamedVariable> all(indexes_.size() + places->size());
  for (size_t i = 0; i < indexes_.size(); ++i) all[indexes_[i]] = std::move((**values_)[i]);
  for (size_t i = 0; i < places->size(); ++i) all[(*places)[i]] = std::move(others_->values[i]);
  others_->values = std::move(all);
  return std::move(others_);
}

}  // namespace sluice
