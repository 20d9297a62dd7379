import contextlib
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._client import Client
from .._errors import Error, InvalidArgumentError
from .._optimizers import Optimizer as Rule
from .._optimizers import optimizer_options
from .._pending import Pending
from .._results import Progress
from .._variables import SelectedRows
from ._embedding import RemoteRows
from ._rank_state import RankState
from ._session import join_job

# After these, a push has changed nothing and its step is still open.
_REFUSALS = {
    "INVALID_ARGUMENT",
    "OUT_OF_RANGE",
    "NOT_FOUND",
    "FAILED_PRECONDITION",
    "RESOURCE_EXHAUSTED",
}


def _for_wire(gradient: Tensor) -> Tensor | SelectedRows:
    if gradient.dtype == torch.float64:
        gradient = gradient.float()
    if not gradient.is_sparse:
        return gradient
    gradient = gradient.coalesce()
    if gradient.sparse_dim() != 1:
        return gradient.to_dense()
    return SelectedRows(gradient.indices()[0], gradient.values())


@dataclass
class _EarlyGradients:
    """What backward has produced in the open step."""

    waiting: set[str] = field(default_factory=set)
    waiting_bytes: int = 0
    sent: dict[str, tuple[Tensor, int]] = field(default_factory=dict)
    """Each with the number of writes that PyTorch had counted on it."""
    pushes: list[Pending[None]] = field(default_factory=list)


@dataclass
class _Claims:
    """What the optimizers of one client have taken."""

    count: int = 0
    """Only the last may step, since a step takes all that the client has pushed."""
    names: dict[str, weakref.ref[Any]] = field(default_factory=dict)

    def add(self, trained: dict[str, Any]) -> int:
        for name, owner in trained.items():
            if name in self.names and self.names[name]() is not owner:
                raise InvalidArgumentError(
                    f"another model of this job has a parameter named {name!r}; to train several, "
                    "give one optimizer a torch.nn.ModuleDict of them"
                )
        self.names.update({name: weakref.ref(owner) for name, owner in trained.items()})
        self.count += 1
        return self.count


_CLAIMS: weakref.WeakKeyDictionary[Client, _Claims] = weakref.WeakKeyDictionary()


