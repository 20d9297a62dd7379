import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._client import Client
from .._errors import AbortedError, DeadlineExceededError, InvalidArgumentError
from .._pending import Pending
from .._publishing import Names, checked_client, counted
from .._variables import Device, Transfer
from ._targets import (
    Binding,
    Fetched,
    FunctionTarget,
    MisfitError,
    ModelTarget,
    Target,
    TensorsTarget,
)

# A tensor up to this size that the model has changed by itself, as batch norm does its statistics,
# comes whole from then on.
_SMALL_BYTES = 1 << 20
# How often the ranks of a sharded model fetch again, if they have caught different versions.
_MOST_ATTEMPTS = 100


class Follower:
    """Loads the versions published in `scope` into `model`, each one whole.

    Only changes travel, and they are patched into the model's own memory, inside `apply`, `wait`
    and `poll`. Its tables stay as they are, unless `tables` asks for them. With `names`, so does
    every other tensor.

    `model` may also be a mapping from names to the tensors or `Slice`s to keep up to date. Or it is
    a function, which gets each version's `(name, tensor)` pairs on `device`, and must not write to
    them. For that, `names` may give slices, as in `Client.follow`.

    The ranks of a sharded model make every call together, and load the same versions. They are the
    process group `group`, or else all over which the tensors are cut.
    """

    def __init__(
        self,
        client: Client,
        scope: str,
        model: torch.nn.Module | Mapping[str, Any] | Callable[[Iterable[tuple[str, Tensor]]], Any],
        *,
        tables: bool = False,
        names: Names | None = None,
        device: Device = None,
        group: Any = None,
    ) -> None:
        checked_client(client)
        self._target: Target
        if isinstance(model, torch.nn.Module):
            self._target = ModelTarget(model, tables, names, group)
        elif isinstance(model, Mapping):
            self._target = TensorsTarget(model, names, group)
        elif callable(model):
            self._target = FunctionTarget(model, names, device, group)
        else:
            raise TypeError(f"expected a module, a mapping or a function, not {type(model)}")
        if device is not None and not isinstance(self._target, FunctionTarget):
            raise InvalidArgumentError(
                "`device` is only for a function; tensors stay where they are"
            )
        self.version = 0
        """What the model holds. 0 until the first load."""
        self._client, self._scope = client, scope
        self._held = (0, 0, 0)
        # The tensors for which a delta is of no use, for now and for good.
        self._lacking: set[str] = set()
        self._volatile: set[str] = set()
        self._next: Pending[_native.FetchedVersion] | None = None
        self._fetched: _native.FetchedVersion | None = None
        # What `fetch` was last asked.
        self._timeout: float | None = None
        self._pinned: int | None = None

    def fetch(self, timeout: float | None = None, *, version: int | None = None) -> int:
        """Waits for a newer version, or for exactly `version`, and returns its number.

        It leaves the model alone, so another thread may be using that.
        """
        self._timeout, self._pinned = timeout, counted("version", version)
        deadline = None if timeout is None else time.monotonic() + timeout

        def fetch_own() -> int:
            if version is None:
                self._take_arrived()
            if self._next is not None:
                self._next.cancel()
            self._next = None
            if self._fetched is None or version is not None:
                left = None if deadline is None else max(deadline - time.monotonic(), 0)
                self._fetched = self._start(left, version).wait()
            return self._identity()

        for _ in range(_MOST_ATTEMPTS):
            self._fetched = None
            low, high = self._target.ranks.compare(fetch_own)
            if low == high and self._fetched is not None:
                return self._fetched.held()[0]
        self._fetched = None
        raise AbortedError(
            f"the ranks keep catching different versions of {self._scope!r}; publish less often, "
            "or ask for one `version`"
        )

    def apply(self) -> int:
        """Loads what `fetch` has fetched, and returns its number.

        A tensor that has changed since the last load is first fetched again, whole.
        """
        if self._fetched is None:
            raise InvalidArgumentError("there is nothing to apply; call fetch first")
        while not self._load():
            self.fetch(self._timeout, version=self._pinned)
        return self.version

    def wait(self, timeout: float | None = None, *, version: int | None = None) -> int:
        """Waits for a newer version, or for exactly `version`, loads it, and returns its number."""
        self.fetch(timeout, version=version)
        return self.apply()

    def poll(self) -> bool:
        """Loads a version if one has arrived, and fetches the next in the background."""

        def arrived() -> int:
            self._take_arrived()
            return self._identity()

        low, high = self._target.ranks.compare(arrived)
        loaded = 0 < low == high and self._load()
        if low > 0:
            self._fetched = None
        if self._fetched is None and self._next is None:
            self._next = self._start(None, None)
        return loaded

    def _start(self, timeout: float | None, version: int | None) -> Pending[_native.FetchedVersion]:
        target = self._target
        options = {"timeout": timeout, "version": version, "gpu": target.gpu}
        lacking = self._lacking | self._volatile
        call, fetched = self._client._handle.fetch_version(
            self._scope, self._held, lacking, target.ranges, target.takes_all, options
        )
        return Pending(self._client, call, lambda: fetched)

    def _take_arrived(self) -> None:
        if self._next is not None and self._next.done():
            pending, self._next = self._next, None
            try:
                self._fetched = pending.wait()
            except DeadlineExceededError:
                self._fetched = None

    def _identity(self) -> int:
        """Tells the fetched version from all others, whatever their numbers. 0 if there is none."""
        return 0 if self._fetched is None else 1 + (self._fetched.held()[1] >> 2)

    def _load(self) -> bool:
        """Returns False, with the model as it was, if a tensor on any rank lacks its base."""
        version, self._fetched = self._fetched, None
        assert version is not None
        fetched = list(map(Fetched._make, version.tensors()))
        update = _Update(self._client._handle, version)

        def patch() -> int:
            try:
                wrong = update.patch(self._target.bind(version, fetched))
            except MisfitError as misfit:
                which = f"version {version.held()[0]} of {self._scope!r}"
                raise RuntimeError(f"{which} does not fit the model: {misfit}") from None
            for index, size in wrong.items():
                (self._volatile if size <= _SMALL_BYTES else self._lacking).add(fetched[index].name)
            return len(wrong)

        with torch.no_grad():
            fits = False
            try:
                fits = self._target.ranks.compare(patch)[1] == 0
            finally:
                if not fits:
                    update.take_back()
            if fits:
                update.finish()
                self._held, self._lacking = version.held(), set()
                self.version = self._held[0]
        return fits


class _Update:
    """Brings memory to a fetched version: first by its deltas, which can be taken back."""

    def __init__(self, handle: _native.Client, version: _native.FetchedVersion) -> None:
        self._handle, self._version, self._transfer = handle, version, Transfer()
        self._binding: Binding | None = None
        self._lent: list[_native.Tensor | None] = []

    def patch(self, binding: Binding) -> dict[int, int]:
        """Returns the size of each tensor that does not have its checksum then, by its index."""
        self._lent = [None if one is None else self._transfer.output(one) for one in binding.memory]
        wrong = self._handle.patch(self._version, self._lent, self._transfer.options())
        self._binding = binding
        memory: list[Any] = binding.memory
        return {index: memory[index].numel() * memory[index].element_size() for index in wrong}

    def take_back(self) -> None:
        if self._binding is not None:
            self._handle.patch(self._version, self._lent, self._transfer.options())

    def finish(self) -> None:
        assert self._binding is not None
        self._version.copy_values(self._lent, self._transfer.options())
        with torch.inference_mode():
            self._transfer.finish()
        self._binding.finish()
