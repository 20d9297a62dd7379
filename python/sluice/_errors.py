from collections.abc import Sequence
from typing import NoReturn


class Error(Exception):
    """A failed call. `code` is the name of its gRPC status, such as "UNAVAILABLE"."""

    code = "UNKNOWN"


class InvalidArgumentError(Error, ValueError):
    """The call was refused for its arguments, and changed nothing."""

    code = "INVALID_ARGUMENT"


class NotFoundError(Error, LookupError):
    """No variable has that name."""

    code = "NOT_FOUND"


class DeadlineExceededError(Error, TimeoutError):
    """The call ran out of time. The message says what it waited for."""

    code = "DEADLINE_EXCEEDED"


class AbortedError(Error):
    """The job or the scope has moved on without this call.

    For a trainer, a server has restarted or the job has returned to a checkpoint: make a new
    Client, and go on from its `resume`.
    """

    code = "ABORTED"


class DataLossError(Error):
    """Something is gone for good, such as the weights of a server that took no checkpoints."""

    code = "DATA_LOSS"


_TYPES: dict[str, type[Error]] = {
    "INVALID_ARGUMENT": InvalidArgumentError,
    "OUT_OF_RANGE": InvalidArgumentError,
    "NOT_FOUND": NotFoundError,
    "DEADLINE_EXCEEDED": DeadlineExceededError,
    "ABORTED": AbortedError,
    "DATA_LOSS": DataLossError,
}

# Tracebacks and pickles then use the public names.
for _type in (Error, *_TYPES.values()):
    _type.__module__ = "sluice"


def raise_status(code: str, message: bytes) -> NoReturn:
    """Called by the C++ module."""
    error = _TYPES.get(code, Error)(message.decode(errors="replace"))
    error.code = code
    raise error


def choose(option: str, value: str, choices: Sequence[str]) -> int:
    """The place of `value` among `choices`, which are in the order of a C++ enum."""
    if value not in choices:
        raise InvalidArgumentError(f"{option} is {value!r}; choose from {', '.join(choices)}")
    return choices.index(value)
