import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np

from . import _native
from ._log import pass_on_lines

T = TypeVar("T")
R = TypeVar("R", bound="Resource")

# Python handles signals between waits of this many seconds.
TURN = 0.05


def wait(call: _native.Call, stop: Callable[[], None] | None = None) -> None:
    """Waits for `call` and raises its error. If interrupted, ends it with `stop`, if it has one."""
    try:
        while not call.wait(TURN):
            pass_on_lines()
    except BaseException:
        if stop is not None:
            stop()
            # Only then does the call leave the caller's arrays alone.
            while not call.wait(TURN):
                pass
        raise
    pass_on_lines()
    call.check()


class Pending(Generic[T]):
    """A call in flight. Leave its arrays alone until it ends, by its deadline at the latest."""

    def __init__(self, client: object, call: _native.Call, collect: Callable[[], T]) -> None:
        self._client = client  # Collecting it would cancel the call.
        self._call = call
        self._collect = collect
        self._result: list[T] = []
        self._lock = threading.Lock()

    def done(self) -> bool:
        return self._call.wait(0)

    def wait(self) -> T:
        """Returns the result or raises the error. An interrupt cancels the call."""
        wait(self._call, self.cancel)
        with self._lock:
            if not self._result:
                self._result.append(self._collect())
        return self._result[0]

    def cancel(self) -> None:
        """Ends the call soon. A change that has reached a server may still apply."""
        self._call.cancel()


def _close(handle: "_native._Handle") -> None:
    if not _native.forked():
        wait(handle.close())


@functools.cache
def _keep_read_buffers() -> None:
    """glibc sizes the free memory that it keeps by the largest block freed so far, up to 32 MiB.

    Until then it gives gRPC's read buffers back to the kernel after every message.
    """
    np.empty(31 << 20, np.uint8)


class Resource:
    """Owns a C++ object until `close`, the end of a `with` block, collection or exit."""

    def __init__(self, handle: "_native._Handle", opening: _native.Call) -> None:
        _keep_read_buffers()
        wait(opening)
        self._finalizer = weakref.finalize(self, _close, handle)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self: R) -> R:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied; make one in each process")
