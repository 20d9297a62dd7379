#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/training/step.h"
#include "params/dense.h"
#include "params/table.h"

namespace sluice {

// A trainer's side of geo mode. It runs the optimizers on copies, and every `period` steps sends
// the servers (copy - base) / trainers, where the base is what the copy was fetched as. Every copy
// is then stale, and is fetched again on its next use. Optimizer state stays here.
//
// Not thread-safe. Calls block.
class GeoTrainer {
 public:
  // Runs a step on the servers, and waits for it.
  using Remote = std::function<absl::Status(Step)>;

  GeoTrainer(Remote remote, int period, int trainers)
      : remote_(std::move(remote)), period_(period), share_(1.0f / trainers) {}

  // Call these once the servers have accepted the declaration. Declaring a name again in the same
  // shape changes nothing.
  void Declare(const std::string& name, const Dims& dims, const Optimizer& optimizer);
  absl::Status DeclareTable(const std::string& name, const TableOptions& options);
  // With no names, this sets the rate of every parameter.
  void SetLearningRate(double lr, const std::vector<std::string>& names);
  absl::Status SetOptimizer(const Optimizer& optimizer, const std::vector<std::string>& names,
                            std::optional<uint64_t> restart_at = {});
  // Takes the optimizer that a parameter was restored with, or that a client which is no trainer
  // has set since the last call.
  absl::Status AdoptOptimizer(const v1::Placement& layout);

  // Sends what the servers do not have yet, and makes every copy stale.
  absl::Status Flush();
  // These follow this trainer's own edits. Rows lose their optimizer state.
  absl::Status ForgetRows(const std::string& table, std::span<const int64_t> ids);
  void Forget(const std::string& name);

  // Requires inputs in host memory. Returns the reads, which must not be written to, and leaves
  // `step.into` alone.
  absl::StatusOr<Scope> Train(const Step& step);

  // Resumes from the position that was sent with the last exchange, which starts with the number of
  // local steps.
  Progress Resume(const std::string& exchanged);

  // Flushes. From then on every read goes to them.
  absl::Status Finish();

 private:
  struct DenseCopy {
    Dims dims;
    Optimizer optimizer;
    // Null until the first fetch.
    std::unique_ptr<DenseBlock> parameter;
    // Absent while the copy is stale.
    std::optional<LoDTensor> base;
    bool changed = false;
  };

  struct TableCopy {
    struct FreshRow {
      size_t base_offset;
      bool changed;
    };

    TableOptions options;
    std::unique_ptr<Table> table;
    // The rows fetched since the last exchange. The others are stale.
    absl::flat_hash_map<int64_t, FreshRow> fresh;
    std::vector<float> bases;
    std::vector<int64_t> changed;
  };

  // The parameters that a call needs, each with the ids wanted if it is a table.
  using Needs = std::map<std::string, std::vector<int64_t>>;

  // Null for a name that was not declared here, and for a dense parameter before its first fetch.
  Parameter* CopyOf(const std::string& name) const;
  absl::Status CheckLookup(const RowLookup& lookup) const;
  // Moves the reads that the copies answer from `reads` to the result.
  Reads TakeLocal(Reads& reads, const StepOptions& options) const;

  absl::Status Push(const std::vector<NamedVariable>& gradients);
  bool ExchangeIsDue() const;
  // Fetches what is stale among `needs`.
  absl::Status Refresh(const Needs& needs);
  // Sends this trainer's changes, which makes every copy stale, and fetches `needs` in the same
  // round trip. If the servers refuse, it sets `refused` and keeps the changes.
  absl::Status Exchange(const Needs& needs, bool& refused);
  absl::StatusOr<Reads> ReadsFor(const Needs& needs, bool stale_only) const;
  absl::Status InstallFetched(const Reads& fetched, const Scope& values);
  // This trainer's share of the changes since the last exchange.
  absl::StatusOr<std::vector<NamedVariable>> Deltas();
  void MakeAllStale();
  absl::StatusOr<SelectedRows> DeltaOf(TableCopy& copy);
  absl::Status ReadCopies(const Reads& reads, const Scope& into);

  const Remote remote_;
  const int period_;
  const float share_;

  ThreadPool no_threads_{0};
  std::map<std::string, DenseCopy> dense_;
  std::map<std::string, TableCopy> tables_;
  // The Placement.optimizer_ticket that AdoptOptimizer last saw.
  absl::flat_hash_map<std::string, uint64_t> tickets_;
  Progress progress_;
  // These count from the last exchange.
  int steps_ = 0;
  int pushes_ = 0;
  bool finished_ = false;
};

}  // namespace sluice
