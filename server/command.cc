#include "server/command.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "core/path.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/sum.h"
#include "server/store/upload_decoder.h"
#include "server/training/train_decoder.h"
#include "transport/messages/declarations.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

using NamedValues = std::vector<NamedVariable>;

// Finding or storing one name takes about as long as copying this much.
constexpr uint64_t kBytesPerName = kKiB;

template <typename Repeated>
auto TakeAll(Repeated* items) {
  return std::vector(std::make_move_iterator(items->begin()),
                     std::make_move_iterator(items->end()));
}

absl::Status CheckValueNames(const NamedValues& values) {
  for (const NamedVariable& value : values) RETURN_IF_ERROR(CheckPath(value.name));
  return absl::OkStatus();
}

absl::StatusOr<Command> DecodePut(v1::Put& put, NamedValues values) {
  RETURN_IF_ERROR(CheckValueNames(values));
  for (const v1::Placement& staged : put.staged()) {
    RETURN_IF_ERROR(ElementBytes(staged.shape()).status());
    RETURN_IF_ERROR(CheckPath(staged.shape().name()));
  }
  return PutCommand{std::move(values), std::move(*put.mutable_staged()),
                    std::move(*put.mutable_saved())};
}

absl::StatusOr<Command> DecodeGet(v1::Get& get) {
  if (get.names_size() > kMaxValuesPerCall) {
    return ResourceExhausted("one call asks for ", get.names_size(), " variables; the limit is ",
                             kMaxValuesPerCall);
  }
  for (const std::string& name : get.names()) RETURN_IF_ERROR(CheckPath(name));
  return GetCommand{TakeAll(get.mutable_names()), get.min_version(), get.placements_only(),
                    TakeAll(get.mutable_lost())};
}

SettleCommand DecodeSettle(v1::Settle& settle) {
  return {std::move(*settle.mutable_outcomes()),
          absl::Milliseconds(std::min<uint64_t>(settle.elapsed_ms(), INT32_MAX))};
}

absl::StatusOr<Command> DecodeSetLearningRate(v1::SetLearningRate& request) {
  if (!std::isfinite(request.lr()) || request.lr() < 0) {
    return InvalidArgument("the learning rate must be finite and not negative, not ", request.lr());
  }
  return SetLearningRateCommand{request.lr(), TakeAll(request.mutable_names())};
}

absl::StatusOr<LoDTensor> OnlyTensor(NamedValues& values, DType dtype) {
  auto* tensor = values.size() == 1 ? std::get_if<LoDTensor>(&values[0].value) : nullptr;
  if (tensor == nullptr || tensor->dtype() != dtype) {
    return InvalidArgument("the request needs one tensor of ", NameOf(dtype));
  }
  RETURN_IF_ERROR(tensor->SetLoD({}));
  return std::move(*tensor);
}

// Far beyond any job, and far from overflow.
constexpr uint64_t kMostOptimizerSteps = uint64_t{1} << 60;

absl::StatusOr<Command> DecodeEdit(v1::Edit& edit, NamedValues values) {
  if (!v1::Edit::Phase_IsValid(edit.phase()) || !v1::Edit::Kind_IsValid(edit.kind())) {
    return Unimplemented("this server does not know the edit; upgrade it");
  }
  EditCommand command{.phase = edit.phase(),
                      .ticket = edit.ticket(),
                      .kind = edit.kind(),
                      .names = TakeAll(edit.mutable_names()),
                      .step = edit.step()};
  if (edit.has_array()) command.array = edit.array();
  if (edit.has_restart_at()) command.restart_at = edit.restart_at();
  if (edit.restart_at() > kMostOptimizerSteps)
    return InvalidArgument("no optimizer has taken ", edit.restart_at(), " steps");
  if (command.phase != v1::Edit::APPLY && command.phase != v1::Edit::RESERVE) return command;
  for (const std::string& name : command.names) RETURN_IF_ERROR(CheckPath(name));
  if (command.kind == v1::Edit::SET_OPTIMIZER) {
    ASSIGN_OR_RETURN(command.optimizer, DecodeOptimizer(edit.optimizer()));
    RETURN_IF_ERROR(CheckOptimizer(command.optimizer));
  } else if (command.names.size() != 1) {
    return InvalidArgument("the edit needs one name, not ", command.names.size());
  } else if (command.kind == v1::Edit::DECLARE) {
    command.declaration = std::move(*edit.mutable_declaration());
    if (command.declaration.name() != command.names[0] || command.declaration.imported()) {
      return InvalidArgument("the edit needs a job's declaration of ", Quote(command.names[0]));
    }
    ASSIGN_OR_RETURN(command.optimizer, DecodeOptimizer(command.declaration.optimizer()));
    RETURN_IF_ERROR(CheckOptimizer(command.optimizer));
  } else if (command.kind == v1::Edit::SET_ROWS) {
    if (values.size() != 1 || KindOf(values[0].value) != VariableKind::kSelectedRows) {
      return InvalidArgument("the request needs its rows as selected_rows");
    }
    command.value = std::move(values[0].value);
  } else if (command.kind != v1::Edit::DROP) {
    const DType dtype = command.kind == v1::Edit::SET_VALUE ? DType::kFloat32 : DType::kInt64;
    ASSIGN_OR_RETURN(command.value, OnlyTensor(values, dtype));
  }
  return command;
}

