#include "executor/graph.h"

#include <numeric>

#include "core/status.h"
#include "core/text.h"

namespace sluice::executor {

// Walks the program once. Each read is looked at twice at most, so the time is linear.
class Graph::Builder {
 public:
  explicit Builder(Graph& graph) : graph_(graph), linked_to_(graph.size(), kNone) {
    graph_.indexes_.reserve(graph.size());
    graph_.variables_.reserve(graph.size());
    latest_.reserve(graph.size());
  }

  absl::Status Add(int index) {
    const Op& op = graph_.op(index);
    if (!op.run) return InvalidArgument("it has no function to run");
    if (op.stream_index < 0 || op.stream_index >= kMaxStreams) {
      return InvalidArgument("stream ", op.stream_index, " is not between 0 and ", kMaxStreams - 1);
    }
    for (const std::string& name : op.inputs) Read(index, Intern(name));
    for (const std::string& name : op.outputs) {
      const int variable = Intern(name);
      if (latest_[variable].writer == index) {
        return InvalidArgument("output ", Quote(name), " is listed twice");
      }
      Write(index, variable);
    }
    graph_.reads_.CloseList();
    graph_.writes_.CloseList();
    graph_.predecessors_.CloseList();
    return absl::OkStatus();
  }

  void FindSuccessors() {
    std::vector<uint32_t> starts(graph_.size() + 1);
    for (int op = 0; op < graph_.size(); ++op) {
      for (const int before : graph_.predecessors_[op]) ++starts[before];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    std::vector<int> successors(graph_.predecessors_.items());
    for (int op = graph_.size() - 1; op >= 0; --op) {
      for (const int before : graph_.predecessors_[op]) successors[--starts[before]] = op;
    }
    graph_.successors_ = {std::move(successors), std::move(starts)};
  }

 private:
  static constexpr int kNone = -1;

  // A variable's newest version. Its readers form a chain through `readers_`.
  struct Latest {
    int writer = kNone;
    int reader = kNone;
  };
  struct Reader {
    int op;
    int previous;
  };

  int Intern(std::string_view name) {
    const auto [entry, added] = graph_.indexes_.try_emplace(name, latest_.size());
    if (added) {
      graph_.variables_.push_back({name});
      latest_.emplace_back();
    }
    return entry->second;
  }

  void Read(int op, int variable) {
    Latest& latest = latest_[variable];
    VariableFacts& facts = graph_.variables_[variable];
    facts.reads_initial |= facts.writes == 0 && !IsToken(facts.name);
    graph_.reads_.Add({variable, facts.writes});
    Link(latest.writer, op);
    readers_.push_back({op, latest.reader});
    latest.reader = static_cast<int>(readers_.size()) - 1;
  }

  void Write(int op, int variable) {
    Latest& latest = latest_[variable];
    graph_.writes_.Add({variable, ++graph_.variables_[variable].writes});
    Link(latest.writer, op);
    for (int i = latest.reader; i != kNone; i = readers_[i].previous) Link(readers_[i].op, op);
    latest = {.writer = op};
  }

  void Link(int before, int op) {
    if (before == kNone || before == op || linked_to_[before] == op) return;
    linked_to_[before] = op;
    graph_.predecessors_.Add(before);
  }

  Graph& graph_;
  std::vector<Latest> latest_;
  std::vector<Reader> readers_;
  std::vector<int> linked_to_;  // Each op's newest successor, which keeps edges unique.
};

absl::StatusOr<Graph> Graph::Build(Program program) {
  Graph graph;
  graph.program_ = std::move(program);
  Builder builder(graph);
  for (int op = 0; op < graph.size(); ++op) {
    const absl::Status status = builder.Add(op);
    if (!status.ok()) return Annotate(status, "op ", Quote(graph.op(op).name));
  }
  builder.FindSuccessors();
  return graph;
}

int Graph::Find(std::string_view name) const {
  const auto found = indexes_.find(name);
  return found == indexes_.end() ? -1 : found->second;
}

// Solid edges carry values. Dashed ones only order two ops.
std::string Graph::ToGraphviz(int places) const {
  std::ostringstream out;
  out << "digraph program {\n";
  std::vector<std::vector<int>> writers(variables_.size(), {-1});
  const auto node = [](Version version) { return Cat("v", version.variable, "_", version.number); };
  const auto declare = [&](Version version) {
    out << "  " << node(version)
        << " [label=" << Quote(Cat(variables_[version.variable].name, " v", version.number))
        << "];\n";
  };
  for (int variable = 0; variable < variables_.size(); ++variable) {
    if (variables_[variable].reads_initial) declare({variable, 0});
  }
  std::vector<int> feeds(size(), -1);
  for (int op = 0; op < size(); ++op) {
    const bool joint = program_[op].joint;
    const std::string copies = joint || places == 1 ? "" : Cat(" x", places);
    out << "  op" << op << " [shape=box" << (joint ? ", style=filled" : "")
        << ", label=" << Quote(program_[op].name + copies) << "];\n";
    for (const Version read : reads_[op]) {
      if (IsToken(variables_[read.variable].name)) continue;
      out << "  " << node(read) << " -> op" << op << ";\n";
      if (read.number > 0) feeds[writers[read.variable][read.number]] = op;
    }
    for (const Version write : writes_[op]) {
      if (IsToken(variables_[write.variable].name)) continue;
      writers[write.variable].push_back(op);
      declare(write);
      out << "  op" << op << " -> " << node(write) << ";\n";
    }
    for (const int before : predecessors_[op]) {
      if (feeds[before] != op) out << "  op" << before << " -> op" << op << " [style=dashed];\n";
    }
  }
  out << "}\n";
  return std::move(out).str();
}

}  // namespace sluice::executor
