#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "sluice/optimizer.h"
#include "sluice/options.h"
#include "sluice/pending.h"
#include "sluice/scope.h"

namespace sluice {

namespace internal {
struct ClientState;
}

struct ClientOptions {
  // HOST:PORT of every server, in the same order in every client of a job.
  std::vector<std::string> servers;
  // This trainer's number. A client without one can do everything but push.
  std::optional<int> rank;
  // For connecting, and for calls that set none. A trainer's training calls, and any client's
  // Checkpoint, may have to wait for other trainers, and take the servers' step timeout instead.
  absl::Duration timeout = absl::Seconds(120);
  // An empty token is taken from SLUICE_TOKEN or SLUICE_TOKEN_FILE.
  Credentials credentials;
  // Connections for bulk data to each server. 0 chooses by the number of cores.
  int connections = 0;
  // Large payloads travel in pieces of this size. 0 chooses by the transport and the payload.
  size_t chunk_bytes = 0;
  // Variables of at least this size are split over the servers, by rows.
  size_t split_bytes = 4 * kMiB;
  // Moves bulk data through shared memory when a server is on this host.
  bool shared_memory = true;
  // Gradients and pulled values travel as this type: kFloat32, kFloat16 or kBFloat16.
  DType wire_dtype = DType::kFloat32;
  // This synchronous trainer holds state that the servers lack, such as weights of its own. The
  // job then takes only the checkpoints that a trainer asks for, after a Put of that state, and
  // returns to the last one whenever such a trainer restarts.
  bool local_state = false;
  // Gives bulk data TCP connections of its own where it can, which is never with TLS. Otherwise
  // gRPC carries everything.
  bool data_sockets = true;
};

struct PutOptions {
  std::optional<absl::Duration> timeout;
  // GPU tensors are read after the work already queued here.
  Stream stream = nullptr;
  // Only for Publish: the scope keeps this many versions from now on, each at the cost of its
  // delta. With 0 it keeps as many as before, which at first is 1.
  int keep = 0;
};

struct GetOptions {
  std::optional<absl::Duration> timeout;
  // Waits until each variable has this version. The first put makes version 1, so 1 waits for the
  // variable to exist. With 0, a missing variable is NOT_FOUND.
  uint64_t min_version = 0;
  // Where new tensors go.
  Place place;
  // Writes into the dense tensor that the scope already has under that name, where it has one,
  // after the work queued on `stream`. Dtype and dims must match. A failed call may leave that
  // tensor partly written.
  bool in_place = false;
  Stream stream = nullptr;
  // Only for Follow: unless 0, exactly this version, which the scope must still keep.
  uint64_t version = 0;
};

// Asks for rows of a table or of a dense parameter. `output` becomes float32 [ids, width], in the
// order of `ids` and with their LoD.
struct RowLookup {
  std::string table;
  LoDTensor ids;  // int64; repeats are fine.
  std::string output;
};

// What a trainer reads.
struct Reads {
  std::vector<std::string> parameters;
  std::vector<RowLookup> rows;
};

struct StepOptions {
  std::optional<absl::Duration> timeout;
  // The rows in this trainer's batch. A synchronous step applies the mean of the trainers'
  // gradients weighted by this. The push that ends the step sets it for the whole step.
  int64_t samples = 1;
  // False when more of this step's gradients follow in later pushes.
  bool end_step = true;
  // Where this trainer stands in its data after this step, in any form of up to 4 KiB. The push
  // that ends the step sets it, and Resume hands it back.
  std::string position;
  // Lookups create no rows and do not count as use.
  bool read_only = false;
  // As in GetOptions. `stream` orders the reading of gradients too. A large parameter's tensor is
  // written while the step is still under way. If the servers then refuse the step or give up on
  // it, the tensor has their weights again when the call ends.
  Place place;
  bool in_place = false;
  Stream stream = nullptr;
};

// How far a trainer has come.
struct Progress {
  // The steps that it has ended.
  uint64_t steps = 0;
  // The StepOptions::position of the last one.
  std::string position;
};

struct VariableInfo {
  std::string name;
  VariableKind kind = VariableKind::kLoDTensor;
  DType dtype = DType::kFloat32;
  Dims dims;  // For a table, the rows that exist and the width.
  uint64_t version = 0;
  bool trainable = false;
};

// Where a scan of a table stands. A new one is at the start.
class ScanCursor {
 public:
  bool done() const { return done_; }

