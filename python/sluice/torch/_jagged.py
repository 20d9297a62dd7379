"""Reads TorchRec's KeyedJaggedTensor by its methods, so that TorchRec need not be installed."""

import itertools
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ._embedding import EmbeddingBag, Plan


@dataclass(slots=True)
class Jagged:
    """One key's bags."""

    ids: Tensor
    offsets: Tensor
    """Where each bag begins, and the end, counted from `origin`."""
    origin: int
    weights: Tensor | None

    def arguments_for(self, module: nn.Module) -> tuple[Tensor | None, ...]:
        """A module that does not pool gives a row for each id."""
        if not _pools(module):
            return (self.ids,)
        offsets = self._offsets_for(module) - self.origin
        return self.ids, offsets.to(self.ids.dtype), self.weights

    def plan_for(self, module: EmbeddingBag) -> Plan:
        """As that of `arguments_for`, but mostly with no work on the GPU."""
        if module._needs_each_row(self.weights):
            arguments: Any = self.arguments_for(module)
            return module._plan(*arguments)
        feature, finish = module._plan(self.ids, self._offsets_for(module), self.weights)
        feature.origin = self.origin
        return feature, finish

    def _offsets_for(self, module: nn.Module) -> Tensor:
        return self.offsets if module.include_last_offset else self.offsets[:-1]


def is_jagged(batch: Any) -> bool:
    return hasattr(batch, "length_per_key")


def split_jagged(batch: Any) -> dict[str, Jagged]:
    sizes = batch.length_per_key()
    offsets = batch.offsets().long()
    weights = batch.weights_or_none()
    firsts = [0, *itertools.accumulate(batch.stride_per_key())]
    origins = [0, *itertools.accumulate(sizes)]
    ids = batch.values().split_with_sizes(sizes)
    weights = [None] * len(sizes) if weights is None else weights.split_with_sizes(sizes)
    return {
        key: Jagged(ids[i], offsets[firsts[i] : firsts[i + 1] + 1], origins[i], weights[i])
        for i, key in enumerate(batch.keys())
    }


def in_batch_order(
    batch: Any, results: dict[str, Tensor], modules: nn.ModuleDict
) -> dict[str, Tensor]:
    """A batch may hold equal bags only once, and then says which bag each sample has."""
    inverse = batch.inverse_indices_or_none()
    if inverse is None:
        return results
    bags = dict(zip(*inverse, strict=True))
    return {
        name: rows.index_select(0, bags[name]) if _pools(modules[name]) else rows
        for name, rows in results.items()
    }


def _pools(module: nn.Module) -> bool:
    return hasattr(module, "include_last_offset")
