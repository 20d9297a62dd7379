#include <utility>

#include "server/store/store.h"

namespace sluice {

void Store::Export(ServerImage& image, const std::function<void()>& meanwhile) const {
  MutexLock lock(mutex_);
  meanwhile();
  image.commits = commits_;
  for (const auto& [name, entry] : entries_) {
    if (const auto* declared = std::get_if<std::shared_ptr<DeclaredParameter>>(&entry.content)) {
      image.trainables.push_back(*declared);
    } else if (const auto* whole = std::get_if<Variable>(&entry.content)) {
      image.stored.push_back({name, *whole, entry.puts});
    } else {
      image.stored.push_back(
          {name, *std::get<std::shared_ptr<v1::Placement>>(entry.content), entry.puts});
    }
  }
  for (const auto& [subject, publication] : publications_) {
    image.publications.push_back({subject.substr(0, subject.size() - 1), publication.version,
                                  publication.dropped, publication.variables});
  }
}

void Store::Import(const ServerImage& image) {
  MutexLock lock(mutex_);
  commits_ = std::max(commits_, image.commits);
  for (const std::shared_ptr<DeclaredParameter>& trainable : image.trainables) {
    entries_[trainable->declaration().name()] = {trainable};
  }
  for (const StoredImage& stored : image.stored) {
    if (const auto* split = std::get_if<v1::Placement>(&stored.content)) {
      entries_[stored.name] = {std::make_shared<v1::Placement>(*split), stored.version};
    } else {
      entries_[stored.name] = {std::get<Variable>(stored.content), stored.version};
    }
  }
  for (const PublicationImage& published : image.publications) {
    publications_[published.scope + '/'] = {published.version, published.dropped,
                                            published.variables};
  }
}

void Store::Clear() {
  PathMap<Entry> freed_after_the_lock;
  MutexLock lock(mutex_);
  freed_after_the_lock.swap(entries_);
  publications_.clear();
}

uint64_t Store::commits() const {
  MutexLock lock(mutex_);
  return commits_;
}

}  // namespace sluice
