from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import InvalidArgumentError
from ._embedding import Embedding, EmbeddingBag, Plan, RemoteRows, outside_graphs
from ._jagged import Jagged, in_batch_order, is_jagged, split_jagged
from ._lookup import look_up, prefetch
from ._prefetch import Prefetched

Input = tuple[Any, ...] | Jagged


class EmbeddingDict(nn.ModuleDict):
    """Many tables, whose rows travel in one round trip. It gives what calling each module would.

    A batch maps names to their module's arguments: ids, or a tuple such as (ids, offsets). It may
    also be a KeyedJaggedTensor of TorchRec, whose other keys are passed over. The result has a
    tensor for each name in the batch, in the order of the modules.
    """

    def __init__(self, modules: Mapping[str, nn.Module] | None = None) -> None:
        super().__init__(modules)
        self._prefetched = Prefetched()

    def forward(self, batch: Any) -> dict[str, Tensor]:
        if self._has_remote_members():
            return outside_graphs(EmbeddingDict._look_up)(self, batch)
        return self._look_up(batch)

    def prefetch(self, batch: Any) -> None:
        """Starts to fetch the rows of a batch that is to come, and returns.

        The call with that batch then fetches only the rows that have changed since. So it gives
        the same result as without this, and a batch that never comes has no effect.
        """
        if self._has_remote_members():
            outside_graphs(EmbeddingDict._prefetch)(self, batch)

    def _has_remote_members(self) -> bool:
        return any(isinstance(module, RemoteRows) for module in self.values())

    def _prefetch(self, batch: Any) -> None:
        plans = self._plans(self._inputs(batch)).values()
        prefetch([feature for feature, _ in plans], self._prefetched)

    def _look_up(self, batch: Any) -> dict[str, Tensor]:
        inputs = self._inputs(batch)
        plans = self._plans(inputs)
        features = [feature for feature, _ in plans.values()]
        found = dict(zip(plans, look_up(features, self._prefetched), strict=True)) if plans else {}
        results = {}
        for name, given in inputs.items():
            if name in plans:
                finish = plans[name][1]
                results[name] = found[name] if finish is None else finish(found[name])
            else:
                results[name] = self[name](*_arguments(self[name], given))
        return in_batch_order(batch, results, self) if is_jagged(batch) else results

    def _inputs(self, batch: Any) -> dict[str, Input]:
        """In the order of the modules."""
        given: Mapping[str, Any]
        if is_jagged(batch):
            given = split_jagged(batch)
            if given and given.keys().isdisjoint(self):
                raise InvalidArgumentError(
                    f"the batch has the keys {[*given]}, but the tables are {[*self]}"
                )
        elif isinstance(batch, Mapping):
            given = batch
            if unknown := [name for name in batch if name not in self._modules]:
                raise InvalidArgumentError(
                    f"the batch has {unknown[0]!r}, but the tables are {[*self]}"
                )
        else:
            raise TypeError(
                f"a batch is a dict of ids by name or a KeyedJaggedTensor, not {type(batch)}"
            )
        return {name: _as_input(name, given[name]) for name in self._modules if name in given}

    def _plans(self, inputs: dict[str, Input]) -> dict[str, Plan]:
        """For the modules whose call it can stand in for."""
        plans: dict[str, Plan] = {}
        for name, given in () if _has_global_hooks() else inputs.items():
            module: Any = self._modules[name]
            if not _has_table(module) or _has_own_ways(module):
                continue
            if isinstance(given, Jagged) and isinstance(module, EmbeddingBag):
                plans[name] = given.plan_for(module)
            elif isinstance(module, Embedding) and isinstance(given, tuple) and len(given) > 1:
                raise TypeError(
                    f"the batch's {name!r} has {len(given)} tensors, but its Embedding takes only "
                    "ids; bags need an EmbeddingBag"
                )
            else:
                plans[name] = module._plan(*_arguments(module, given))
        return plans


def _has_table(module: nn.Module) -> bool:
    return isinstance(module, RemoteRows) and module._has_table()


def _has_own_ways(module: nn.Module) -> bool:
    """Whether it has a forward of its own or hooks, which only a call of it would run."""
    return bool(
        type(module).forward not in (Embedding.forward, EmbeddingBag.forward)
        or "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module.__dict__.get("_backward_pre_hooks")
    )


def _has_global_hooks() -> bool:
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return any(getattr(nn.modules.module, f"_global_{kind}_hooks", None) for kind in kinds)


def _as_input(name: str, given: Any) -> Input:
    if isinstance(given, Tensor):
        return (given,)
    if isinstance(given, Jagged):
        return given
    if (
        isinstance(given, tuple | list)
        and given
        and all(t is None or torch.is_tensor(t) for t in given)
    ):
        return tuple(given)
    raise TypeError(
        f"the batch's {name!r} must be a tensor of ids, or a tuple of tensors such as "
        f"(ids, offsets), not {type(given)}"
    )


def _arguments(module: nn.Module, given: Input) -> tuple[Any, ...]:
    return given.arguments_for(module) if isinstance(given, Jagged) else given
