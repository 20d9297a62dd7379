"""Tables in a state_dict: KEY [rows, width], and for one without a height also KEY.ids [rows]."""

import contextlib
import contextvars
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ._limit import TooLargeError
from ._table import LocalTable
from ._table_weight import TableWeight

_left_out = contextvars.ContextVar("tables are left out", default=False)
_given: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def tables_left_out(leave: bool = True) -> Iterator[None]:
    """Meanwhile `state_dict` has no tables, and `load_state_dict` misses none."""
    token = _left_out.set(leave)
    try:
        yield
    finally:
        _left_out.reset(token)


def is_of_a_table(value: Any) -> bool:
    """Whether `state_dict` gave this very tensor for a table."""
    return isinstance(value, TableWeight) or _given.get(id(value)) is value


def _name_from(key: str) -> str:
    return key.rpartition(".")[0] or "embedding"


def save_table(weight: TableWeight, key: str, into: dict[str, Any], keep_vars: bool) -> None:
    if _left_out.get():
        return
    if keep_vars:
        into[key] = weight
        return
    weight.table.settings.guess_seed(_name_from(key))
    try:
        rows = weight.table.lend(weight.like, anew=True)
    except TooLargeError as error:
        warnings.warn(f"state_dict leaves {key} out: {error}", stacklevel=2)
        return
    entries = {key: rows.values.detach()}
    if not weight.table.settings.height:
        entries[f"{key}.ids"] = rows.ids.clone()
    _given.update({id(tensor): tensor for tensor in entries.values()})
    into.update(entries)


def load_table(weight: TableWeight, key: str, state: Mapping[str, Any]) -> str | None:
    """Returns why it cannot, if so."""
    settings, values, ids = weight.table.settings, state.get(key), state.get(f"{key}.ids")
    if values is None:
        if not _left_out.get():
            warnings.warn(
                f"the state_dict has no table {key}, so that keeps its rows; a file of release 1 "
                "has no tables, and neither has one whose tables were too large",
                stacklevel=2,
            )
        return None
    rows = len(values) if values.dim() and ids is not None else settings.height
    if rows is None and values.dim():
        rows = len(values)
    if tuple(values.shape) != (rows, settings.width) or (ids is not None and len(ids) != rows):
        return (
            f"size mismatch for {key}: copying a param with shape {values.shape} from checkpoint, "
            f"the shape in current model is {(settings.height, settings.width)}."
        )
    if ids is not None and len(ids.unique()) != len(ids):
        return f"{key}.ids has an id twice."
    settings.guess_seed(_name_from(key))
    if ids is not None and settings.height:
        if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < settings.height:
            return f"{key}.ids has an id outside the table's height {settings.height}."
        whole = LocalTable(settings).lend(torch.empty(0, device="cpu")).values
        values, ids = whole.index_copy_(0, ids.cpu(), values.to(whole)), None
    weight.load(values, ids)
    return None
