#include "server/checkpoint/catalog.h"

#include <algorithm>
#include <charconv>
#include <string_view>
#include <tuple>

#include "core/hash.h"
#include "core/status.h"

namespace sluice::checkpoint {
namespace {

// Takes `word` and the number after it from the front of `text`.
template <typename Number>
bool TakeField(std::string_view& text, std::string_view word, Number& number) {
  if (!text.starts_with(word)) return false;
  const auto [rest, error] =
      std::from_chars(text.data() + word.size(), text.data() + text.size(), number);
  if (error == std::errc()) text.remove_prefix(rest - text.data());
  return error == std::errc();
}

auto GroupKey(const PartName& part) {
  return std::tuple(part.run, part.in_step, part.in_step ? part.number : 0, part.again,
                    part.seat.count);
}

}  // namespace

std::optional<PartName> PartName::Parse(const std::string& text) {
  PartName name;
  std::string_view rest = text;
  if (!TakeField(rest, "run", name.run)) return std::nullopt;
  name.in_step = TakeField(rest, "-step", name.number);
  if (name.in_step) TakeField(rest, "-again", name.again);
  const bool parsed = (name.in_step || TakeField(rest, "-save", name.number)) &&
                      TakeField(rest, "-server", name.seat.index) &&
                      TakeField(rest, "of", name.seat.count);
  const ServerIndex seat = name.seat;
  if (!parsed || seat.index < 0 || seat.index >= seat.count || seat.count > kShards ||
      name.ToString() != text) {
    return std::nullopt;
  }
  return name;
}

std::string PartName::ToString() const {
  return Cat("run", run, in_step ? "-step" : "-save", number,
             again != 0 ? Cat("-again", again) : "", "-server", seat.index, "of", seat.count,
             ".ckpt");
}

const PartName& Catalog::Group::any() const {
  return std::find_if(by_server.begin(), by_server.end(),
                      [](const PartNames& parts) { return !parts.empty(); })
      ->front();
}

size_t Catalog::Group::depth() const {
  size_t least = SIZE_MAX;
  for (const PartNames& parts : by_server) least = std::min(least, parts.size());
  return least;
}

Catalog::Catalog(PartNames parts) : parts_(std::move(parts)) {
  std::sort(parts_.begin(), parts_.end(), [](const PartName& a, const PartName& b) {
    return std::pair(GroupKey(a), a.number) > std::pair(GroupKey(b), b.number);
  });
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (i == 0 || GroupKey(parts_[i]) != GroupKey(parts_[i - 1])) {
      groups_.push_back({std::vector<PartNames>(parts_[i].seat.count)});
    }
    groups_.back().by_server[parts_[i].seat.index].push_back(parts_[i]);
  }
}

Catalog Catalog::Without(const PartNames& unusable) const {
  PartNames rest = parts_;
  for (const PartName& part : unusable) std::erase(rest, part);
  return Catalog(std::move(rest));
}

absl::StatusOr<PartNames> Catalog::Newest(ServerIndex seat) const {
  for (const Group& group : groups_) {
    const PartName& any = group.any();
    if (!any.in_step && any.seat.count == seat.count) {
      const PartNames& own = group.by_server[seat.index];
      if (!own.empty()) return PartNames{own[0]};
      continue;
    }
    if (any.in_step && group.depth() == 0) continue;
    PartNames chosen;
    for (const PartNames& parts : group.by_server) {
      if (parts.empty()) {
        return FailedPrecondition("the newest checkpoint is from ", any.seat.count,
                                  " servers, but server ", chosen.size(), " saved nothing; start ",
                                  any.seat.count, " servers, and run `sluice checkpoint` first");
      }
      chosen.push_back(parts[0]);
    }
    return chosen;
  }
  return PartNames();
}

PartNames Catalog::MissingFromNewer() const {
  PartNames missing;
  for (const Group& group : groups_) {
    if (!group.any().in_step || group.depth() > 0) break;
    PartName& part = missing.emplace_back(group.any());
    for (part.seat.index = 0; !group.by_server[part.seat.index].empty();) ++part.seat.index;
  }
  return missing;
}

int Catalog::NewestServerCount() const {
  for (const Group& group : groups_) {
    if (!group.any().in_step || group.depth() > 0) return group.any().seat.count;
  }
  return 0;
}

bool Catalog::Has(const PartName& part) const {
  return std::find(parts_.begin(), parts_.end(), part) != parts_.end();
}

PartName Catalog::NextSave(ServerIndex seat) const {
  PartName next{.run = LastRun() + 1, .number = 1, .seat = seat};
  if (parts_.empty() || parts_[0].in_step || parts_[0].seat.count != seat.count) return next;
  next.run = LastRun();
  const PartNames& own = groups_[0].by_server[seat.index];
  if (!own.empty()) next.number = own[0].number + 1;
  return next;
}

PartNames Catalog::Obsolete(int keep) const {
  PartNames obsolete;
  size_t newer = 0;
  const auto furthest =
      std::max_element(groups_.begin(), groups_.end(),
                       [](const Group& a, const Group& b) { return a.step() < b.step(); });
  for (const Group& group : groups_) {
    size_t wanted = keep - std::min<size_t>(keep, newer);
    if (group.any().in_step && group.depth() == 0) {
      // No server gets more than one save ahead of another. And the parts of the furthest step may
      // be all that is left of a job, for someone to complete from a copy.
      const bool under_way = newer == 0 && &group - groups_.data() < 2;
      wanted = under_way || &group == &*furthest ? 1 : 0;
    }
    for (const PartNames& parts : group.by_server) {
      obsolete.insert(obsolete.end(), parts.begin() + std::min(wanted, parts.size()), parts.end());
    }
    newer += group.depth();
  }
  return obsolete;
}

}  // namespace sluice::checkpoint
