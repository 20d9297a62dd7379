"""The state that the servers keep for a parameter, in the form of torch.optim's state_dict."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .._client import Client
from .._optimizers import FTRL, SGD, Adagrad
from .._optimizers import Optimizer as Rule
from . import _calls
from ._dense import as_real
from ._limit import TooLargeError
from ._rows import Rows, all_ids
from ._table import RemoteTable, check_size, count_rows
from ._table_weight import TableWeight

State = dict[str, Any]
# Loading this leaves the servers' state as it is.
LEFT_OUT: State = {"left_out": True}


def _keys_of(rule: Rule) -> list[str]:
    if isinstance(rule, SGD):
        return ["momentum_buffer"] if rule.momentum else []
    if isinstance(rule, Adagrad):
        return ["sum"]
    return ["squared", "linear"] if isinstance(rule, FTRL) else ["exp_avg", "exp_avg_sq"]


def _first_value(rule: Rule) -> float:
    return rule.initial_accumulator if isinstance(rule, Adagrad) else 0


def _is_row_wise(rule: Rule) -> bool:
    return isinstance(rule, Adagrad) and rule.row_wise


def read_state(client: Client, name: str, parameter: Tensor, rule: Rule) -> State:
    """Empty if there is none yet. A table without a height also has "ids"."""
    state: State = {}
    if _keys_of(rule) and (why := _why_left_out(client, name, parameter)):
        warnings.warn(f"the optimizer's state_dict leaves {name} out: {why}", stacklevel=3)
        return dict(LEFT_OUT)
    for array, key in enumerate(_keys_of(rule), 1):
        ids, values, steps = _calls.read_state(client, name, array)
        if steps == 0 and not isinstance(rule, Adagrad):
            return {}
        if ids is not None:
            rows = Rows.sorted(ids, values)
            # Rows may come and go between two reads of a running job.
            height = len(parameter)
            listed: Tensor = all_ids(height) if height else state.setdefault("ids", rows.ids)
            first = values.new_full((len(listed), values.shape[1]), _first_value(rule))
            values = rows.over(listed, first)
        elif not _is_row_wise(rule):
            values = values.reshape(*parameter.shape, *[2] * parameter.is_complex())
            values = torch.view_as_complex(values) if parameter.is_complex() else values
        state[key] = values
        if not isinstance(rule, SGD):
            state["step"] = torch.tensor(float(steps), dtype=torch.float64)
    return state


def _why_left_out(client: Client, name: str, parameter: Tensor) -> str | None:
    if client.mode == "geo":
        return "in geo mode it lasts only as long as the trainer"
    try:
        if isinstance(parameter, TableWeight):
            check_size(parameter.table.settings, len(parameter) or count_rows(client, name))
    except TooLargeError as error:
        return str(error)
    return None


def checked_copy(state: State, name: str, parameter: Tensor, rule: Rule) -> State:
    """Raises unless `write_state` can take it."""
    given = {key: value for key, value in state.items() if value is not None}
    if not _keys_of(rule) or not given:
        return {}
    if missing := [key for key in _keys_of(rule) if key not in given]:
        raise ValueError(f"the state of {name} has no {missing[0]}, which {rule} needs")
    shape = (len(given["ids"]), parameter.shape[1]) if "ids" in given else tuple(parameter.shape)
    if _is_row_wise(rule):
        shape = (shape[0] if shape else 1, 1)
    copy = {"step": torch.tensor(float(given.get("step", 1)), dtype=torch.float64)}
    for key in _keys_of(rule):
        values = given[key].detach()
        if tuple(values.shape) != shape:
            raise ValueError(f"the {key} of {name} has shape {tuple(values.shape)}, not {shape}")
        copy[key] = (values.to_dense() if values.is_sparse else values).to("cpu", copy=True)
    return copy | ({"ids": given["ids"].to("cpu", torch.int64)} if "ids" in given else {})


def write_state(client: Client, name: str, parameter: Tensor, rule: Rule, state: State) -> None:
    """Requires that its optimizer has just been restarted, at the state's step."""
    table = parameter.table if isinstance(parameter, TableWeight) else None
    for array, key in enumerate(_keys_of(rule) if state else (), 1):
        values = as_real(state[key])
        values = values.reshape(1, 1) if values.dim() == 0 else values.reshape(len(values), -1)
        if not isinstance(table, RemoteTable) or table.pretrained:
            _calls.set_array(client, name, None, values, array)
            continue
        rows = Rows(state.get("ids", all_ids(len(values))), values)
        for batch in rows.differing(torch.tensor(_first_value(rule))).batches():
            _calls.set_array(client, name, batch.ids, batch.values, array)
