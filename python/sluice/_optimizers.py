"""Update rules that servers run. Formulas follow torch.optim; sparse gradients move their rows."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, get_args


@dataclass(frozen=True)
class SGD:
    lr: float = 0.01
    _: KW_ONLY
    momentum: float = 0
    nesterov: bool = False
    weight_decay: float = 0


@dataclass(frozen=True)
class Adagrad:
    lr: float = 0.01
    _: KW_ONLY
    eps: float = 1e-10
    initial_accumulator: float = 0
    row_wise: bool = False
    """Keeps one accumulator a row, fed with the mean of the row's squared gradient."""


@dataclass(frozen=True)
class Adam:
    lr: float = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    fluid_epsilon: bool = False
    """Adds eps before the bias correction, as Paddle Fluid and torch.optim.SparseAdam do."""


@dataclass(frozen=True)
class AdamW:
    lr: float = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01


@dataclass(frozen=True)
class FTRL:
    """Follow the regularised leader, with Paddle Fluid's formula."""

    lr: float = 0.01
    _: KW_ONLY
    l1: float = 0
    l2: float = 0
    lr_power: float = -0.5


Optimizer = SGD | Adagrad | Adam | AdamW | FTRL


def optimizer_options(optimizer: Optimizer) -> dict[str, Any]:
    for kind in get_args(Optimizer):
        if isinstance(optimizer, kind):
            return {"kind": kind.__name__, **vars(optimizer)}
    raise TypeError(f"expected sluice.SGD, Adagrad, Adam, AdamW or FTRL, not {type(optimizer)}")
