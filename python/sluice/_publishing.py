"""The part of `Client` that publishes and follows weights."""

import operator
import sys
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from . import _native
from ._errors import DataLossError, InvalidArgumentError
from ._pending import Pending, wait
from ._results import Snapshot
from ._variables import Array, Device, Slice, Transfer, checked_mapping, is_torch, name_list

Names: TypeAlias = Iterable[str] | Mapping[str, slice | tuple[slice, ...]]
"""Variables by name, or for each name the slice of it, such as `np.s_[:, 64:128]`."""
Ranges: TypeAlias = list[tuple[int, int]]


def ranges_by_name(names: Names) -> dict[str, Ranges]:
    if not isinstance(names, Mapping):
        return {name: [] for name in name_list(names)}
    return {name: _ranges(name, index) for name, index in names.items()}


def _ranges(name: str, index: Any) -> Ranges:
    slices = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(one, slice) and one.step in (None, 1) for one in slices):
        raise InvalidArgumentError(f"{name!r}: give slices without a step, not {index!r}")
    return [
        (operator.index(one.start or 0), sys.maxsize if one.stop is None else int(one.stop))
        for one in slices
    ]


def checked_version(version: int | None) -> int | None:
    if version is not None and version < 1:
        raise InvalidArgumentError(f"versions count from 1, so there is no version {version}")
    return version


class VersionWriter:
    """Publishes one writer's values. With `deltas`, it keeps a copy of them to compare with."""

    def __init__(
        self, handle: _native.Client, scope: str, *, keep: int | None, deltas: bool
    ) -> None:
        if keep is not None and keep < 1:
            raise InvalidArgumentError(f"a scope keeps at least 1 version, not {keep}")
        self._handle, self._scope, self._keep, self._deltas = handle, scope, keep, deltas
        self._base = 0
        # By name, with what must stay the same for the copy to be of use.
        self._copies: dict[str, tuple[object, Array]] = {}

    def publish(
        self, values: Mapping[str, Any], writer: tuple[int, int], timeout: float | None
    ) -> int:
        """`writer` is this one's number, and how many publish together."""
        if not 0 <= writer[0] < writer[1]:
            raise InvalidArgumentError(f"there is no writer {writer[0]} of {writer[1]}")
        arrays, positions = {}, {}
        for name, value in checked_mapping(values).items():
            arrays[name] = value.values if isinstance(value, Slice) else value
            if isinstance(value, Slice):
                positions[name] = (list(map(int, value.offsets)), list(map(int, value.shape)))
        forms = {
            name: (array.dtype, array.shape, getattr(array, "device", None), positions.get(name))
            for name, array in arrays.items()
            if self._deltas and (is_torch(array) or isinstance(array, np.ndarray))
        }
        self._copies = {
            name: kept for name, kept in self._copies.items() if kept[0] == forms.get(name)
        }
        transfer = Transfer()
        lent = transfer.variables(arrays)
        previous = {name: transfer.tensor(copy) for name, (_, copy) in self._copies.items()}
        options = transfer.options(timeout=timeout, keep=self._keep, writer=writer)
        # The call changes the copies, so they are a base again only if it succeeds.
        base, self._base = self._base, 0
        call = self._handle.publish(
            self._scope, lent, positions, previous, options | {"base": base}
        )
        try:
            wait(call, call.cancel)
        except DataLossError:
            call = self._handle.publish(self._scope, lent, positions, {}, options)
            wait(call, call.cancel)
        self._copies = {
            name: self._copies.get(name) or (form, transfer.copy_of(arrays[name]))
            for name, form in forms.items()
            if call.version(f"{self._scope}/{name}")
        }
        self._base = call.version(f"{self._scope}/")
        return call.version(self._scope)


class Publishing:
    """Published weights. A scope changes as a whole, by one writer or one team at a time."""

    _handle: _native.Client

    def publish(
        self,
        scope: str,
        values: Mapping[str, Any],
        *,
        keep: int | None = None,
        writer: int = 0,
        writers: int = 1,
        timeout: float | None = None,
    ) -> int:
        """Commits `values` as the scope's next version, and returns its number.

        From then on the scope keeps its last `keep` versions. Several `writers` commit one version
        together: each makes this call with its own number, and its own variables or `Slice`s.
        """
        once = VersionWriter(self._handle, scope, keep=keep, deltas=False)
        return once.publish(values, (writer, writers), timeout)

    def roll_back(self, scope: str, version: int, *, timeout: float | None = None) -> int:
        """Commits the values of a kept version as the next one, and returns that one's number."""
        checked_version(version)
        call = self._handle.roll_back(scope, version, {"timeout": timeout})
        wait(call, call.cancel)
        return call.version(scope)

    def follow(
        self,
        scope: str,
        have: Snapshot | None = None,
        *,
        names: Names | None = None,
        version: int | None = None,
        device: Device = None,
        timeout: float | None = None,
    ) -> Snapshot:
        """Waits for a version newer than `have`, and fetches only what differs from it.

        `names` chooses variables, or slices of them. `version` asks for exactly that one.
        """
        return self.start_follow(
            scope, have, names=names, version=version, device=device, timeout=timeout
        ).wait()

    def start_follow(
        self,
        scope: str,
        have: Snapshot | None = None,
        *,
        names: Names | None = None,
        version: int | None = None,
        device: Device = None,
        timeout: float | None = None,
    ) -> Pending[Snapshot]:
        """`follow` in the background."""
        transfer = Transfer(device)
        options = transfer.options(timeout=timeout, version=checked_version(version))
        chosen = None if names is None else ranges_by_name(names)
        if have is not None and (have.scope, have._gpu) != (scope, options["gpu"]):
            raise InvalidArgumentError("`have` must come from the same scope and device")
        held = have._call.results() if have is not None and have._names == chosen else {}
        call = self._handle.follow(
            scope, 0 if have is None else have.version, held, chosen, options
        )
        return Pending(self, call, lambda: Snapshot(scope, call, transfer, chosen))
