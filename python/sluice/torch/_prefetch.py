import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .._client import Client
from .._errors import Error
from ._feature import Feature, ids_of
from ._fetch import DistinctRows
from ._table import RemoteTable
from ._team import Team

# An older batch is taken never to come.
_MOST_BATCHES = 4


class _Batch:
    def __init__(
        self, groups: list[list[Feature]], worker: ThreadPoolExecutor, stream: Any
    ) -> None:
        self.key = _key_of(groups)
        # It is a copy, since the caller may write other ids into its tensors.
        self.ids = ids_of([one for group in groups for one in group], copy=True)
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(self.ids.device))
        self._rows = worker.submit(_fetch_early, groups, self.ids, stream)

    def refresh(self, client: Client) -> None:
        # The call that uses the batch reports what has gone wrong.
        with contextlib.suppress(Error):
            for early in () if self._rows.exception() else self._rows.result().early:
                if early.client == client:
                    early.refresh()

    def rows(self) -> DistinctRows:
        rows = self._rows.result()
        if self.ids.is_cuda:
            stream = torch.cuda.current_stream(self.ids.device)
            for tensor in rows.tensors():
                tensor.record_stream(stream)
        return rows


def _fetch_early(groups: list[list[Feature]], ids: Tensor, stream: Any) -> DistinctRows:
    if stream is None:
        rows = DistinctRows(groups, ids)
        rows.start_early(groups)
        return rows
    with torch.cuda.stream(stream):
        rows = _fetch_early(groups, ids, None)
    stream.synchronize()
    return rows


def _key_of(groups: list[list[Feature]]) -> list[tuple[object, int, int, torch.device]]:
    return [
        (one.table, index, one.count, one.device)
        for index, group in enumerate(groups)
        for one in group
    ]


class Prefetched:
    """The batches whose rows were asked for ahead of time, oldest first. A copy has none.

    Their work has a thread and a stream of its own, so that it runs beside the model's.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._batches: list[_Batch] = []
        self._worker = ThreadPoolExecutor(1, "sluice-prefetch")
        self._streams: dict[torch.device, Any] = {}

    def __reduce__(self) -> Any:
        return Prefetched, ()

    def add(self, groups: list[list[Feature]]) -> None:
        self._notice_fork()
        device = groups[0][0].device
        if device.type == "cuda" and device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        batch = _Batch(groups, self._worker, self._streams.get(device))
        self._batches = [*self._batches[1 - _MOST_BATCHES :], batch]
        tables = (one.table for group in groups for one in group)
        for client in {table.client for table in tables if isinstance(table, RemoteTable)}:
            Team.of(client).prefetching.add(self)

    def refresh(self, client: Client) -> None:
        """Call it once a step's push has started. The rows that it changes then follow at once."""
        self._notice_fork()
        for batch in self._batches[:1]:
            batch.refresh(client)

    def take(self, groups: list[list[Feature]], ids: Tensor) -> DistinctRows | None:
        """Only their values can tell that the ids are the same, so it compares them."""
        self._notice_fork()
        key = _key_of(groups) if self._batches else None
        for index, batch in enumerate(self._batches):
            if batch.key == key and torch.equal(batch.ids, ids):
                return self._batches.pop(index).rows()
        return None

    def _notice_fork(self) -> None:
        """A child has none of its parent's threads."""
        if self._process != os.getpid():
            self._reset()
