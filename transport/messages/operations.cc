#include "transport/messages/operations.h"

#include <algorithm>

#include "transport/messages/version.h"

namespace sluice {

OperationTraits TraitsOf(const v1::Request& request) {
  using enum OperationTraits::ServerList;
  switch (request.op_case()) {
    case v1::Request::kPut:
      return {.writes = true, .frequent = true, .journaled = true, .server_list = kSpreads};
    case v1::Request::kStage: {
      const v1::Stage& stage = request.stage();
      const bool plain = stage.pieces().empty() && !stage.has_writer() && stage.copy_of() == 0;
      return {.writes = true,
              .journaled = true,
              .server_list = kSpreads,
              .capability = plain ? "" : kDeltas};
    }
    case v1::Request::kJoin:
      return {.writes = true, .server_list = kSpreads, .capability = kDeltas};
    case v1::Request::kSettle:
      return {.writes = true, .journaled = true, .server_list = kSpreads};
    case v1::Request::kGet:
      return {.repeatable = true, .frequent = true};
    case v1::Request::kList:
      return {.repeatable = true};
    case v1::Request::kFollow:
      return {.repeatable = true, .capability = request.follow().version() != 0 ? kDeltas : ""};
    case v1::Request::kFetch: {
      const bool slices = std::ranges::any_of(request.fetch().parts(), &v1::Fetch::Part::has_box);
      return {.capability = slices ? kDeltas : ""};
    }
    case v1::Request::kPublish: {
      const v1::Publish& publish = request.publish();
      const bool plain = publish.keep() <= 1 && publish.version() != 0;
      return {.writes = true, .journaled = true, .capability = plain ? "" : kDeltas};
    }
    case v1::Request::kDelete:
    case v1::Request::kSetLearningRate:
      return {.writes = true, .journaled = true};
    case v1::Request::kDeclare:
      if (request.declare().imported()) {
        return {.writes = true, .journaled = true, .server_list = kDefines, .capability = kEdits};
      }
      return {.writes = true,
              .trains = true,
              .ends_with_job = true,
              .journaled = true,
              .server_list = kDefines,
              .capability = request.declare().table().has_padding_id() ? kEdits : ""};
    case v1::Request::kEdit:
      return {.writes = true,
              .ends_with_job = true,
              .journaled = true,
              .server_list = kWhole,
              .capability = kEdits};
    case v1::Request::kScan:
    case v1::Request::kFindRows:
      return {.repeatable = true, .server_list = kWhole, .capability = kEdits};
    case v1::Request::kTrain: {
      const v1::Train& train = request.train();
      return {.writes = !train.read_only() || train.gradients() > 0 || train.end_step() ||
                        train.withdraws() != v1::Train::NOTHING,
              .trains = true,
              .ends_with_job = true,
              .frequent = true,
              .server_list = kWhole,
              .capability = !train.forms().empty() || train.has_if_stamp() ? kRowForms
                            : train.withdraws() != v1::Train::NOTHING      ? kEdits
                            : train.ticket() != 0                          ? kHeldPushes
                                                                           : ""};
    }
    case v1::Request::kConfirm:
      return {.writes = true, .trains = true, .ends_with_job = true, .capability = kHeldPushes};
    case v1::Request::kReview:
      return {.needs_full_access = true,
              .journaled = true,
              .server_list = kWhole,
              .capability = kReviews};
    case v1::Request::kFinish:
      return {.writes = true, .trains = true, .journaled = true};
    case v1::Request::kAwaitTrainers:
      return {.trains = true};
    case v1::Request::kCheckpoint:
      return {.writes = true, .needs_checkpoints = true, .server_list = kWhole};
    case v1::Request::kResume:
      return {.writes = true,
              .trains = true,
              .crosses_runs = true,
              .journaled = true,
              .server_list = kWhole};
    case v1::Request::kGetStatus:
      return {.stateless = true};
    case v1::Request::kResize:
      return {.needs_full_access = true, .stateless = true, .capability = kClusters};
    case v1::Request::kReplicate:
    case v1::Request::kMeet:
    case v1::Request::kTrace:
    case v1::Request::OP_NOT_SET:
      break;
  }
  return {.writes = true, .stateless = true};
}

}  // namespace sluice
