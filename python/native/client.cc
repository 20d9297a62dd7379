#include "python/native/client.h"

namespace sluice::python {
namespace {

std::vector<NamedVariable> VariablesOf(const nb::dict& values) {
  std::vector<NamedVariable> variables;
  variables.reserve(values.size());
  for (const auto [name, value] : values) {
    variables.push_back({VariableNameOf(name), nb::cast<Variable>(value)});
  }
  return variables;
}

Call OpenClient(ClientHandle& self, const nb::dict& given) {
  const Options values(given);
  ClientOptions options;
  values.Read("servers", options.servers);
  values.Read("rank", options.rank);
  values.Read("timeout", options.timeout);
  values.ReadCredentials(options.credentials);
  values.Read("connections", options.connections);
  values.Read("chunk_bytes", options.chunk_bytes);
  values.Read("split_bytes", options.split_bytes);
  values.Read("shared_memory", options.shared_memory);
  values.Read("local_state", options.local_state);
  values.Read("data_sockets", options.data_sockets);
  std::string wire_dtype = "float32";
  values.Read("wire_dtype", wire_dtype);
  options.wire_dtype = DTypeNamed(wire_dtype);
  return self.Open([options] { return Client::Connect(options); });
}

Call StartPut(const ClientHandle& self, const nb::dict& values, const nb::dict& given) {
  std::vector<NamedVariable> variables = VariablesOf(values);
  const auto options = CallOptionsOf<PutOptions>(given);
  return StartCall(self, {},
                   [&](Client& client) { return client.Put(std::move(variables), options); });
}

Call StartGet(const ClientHandle& self, const Names& names, const nb::dict& out,
              const nb::dict& given) {
  const Scope into = ScopeOf(out);
  const auto options = CallOptionsOf<GetOptions>(given);
  return StartCall(self, into, [&](Client& client) { return client.Get(names, into, options); });
}

// Starts a PushPull, or a Pull if there are no gradients. Looked-up rows are named after their
// table.
Call StartTraining(const ClientHandle& self, const std::optional<nb::dict>& gradients,
                   const Names& parameters, const nb::dict& lookups, const nb::dict& out,
                   const nb::dict& given) {
  Step step{.pushes = gradients.has_value(), .reads = {parameters}, .into = ScopeOf(out)};
  for (const NamedVariable& ids : VariablesOf(lookups)) {
    step.reads.rows.push_back({ids.name, std::get<LoDTensor>(ids.value), ids.name});
  }
  for (const auto [name, value] : gradients.value_or(nb::dict())) {
    if (nb::isinstance<BagGradient>(value)) {
      step.bag_gradients.emplace_back(nb::cast<BagGradient>(value)).name = VariableNameOf(name);
    } else {
      step.gradients.push_back({VariableNameOf(name), nb::cast<Variable>(value)});
    }
  }
  return StartStepOf(self, std::move(step), given);
}

Call StartDeclare(const ClientHandle& self, const std::string& name, const LoDTensor& initial,
                  const nb::dict& optimizer) {
  return self.Run([name, initial, rule = OptimizerOf(optimizer)](Client& client) {
    return client.Declare(name, initial, rule);
  });
}

Call StartDeclareTable(const ClientHandle& self, const std::string& name, const nb::dict& optimizer,
                       const nb::dict& given) {
  const Options values(given);
  TableOptions table = {.optimizer = OptimizerOf(optimizer)};
  values.Read("width", table.width);
  values.Read("height", table.height);
  values.Read("init_scale", table.init_scale);
  values.Read("seed", table.seed);
  values.Read("admit_after", table.admit_after);
  values.Read("evict_after_idle_steps", table.evict_after_idle_steps);
  values.Read("max_bytes", table.max_bytes);
  values.ReadEnum("when_full", table.when_full);
  values.Read("padding_id", table.padding_id);
  return self.Run([name, table](Client& client) { return client.DeclareTable(name, table); });
}

// Returns the call, and a function that gives its result.
nb::tuple StartResume(const ClientHandle& self) {
  auto progress = std::make_shared<Progress>();
  Call call = self.Run([progress](Client& client) {
    ASSIGN_OR_RETURN(*progress, client.Resume());
    return absl::OkStatus();
  });
  return nb::make_tuple(std::move(call), nb::cpp_function([progress] {
                          const std::string& at = progress->position;
                          return nb::make_tuple(progress->steps, nb::bytes(at.data(), at.size()));
                        }));
}

Call StartCheckpoint(const ClientHandle& self, const nb::dict& given) {
  const auto timeout = CallOptionsOf<PutOptions>(given).timeout;
  bool full = false;
  Options(given).Read("full", full);
  return StartCall(self, {}, [&](Client& client) {
    return full ? client.FullCheckpoint(timeout) : client.Checkpoint(timeout);
  });
}

}  // namespace

std::string VariableNameOf(nb::handle key) {
  if (!nb::isinstance<nb::str>(key)) throw nb::type_error("a variable's name must be a str");
  return nb::cast<std::string>(key);
}

Scope ScopeOf(const nb::dict& values) {
  Scope scope;
  for (NamedVariable& variable : VariablesOf(values)) {
    scope.Set(variable.name, std::move(variable.value));
  }
  return scope;
}

Call StartStepOf(const ClientHandle& self, Step step, const nb::dict& given) {
  step.options = CallOptionsOf<StepOptions>(given);
  step.never_replaces = true;
  const Scope into = step.into;
  return StartCall(self, into, [&](Client& client) {
    return StartStep(internal::ClientState::Of(client), std::move(step));
  });
}

Optimizer OptimizerOf(const nb::dict& given) {
  const Options values(given);
  std::string kind;
  values.Read("kind", kind);
  Optimizer optimizer;
  if (kind == "Adagrad") optimizer = Adagrad();
  if (kind == "Adam") optimizer = Adam();
  if (kind == "AdamW") optimizer = AdamW();
  if (kind == "FTRL") optimizer = Ftrl();
  std::visit(
      [&]<typename Rule>(Rule& rule) {
        values.Read("lr", rule.lr);
        if constexpr (requires { rule.eps; }) values.Read("eps", rule.eps);
        if constexpr (requires { rule.weight_decay; }) {
          values.Read("weight_decay", rule.weight_decay);
        }
        if constexpr (requires { rule.beta1; }) {
          std::pair betas(rule.beta1, rule.beta2);
          values.Read("betas", betas);
          std::tie(rule.beta1, rule.beta2) = betas;
        }
      },
      optimizer);
  if (auto* sgd = std::get_if<Sgd>(&optimizer)) {
    values.Read("momentum", sgd->momentum);
    values.Read("nesterov", sgd->nesterov);
  } else if (auto* adagrad = std::get_if<Adagrad>(&optimizer)) {
    values.Read("initial_accumulator", adagrad->initial_accumulator);
    values.Read("row_wise", adagrad->row_wise);
  } else if (auto* adam = std::get_if<Adam>(&optimizer)) {
    values.Read("fluid_epsilon", adam->fluid_epsilon);
  } else if (auto* ftrl = std::get_if<Ftrl>(&optimizer)) {
    values.Read("l1", ftrl->l1);
    values.Read("l2", ftrl->l2);
    values.Read("lr_power", ftrl->lr_power);
  }
  return optimizer;
}

void BindClient(nb::module_& module) {
  using Self = ClientHandle;
  nb::class_<ScanCursor>(module, "ScanCursor").def(nb::init<>()).def("done", &ScanCursor::done);
  nb::class_<Self> handle(module, "Client");
  BindEdits(handle);
  BindForTorch(handle);
  BindPublishing(module, handle);
  BindLookups(module, handle);
  handle.def(nb::init<>())
      .def("open", &OpenClient)
      .def("close", &Self::Close)
      .def("mode", [](const Self& self) { return static_cast<int>(self.Get()->mode()); })
      .def("trainers", [](const Self& self) { return self.Get()->trainers(); })
      .def("put", &StartPut)
      .def("get", &StartGet)
      .def("train", &StartTraining)
      .def("declare", &StartDeclare)
      .def("declare_table", &StartDeclareTable)
      .def("list",
           [](const Self& self, const std::string& scope) {
             return StartListing(self, [scope](Client& client) { return client.List(scope); });
           })
      .def("resume", &StartResume)
      .def("checkpoint", &StartCheckpoint)
      .def("delete",
           [](const Self& self, const std::string& name) {
             return self.Run([name](Client& client) { return client.Delete(name); });
           })
      .def("drop_scope",
           [](const Self& self, const std::string& scope) {
             return self.Run([scope](Client& client) { return client.DropScope(scope); });
           })
      .def("set_learning_rate",
           [](const Self& self, double lr, const Names& names) {
             return self.Run([=](Client& client) { return client.SetLearningRate(lr, names); });
           })
      .def(
          "finish",
          [](const Self& self) { return self.Run([](Client& client) { return client.Finish(); }); })
      .def("wait_for_trainers", [](const Self& self, const nb::dict& given) {
        return self.Run([timeout = CallOptionsOf<PutOptions>(given).timeout](Client& client) {
          return client.WaitForTrainers(timeout);
        });
      });
}

}  // namespace sluice::python