 private:
  friend class Client;

  int server_ = 0;
  uint32_t shard_ = 0;
  std::optional<int64_t> after_;
  bool done_ = false;
};

// One program's link to a job's servers. Thread-safe.
//
// Calls that return Pending only start the work. Leave their input tensors unchanged until they
// finish. Results appear in the given scope, under the names asked for, only if the call succeeds.
// After a broken connection a call is sent again until its deadline, and applies once.
class Client {
 public:
  // Waits for every server to answer. A trainer shuts out earlier clients of its rank. If the
  // servers of a synchronous job no longer agree, it returns them all to the last checkpoint.
  static absl::StatusOr<Client> Connect(ClientOptions options);

  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;
  // Cancels the calls in flight.
  ~Client();

  // Stored variables. A name is a path, as in Scope, and Get falls back to parent scopes. A call
  // sees the writes that this client started before it.

  Pending Put(std::vector<NamedVariable> variables, const PutOptions& options = {});
  Pending Get(std::vector<std::string> names, const Scope& into, const GetOptions& options = {});
  // Everything in `scope` and below it, sorted by name.
  absl::StatusOr<std::vector<VariableInfo>> List(const std::string& scope = "");
  absl::Status Delete(const std::string& name);
  absl::Status DropScope(const std::string& scope);

  // Published weights: `scope` changes as a whole, by one writer at a time.

  // Commits `variables` as the next version, which is version(scope) of the result. Tensors that
  // are the same memory travel once.
  Pending Publish(const std::string& scope, std::vector<NamedVariable> variables,
                  const PutOptions& options = {});
  // Waits for a version after `have`, and makes `into` hold all of it. Unless `have` is 0, `into`
  // must hold version `have` and nothing else, and only the elements changed since then travel. If
  // a tensor then has another checksum than the writer's, the call fails with DATA_LOSS, and the
  // next fetches a whole version. If the servers restart, a call in flight is ABORTED, and versions
  // go on from the checkpoint, or from 1.
  Pending Follow(const std::string& scope, uint64_t have, const Scope& into,
                 const GetOptions& options = {});
  // As PutOptions::keep, at once and with no new version. It works on a full server too.
  absl::Status KeepVersions(const std::string& scope, int keep);
  // Commits the values of a version that the scope keeps as its next version, like Publish.
  Pending RollBack(const std::string& scope, uint64_t version,
                   std::optional<absl::Duration> timeout = {});

  // Training. Pushes and pulls take effect in the order of the calls.

  // Creates a float32 parameter, or joins the one that exists if shape and optimizer agree. In a
  // synchronous job the values are rank 0's, and the other ranks wait for them. One that was
  // restored or imported keeps its values, and takes the settings that are declared first.
  absl::Status Declare(const std::string& name, const LoDTensor& initial,
                       const Optimizer& optimizer);
  absl::Status DeclareTable(const std::string& name, const TableOptions& options);
  // For the named parameters and tables, or for all.
  absl::Status SetLearningRate(double lr, const std::vector<std::string>& names = {});
  // The same for all settings, as an edit. Another kind of optimizer starts with fresh state.
  absl::Status SetOptimizer(const Optimizer& optimizer, const std::vector<std::string>& names = {});

