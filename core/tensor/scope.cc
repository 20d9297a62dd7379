#include "sluice/scope.h"

#include "core/path.h"
#include "core/status.h"
#include "core/text.h"
#include "core/thread/mutex.h"

namespace sluice {

// Freeing GPU memory can block, so variables are released after the lock.
struct Scope::Tree {
  Mutex mutex;
  PathMap<Variable> variables ABSL_GUARDED_BY(mutex);
};

Scope::Scope() : tree_(std::make_shared<Tree>()) {}

Scope Scope::Child(std::string_view name) const {
  Scope child = *this;
  child.prefix_ = PathOf(name) + '/';
  return child;
}

void Scope::Set(std::string_view name, Variable value) const {
  MutexLock lock(tree_->mutex);
  auto [slot, added] = tree_->variables.try_emplace(PathOf(name), NcclId());
  slot->second.swap(value);
}

absl::StatusOr<Variable> Scope::Find(std::string_view name) const {
  MutexLock lock(tree_->mutex);
  auto found = FindInherited(tree_->variables, PathOf(name));
  if (found == tree_->variables.end()) return NotFound("no variable ", Quote(PathOf(name)));
  return found->second;
}

absl::StatusOr<Variable> Scope::FindLocal(std::string_view name) const {
  MutexLock lock(tree_->mutex);
  auto found = tree_->variables.find(PathOf(name));
  if (found == tree_->variables.end()) return NotFound("no variable ", Quote(PathOf(name)));
  return found->second;
}

bool Scope::Erase(std::string_view name) const {
  PathMap<Variable>::node_type erased;
  MutexLock lock(tree_->mutex);
  erased = tree_->variables.extract(PathOf(name));
  return !erased.empty();
}

void Scope::DropChild(std::string_view name) const {
  PathMap<Variable> dropped;
  MutexLock lock(tree_->mutex);
  auto [next, end] = ScopeRange(tree_->variables, PathOf(name));
  while (next != end) dropped.insert(tree_->variables.extract(next++));
}

std::vector<std::string> Scope::Names() const {
  std::vector<std::string> names;
  MutexLock lock(tree_->mutex);
  for (auto next = tree_->variables.lower_bound(prefix_);
       next != tree_->variables.end() && next->first.starts_with(prefix_); ++next) {
    names.push_back(next->first.substr(prefix_.size()));
  }
  return names;
}

absl::Status Scope::WrongKind(std::string_view name, VariableKind found, VariableKind wanted) {
  return InvalidArgument("variable ", Quote(name), " is ", NameOf(found), ", not ", NameOf(wanted));
}

std::string Scope::PathOf(std::string_view name) const { return std::string(prefix_).append(name); }

}  // namespace sluice
