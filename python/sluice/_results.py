"""What a client's calls return, other than variables."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from . import _native
from ._pending import wait
from ._variables import Transfer


@dataclass(frozen=True)
class Progress:
    """How far a trainer has come."""

    steps: int
    """The steps that it has ended."""
    position: bytes
    """What it passed as `position` with the last one."""


@dataclass(frozen=True)
class VariableInfo:
    name: str
    kind: Literal["lod_tensor", "selected_rows", "nccl_id"]
    dtype: str
    shape: tuple[int, ...]
    """For a table, the rows that exist and the width."""
    version: int
    trainable: bool


def wait_for_listing(call: _native.Call, rows: Callable[[], list[Any]]) -> list[VariableInfo]:
    wait(call)
    return [
        VariableInfo(name, kind, dtype, tuple(dims), version, trainable)
        for name, kind, dtype, dims, version, trainable in rows()
    ]


class Snapshot(Mapping[str, Any]):
    """One whole version of a published scope. Later snapshots build on it: do not write to it."""

    __eq__ = object.__eq__

    def __init__(
        self, scope: str, call: _native.Call, transfer: Transfer, names: object = None
    ) -> None:
        self.scope = scope
        self._names = names
        self.version = call.version(scope)
        self._call = call
        self._gpu = transfer.options()["gpu"]
        self._values = transfer.results(call)
        for value in self._values.values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
