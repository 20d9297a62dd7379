#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "params/bags.h"
#include "params/table_reads.h"
#include "proto/sluice.pb.h"
#include "server/workers.h"
#include "sluice/variable.h"
#include "transport/messages/published.h"

// A request as the engine handles it: decoded once, with its values in host memory, and past every
// check that needs no state. proto/sluice.proto says what each operation and field means.
namespace sluice {

using SaveReports = google::protobuf::RepeatedPtrField<v1::SavedUploads>;

struct StatusCommand {};

struct PutCommand {
  std::vector<NamedVariable> values;
  Placements staged;
  SaveReports saved;
};

struct GetCommand {
  std::vector<std::string> names;
  uint64_t min_version = 0;
  bool placements_only = false;
  std::vector<uint64_t> lost;
};

struct ListCommand {
  std::string scope;
};

struct DeleteCommand {
  std::string name;
  bool scope = false;
};

struct StageCommand {
  // Where a piece lies in a dense part of that dtype and dims.
  struct Within {
    DType dtype;
    Dims dims;
    Box box;
    // Set for a delta, whose bytes are not checked yet.
    std::optional<uint64_t> checksum;
  };
  struct Piece {
    NamedVariable variable;
    // Without it, the value is the whole part. With it, the value is a tensor.
    std::optional<Within> within;
  };

  uint64_t upload = 0;
  std::string subject;
  uint64_t version = 0;
  uint64_t base = 0;
  std::vector<Piece> pieces;
  uint64_t home = 0;
  std::optional<v1::Writer> writer;
  uint64_t copy_of = 0;
};

struct JoinCommand {
  v1::Join request;
};

struct FetchCommand {
  struct Part {
    std::string name;
    // 0 asks for a parameter.
    uint64_t upload = 0;
    std::optional<Box> box;
  };

  bool has_parameters() const {
    return std::any_of(parts.begin(), parts.end(), [](const Part& p) { return p.upload == 0; });
  }

  std::vector<Part> parts;
  uint64_t since = 0;
  uint64_t base = 0;
};

struct SettleCommand {
  google::protobuf::RepeatedPtrField<v1::Settle::Outcome> outcomes;
  absl::Duration elapsed;
};

struct PublishCommand {
  std::string scope;
  uint64_t version = 0;
  Placements staged;
  SaveReports saved;
  std::optional<uint32_t> keep;
};

struct FollowCommand {
  std::string scope;
  uint64_t min_version = 0;
  std::vector<uint64_t> lost;
  uint64_t version = 0;
};

struct ReviewCommand {
  v1::Review request;
};

struct DeclareCommand {
  // Stays a message, because that is how a parameter keeps it and a checkpoint stores it.
  v1::Declare declaration;
  std::vector<NamedVariable> values;
};

struct TrainCommand {
  struct Lookup {
    std::string name;
    LoDTensor ids;  // int64
    v1::Train::Form form = v1::Train::PLAIN;
    // Each of these is set only in the form that has it.
    Bags bags;
    LoDTensor digests;
  };
  struct Push {
    std::string name;
    // With `bags`, a tensor with a row for each.
    Variable value;
    std::optional<Bags> bags;
    LoDTensor ids;
  };

  // Whether it has gradients, withdraws some, or ends a step.
  bool pushes = false;
  std::vector<Push> gradients;
  // Their elements need no further check.
  bool known_finite = false;
  bool end_step = false;
  int64_t samples = 0;
  std::string position;
  // Not 0 for a push that is held until its ticket is confirmed.
  uint64_t ticket = 0;
  v1::Train::Withdrawal withdraws = v1::Train::NOTHING;

  std::vector<std::string> pulls;
  std::vector<Lookup> lookups;
  bool read_only = false;
  DType dtype = DType::kFloat32;
  std::optional<uint64_t> if_stamp;
  // The answer to a push that named a dropped parameter, once the rest of it has been taken.
  absl::Status dropped;
};

struct ConfirmCommand {
  uint64_t ticket = 0;
  bool commit = false;
};

struct SetLearningRateCommand {
  double lr = 0;
  std::vector<std::string> names;
};

struct EditCommand {
  v1::Edit::Phase phase = v1::Edit::APPLY;
  uint64_t ticket = 0;
  v1::Edit::Kind kind = v1::Edit::SET_ROWS;
  std::vector<std::string> names;
  // For the kinds that take a value, it is of the type that the kind needs.
  Variable value;
  Optimizer optimizer;
  uint64_t step = 0;
  std::optional<uint32_t> array;
  std::optional<uint64_t> restart_at;
  v1::Declare declaration;
};

struct ScanCommand {
  std::string name;
  ScanPosition position;
  uint32_t array = 0;
};

struct FindRowsCommand {
  std::string name;
  LoDTensor ids;  // int64
};

struct FinishCommand {};

struct AwaitTrainersCommand {};

struct MeetCommand {
  v1::MeetRequest request;
};

struct CheckpointCommand {
  v1::Checkpoint::Phase phase = v1::Checkpoint::SAVE;
  uint64_t step = 0;
  uint64_t save = 0;
  bool full = false;
};

struct ResumeCommand {
  v1::Resume::Phase phase = v1::Resume::ASK;
  uint64_t run = 0;
  uint64_t above = 0;
  std::vector<std::string> files;
  uint64_t steps = 0;
  bool local_state = false;
  std::vector<uint32_t> absent;
};

using Command =
    std::variant<StatusCommand, PutCommand, GetCommand, ListCommand, DeleteCommand, StageCommand,
                 FetchCommand, SettleCommand, PublishCommand, FollowCommand, ReviewCommand,
                 DeclareCommand, TrainCommand, ConfirmCommand, SetLearningRateCommand, EditCommand,
                 ScanCommand, FindRowsCommand, FinishCommand, AwaitTrainersCommand, MeetCommand,
                 CheckpointCommand, ResumeCommand, JoinCommand>;

absl::StatusOr<Command> DecodeCommand(v1::Request&& request, std::vector<NamedVariable> values);

// The work of beginning to serve `command` on a server that holds that many names. A handler that
// then finds more to do, such as a step to apply, moves that to a worker by itself.
Work WorkOf(const Command& command, size_t stored_names);

}  // namespace sluice
