"""Passes the library's log lines to the logger "sluice"."""

import atexit
import functools
import logging
import threading

from . import _native

_logger = logging.getLogger("sluice")


def pass_on_lines() -> None:
    for is_warning, line in _native.take_log_lines():
        level = logging.WARNING if is_warning else logging.INFO
        _logger.log(level, "%s", line.decode(errors="replace"))


@functools.cache
def follow_log() -> None:
    """For what logs while no call waits, as a server does."""

    def follow() -> None:
        while True:
            _native.await_log_lines()
            pass_on_lines()

    threading.Thread(target=follow, name="sluice-log", daemon=True).start()


@atexit.register
def _end_log() -> None:
    _native.log_to_stderr()
    pass_on_lines()