ScanCommand DecodeScan(const v1::Scan& scan) {
  return {scan.name(),
          {static_cast<int>(std::min<uint32_t>(scan.shard(), kShards)),
           scan.has_after() ? std::optional(scan.after()) : std::nullopt},
          scan.array()};
}

ResumeCommand DecodeResume(v1::Resume& resume) {
  return {.phase = resume.phase(),
          .run = resume.run(),
          .above = resume.above(),
          .files = TakeAll(resume.mutable_files()),
          .steps = resume.steps(),
          .local_state = resume.local_state(),
          .absent = TakeAll(resume.mutable_absent())};
}

uint64_t ElementBytesOf(const NamedValues& values) {
  uint64_t bytes = 0;
  for (const NamedVariable& value : values) {
    if (const auto* tensor = std::get_if<LoDTensor>(&value.value)) bytes += tensor->buffer().size();
  }
  return bytes;
}

struct WorkEstimator {
  static Work Names(size_t count) { return {count * kBytesPerName}; }

  Work operator()(const StatusCommand&) const { return Names(stored_names); }
  Work operator()(const PutCommand& put) const {
    return Names(put.values.size() + put.staged.size());
  }
  Work operator()(const GetCommand& get) const { return Names(get.names.size()); }
  Work operator()(const ListCommand&) const { return Names(stored_names); }
  Work operator()(const DeleteCommand& command) const {
    return Names(command.scope ? stored_names : 1);
  }
  // Only a plain part with no base is taken without a pass over it.
  Work operator()(const StageCommand& stage) const {
    const bool plain = stage.base == 0 && stage.copy_of == 0 && !stage.writer &&
                       std::ranges::none_of(stage.pieces, [](const StageCommand::Piece& piece) {
                         return piece.within.has_value();
                       });
    return plain ? Names(stage.pieces.size()) : Work{Work::kUnbounded};
  }
  Work operator()(const JoinCommand&) const { return {Work::kUnbounded}; }
  // A table's rows are copied together. The store finds out whether a staged part takes long.
  Work operator()(const FetchCommand& fetch) const {
    return fetch.has_parameters() ? Work{Work::kUnbounded, true} : Names(fetch.parts.size());
  }
  // It may free whole models.
  Work operator()(const SettleCommand&) const { return {Work::kUnbounded}; }
  Work operator()(const ReviewCommand&) const { return {Work::kUnbounded}; }
  Work operator()(const PublishCommand& publish) const { return Names(publish.staged.size()); }
  Work operator()(const FollowCommand&) const { return Names(stored_names); }
  Work operator()(const DeclareCommand& declare) const {
    return {4 * ElementBytesOf(declare.values)};
  }
  Work operator()(const TrainCommand& train) const {
    Work work = Names(train.gradients.size() + train.pulls.size() + train.lookups.size());
    for (const TrainCommand::Lookup& lookup : train.lookups)
      work.bytes += lookup.ids.buffer().size();
    return work;
  }
  Work operator()(const ConfirmCommand&) const { return {}; }
  Work operator()(const SetLearningRateCommand&) const { return {Names(stored_names).bytes, true}; }
  Work operator()(const EditCommand&) const { return {Work::kUnbounded, true}; }
  Work operator()(const ScanCommand&) const { return {Work::kUnbounded, true}; }
  Work operator()(const FindRowsCommand& find) const {
    return {16 * find.ids.buffer().size(), true};
  }
  Work operator()(const FinishCommand&) const { return {0, true}; }
  Work operator()(const AwaitTrainersCommand&) const { return {}; }
  Work operator()(const MeetCommand&) const { return {}; }
  Work operator()(const CheckpointCommand&) const { return {}; }
  // It waits for a push of the trainer's earlier process that is still applying.
  Work operator()(const ResumeCommand&) const { return {0, true}; }

