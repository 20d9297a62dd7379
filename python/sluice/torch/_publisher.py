import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from .._client import Client
from .._errors import InvalidArgumentError
from .._publishing import VersionWriter
from .._variables import Slice, checked_mapping
from ._shards import Ranks, left_sharded, own_part
from ._table_state import is_of_a_table, tables_left_out

Weights: TypeAlias = torch.nn.Module | Mapping[str, Any]


class Publisher:
    """Publishes a model again and again, and sends only the elements that have changed.

    It keeps a copy of what it last sent, beside the weights. The options are those of `publish`.
    """

    def __init__(
        self,
        client: Client,
        scope: str,
        model: Weights,
        *,
        tables: bool = False,
        dtype: torch.dtype | None = None,
        keep: int | None = None,
        group: Any = None,
    ) -> None:
        self._model, self._tables, self._dtype, self._group = model, tables, dtype, group
        self._writer = VersionWriter(client, scope, keep=keep, deltas=True)

    def publish(self, timeout: float | None = None) -> int:
        """Commits the weights as the scope's next version, and returns its number."""
        parts, ranks = _own_parts(self._model, self._tables, self._dtype, self._group)
        return self._writer.publish(parts, ranks.place, timeout)


def publish(
    client: Client,
    scope: str,
    weights: Weights,
    *,
    tables: bool = False,
    dtype: torch.dtype | None = None,
    keep: int | None = None,
    group: Any = None,
    timeout: float | None = None,
) -> int:
    """Commits a model's `state_dict` as the scope's next version, and returns its number.

    Its tables are left out, unless `tables` asks for them. Floating-point tensors travel as
    `dtype`. From then on the scope keeps its last `keep` versions.

    Every rank of a sharded model makes this call, and sends its own slices. Those ranks are the
    process group `group`, or else all over which the tensors are cut.
    """
    parts, ranks = _own_parts(weights, tables, dtype, group)
    once = VersionWriter(client, scope, keep=keep, deltas=False)
    return once.publish(parts, ranks.place, timeout)


def _own_parts(
    weights: Weights, tables: bool, dtype: torch.dtype | None, group: Any
) -> tuple[dict[str, Any], Ranks]:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InvalidArgumentError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    if isinstance(weights, torch.nn.Module):
        with tables_left_out(not tables), left_sharded(weights):
            weights = weights.state_dict()
    parts: dict[str, Any] = {}
    converted: dict[object, torch.Tensor] = {}
    for name, value in checked_mapping(weights).items():
        if tables or not is_of_a_table(value):
            try:
                parts[name] = _convert(own_part(value), dtype, converted)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{name}: {error}") from None
    return parts, Ranks(weights.values(), group)


def _convert(part: Any, dtype: torch.dtype | None, converted: dict[object, torch.Tensor]) -> Any:
    """Tied tensors stay tied, by way of `converted`."""
    if dtype is None:
        return part
    if isinstance(part, Slice):
        return dataclasses.replace(part, values=_convert(part.values, dtype, converted))
    if not isinstance(part, torch.Tensor) or not part.is_floating_point() or part.dtype == dtype:
        return part
    memory = (part.data_ptr() or id(part), part.dtype, part.shape, part.stride())
    if memory not in converted:
        converted[memory] = part.detach().to(dtype)
    return converted[memory]
