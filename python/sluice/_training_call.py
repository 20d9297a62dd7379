"""One round trip of a trainer: gradients to push, and then parameters and rows to read."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _native
from ._errors import InvalidArgumentError
from ._variables import Array, Device, Transfer, as_ids, checked_mapping, is_torch


def start_training(
    handle: _native.Client,
    gradients: Mapping[str, Any] | None,
    names: Sequence[str],
    lookups: Mapping[str, Array],
    out: Mapping[str, Array] | None,
    device: Device,
    **options: Any,
) -> tuple[_native.Call, Callable[[], dict[str, Array]]]:
    """Returns the call, and a function that gives its results once it has succeeded."""
    transfer, out = Transfer(device), out or {}
    ids = {table: as_ids(some) for table, some in checked_mapping(lookups).items()}
    if both := ids.keys() & names:
        raise InvalidArgumentError(f"one call cannot both pull {min(both)!r} and look it up")
    pushed = None if gradients is None else transfer.gradients(gradients)
    outputs = transfer.outputs(out, [*names, *ids])
    for table in ids.keys() & outputs.keys():
        outputs[table] = _as_rows(table, outputs[table], ids[table].shape)
    flat = {
        table: (some.cpu() if is_torch(some) else some).reshape(-1) for table, some in ids.items()
    }
    call = handle.train(
        pushed, names, transfer.variables(flat), outputs, transfer.options(**options)
    )

    def collect() -> dict[str, Array]:
        results = transfer.results(call)
        for table in ids.keys() - out.keys():
            some, rows = ids[table], results[table]
            if device is None and is_torch(some):
                # Rows for a GPU pass through the host, so that PyTorch's fast allocator gives
                # their memory.
                rows = Transfer("cpu").value(call.result(table)).to(some.device)
            results[table] = rows.reshape(*some.shape, rows.shape[1])
        return results

    return call, collect


def _as_rows(table: str, output: Any, shape: Sequence[int]) -> _native.Tensor:
    dims = output.dims()
    if not dims or dims[:-1] != [*shape]:
        raise InvalidArgumentError(
            f"the output for {table!r} has shape {dims}, but must have that of the ids, "
            f"{[*shape]}, and then the width"
        )
    rows: _native.Tensor = output.reshape([math.prod(shape), dims[-1]])
    return rows