class Optimizer(torch.optim.Optimizer):
    """Trains `model` on the servers, which run `rule`: one for all, or a function of the name.

    Every rank starts from rank 0's weights. Move the model to its device first. Gradients leave
    during backward, whenever `bucket_bytes` of them are ready. Pass `overlap=False` to clip, scale
    or accumulate gradients before `step`. Learning-rate schedulers work as usual.

    Without `client`, it joins the job that the launcher describes, and finishes when the script
    exits with status 0. If the job has no servers, rank 0 hosts one. A newer optimizer of the same
    client replaces this one.
    """

    # Has GradScaler call `step` even after an overflow, for which the other trainers are waiting.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: torch.nn.Module,
        rule: Rule | Callable[[str], Rule],
        *,
        client: Client | None = None,
        overlap: bool = True,
        bucket_bytes: int = 1 << 20,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError("pass the model itself, not its parameters")
        self._parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self._tables = _tables_of(model)
        rules = {n: rule(n) if callable(rule) else rule for n in (*self._parameters, *self._tables)}
        self._make_groups(rules)
        # Rows that have been trained are on their server alone.
        earlier = (table._client for table in self._tables.values() if table._declared)
        self.client: Client = client or next(earlier, None) or join_job()
        self._claims = _CLAIMS.setdefault(self.client, _Claims())
        self._number = self._claims.add({**self._parameters, **self._tables})
        if self._number > 1:
            self._sent_rates.clear()
        self._model = model
        self._rank_state: RankState | None = None
        self._bucket_bytes = bucket_bytes
        self._early = _EarlyGradients()
        for name, parameter in self._parameters.items():
            self.client.declare(name, parameter.detach().float(), rules[name])
        for name, table in self._tables.items():
            table._declare(self.client, name, rules[name])
        self._exchange(None)
        self._hooks = [self._watch(name) for name in self._parameters if overlap]

    def resume(self, scheduler: Any = None) -> Progress:
        """Says where this rank must go on from, which in a new job is step 0.

        Call it just before the training loop. It restores the model's buffers and PyTorch's random
        generators, which every step saves from then on. A `scheduler` that the loop steps once a
        step is moved on as far.
        """
        progress = self.client.resume()
        self._rank_state = RankState(self.client, self._model, progress.steps)
        if progress.steps == 0:
            return progress
        self._exchange(None)
        self._rank_state.load()
        self._sent_rates.clear()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(progress.steps if scheduler is not None else 0):
                scheduler.step()
        return progress

    def step(
        self, closure: Callable[[], Any] | None = None, *, samples: int = 1, position: bytes = b""
    ) -> Any:
        """Ends this trainer's step, and loads the new weights.

        The trainers' gradients are weighted by `samples`: pass the batch size if it varies.
        `resume` gives `position` back.
        """
        if self._number != self._claims.count:
            raise RuntimeError(
                "a newer optimizer has replaced this one; to train several models, give one "
                "optimizer a torch.nn.ModuleDict of them"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            usable = self._unscale()
            self._check_early_pushes()
            self._send_learning_rates()
            gradients = self._unsent_gradients() if usable else {}
            self._end_step(gradients, samples if usable else 0, position)
        except Exception as error:
            if not isinstance(error, Error) or error.code in _REFUSALS:
                self._withdraw(position)
            raise
        finally:
            self._early = _EarlyGradients()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for table in self._tables.values():
            table._take_gradient()

    def finish(self) -> None:
        """Lets steps go on without this trainer, waits for the rest, and loads the last weights."""
        self.client.finish()
        self.client.wait_for_trainers()
        self._exchange(None)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "client"):
            raise NotImplementedError("the parameters are fixed when the optimizer is made")
        super().add_param_group(param_group)

    def _make_groups(self, rules: dict[str, Rule]) -> None:
        if not rules:
            raise InvalidArgumentError("the model has nothing to train")
        members: dict[Rule, list[str]] = {}
        for name, rule in rules.items():
            optimizer_options(rule)
            members.setdefault(rule, []).append(name)
        groups = [
            {"params": [self._parameters[n] for n in names if n not in self._tables], "lr": r.lr}
            for r, names in members.items()
        ]
        super().__init__(groups, {})
        self._group_names = list(members.values())
        self._sent_rates = {i: rule.lr for i, rule in enumerate(members)}

    def _watch(self, name: str) -> object:
        """Has backward report the parameter's gradient, for as long as the result is kept."""
        parameter, report = self._parameters[name], weakref.WeakMethod(self._on_gradient)
        with torch.enable_grad():
            view: Any = parameter.view_as(parameter)
        accumulator = view.grad_fn.next_functions[0][0]
        accumulator.register_hook(lambda *_: method(name) if (method := report()) else None)
        return accumulator

    def _on_gradient(self, name: str) -> None:
        if self._number != self._claims.count:
            return
        early, gradient = self._early, self._parameters[name].grad
        if gradient is None or name in early.sent or name in early.waiting:
            return
        early.waiting.add(name)
        early.waiting_bytes += gradient.numel() * gradient.element_size()
        if early.waiting_bytes < self._bucket_bytes:
            return
        self._send_learning_rates()
        ready = {n: g for n in early.waiting if (g := self._parameters[n].grad) is not None}
        early.waiting, early.waiting_bytes = set(), 0
        gradients = {n: _for_wire(g) for n, g in ready.items()}
        early.pushes.append(self.client.start_push(gradients, end_step=False))
        early.sent.update({n: (g, g._version) for n, g in ready.items()})

    def _unscale(self) -> bool:
        """Undoes a GradScaler's factor, if there is one. Returns False after an overflow."""
        overflowed, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if overflowed is None:
            return True
        if self._hooks or self._tables:
            raise RuntimeError("GradScaler needs overlap=False, and no tables; or use bfloat16")
        for parameter in self._parameters.values():
            if scale is not None and parameter.grad is not None:
                parameter.grad.div_(scale)
        return not overflowed

    def _check_early_pushes(self) -> None:
        for push in self._early.pushes:
            push.wait()
        for name, (gradient, version) in self._early.sent.items():
            if self._parameters[name].grad is not gradient or gradient._version != version:
                raise RuntimeError(
                    f"the gradient of {name} changed after backward had pushed it; to clip, scale "
                    "or accumulate gradients, make the optimizer with overlap=False"
                )

    def _unsent_gradients(self) -> dict[str, Any]:
        gradients = {
            name: _for_wire(parameter.grad)
            for name, parameter in self._parameters.items()
            if parameter.grad is not None and name not in self._early.sent
        }
        for name, table in self._tables.items():
            if rows := table._take_gradient():
                gradients[name] = rows
        return gradients

    def _withdraw(self, position: bytes) -> None:
        """Ends a failed step with no samples, so that its early pushes count for nothing."""
        if self._early.pushes and self.client.mode == "sync":
            with contextlib.suppress(Error):
                self._end_step({}, 0, position)

    def _send_learning_rates(self) -> None:
        for i, group in enumerate(self.param_groups):
            if (rate := float(group["lr"])) != self._sent_rates.get(i):
                self.client.set_learning_rate(rate, self._group_names[i])
                self._sent_rates[i] = rate

    def _end_step(self, gradients: dict[str, Any], samples: int, position: bytes) -> None:
        if self._rank_state is not None:
            self._rank_state.save()
        self._exchange(gradients, samples=samples, position=position)
        if self._rank_state is not None:
            self._rank_state.steps += 1

    def _exchange(self, gradients: dict[str, Any] | None, **options: Any) -> None:
        """Pushes, unless `gradients` is None, and pulls every parameter."""
        out = {
            name: p if p.dtype == torch.float32 else torch.empty_like(p, dtype=torch.float32)
            for name, p in self._parameters.items()
        }
        if gradients is None:
            self.client.pull(out, out=out)
        else:
            self.client.push_pull(gradients, out, out=out, **options)
        for name, parameter in self._parameters.items():
            if out[name] is not parameter:
                parameter.detach().copy_(out[name])


def _tables_of(model: torch.nn.Module) -> dict[str, RemoteRows]:
    tables: dict[str, RemoteRows] = {}
    for path, module in model.named_modules():
        if not isinstance(module, RemoteRows) or (module._client and not module._declared):
            continue
        name = module.name or path or "embedding"
        if tables.setdefault(name, module) is not module:
            raise InvalidArgumentError(f"two embeddings are named {name!r}; share one module")
    return tables
