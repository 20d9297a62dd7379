import dataclasses
import math
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._client import Client
from .._errors import Error, InvalidArgumentError
from .._optimizers import Optimizer as Rule
from .._results import Progress
from . import _calls
from ._callers import keep_out_of_graphs
from ._changes import Changes
from ._dense import for_wire
from ._members import Members, wants_a_name
from ._optimizer_state import LEFT_OUT, checked_copy, read_state
from ._overlap import REFUSALS, EarlyPushes, already_applied
from ._param_groups import ParamGroups, numbered
from ._rank_state import RankState, counts_to_store, load_counts
from ._session import join_job
from ._stand_ins import CopiedOptimizer, StateHandle
from ._table import RemoteTable
from ._table_weight import TableWeight
from ._team import Team


class Optimizer(torch.optim.Optimizer):
    """Trains `model` on the servers, which run `rule`: one for all, or a function of the name.

    Every rank starts from rank 0's weights and buffers. It follows the model as layers are frozen,
    unfrozen, added or edited, and takes its settings from `param_groups`. Gradients leave during
    backward, whenever `bucket_bytes` of them are ready. Outside sync mode they apply at once, so
    pass `overlap=False` there to clip, scale, accumulate or discard them.

    Without `client`, it joins the job that the launcher describes, and finishes when the script
    exits with status 0. If the job has no servers, rank 0 hosts one. A newer optimizer of the same
    parameters replaces this one. `scope` keeps its names apart from another model's.
    """

    # Has GradScaler call `step` even after an overflow, for which the other trainers are waiting.
    _step_supports_amp_scaling = True
    # How a table's weight tells this from the optimizers that must leave it alone.
    _steps_on_servers = True

    def __init__(
        self,
        model: torch.nn.Module,
        rule: Rule | Callable[[str], Rule],
        *,
        client: Client | None = None,
        overlap: bool = True,
        bucket_bytes: int = 1 << 20,
        scope: str = "",
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError("pass the model itself, not its parameters")
        self._model, self._overlap = model, overlap
        self._ready = False
        self._groups = ParamGroups(model, rule)
        super().__init__(self._groups.all, self._groups.shared_settings())
        keep_out_of_graphs(TableWeight)
        found = self._groups.parameters()
        # Rows that have been trained are on their server alone.
        tables = (p.table for p in found.values() if isinstance(p, TableWeight))
        earlier = (table.client for table in tables if isinstance(table, RemoteTable))
        self.client: Client = client or next(earlier, None) or join_job()
        self._team = Team.of(self.client)
        self._early = EarlyPushes(self.client, bucket_bytes, self._may_push_early)
        self._rank_state: RankState | None = None
        self._seen: list[tuple[int, bool]] = []
        self._warned_of_rewriting = False
        self._join(found, scope, picks_scope=client is None)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """With the layers that the model has now, since GradScaler and clipping go by these."""
        if self._ready:
            self._groups.follow(self._groups.parameters())
        return self._groups.all

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._groups.all = groups

    @property  # type: ignore[override]
    def state(self) -> StateHandle:
        return StateHandle(self._members, self._changes)

    @state.setter
    def state(self, states: dict[Tensor, Any]) -> None:
        if self._ready and not isinstance(states, StateHandle):
            for parameter, state in states.items():
                self.state[parameter] = state
            self.state.clear()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return CopiedOptimizer, ()

    def resume(self, scheduler: Any = None) -> Progress:
        """Says where this rank must go on from, which in a new job is step 0.

        Call it just before the training loop. It restores the model's buffers and PyTorch's random
        generators, which every step saves from then on. A `scheduler` that the loop steps once a
        step is moved on as far.
        """
        self._follow_model()
        progress = self.client.resume()
        self._team.steps = load_counts(self.client, progress.steps)
        self._rank_state = RankState(self.client, self._model, self._slot)
        if progress.steps == 0:
            return progress
        self._changes.drop()
        self._members.dense.exchange(None)
        self._rank_state.load(progress.steps)
        rules = self._team.rules
        # The servers have the settings of the last step, and not the declared ones. On those of
        # release 1, a scheduler can have changed only the rate.
        only_rate = scheduler is None or not self.client._handle.takes_edits()
        for name in self._members.names.values():
            known = rules[name] if only_rate else None
            rules[name] = known and dataclasses.replace(known, lr=math.nan)
        steps = self._team.steps.get(self._slot, 0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(steps if scheduler is not None else 0):
                scheduler.step()
        return Progress(steps, progress.position)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        samples: int = 1,
        position: bytes = b"",
        **from_scaler: Any,
    ) -> Any:
        """Ends this trainer's step, and loads the new weights.

        The trainers' gradients are weighted by `samples`: pass the batch size if it varies.
        `resume` gives `position` back.
        """
        if unknown := from_scaler.keys() - {"grad_scaler"}:
            raise TypeError(f"step takes no {min(unknown)}")
        if not self._is_current():
            raise RuntimeError("a newer optimizer of the same parameters has replaced this one")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._follow_model()
            self._step(self._unscale(from_scaler.get("grad_scaler")), samples, position)
        except Exception as error:
            refused = not isinstance(error, Error) or error.code in REFUSALS
            if refused and self.client.mode == "sync":
                self._early.discard("the step failed")
            raise
        finally:
            self._early.end_step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        found = self._groups.parameters()
        for parameter in found.values():
            if isinstance(parameter, TableWeight):
                parameter.gradient.clear(set_to_none)
            elif set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad = parameter.grad.detach().zero_()
        self._early.discard("gradients were discarded")
        self._follow_model(found)

    def finish(self) -> None:
        """Lets steps go on without this trainer, waits for the rest, and loads the last weights."""
        for optimizer in self._team.optimizers():
            optimizer._leave()
        self.client.finish()
        self.client.wait_for_trainers()
        for optimizer in self._team.optimizers():
            optimizer._members.dense.exchange(None)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Its parameters may be in the model already, and then move to this group."""
        if not self._ready:
            return super().add_param_group(param_group)
        self._groups.add(param_group)
        self._follow_model()

    def state_dict(self) -> dict[str, Any]:
        """As that of torch.optim, with the state read from the servers."""
        self._follow_model()
        saved = super().state_dict()
        trained = numbered(self._groups.all, saved["param_groups"], self._members.names)
        for number, name, parameter, rule in trained:
            state = self._changes.states.get(name)
            if state is None:
                running = self._team.rules[name] or rule
                state = read_state(self.client, name, parameter, running)
            if state:
                saved["state"][number] = dict(state)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes that of a Sluice optimizer, or of its match in torch.optim."""
        self._follow_model()
        groups = state_dict["param_groups"]
        # Release 1 saved only rates, and left frozen parameters and tables out of its groups.
        if all(
            group.keys() <= {"params", "lr", "initial_lr", "differentiable"} for group in groups
        ):
            self._groups.take_settings(groups)
            return
        merged = self._groups.merged_with(groups)
        states = {
            name: checked_copy(state, name, parameter, rule)
            for number, name, parameter, rule in numbered(merged, groups, self._members.names)
            if (state := state_dict["state"].get(number, {})).keys() != LEFT_OUT.keys()
        }
        self._groups.take_settings(merged)
        self._changes.states.update(states)

    # Following the model

    def _join(self, found: dict[str, Tensor], scope: str, picks_scope: bool) -> None:
        team, trained = self._team, {path: p for path, p in found.items() if wants_a_name(p)}
        ids = set(map(id, trained.values()))
        older = [other for other in team.optimizers() if ids & other._members.names.keys()]
        known = [name for p in trained.values() if (name := team.name_of(p)) is not None]
        self._slot: int = team.slot_of[known[0]] if known else len(team.slots)
        members = Members(self.client, self._model, self._slot, scope)
        self._members: Members = members
        self._changes = Changes(self.client, members)
        if not scope and known:
            members.scope = team.scopes[self._slot]
        if not scope and picks_scope and self._clashes(trained):
            members.scope = f"model{self._slot + 1}"
        if clashes := self._clashes(trained):
            raise InvalidArgumentError(
                f"another model of this job has a parameter named {clashes[0]!r}; give this "
                "optimizer a scope, or this table another name"
            )
        for other in team.optimizers():
            other._early.discard("another optimizer was made")
        if known:
            team.retire(older, self._slot, self)
        else:
            named = self._named(trained)
            members.begin(named, self._groups.rules_by_name(named).__getitem__)
            team.slots.append(weakref.ref(self))
        team.scopes[self._slot] = members.scope
        self._ready = True
        self._follow_model()

    def _clashes(self, trained: dict[str, Tensor]) -> list[str]:
        """A name of the model whose optimizer this one replaces may pass to another parameter."""
        owners, slots = self._team.owners, self._team.slot_of
        return [
            name
            for name, parameter in self._named(trained).items()
            if name in owners and owners[name]() is not parameter and slots[name] != self._slot
        ]

    def _named(self, by_path: dict[str, Tensor]) -> dict[str, Tensor]:
        named: dict[str, Tensor] = {}
        for path, parameter in by_path.items():
            name = self._members.name_for(path, parameter)
            if named.setdefault(name, parameter) is not parameter:
                raise InvalidArgumentError(f"two embeddings are named {name!r}; share one module")
        return named

    def _follow_model(self, found: dict[str, Tensor] | None = None) -> None:
        found, members = found or self._groups.parameters(), self._members
        seen = [(id(p), wants_a_name(p)) for p in found.values()]
        if seen == self._seen or not self._is_current():
            return
        self._groups.follow(found)
        present = {key for key, _ in seen}
        gone = {name for key, name in members.names.items() if key not in present}
        if gone:
            self._early.discard("a layer was removed")
            members.remove(gone)
        for name in gone:
            self._early.forget(name)
            self._changes.states.pop(name, None)
        new = {
            path: p for path, p in found.items() if wants_a_name(p) and id(p) not in members.names
        }
        if named := self._named(new):
            restarting = members.add(named, self._groups.rules_by_name(named).__getitem__)
            self._changes.states.update({name: {} for name in restarting})
        self._team.slot_of.update(dict.fromkeys(members.names.values(), self._slot))
        for name, parameter in members.dense.parameters.items():
            if parameter.requires_grad and (self._overlap or self._team.lockstep):
                self._early.watch(name, parameter)
        for weight in members.tables.values():
            weight.hides_from_clipping = self._team.lockstep and not members.dense.parameters
        members.record.has_other_layers |= bool(gone or named)
        if not self._team.lockstep:
            members.update_record()
        self._seen = seen

    def _is_current(self) -> bool:
        return self._team.slots[self._slot]() is self

    # A step

    def _may_push_early(self) -> bool:
        # Any optimizer's step would apply all that the client has pushed.
        if not self._overlap or self._team.optimizers() != [self]:
            return False
        if self.client.mode == "sync":
            # Servers of release 1 cannot give a gradient back.
            return self.client._handle.takes_edits()
        self._changes.send(self._groups.rules(self._members.names))
        return True

    def _unscale(self, scaler: Any) -> bool:
        """Undoes a GradScaler's factor, if there is one. Returns False after an overflow."""
        overflowed, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if scaler is not None:
            # Before PyTorch 2, it hands over itself and does nothing else.
            state = scaler._per_optimizer_states[id(self)]
            if state["stage"].name == "READY":
                scaler.unscale_(self)
            overflowed = any(state["found_inf_per_device"].values())
        if overflowed is None:
            return True
        self._early.expect_rewriting()
        for name in self._members.names.values():
            if scale is not None and (gradient := self._members[name].grad) is not None:
                gradient.div_(scale.to(gradient.device))
        return not overflowed

    def _step(self, usable: bool, samples: int, position: bytes) -> None:
        team, members, early = self._team, self._members, self._early
        if team.lockstep and not self._warned_of_rewriting and early.was_rewritten():
            self._warned_of_rewriting = True
            warnings.warn(
                "gradients were changed after backward, when each rank holds only its own and not "
                "their mean, as it would under DDP; sluice.torch.clip_grad_norm_ clips the mean",
                stacklevel=4,
            )
        if not usable:
            early.discard("a gradient overflowed")
        sent = early.settle()
        rules = self._groups.rules(members.names)
        if sent and self.client.mode != "sync":
            self._check_nothing_came_late(sent, rules)
        check_edits = self._changes.send(rules)
        if not usable and team.lockstep:
            _calls.withdraw(self.client, whole_step=True)
        gradients = self._unsent_gradients(sent) if usable else {}
        steps = team.steps | {self._slot: team.steps.get(self._slot, 0) + 1}
        self._store_rank_state(steps)
        members.update_record(in_step=True)
        members.dense.exchange(
            gradients,
            meanwhile=team.refresh_prefetched,
            samples=samples if usable else 0,
            position=position,
        )
        team.steps = steps
        early.end_step()
        for weight in members.tables.values():
            weight.gradient.stepped = weight.gradient.exists()
        check_edits()

    def _check_nothing_came_late(self, sent: set[str], rules: dict[str, Rule]) -> None:
        if edited := sent & {*self._members.dense.edited(), *self._changes.states}:
            raise already_applied(f"{min(edited)} or its optimizer state was changed")
        if any(rules[name] != self._team.rules[name] for name in sent):
            warnings.warn(str(already_applied("a setting was changed")), stacklevel=5)

    def _unsent_gradients(self, sent: set[str]) -> dict[str, Any]:
        gradients = {
            name: for_wire(parameter.grad)
            for name, parameter in self._members.dense.parameters.items()
            if parameter.grad is not None and name not in sent
        }
        for name, weight in self._members.tables.items():
            if weight.gradient.exists():
                gradients[name] = weight.gradient.for_wire()
        return gradients

    def _store_rank_state(self, steps: dict[int, int]) -> None:
        variables: dict[str, Tensor] = {}
        for optimizer in self._team.optimizers():
            if optimizer._rank_state is not None:
                variables |= optimizer._rank_state.variables(sum(steps.values()))
        if variables:
            self.client.start_put(variables | counts_to_store(self.client, steps)).wait()

    def _leave(self) -> None:
        """After this, edits stay with the rank."""
        if self.client.mode == "sync":
            self._early.discard("the trainer finished")
        self._overlap = False
        self._follow_model()
        self._changes.send_last(self._groups.rules(self._members.names))
        self._members.update_record()
