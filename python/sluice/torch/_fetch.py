"""Brings the distinct rows of many tables to a device in one round trip, or ahead of time."""

import itertools
import math

import torch
from torch import Tensor

from .. import _native
from .._client import Client
from .._errors import Error
from .._pending import wait
from .._variables import Transfer
from ._feature import Feature
from ._numbering import number
from ._table import LocalTable, TableReader

Request = tuple[str, _native.Tensor | _native.Bags, _native.Tensor]

# From this many elements on, a server gathers one half of the rows while it sends the other.
_HALVED_FROM = 1 << 24


def _in_halves(requests: list[Request]) -> list[list[Request]]:
    if len(requests) < 2 or sum(math.prod(rows.dims()) for _, _, rows in requests) < _HALVED_FROM:
        return [requests]
    return [requests[: len(requests) // 2], requests[len(requests) // 2 :]]


class Trip:
    """Gathers lookups into as few calls as pays, which all travel at once."""

    def __init__(self) -> None:
        self.transfer = Transfer()
        self._calls: dict[tuple[Client, bool], tuple[list[Request], list[_native.EarlyRows]]] = {}

    def add(self, client: Client, read_only: bool, request: Request | _native.EarlyRows) -> None:
        requests, early = self._calls.setdefault((client, read_only), ([], []))
        if isinstance(request, tuple):
            requests.append(request)
        else:
            early.append(request)

    def run(self) -> None:
        calls = [
            client._handle.read_rows(
                some, early, self.transfer.options(read_only=read_only) | {"in_place": True}
            )
            for (client, read_only), (requests, early) in self._calls.items()
            # Only a call's own rows are sure to be of one step, unless their trainer holds that up.
            for some in ([requests] if read_only or early else _in_halves(requests))
        ]
        for call in calls:
            wait(call, call.cancel)


class EarlyRead:
    """The rows that one client fetches ahead of time, by the indexes of their features."""

    def __init__(self, client: Client, requests: dict[int, Request], transfer: Transfer) -> None:
        """It leaves no trace on the servers."""
        self.client, self._indexes = client, [*requests]
        options = transfer.options(read_only=True) | {"in_place": True}
        self._call, self._result = client._handle.read_early([*requests.values()], options)
        self._failed = False

    def refresh(self) -> None:
        """Starts to fetch those that the client's calls so far will have changed."""
        if early := self.arrived():
            self._call = self.client._handle.refresh_early([*early.values()], {"read_only": True})

    def arrived(self) -> dict[int, _native.EarlyRows]:
        """Waits for them. There are none after a fault."""
        try:
            if not self._failed:
                wait(self._call, self._call.cancel)
        except Error as error:
            # The ordinary lookup meets any other fault too, if that still holds.
            if error.code == "UNIMPLEMENTED":
                raise
            self._failed = True
        return {} if self._failed else dict(zip(self._indexes, self._result(), strict=True))


class DistinctRows:
    """The rows that some groups of features need. A group's features have one width."""

    def __init__(self, groups: list[list[Feature]], ids: Tensor) -> None:
        """`ids` are those of all features."""
        features = list(itertools.chain(*groups))
        lengths = [one.count for one in features]
        tables = [one.table for one in features]
        client = next((table.client for table in tables if not isinstance(table, LocalTable)), None)
        # A reader's module need not have the height of its table.
        heights = [0 if type(one) is TableReader else one.settings.height or 0 for one in tables]
        height = max(heights) if all(heights) else 0
        whole = number(ids, lengths, height, client)
        bounds = itertools.pairwise([0, *itertools.accumulate(map(len, groups))])
        self.numberings = [whole.part(lengths, begin, end) for begin, end in bounds]
        self.rows = [
            ids.new_empty(sum(part.counts), group[0].table.settings.width, dtype=torch.float32)
            for group, part in zip(groups, self.numberings, strict=True)
        ]
        """For each group, those of its numbering's ids."""
        self.early: list[EarlyRead] = []

    def start_early(self, groups: list[list[Feature]]) -> None:
        """`request` then asks only for what has changed."""
        transfer, by_client = Transfer(), dict[Client, dict[int, Request]]()
        lent = self._lent(transfer)
        for index, feature in enumerate(itertools.chain(*groups)):
            table = feature.table
            if not isinstance(table, LocalTable) and table.client.mode != "geo":
                by_client.setdefault(table.client, {})[index] = table.name, *lent[index]
        self.early = [EarlyRead(client, some, transfer) for client, some in by_client.items()]

    def tensors(self) -> list[Tensor]:
        """All that it has on the device of the ids."""
        return self.rows + [t for n in self.numberings for t in (n.places, n.order, n.starts)]

    def request(self, groups: list[list[Feature]], trip: Trip) -> None:
        """Call `amend` when the trip has run."""
        features, early = list(itertools.chain(*groups)), dict[int, _native.EarlyRows]()
        while self.early:
            early |= self.early.pop().arrived()
        lent = self._lent(trip.transfer) if len(early) < len(features) else []
        for index, feature in enumerate(features):
            if not isinstance(table := feature.table, LocalTable):
                request = early.get(index) or (table.name, *lent[index])
                trip.add(table.client, feature.read_only, request)

    def amend(self, groups: list[list[Feature]]) -> None:
        """Fills in what this process has and the servers do not."""
        for group, part, rows in zip(groups, self.numberings, self.rows, strict=True):
            if not any(feature.amends for feature in group):
                continue
            for index, view in enumerate(rows.split_with_sizes(part.counts)):
                if group[index].amends:
                    view.copy_(group[index].table.amend(part.ids_of(index), view))

    def _lent(self, transfer: Transfer) -> list[tuple[_native.Tensor, _native.Tensor]]:
        """Each feature's distinct ids, and the memory for their rows."""
        lent: list[tuple[_native.Tensor, _native.Tensor]] = []
        for part, rows in zip(self.numberings, self.rows, strict=True):
            lent += zip(part.ids, transfer.tensor(rows).split(part.counts), strict=True)
        return lent