  // Hands over gradients, dense or SelectedRows, named after their parameters. A push that ends a
  // synchronous step finishes when the step has applied. A push that is refused, for its names,
  // shapes, rows or values or for lack of room, changes nothing on any server and leaves the step
  // open. After another error, the message says whether the gradients were taken.
  Pending Push(std::vector<NamedVariable> gradients, const StepOptions& options = {});
  // Waits for parameters that nobody has declared yet.
  Pending Pull(Reads reads, const Scope& into, const StepOptions& options = {});
  // Push then Pull in one round trip.
  Pending PushPull(std::vector<NamedVariable> gradients, Reads reads, const Scope& into,
                   const StepOptions& options = {});
  // Pulls the parameters of the dense gradients.
  Pending PushPull(std::vector<NamedVariable> gradients, const Scope& into,
                   const StepOptions& options = {});

  // This trainer pushes no more, and steps go on without it. It can still read.
  absl::Status Finish();
  // Waits until every trainer has finished, so that reads give the final weights, and until the
  // last checkpoint is written or has failed. With no timeout, it waits while the job takes steps.
  absl::Status WaitForTrainers(std::optional<absl::Duration> timeout = {});

  // Edits, which any client with the right to write can make while a job runs. One that is refused
  // changes nothing on any server. In a synchronous job it takes effect between two steps.

  // Creates or replaces rows, with fresh optimizer state. `ids` are distinct int64, and `values`
  // float32 [ids, width].
  absl::Status SetRows(const std::string& table, const LoDTensor& ids, const LoDTensor& values);
  // Ids that have no row are fine.
  absl::Status DeleteRows(const std::string& table, const LoDTensor& ids);
  // Replaces the float32 values of a dense parameter, and keeps its optimizer state.
  absl::Status SetParameter(const std::string& name, const LoDTensor& value);
  // Removes a table or a dense parameter, and frees its memory.
  absl::Status Drop(const std::string& name);

  // Returns bool in host memory, with the dims of `ids`: whether each has a row.
  absl::StatusOr<LoDTensor> HasRows(const std::string& table, const LoDTensor& ids);
  // Returns the next rows, about 12 MiB at most and possibly none, and moves `cursor` past them
  // unless it fails. Call it until the cursor is done. A row that exists throughout comes once and
  // whole, but the rows of a running job are not all from one step.
  absl::StatusOr<SelectedRows> ScanRows(const std::string& table, ScanCursor& cursor);

  // Weights in a safetensors file, without optimizer state. `names` choose variables and scopes,
  // and none choose all. Neither call holds a large table in memory.

  // Returns the file's tensors. A table is NAME [rows, width] and NAME.ids [rows].
  absl::StatusOr<std::vector<VariableInfo>> ExportWeights(
      const std::string& path, const std::vector<std::string>& names = {});
  // Returns the variables that it has set. A job that declares them then trains on from there. If
  // it fails halfway, call it again.
  absl::StatusOr<std::vector<VariableInfo>> ImportWeights(
      const std::string& path, const std::vector<std::string>& names = {});

  // Recovery. When a server restarts or the job returns to a checkpoint, a trainer's calls fail
  // with ABORTED: it then connects anew, and calls Resume. Without checkpoints they fail with
  // DATA_LOSS.

  // Where this trainer must go on from. Call it before the first push.
  absl::StatusOr<Progress> Resume();
  // Finishes when every server has a checkpoint on disk. A synchronous trainer calls it between
  // steps, gets exactly that state, and may go on training at once.
  Pending Checkpoint(std::optional<absl::Duration> timeout = {});
  // The same, with files that build on no earlier checkpoint.
  Pending FullCheckpoint(std::optional<absl::Duration> timeout = {});

  Mode mode() const;
  // The number of trainers that the servers expect; 0 for a plain store.
  int trainers() const;

 private:
  friend struct internal::ClientState;

  explicit Client(std::unique_ptr<internal::ClientState> state);

  std::unique_ptr<internal::ClientState> state_;
};

}  // namespace sluice
