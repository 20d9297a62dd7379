"""The part of `Client` that publishes and follows weights."""

import collections
import functools
import numbers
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
        raise InvalidArgumentError(
            f"{name!r}: give a slice without a step for each of its first dimensions, not {index!r}"
        )
    return [
        (operator.index(one.start or 0), sys.maxsize if one.stop is None else int(one.stop))
        for one in slices
    ]


def counted(name: str, number: int | None) -> int | None:
    """For an argument that counts from 1."""
    if number is not None and not isinstance(number, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {number!r}")
    if number is not None and number < 1:
        raise InvalidArgumentError(f"{name} must be at least 1, not {number}")
    return number


class JointCalls:
    """Numbers the publishes that one client makes to one scope together with other writers.

    The servers join only calls whose numbers agree, so that no version has slices of two steps.
    """

    def __init__(self) -> None:
        self._last_upload, self._calls_since = 0, 0

    def begin(self) -> tuple[int, int]:
        self._calls_since += 1
        return self._last_upload, self._calls_since - 1

    def published(self, upload: int) -> None:
        self._last_upload, self._calls_since = upload, 0


class Published:
    """The result of a publish, as client/store/publishing.h lays it out."""

    def __init__(self, call: _native.Call, scope: str) -> None:
        wait(call, call.cancel)
        self._call, self._scope = call, scope
        self.version, self.upload = call.version(scope), call.version(f"{scope}/")

    def can_be_a_base(self, name: str) -> bool:
        return self._call.version(f"{self._scope}/{name}") != 0


class VersionWriter:
    """Publishes one writer's values. With `deltas`, it keeps a copy of them to compare with."""

    def __init__(self, client: "Publishing", scope: str, *, keep: int | None, deltas: bool) -> None:
        self._client, self._scope = checked_client(client), scope
        self._keep, self._deltas = counted("keep", keep), deltas
        self._base = 0
        # By name, with what must stay the same for the copy to be of use.
        self._copies: dict[str, tuple[object, Array]] = {}

    def publish(
        self, values: Mapping[str, Any], writer: tuple[int, int], timeout: float | None
    ) -> int:
        """`writer` is this one's number, and how many publish together."""
        if not 0 <= writer[0] < writer[1]:
            raise InvalidArgumentError(f"there is no writer {writer[0]} of {writer[1]}")
        joint = self._client._joint_calls[self._scope] if writer[1] > 1 else None
        numbered_writer = joint and (*writer, *joint.begin())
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
        options = transfer.options(timeout=timeout, keep=self._keep, writer=numbered_writer)
        start = functools.partial(self._client._handle.publish, self._scope, lent, positions)
        # The call changes the copies, so they are a base again only if it succeeds.
        base, self._base = self._base, 0
        try:
            published = Published(start(previous, options | {"base": base}), self._scope)
        except DataLossError:
            published = Published(start({}, options), self._scope)
        if joint:
            joint.published(published.upload)
        self._copies = {
            name: self._copies.get(name) or (form, transfer.copy_of(arrays[name]))
            for name, form in forms.items()
            if published.can_be_a_base(name)
        }
        self._base = published.upload
        return published.version


class Publishing:
    """Published weights. A scope changes as a whole, by one writer or one team at a time."""

    _handle: _native.Client
    _joint_calls: collections.defaultdict[str, JointCalls]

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
        once = VersionWriter(self, scope, keep=keep, deltas=False)
        return once.publish(values, (writer, writers), timeout)

    def keep_versions(self, scope: str, keep: int) -> None:
        """Has the scope keep its last `keep` versions, and frees the others at once."""
        counted("keep", keep)
        wait(self._handle.keep_versions(scope, keep))

    def roll_back(self, scope: str, version: int, *, timeout: float | None = None) -> int:
        """Commits the values of a kept version as the next one, and returns that one's number."""
        counted("version", version)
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
        options = transfer.options(timeout=timeout, version=counted("version", version))
        chosen = None if names is None else ranges_by_name(names)
        have_version, held = _what_is_held(have, scope, options["gpu"], chosen)
        call = self._handle.follow(scope, have_version, held, chosen, options)
        return Pending(self, call, lambda: Snapshot(scope, call, transfer, chosen))


def _what_is_held(
    have: Snapshot | None, scope: str, gpu: object, chosen: object
) -> tuple[int, dict[str, Any]]:
    """The version of `have`, and those of its values on which the next one can build."""
    if have is None:
        return 0, {}
    if not isinstance(have, Snapshot):
        raise TypeError(f"`have` is the Snapshot that an earlier call gave, not {have!r}")
    if (have.scope, have._gpu) != (scope, gpu):
        raise InvalidArgumentError("`have` must come from the same scope and device")
    return have.version, have._call.results() if have._names == chosen else {}


def checked_client(client: Publishing) -> Publishing:
    if not isinstance(client, Publishing):
        raise TypeError(f"expected a sluice.Client, not {client!r}")
    return client