  size_t stored_names;
};

}  // namespace

absl::StatusOr<Command> DecodeCommand(v1::Request&& request, NamedValues values) {
  switch (request.op_case()) {
    case v1::Request::kGetStatus:
      return StatusCommand();
    case v1::Request::kPut:
      return DecodePut(*request.mutable_put(), std::move(values));
    case v1::Request::kGet:
      return DecodeGet(*request.mutable_get());
    case v1::Request::kList:
      return ListCommand{request.list().scope()};
    case v1::Request::kDelete:
      RETURN_IF_ERROR(CheckPath(request.delete_().name()));
      return DeleteCommand{request.delete_().name(), request.delete_().scope()};
    case v1::Request::kStage:
      RETURN_IF_ERROR(CheckValueNames(values));
      return DecodeStage(request.stage(), std::move(values));
    case v1::Request::kJoin:
      return DecodeJoin(*request.mutable_join());
    case v1::Request::kFetch:
      return DecodeFetch(request.fetch());
    case v1::Request::kSettle:
      return DecodeSettle(*request.mutable_settle());
    case v1::Request::kPublish:
      return DecodePublish(*request.mutable_publish());
    case v1::Request::kFollow:
      RETURN_IF_ERROR(CheckPath(request.follow().scope()));
      return FollowCommand{request.follow().scope(), request.follow().min_version(),
                           TakeAll(request.mutable_follow()->mutable_lost()),
                           request.follow().version()};
    case v1::Request::kReview:
      return ReviewCommand{std::move(*request.mutable_review())};
    case v1::Request::kDeclare:
      RETURN_IF_ERROR(Annotate(CheckPath(request.declare().name()), "declare ",
                               Quote(request.declare().name())));
      return DeclareCommand{std::move(*request.mutable_declare()), std::move(values)};
    case v1::Request::kTrain:
      return DecodeTrain(*request.mutable_train(), std::move(values));
    case v1::Request::kConfirm:
      return ConfirmCommand{request.confirm().ticket(), request.confirm().commit()};
    case v1::Request::kSetLearningRate:
      return DecodeSetLearningRate(*request.mutable_set_learning_rate());
    case v1::Request::kEdit:
      return DecodeEdit(*request.mutable_edit(), std::move(values));
    case v1::Request::kScan:
      return DecodeScan(request.scan());
    case v1::Request::kFindRows: {
      ASSIGN_OR_RETURN(LoDTensor ids, OnlyTensor(values, DType::kInt64));
      return FindRowsCommand{request.find_rows().name(), std::move(ids)};
    }
    case v1::Request::kFinish:
      return FinishCommand();
    case v1::Request::kAwaitTrainers:
      return AwaitTrainersCommand();
    case v1::Request::kMeet:
      return MeetCommand{std::move(*request.mutable_meet())};
    case v1::Request::kCheckpoint:
      return CheckpointCommand{request.checkpoint().phase(), request.checkpoint().step(),
                               request.checkpoint().save(), request.checkpoint().full()};
    case v1::Request::kResume:
      return DecodeResume(*request.mutable_resume());
    case v1::Request::kResize:
    case v1::Request::kReplicate:
      return FailedPrecondition(
          "this server is in no cluster; start a job's servers with --cluster");
    case v1::Request::kTrace:  // The service answers it, since it concerns the links.
    case v1::Request::OP_NOT_SET:
      break;
  }
  return Unimplemented("this server does not know the request; upgrade it");
}

Work WorkOf(const Command& command, size_t stored_names) {
  return std::visit(WorkEstimator{stored_names}, command);
}

}  // namespace sluice
