#include "server/training/train_decoder.h"

#include <iterator>
#include <span>
#include <utility>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/sum.h"
#include "transport/messages/declarations.h"

namespace sluice {
namespace {

// Hands out a request's values in order. What takes time in proportion to their size is checked
// later, off the network's threads.
class TrainValues {
 public:
  explicit TrainValues(std::span<NamedVariable> values) : rest_(values) {}

  bool done() const { return rest_.empty(); }
  // Requires one more.
  std::string TakeName() { return std::move(rest_[0].name); }

  absl::Status Read(v1::Train::Form form, TrainCommand::Push& push) {
    if (form == v1::Train::BAGS) {
      ASSIGN_OR_RETURN(push.ids, Next("the ids", DType::kInt64));
      ASSIGN_OR_RETURN(push.bags, NextBags());
    } else if (form != v1::Train::PLAIN) {
      return InvalidArgument("a gradient cannot have form ", form);
    }
    if (done()) return InvalidArgument("the gradient is missing");
    push.value = std::move(rest_[0].value);
    rest_ = rest_.subspan(1);
    const auto* rows = std::get_if<LoDTensor>(&push.value);
    if (!push.bags ||
        (rows != nullptr && rows->dims().size() == 2 && rows->dims()[0] == push.bags->count())) {
      return absl::OkStatus();
    }
    return InvalidArgument("the gradient must have one row for each bag");
  }

  absl::Status Read(v1::Train::Form form, TrainCommand::Lookup& lookup) {
    lookup.form = form;
    ASSIGN_OR_RETURN(lookup.ids, Next("the ids", DType::kInt64));
    if (form == v1::Train::BAGS) {
      ASSIGN_OR_RETURN(lookup.bags, NextBags());
    } else if (form == v1::Train::CHANGED) {
      ASSIGN_OR_RETURN(lookup.digests, Next("the digests", DType::kInt64));
      if (lookup.digests.numel() != lookup.ids.numel())
        return InvalidArgument("each id needs one digest");
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<LoDTensor> Next(const char* what, DType dtype) {
    auto* tensor = done() ? nullptr : std::get_if<LoDTensor>(&rest_[0].value);
    if (tensor == nullptr || tensor->dtype() != dtype) {
      return InvalidArgument(what, " must be ", dtype == DType::kInt64 ? "an " : "a ",
                             NameOf(dtype), " tensor");
    }
    rest_ = rest_.subspan(1);
    return std::move(*tensor);
  }

  absl::StatusOr<Bags> NextBags() {
    Bags bags;
    ASSIGN_OR_RETURN(bags.offsets, Next("the offsets", DType::kInt64));
    ASSIGN_OR_RETURN(bags.weights, Next("the weights", DType::kFloat32));
    return bags;
  }

  std::span<NamedVariable> rest_;
};

absl::Status ReadEntries(const v1::Train& train, TrainValues values, TrainCommand& command) {
  int entry = 0;
  for (; !values.done(); ++entry) {
    const v1::Train::Form form = entry < train.forms_size() ? train.forms(entry) : v1::Train::PLAIN;
    if (!v1::Train::Form_IsValid(form)) {
      return Unimplemented("this server does not know form ", form, "; upgrade it");
    }
    const auto read = [&](const char* verb, auto& into) {
      into.name = values.TakeName();
      const absl::Status status = values.Read(form, into);
      return status.ok() ? status : Annotate(status, verb, Quote(into.name));
    };
    RETURN_IF_ERROR(entry < train.gradients() ? read("push ", command.gradients.emplace_back())
                                              : read("look up ", command.lookups.emplace_back()));
  }
  return entry < train.gradients() ? InvalidArgument("the gradients are missing")
                                   : absl::OkStatus();
}

}  // namespace

absl::StatusOr<Command> DecodeTrain(v1::Train& train, std::vector<NamedVariable> values) {
  if (train.samples() < 0) return InvalidArgument("a batch cannot have ", train.samples(), " rows");
  if (train.position().size() > 2 * kMaxPositionBytes) {
    return InvalidArgument("a position of ", train.position().size(), " bytes is too long");
  }
  TrainCommand command{.pushes = train.gradients() > 0 || train.end_step() ||
                                 train.withdraws() != v1::Train::NOTHING,
                       .end_step = train.end_step(),
                       .samples = train.samples(),
                       .position = std::move(*train.mutable_position()),
                       .ticket = train.ticket(),
                       .withdraws = train.withdraws(),
                       .pulls = {std::make_move_iterator(train.mutable_pull()->begin()),
                                 std::make_move_iterator(train.mutable_pull()->end())},
                       .read_only = train.read_only()};
  if (train.has_if_stamp()) command.if_stamp = train.if_stamp();
  if (train.has_dtype()) {
    ASSIGN_OR_RETURN(command.dtype, DTypeFromNumber(train.dtype()));
  }
  if (!params::IsTrainingFloat(command.dtype)) {
    return InvalidArgument("parameters cannot be read as ", NameOf(command.dtype));
  }
  command.gradients.reserve(std::min<size_t>(train.gradients(), values.size()));
  RETURN_IF_ERROR(ReadEntries(train, TrainValues(values), command));
  return command;
}

}  // namespace sluice
