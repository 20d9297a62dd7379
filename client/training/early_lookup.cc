#include "client/training/early_lookup.h"

#include <algorithm>
#include <utility>

#include "core/gpu/gpu.h"
#include "core/status.h"
#include "core/tensor/scatter_rows.h"
#include "core/tensor/shape.h"

namespace sluice {

EarlyLookup::EarlyLookup(ReadPlanPtr plain, std::vector<Part> parts)
    : ReadPlan(plain->parameter(), plain->output(), plain->result()),
      plain_(std::move(plain)),
      parts_(std::move(parts)) {}

absl::StatusOr<EarlyLookupPtr> EarlyLookup::Create(ReadPlanPtr plain, DType wire) {
  std::vector<Part> parts;
  for (const Question& question : plain->Questions()) {
    Part& part = parts.emplace_back(Part{question.server, question.values[0]});
    const int64_t count = part.ids.numel();
    ASSIGN_OR_RETURN(part.rows, LoDTensor::Wrap(wire, {count, RowWidth(plain->result().dims())},
                                                std::get<Buffer>(question.slots[0])));
    ASSIGN_OR_RETURN(part.digests, LoDTensor::Allocate(DType::kInt64, {count}));
  }
  return Ptr(new EarlyLookup(std::move(plain), std::move(parts)));
}

void EarlyLookup::Confirm(const OperationPtr& operation, const std::vector<Ptr>& lookups,
                          bool read_only, std::function<void(bool)> next) {
  internal::ByServer requests(operation->client());
  for (const Ptr& lookup : lookups) {
    for (const Part& part : lookup->parts_) {
      Exchange& exchange = requests[part.server];
      v1::Train& train = *exchange.request.mutable_train();
      // Different calls have brought these lookups.
      if (train.has_if_stamp() && train.if_stamp() != part.stamp) return next(false);
      exchange.request.set_ordered(true);
      train.set_if_stamp(part.stamp);
      train.set_read_only(read_only);
      if (read_only || !part.leaves_trace) continue;
      train.add_forms(v1::Train::UNREAD);
      exchange.values.push_back({lookup->parameter(), part.ids});
    }
  }
  std::vector<Exchange> exchanges = requests.exchanges();
  operation->Round(std::move(exchanges), [=, next = std::move(next)](auto& answers) mutable {
    bool all = true;
    for (const Ptr& lookup : lookups) {
      for (Part& part : lookup->parts_) {
        const v1::Response& response = answers[requests.IndexOf(part.server)].response;
        const bool current = response.stamp() == part.stamp;
        all &= current && (!read_only || response.step() == answers[0].response.step());
        // A reader asks all of them again, so that its rows are of one step.
        part.confirmed = current && !read_only;
      }
    }
    next(all);
  });
}

std::vector<ReadPlan::Question> EarlyLookup::Questions() const {
  std::vector<Question> questions;
  for (const Part& part : parts_) {
    const Place staging = part.rows.place().is_cuda() ? Place::Pinned() : Place::Host();
    if (!arrived_) {
      questions.push_back({part.server,
                           v1::Train::DIGESTED,
                           {part.ids},
                           {part.rows.buffer(), part.digests.buffer()}});
    } else if (!part.confirmed) {
      questions.push_back({part.server,
                           v1::Train::CHANGED,
                           {part.ids, part.digests},
                           {staging, staging, Place::Host()}});
    }
  }
  return questions;
}

uint64_t EarlyLookup::work() const {
  return arrived_ && !result().place().is_cuda() ? result().buffer().size() : plain_->work();
}

absl::Status EarlyLookup::Deliver(Answers answers, ThreadPool* pool) {
  const Reply* answer = answers.data();
  for (Part& part : parts_) {
    if (part.confirmed) continue;
    if (arrived_) RETURN_IF_ERROR(TakeChanges(part, answer->values));
    part.stamp = answer->response->stamp();
    part.leaves_trace = answer++->response->leaves_trace();
  }
  arrived_ = true;
  return plain_->Deliver(answers, pool);
}

absl::Status EarlyLookup::TakeChanges(Part& part, std::span<const NamedVariable> values) {
  const auto* rows = std::get_if<LoDTensor>(&values[0].value);
  const auto* places = std::get_if<LoDTensor>(&values[1].value);
  const auto* digests = std::get_if<LoDTensor>(&values[2].value);
  if (rows == nullptr || places == nullptr || digests == nullptr ||
      digests->dtype() != DType::kInt64 || digests->numel() != places->numel()) {
    return DataLoss("a server's answer does not have changed rows");
  }
  const auto stream = ScatterRows(*rows, *places, part.rows);
  if (absl::IsInvalidArgument(stream.status())) {
    return DataLoss("it was dropped and declared again, since ", stream.status().message(),
                    "; repeat the call");
  }
  RETURN_IF_ERROR(stream.status());
  if (stream->has_value()) copying_ = *stream;
  const int64_t* digest = digests->span<const int64_t>().data();
  int64_t* const known = part.digests.span<int64_t>().data();
  for (const int64_t place : places->span<const int64_t>()) known[place] = *digest++;
  return absl::OkStatus();
}

absl::Status EarlyLookup::AwaitDelivery() {
  const std::optional<Stream> stream = std::exchange(copying_, std::nullopt);
  return stream ? gpu::Synchronize(result().place().device, *stream) : absl::OkStatus();
}

}  // namespace sluice
