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


_TYPES: dict[str, type[Error]] = {
    "INVALID_ARGUMENT": InvalidArgumentError,
    "OUT_OF_RANGE": InvalidArgumentError,
    "NOT_FOUND": NotFoundError,
    "DEADLINE_EXCEEDED": DeadlineExceededError,
}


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
