#include "core/status.h"
#include "core/text.h"
#include "executor/collectives.h"
#include "executor/replica.h"
#include "sluice/client.h"
#include "sluice/executor.h"

namespace sluice {
namespace {

// The op's inputs are the gradients, then the ids. Its outputs are the parameters, then the rows.
// Everything passes through host memory, where the places' gradients are combined.
class ServerExchange {
 public:
  ServerExchange(Client& client, ExchangeOptions exchange)
      : client_(&client), exchange_(std::move(exchange)) {}

  absl::Status operator()(OpContext& context) const {
    ASSIGN_OR_RETURN(Reads reads, MakeReads(context));
    const Scope received;
    ASSIGN_OR_RETURN(const Pending pending, Start(context, std::move(reads), received));
    if (exchange_.on_start) exchange_.on_start(pending);
    pending.Then(context.Defer([this, &context, received] { return Deliver(context, received); }));
    return absl::OkStatus();
  }

 private:
  static std::string RowsName(size_t lookup, int place) {
    return Cat("@rows_", lookup, "_", place);
  }

  // Returns each place's value of an input, copied to new host memory.
  template <typename T>
  static absl::StatusOr<std::vector<T>> Download(OpContext& context, size_t input) {
    std::vector<T> values;
    for (int place = 0; place < context.place_count(); ++place) {
      const OpContext& there = context.On(place);
      ASSIGN_OR_RETURN(Variable copy,
                       executor::CopyVariable(there.input(input), Place::Host(), there.stream()));
      if (!std::holds_alternative<T>(copy)) {
        return InvalidArgument("on place ", place, " it is ", NameOf(KindOf(copy)), ", not ",
                               NameOf(KindOf(T())));
      }
      values.push_back(std::get<T>(std::move(copy)));
    }
    return values;
  }

  static absl::Status Scale(const LoDTensor& tensor, float factor) {
    if (factor == 1) return absl::OkStatus();
    if (tensor.dtype() != DType::kFloat32) return InvalidArgument("it must be float32");
    for (float& element : tensor.span<float>()) element *= factor;
    return absl::OkStatus();
  }

  static absl::StatusOr<Variable> Combine(OpContext& context, size_t input, float factor) {
    if (std::holds_alternative<SelectedRows>(context.input(input))) {
      ASSIGN_OR_RETURN(const auto parts, Download<SelectedRows>(context, input));
      ASSIGN_OR_RETURN(SelectedRows rows, parts.size() == 1 ? parts[0] : executor::JoinRows(parts));
      RETURN_IF_ERROR(Scale(rows.value(), factor));
      return rows;
    }
    ASSIGN_OR_RETURN(const auto terms, Download<LoDTensor>(context, input));
    RETURN_IF_ERROR(executor::AddToFirst(terms));
    RETURN_IF_ERROR(Scale(terms.front(), factor));
    return terms.front();
  }

  absl::StatusOr<Reads> MakeReads(OpContext& context) const {
    Reads reads{.parameters = exchange_.pull};
    for (size_t i = 0; i < exchange_.lookups.size(); ++i) {
      const ExchangeOptions::Lookup& lookup = exchange_.lookups[i];
      auto ids = Download<LoDTensor>(context, exchange_.push.size() + i);
      if (!ids.ok()) return Annotate(ids.status(), "ids ", Quote(lookup.ids));
      for (int place = 0; place < ids->size(); ++place) {
        reads.rows.push_back({lookup.table, std::move((*ids)[place]), RowsName(i, place)});
      }
    }
    return reads;
  }

  absl::StatusOr<Pending> Start(OpContext& context, Reads reads, const Scope& into) const {
    StepOptions options{
        .samples = 0, .end_step = exchange_.end_step, .read_only = exchange_.read_only};
    for (int place = 0; place < context.place_count(); ++place) {
      options.samples += context.On(place).samples();
    }
    if (exchange_.push.empty()) return client_->Pull(std::move(reads), into, options);
    if (exchange_.position) options.position = exchange_.position();

    // The executor has weighted the gradients by this process's share of the batch. The servers
    // apply that weight themselves, so it is taken out here.
    const double unweight =
        options.samples > 0 ? static_cast<double>(context.total_samples()) / options.samples : 1;
    std::vector<NamedVariable> gradients;
    for (size_t i = 0; i < exchange_.push.size(); ++i) {
      absl::StatusOr<Variable> sum = Combine(context, i, static_cast<float>(unweight));
      if (!sum.ok()) return Annotate(sum.status(), "gradient of ", Quote(exchange_.push[i]));
      gradients.push_back({exchange_.push[i], *std::move(sum)});
    }
    return client_->PushPull(std::move(gradients), std::move(reads), into, options);
  }

  absl::Status Deliver(OpContext& context, const Scope& received) const {
    for (int place = 0; place < context.place_count(); ++place) {
      int output = 0;
      for (const std::string& name : exchange_.pull) {
        RETURN_IF_ERROR(Upload(context.On(place), output++, received, name));
      }
      for (size_t i = 0; i < exchange_.lookups.size(); ++i) {
        RETURN_IF_ERROR(Upload(context.On(place), output++, received, RowsName(i, place)));
      }
    }
    return absl::OkStatus();
  }

  static absl::Status Upload(OpContext& context, int output, const Scope& received,
                             const std::string& name) {
    ASSIGN_OR_RETURN(const LoDTensor from, received.Get<LoDTensor>(name));
    ASSIGN_OR_RETURN(LoDTensor to, context.Allocate(output, from.dtype(), from.dims()));
    RETURN_IF_ERROR(executor::QueueCopy(to.buffer(), from.buffer(), context.stream()));
    RETURN_IF_ERROR(to.SetLoD(from.lod()));
    context.Set(output, std::move(to));
    return absl::OkStatus();
  }

  Client* client_;
  ExchangeOptions exchange_;
};

}  // namespace

Op ExchangeOp(Client& client, ExchangeOptions exchange) {
  const bool receives = !exchange.pull.empty() || !exchange.lookups.empty();
  Op op{.name = exchange.push.empty() ? "receive" : (receives ? "send and receive" : "send"),
        .outputs = exchange.pull,
        .joint = true};
  for (const std::string& name : exchange.push) op.inputs.push_back(GradientOf(name));
  for (const ExchangeOptions::Lookup& lookup : exchange.lookups) {
    op.inputs.push_back(lookup.ids);
    op.outputs.push_back(lookup.output);
  }
  op.outputs.emplace_back("@servers");
  op.run = ServerExchange(client, std::move(exchange));
  return op;
}

}  // namespace sluice
