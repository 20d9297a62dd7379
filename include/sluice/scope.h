#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/variable.h"

namespace sluice {

// A node in a tree of named variables. A name may be a path: "a/b/w" is "w" in scope "a/b".
// Thread-safe. Copies are handles to the same node, and any handle keeps the tree alive.
class Scope {
 public:
  // The root of a new tree.
  Scope();

  Scope Child(std::string_view name) const;

  void Set(std::string_view name, Variable value) const;

  // Looks in the name's own scope, then in each scope above it.
  absl::StatusOr<Variable> Find(std::string_view name) const;
  // Looks in the name's own scope alone.
  absl::StatusOr<Variable> FindLocal(std::string_view name) const;

  // Find, for a variable that must be a T.
  template <typename T>
  absl::StatusOr<T> Get(std::string_view name) const {
    absl::StatusOr<Variable> found = Find(name);
    if (!found.ok()) return found.status();
    if (T* value = std::get_if<T>(&*found)) return std::move(*value);
    return WrongKind(name, KindOf(*found), KindOf(T()));
  }

  // Returns whether the variable was there.
  bool Erase(std::string_view name) const;
  // Releases every variable in that child and below it.
  void DropChild(std::string_view name) const;

  // Sorted paths, relative to this scope, of the variables in it and below it.
  std::vector<std::string> Names() const;

 private:
  struct Tree;

  static absl::Status WrongKind(std::string_view name, VariableKind found, VariableKind wanted);
  std::string PathOf(std::string_view name) const;

  std::shared_ptr<Tree> tree_;
  std::string prefix_;  // Empty, or ends in '/'.
};

}  // namespace sluice
