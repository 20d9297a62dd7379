#include "server/rpc/link_table.h"

namespace sluice {

void LinkTable::Add(const OpenLink& link) {
  OpenLink replaced = link;
  {
    MutexLock lock(mutex_);
    OpenLink& open = open_[link.caller.client];
    if (open.caller.epoch < link.caller.epoch) std::swap(open, replaced);
  }
  if (replaced.link != nullptr) replaced.link->Close(absl::OkStatus());
}

OpenLink LinkTable::Find(uint64_t client) const {
  MutexLock lock(mutex_);
  const auto found = open_.find(client);
  return found != open_.end() ? found->second : OpenLink();
}

void LinkTable::Remove(const Caller& caller) {
  MutexLock lock(mutex_);
  const auto found = open_.find(caller.client);
  if (found != open_.end() && found->second.caller.epoch == caller.epoch) open_.erase(found);
  if (open_.empty()) emptied_.NotifyAll();
}

std::vector<std::shared_ptr<Link>> LinkTable::Select(
    const std::function<bool(const OpenLink&)>& matches) const {
  std::vector<std::shared_ptr<Link>> links;
  MutexLock lock(mutex_);
  links.reserve(open_.size());
  for (const auto& [client, open] : open_) {
    if (!matches || matches(open)) links.push_back(open.link);
  }
  return links;
}

void LinkTable::SendMap(const v1::ClusterMap& map) const {
  v1::Frame frame;
  *frame.mutable_cluster() = map;
  for (const auto& link : Select([](const OpenLink& open) { return open.watches; }))
    link->Send(frame);
}

void LinkTable::CloseLinksOf(const Engine& engine) const {
  for (const auto& link : Select([&](const OpenLink& open) { return open.engine == &engine; }))
    link->Close(absl::OkStatus());
}

void LinkTable::Report(v1::ServerStatus& status) const {
  constexpr int kMostLinks = 4096;
  std::map<int, v1::ServerStatus::Trainer*> by_rank;
  for (auto& trainer : *status.mutable_trainers()) by_rank[trainer.rank()] = &trainer;
  std::vector<OpenLink> links;
  {
    MutexLock lock(mutex_);
    for (const auto& [client, open] : open_) links.push_back(open);
  }
  for (const OpenLink& open : links) {
    const auto found = by_rank.find(open.caller.rank);
    if (found != by_rank.end()) found->second->set_address(open.address);
    const std::vector<std::string_view> kinds = open.link->ChannelKinds();
    if (kinds.empty() || open.engine == nullptr || status.links_size() == kMostLinks) continue;
    v1::ServerStatus::Link& link = *status.add_links();
    link.set_address(open.address);
    if (open.caller.rank >= 0) link.set_rank(open.caller.rank);
    for (const std::string_view kind : kinds) link.add_channels(std::string(kind));
  }
}

void LinkTable::Drain(Deadline deadline) {
  v1::Frame goodbye;
  goodbye.set_goodbye(true);
  for (const std::shared_ptr<Link>& link : Select()) link->Send(goodbye);
  {
    MutexLock lock(mutex_);
    while (!open_.empty() && emptied_.WaitUntil(mutex_, deadline)) {
    }
  }
  for (const std::shared_ptr<Link>& link : Select()) link->Close(absl::OkStatus());
}

}  // namespace sluice
