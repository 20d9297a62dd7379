#include "transport/messages/declarations.h"

#include "core/status.h"

namespace sluice {

v1::Optimizer EncodeOptimizer(const Optimizer& optimizer) {
  v1::Optimizer message;
  message.set_kind(static_cast<v1::Optimizer::Kind>(optimizer.index()));
  std::visit(
      [&](const auto& o) {
        message.set_lr(o.lr);
        if constexpr (requires { o.weight_decay; }) message.set_weight_decay(o.weight_decay);
        if constexpr (requires { o.eps; }) message.set_eps(o.eps);
        if constexpr (requires { o.beta1; }) {
          message.set_beta1(o.beta1);
          message.set_beta2(o.beta2);
        }
      },
      optimizer);
  if (const auto* sgd = std::get_if<Sgd>(&optimizer)) {
    message.set_momentum(sgd->momentum);
    message.set_nesterov(sgd->nesterov);
  } else if (const auto* adagrad = std::get_if<Adagrad>(&optimizer)) {
    message.set_initial_accumulator(adagrad->initial_accumulator);
    message.set_row_wise(adagrad->row_wise);
  } else if (const auto* adam = std::get_if<Adam>(&optimizer)) {
    message.set_fluid_epsilon(adam->fluid_epsilon);
  } else if (const auto* ftrl = std::get_if<Ftrl>(&optimizer)) {
    message.set_l1(ftrl->l1);
    message.set_l2(ftrl->l2);
    message.set_lr_power(ftrl->lr_power);
  }
  return message;
}

absl::StatusOr<Optimizer> DecodeOptimizer(const v1::Optimizer& m) {
  switch (m.kind()) {
    case v1::Optimizer::SGD:
      return Sgd{m.lr(), m.momentum(), m.nesterov(), m.weight_decay()};
    case v1::Optimizer::ADAGRAD:
      return Adagrad{m.lr(), m.eps(), m.initial_accumulator(), m.row_wise()};
    case v1::Optimizer::ADAM:
      return Adam{m.lr(), m.beta1(), m.beta2(), m.eps(), m.weight_decay(), m.fluid_epsilon()};
    case v1::Optimizer::ADAMW:
      return AdamW{m.lr(), m.beta1(), m.beta2(), m.eps(), m.weight_decay()};
    case v1::Optimizer::FTRL:
      return Ftrl{m.lr(), m.l1(), m.l2(), m.lr_power()};
    default:
      return Unimplemented("optimizer number ", m.kind(), " is unknown; upgrade the server");
  }
}

v1::Declare EncodeDense(const std::string& name, const Dims& dims, const Optimizer& optimizer) {
  v1::Declare declare;
  declare.set_name(name);
  declare.mutable_dims()->Add(dims.begin(), dims.end());
  *declare.mutable_optimizer() = EncodeOptimizer(optimizer);
  return declare;
}

v1::Declare EncodeTable(const std::string& name, const TableOptions& options) {
  v1::Declare message;
  message.set_name(name);
  *message.mutable_optimizer() = EncodeOptimizer(options.optimizer);
  v1::Declare::Table& table = *message.mutable_table();
  table.set_width(options.width);
  table.set_height(options.height);
  table.set_init_scale(options.init_scale);
  table.set_seed(options.seed);
  table.set_admit_after(options.admit_after);
  table.set_evict_after_idle_steps(options.evict_after_idle_steps);
  table.set_max_bytes(options.max_bytes);
  table.set_evict_when_full(options.when_full == TableOptions::WhenFull::kEvict);
  if (options.padding_id) table.set_padding_id(*options.padding_id);
  return message;
}

absl::StatusOr<TableOptions> DecodeTable(const v1::Declare& message) {
  ASSIGN_OR_RETURN(const Optimizer optimizer, DecodeOptimizer(message.optimizer()));
  const v1::Declare::Table& table = message.table();
  using WhenFull = TableOptions::WhenFull;
  return TableOptions{
      .width = table.width(),
      .height = table.height(),
      .optimizer = optimizer,
      .init_scale = table.init_scale(),
      .seed = table.seed(),
      .admit_after = table.admit_after(),
      .evict_after_idle_steps = table.evict_after_idle_steps(),
      .max_bytes = table.max_bytes(),
      .when_full = table.evict_when_full() ? WhenFull::kEvict : WhenFull::kRefuse,
      .padding_id = table.has_padding_id() ? std::optional(table.padding_id()) : std::nullopt};
}

}  // namespace sluice
