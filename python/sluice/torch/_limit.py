"""How much an ordinary PyTorch call may copy between a process and the servers."""

import math

_most_bytes: float = 1 << 30


def set_max_copy_bytes(size: float) -> float:
    """Sets the size past which a table is not copied whole, and returns the one before.

    It is 1 GiB at first, and counts 4 bytes for each value. `state_dict` leaves a larger table
    out and warns, and other calls that need all of it raise.
    """
    global _most_bytes
    if math.isnan(size) or size < 0:
        raise ValueError(f"the size is {size}")
    before, _most_bytes = _most_bytes, size
    return before


def fits(size: int) -> bool:
    return size <= _most_bytes


class TooLargeError(RuntimeError):
    def __init__(self, name: str | None, size: int) -> None:
        super().__init__(
            f"table {name or 'embedding'!r} takes {size:,} bytes, and no more than {_most_bytes:,} "
            "are copied whole; use the client's export_weights, scan_rows and set_rows or the "
            "servers' checkpoints, or call sluice.torch.set_max_copy_bytes"
        )
