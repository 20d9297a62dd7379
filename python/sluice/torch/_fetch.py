"""Brings the distinct rows of many tables to a device in one round trip, or ahead of time."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._client import Client
from .._errors import Error
from .._pending import wait
from .._variables import Transfer
from ._feature import Feature
from ._numbering import number
from ._table import LocalTable

Request = tuple[str, _native.Tensor | _native.Bags, _native.Tensor]
EarlyCall = tuple[_native.Call, Callable[[], list[_native.EarlyRows]], list[int]]
"""A call that fetches ahead of time, what gives its result, and the indexes of its features."""


class Trip:
    """Gathers lookups into one call for each client, or two if only some are read-only."""

    def __init__(self) -> None:
        self.transfer = Transfer()
        self._calls: dict[tuple[Client, bool], tuple[list[Request], list[_native.EarlyRows]]] = {}

    def add(self, client: Client, read_only: bool, request: Request | _native.EarlyRows) -> None:
        requests, early = self._calls.setdefault((client, read_only), ([], []))
        if isinstance(request, tuple):
            requests.append(request)
        else:
            early.append(request)

    def options(self, read_only: bool) -> dict[str, Any]:
        return self.transfer.options(read_only=read_only) | {"in_place": True}

    def run(self) -> None:
        calls = [
            client._handle.read_rows(requests, early, self.options(read_only))
            for (client, read_only), (requests, early) in self._calls.items()
        ]
        for call in calls:
            wait(call, call.cancel)


class DistinctRows:
    """The rows that some groups of features need. A group's features have one width."""

    def __init__(self, groups: list[list[Feature]], ids: Tensor) -> None:
        """`ids` are those of all features."""
        features = list(itertools.chain(*groups))
        lengths = [one.ids.shape[0] for one in features]
        tables = (one.table for one in features)
        client = next((table.client for table in tables if not isinstance(table, LocalTable)), None)
        whole = number(ids, lengths, client)
        bounds = itertools.pairwise([0, *itertools.accumulate(map(len, groups))])
        self.numberings = [whole.part(lengths, begin, end) for begin, end in bounds]
        self.rows = [
            ids.new_empty(len(part.ids), group[0].table.settings.width, dtype=torch.float32)
            for group, part in zip(groups, self.numberings, strict=True)
        ]
        """For each group, those of its numbering's ids."""
        self._early: list[EarlyCall] = []

    def start_early(self, groups: list[list[Feature]]) -> None:
        """The read leaves no trace on the servers. `request` then asks what has changed."""
        trip, by_client = Trip(), dict[Client, dict[int, Request]]()
        for index, (feature, ids, rows) in enumerate(self._lent(groups, trip)):
            table = feature.table
            if not isinstance(table, LocalTable) and table.client.mode != "geo":
                by_client.setdefault(table.client, {})[index] = table.name, ids, rows
        for client, requests in by_client.items():
            started = client._handle.read_early([*requests.values()], trip.options(read_only=True))
            self._early.append((*started, [*requests]))

    def tensors(self) -> list[Tensor]:
        """All that it has on the device of the ids."""
        return self.rows + [t for n in self.numberings for t in (n.places, n.order, n.starts)]

    def request(self, groups: list[list[Feature]], trip: Trip) -> None:
        """Call `amend` when the trip has run."""
        features, early = list(itertools.chain(*groups)), self._arrived()
        lent = self._lent(groups, trip) if len(early) < len(features) else []
        for index, feature in enumerate(features):
            if not isinstance(table := feature.table, LocalTable):
                request = early.get(index) or (table.name, *lent[index][1:])
                trip.add(table.client, feature.read_only, request)

    def amend(self, groups: list[list[Feature]]) -> None:
        """Fills in what this process has and the servers do not."""
        for group, part, rows in zip(groups, self.numberings, self.rows, strict=True):
            if not any(feature.table.amends() for feature in group):
                continue
            ids, views = part.ids.split_with_sizes(part.counts), rows.split_with_sizes(part.counts)
            for feature, some, view in zip(group, ids, views, strict=True):
                if feature.table.amends():
                    view.copy_(feature.table.amend(some, view))

    def _arrived(self) -> dict[int, _native.EarlyRows]:
        arrived: dict[int, _native.EarlyRows] = {}
        for call, result, indexes in self._early:
            try:
                wait(call, call.cancel)
                arrived.update(zip(indexes, result(), strict=True))
            except Error as error:
                # The ordinary lookup meets any other fault too, if that still holds.
                if error.code == "UNIMPLEMENTED":
                    raise
        self._early = []
        return arrived

    def _lent(
        self, groups: list[list[Feature]], trip: Trip
    ) -> list[tuple[Feature, _native.Tensor, _native.Tensor]]:
        lent: list[tuple[Feature, _native.Tensor, _native.Tensor]] = []
        for group, part, rows in zip(groups, self.numberings, self.rows, strict=True):
            ids, outs = (trip.transfer.tensor(t).split(part.counts) for t in (part.ids, rows))
            lent += zip(group, ids, outs, strict=True)
        return lent
