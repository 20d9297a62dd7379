#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "sluice/program.h"

namespace sluice::executor {

inline constexpr int kMaxStreams = 16;

// A variable whose name starts with '@' holds nothing. Ops list it as an output to run in order.
inline bool IsToken(std::string_view name) { return name.starts_with('@'); }

// Lists laid end to end, so that a large graph is a few allocations.
template <typename T>
class Lists {
 public:
  Lists() = default;
  Lists(std::vector<T> items, std::vector<uint32_t> starts)
      : items_(std::move(items)), starts_(std::move(starts)) {}

  // Adds to the last list, which is open until CloseList.
  void Add(T item) { items_.push_back(item); }
  void CloseList() { starts_.push_back(items_.size()); }

  std::span<const T> operator[](size_t list) const {
    return {items_.data() + starts_[list], items_.data() + starts_[list + 1]};
  }
  // The position of a list's first item among all items.
  size_t start(size_t list) const { return starts_[list]; }
  size_t items() const { return items_.size(); }

 private:
  std::vector<T> items_;
  std::vector<uint32_t> starts_ = {0};
};

// A program in static single assignment form: each write makes a new version of its variable. All
// versions share one storage, so besides waiting for the writers of its inputs, an op waits for the
// writer and the readers of each version that it replaces. The graph is the same on every place.
class Graph {
 public:
  // Version 0 is the value from before the run.
  struct Version {
    int variable;
    int number;
  };

  struct VariableFacts {
    std::string_view name;
    int writes = 0;
    bool reads_initial = false;
  };

  static absl::StatusOr<Graph> Build(Program program);

  // Names point into the program, which a move keeps in place and a copy would not.
  Graph(Graph&&) = default;
  Graph& operator=(Graph&&) = default;

  int size() const { return static_cast<int>(program_.size()); }
  const Op& op(int op) const { return program_[op]; }

  // These are indexed by op.
  const Lists<Version>& reads() const { return reads_; }
  const Lists<Version>& writes() const { return writes_; }
  const Lists<int>& predecessors() const { return predecessors_; }
  const Lists<int>& successors() const { return successors_; }

  const std::vector<VariableFacts>& variables() const { return variables_; }
  // Returns the variable's index, or -1 if the program has no such variable.
  int Find(std::string_view name) const;

  std::string ToGraphviz(int places) const;

 private:
  class Builder;

  Graph() = default;

  Program program_;
  std::vector<VariableFacts> variables_;
  absl::flat_hash_map<std::string_view, int> indexes_;
  Lists<Version> reads_;
  Lists<Version> writes_;
  Lists<int> predecessors_;
  Lists<int> successors_;
};

}  // namespace sluice::executor
