"""Looks up and pools the rows of many features at once, and sums their gradients by id."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._variables import Lent, Transfer
from ._bags import Bags, sum_lists
from ._feature import Feature, host_copy, ids_of, joined
from ._fetch import DistinctRows, Trip
from ._numbering import Numbering
from ._prefetch import Prefetched
from ._table import LocalTable
from ._table_gradient import PackedPiece

Unpack = Callable[[int], tuple[Tensor, Tensor]]
Packed = tuple[Sequence[_native.Rows | _native.BagGradient], Unpack]


class _Group:
    """Features of one width, dtype and mode, whose results are parts of one tensor."""

    def __init__(self, features: list[Feature]) -> None:
        self.features, first = features, features[0]
        self.width = first.table.settings.width
        self.dtype = torch.float64 if first.dtype == torch.float64 else torch.float32
        self.bags = Bags(features, self.dtype) if first.mode else None
        self.counts = [one.results for one in features]

    def results(self, sums: Tensor) -> list[Tensor]:
        if self.bags is not None and self.bags.divisors is not None:
            sums = sums / self.bags.divisors
        # Autograd forbids writing to a result that is a view, and these count as none.
        parts = sums.to(self.features[0].dtype).unsafe_split_with_sizes(self.counts)
        return [
            part if len(one.shape) == 1 else part.view(*one.shape, self.width).detach()
            for one, part in zip(self.features, parts, strict=True)
        ]

    def backward(self, gradients: list[Tensor | None]) -> None:
        """A result that the loss does not depend on has None, and its table then gets nothing."""
        some = next((gradient for gradient in gradients if gradient is not None), None)
        if some is None:
            return
        flat = [
            some.new_zeros(count, self.width) if g is None else _as_rows(g)
            for g, count in zip(gradients, self.counts, strict=True)
        ]
        rows = joined(flat).detach().to(self.dtype)
        if self.bags is not None and self.bags.divisors is not None:
            rows = rows / self.bags.divisors
        natives, unpack = self._pack(rows)
        gpu = rows.get_device() if rows.is_cuda else None
        for index, (one, gradient) in enumerate(zip(self.features, gradients, strict=True)):
            if gradient is None or one.learner is None or not one.learner.trains:
                continue
            if one.padding is None or isinstance(self, _PooledOnServers):
                piece = PackedPiece(Lent(natives[index], gpu), unpack, index)
                one.learner.gradient.add_packed(piece)
            else:
                one.learner.gradient.add(*unpack(index), one.padding)

    def _pack(self, rows: Tensor) -> Packed:
        """Each feature's gradient, from that of the sums."""
        raise NotImplementedError


def _as_rows(gradient: Tensor) -> Tensor:
    return gradient if gradient.dim() == 2 else gradient.reshape(-1, gradient.shape[-1])


class _PooledHere(_Group):
    def sums(self, numbering: Numbering, rows: Tensor) -> Tensor:
        self._numbering, bags = numbering, self.bags
        self._weights = None
        rows = rows.to(self.features[0].dtype).to(self.dtype)
        if bags is None or bags.are_single_ids():
            return rows.index_select(0, numbering.places)
        self._weights = bags.weights
        if bags.kept is not None:
            self._weights = (
                bags.kept.to(self.dtype)
                if bags.weights is None
                else bags.weights.masked_fill(~bags.kept, 0)
            )
        return sum_lists(rows, numbering.places, bags.offsets, self._weights)

    def _pack(self, rows: Tensor) -> Packed:
        numbering, order = self._numbering, self._numbering.order
        sources = order if self.bags is None or self.bags.length == 1 else self.bags.bags_of(order)
        weights = None if self._weights is None else self._weights.index_select(0, order)
        sums = sum_lists(rows.contiguous(), sources, numbering.starts, weights).float()

        def unpack(index: int) -> tuple[Tensor, Tensor]:
            first = sum(numbering.counts[:index])
            return numbering.ids_of(index), sums[first : first + numbering.counts[index]]

        return _native.Rows.split(numbering.ids, Transfer().tensor(sums)), unpack


