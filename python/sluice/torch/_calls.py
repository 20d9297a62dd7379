"""The client's calls that only sluice.torch makes.

A parameter's array 0 is its values, and those of its optimizer's state follow.
"""

import math

import torch
from torch import Tensor

from .._client import Client
from .._optimizers import Optimizer as Rule
from .._optimizers import optimizer_options
from .._pending import wait
from .._variables import SelectedRows, Transfer


def standing(client: Client) -> tuple[int, list[float]]:
    """The job's step, and the steps that each rank has ended, or infinity once it is done."""
    call, result = client._handle.standing()
    wait(call)
    step, reported = result()
    ended = dict(reported)
    steps = (ended.get(rank, 0) for rank in range(client.trainers))
    return step, [math.inf if count is None else count for count in steps]


def lacks_padding(client: Client, name: str) -> bool:
    """Whether it is a table that was declared with no padding id."""
    call, result = client._handle.lacks_padding(name)
    wait(call)
    return result()


def withdraw(client: Client, *, whole_step: bool = False) -> None:
    """Takes back this rank's gradients of the open step, or has the step apply nobody's."""
    wait(client._handle.withdraw(whole_step))


def restart_optimizer(client: Client, rule: Rule, names: list[str], steps: int) -> None:
    """Gives them fresh state, which counts as having taken `steps`."""
    wait(client._handle.restart_optimizer(optimizer_options(rule), names, steps))


def set_array(client: Client, name: str, ids: Tensor | None, values: Tensor, array: int) -> None:
    """Replaces that array alone: in these rows of a table, or all of it in a dense parameter."""
    lend = Transfer().tensor
    rows = lend(values.to("cpu", torch.float32))
    wait(client._handle.set_array(name, None if ids is None else lend(ids), rows, array))


def read_state(client: Client, name: str, array: int) -> tuple[Tensor | None, Tensor, int]:
    """The ids if it is a table, the array's rows, and the steps that the optimizer has taken."""
    call, result = client._handle.read_state(name, array)
    wait(call)
    native, steps = result()
    pieces = list(map(Transfer("cpu").value, native))
    if not isinstance(pieces[0], SelectedRows):
        return None, torch.cat(pieces), steps
    return torch.cat([p.rows for p in pieces]), torch.cat([p.values for p in pieces]), steps
