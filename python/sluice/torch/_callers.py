"""Tells who is using a table's `weight`.

Some of PyTorch's machinery takes every parameter to be its own to move, broadcast or update. It
has no way to ask, so a table's weight looks at its caller, and shows those an empty, frozen
parameter.
"""

import enum
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_BETWEEN = ("sluice.torch._table_weight", "torch._tensor", "torch.overrides")
_DDP = ("torch.nn.parallel.distributed", "torch.distributed.utils")


class Caller(enum.Enum):
    ANYONE = enum.auto()
    MOVE = enum.auto()
    """Module.to and its like."""
    DDP = enum.auto()
    OTHER_OPTIMIZER = enum.auto()
    """One that is not Sluice's, or a GradScaler on its behalf."""
    OTHER_ZERO_GRAD = enum.auto()
    MODULE_ZERO_GRAD = enum.auto()
    CLIP_BY_NORM = enum.auto()


def find_caller() -> Caller:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals.get("__name__") in _BETWEEN
        or frame.f_code.co_name in ("<listcomp>", "<genexpr>", "<lambda>", "<setcomp>")
    ):
        frame = frame.f_back
    module, code = frame.f_globals.get("__name__"), frame.f_code
    if module in _DDP:
        return Caller.DDP
    if module == "torch.nn.modules.module":
        if code.co_name == "zero_grad":
            return Caller.MODULE_ZERO_GRAD
        return Caller.MOVE if code.co_name in ("_apply", "convert") else Caller.ANYONE
    if module == "torch.nn.utils.clip_grad" and "norm" in code.co_name:
        return Caller.CLIP_BY_NORM
    owner = "optimizer" if code.co_name == "_unscale_grads_" else "self"
    if owner in code.co_varnames[: code.co_argcount]:
        acting = frame.f_locals.get(owner)
        if isinstance(acting, torch.optim.Optimizer) and not hasattr(acting, "_steps_on_servers"):
            return Caller.OTHER_ZERO_GRAD if code.co_name == "zero_grad" else Caller.OTHER_OPTIMIZER
    return Caller.ANYONE


def compiler_is(doing: str) -> bool:
    """Asks torch.compiler, which an old PyTorch lacks."""
    return bool(getattr(getattr(torch, "compiler", None), f"is_{doing}", bool)())


def eagerly(function: F) -> F:
    """Keeps torch.compile from tracing into what talks to the servers."""
    return torch.compiler.disable(function) if compiler_is("compiling") else function


def keep_out_of_graphs(kind: type) -> None:
    """Has torch.compile run what uses such a tensor eagerly. Call it once an optimizer exists."""
    # The first optimizer imports the compiler, which is too slow to import with this package.
    config = getattr(sys.modules.get("torch._dynamo"), "config", None)
    getattr(config, "nontraceable_tensor_subclasses", set[type]()).add(kind)