class _PooledOnServers(_Group):
    def request(self, trip: Trip) -> Tensor:
        """Returns the tensor that the trip fills with the sums."""
        bags: Any = self.bags
        ids, weights = ids_of(self.features), bags.weights
        sums = ids.new_empty(sum(self.counts), self.width, dtype=torch.float32)
        if bags.kept is not None:
            ids, weights = ids[bags.kept], None if weights is None else weights[bags.kept]
        self._ids, self._offsets = host_copy(ids), host_copy(bags.offsets_of_kept())
        self._weights = None if weights is None else host_copy(weights.float())
        lend = trip.transfer.tensor
        lent_weights = None if self._weights is None else lend(self._weights)
        self._lent = _native.Bags.split(
            lend(self._ids), lend(self._offsets), lent_weights, self.counts
        )
        outs = lend(sums).split(self.counts)
        for one, some, out in zip(self.features, self._lent, outs, strict=True):
            table: Any = one.table
            trip.add(table.client, one.read_only, (table.name, some, out))
        return sums

    def _pack(self, rows: Tensor) -> Packed:
        # They are kept, and autograd may still write to what it has passed in.
        rows = rows.to(torch.float32, copy=len(self.counts) == 1).contiguous()

        def unpack(index: int) -> tuple[Tensor, Tensor]:
            first, count = sum(self.counts[:index]), self.counts[index]
            offsets = self._offsets[first : first + count + 1]
            own = slice(int(offsets[0]), int(offsets[-1]))
            spread = rows[first : first + count].repeat_interleave(
                offsets.diff().to(rows.device), 0
            )
            if self._weights is not None:
                spread = spread * self._weights[own, None].to(rows)
            return self._ids[own], spread

        parts = Transfer().tensor(rows).split(self.counts)
        return list(map(_native.Bags.with_gradient, self._lent, parts)), unpack


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, groups: list[_Group], prefetched: Prefetched | None, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        """`weights` only tie the results to the graph."""
        results = _read(groups, prefetched)
        features = (one for group in groups for one in group.features)
        frozen = (r for r, one in zip(results, features, strict=True) if one.learner is None)
        ctx.mark_non_differentiable(*frozen)
        ctx.set_materialize_grads(False)
        ctx.groups, ctx.inputs = groups, 2 + len(weights)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        # `backward(inputs=...)` may want only some of the tables, and `ctx` does not tell which.
        wanted = (torch._C._will_engine_execute_node(node) for node, _ in ctx.next_functions)
        features = (one for group in ctx.groups for one in group.features)
        rest = (
            gradient if one.learner is not None and next(wanted) else None
            for one, gradient in zip(features, gradients, strict=True)
        )
        for group in ctx.groups:
            group.backward(list(itertools.islice(rest, len(group.features))))
        return (None,) * ctx.inputs


def look_up(features: list[Feature], prefetched: Prefetched | None = None) -> list[Tensor]:
    """Each feature's result, on the device of its ids."""
    for one in features:
        one.table.before_read()
    for one in features:
        one.amends = one.table.amends()
    results: dict[Feature, Tensor] = {}
    for here, on_servers in _grouped(features):
        groups = [*map(_PooledHere, here), *map(_PooledOnServers, on_servers)]
        listed = [one for group in groups for one in group.features]
        weights = [one.learner for one in listed if one.learner is not None]
        read = _Lookup.apply(groups, prefetched, *weights) if weights else _read(groups, prefetched)
        results.update(zip(listed, read, strict=True))
    return [results[one] for one in features]


def prefetch(features: list[Feature], prefetched: Prefetched) -> None:
    for here, _ in _grouped(features):
        if here:
            prefetched.add(here)


def _grouped(features: list[Feature]) -> list[tuple[list[list[Feature]], ...]]:
    """For each device, the groups that are pooled here, and those that the servers pool."""
    devices: dict[torch.device, tuple[dict[Any, list[Feature]], ...]] = {}
    for one in features:
        table = one.table
        on_servers = (
            one.pools_on_servers
            and not isinstance(table, LocalTable)
            and table.client.mode != "geo"
            and not table.amends()
        )
        groups = devices.setdefault(one.device, ({}, {}))[on_servers]
        groups.setdefault((table.settings.width, one.dtype, one.mode), []).append(one)
    return [tuple([*groups.values()] for groups in both) for both in devices.values()]


def _read(groups: list[_Group], prefetched: Prefetched | None) -> list[Tensor]:
    """Those that are pooled here come first."""
    trip, here = Trip(), [group for group in groups if isinstance(group, _PooledHere)]
    lists = [group.features for group in here]
    distinct = None
    if here:
        ids = ids_of([one for some in lists for one in some])
        distinct = (prefetched and prefetched.take(lists, ids)) or DistinctRows(lists, ids)
        distinct.request(lists, trip)
    sums = [group.request(trip) for group in groups if isinstance(group, _PooledOnServers)]
    trip.run()
    if distinct is not None:
        distinct.amend(lists)
        sums[:0] = map(_PooledHere.sums, here, distinct.numberings, distinct.rows)
    return [
        result for group, some in zip(groups, sums, strict=True) for result in group.results(some)
    ]
