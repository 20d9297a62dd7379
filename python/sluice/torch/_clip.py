import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ._dense import as_real
from ._post import Message, Post
from ._table_weight import TableWeight
from ._team import Team, live_optimizers


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    samples: int = 1,
) -> Tensor:
    """As PyTorch's function does under DDP: by the norm of the mean of all ranks' gradients.

    In a synchronous job every rank must call it, with the `samples` that it gives to `step`.
    Parameters that no Sluice optimizer trains count as they are. Returns the norm.
    """
    norm_type = float(norm_type)
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    ids = set(map(id, listed))
    in_lockstep = [one for one in live_optimizers() if one._team.lockstep]
    # Reading param_groups updates them, and another team's may be in use on another thread.
    own_teams = {one._team for one in in_lockstep if ids & one._members.names.keys()}
    optimizers = [
        one
        for one in in_lockstep
        if (one._team in own_teams or not own_teams)
        and any(id(p) in ids for group in one.param_groups for p in group["params"])
    ]
    for optimizer in optimizers:
        optimizer._follow_model()
        optimizer._early.expect_rewriting()
    teams = {key: one._team for one in optimizers for key in one._members.names}
    shared = [p for p in listed if id(p) in teams]
    own = (p.grad for p in listed if id(p) not in teams)
    norms = [_norm(_values(gradient), norm_type).cpu() for gradient in own if gradient is not None]
    if shared:
        norms.append(_norm_of_mean(teams[id(shared[0])], shared, norm_type, samples))
    total = _norm(torch.tensor(norms, device="cpu"), norm_type)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError("the gradients' norm is non-finite, so they cannot be clipped")
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for parameter in listed if factor != 1 else ():
        if (gradient := parameter.grad) is not None:
            gradient.detach().mul_(float(factor))
    return total


def _values(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient.detach()


def _norm(values: Tensor, order: float) -> Tensor:
    if values.numel() == 0:
        return torch.zeros((), device="cpu")
    wide = values if values.is_complex() or values.element_size() >= 4 else values.float()
    norm: Tensor = torch.linalg.vector_norm(wide, order)
    return norm.float()


def _norm_of_mean(team: Team, parameters: list[Tensor], order: float, samples: int) -> Tensor:
    """Each rank sums one share of every gradient, and tells the others its norm."""
    post = Post(team, "call clip_grad_norm_")
    weights = post.exchange(dict.fromkeys(post.ranks, [np.array(samples)]))
    post.ranks = sorted(weights)
    total = sum(int(weight[0]) for weight in weights.values())
    cut = [_shares(p, len(post.ranks), samples / max(total, 1)) for p in parameters]
    received = post.exchange(
        {rank: [a for shares in cut for a in shares[i]] for i, rank in enumerate(post.ranks)}
    )
    norms = []
    for i, parameter in enumerate(parameters):
        ids, rows = (np.concatenate([m[2 * i + k] for m in received.values()]) for k in (0, 1))
        distinct, places = torch.from_numpy(ids).unique(return_inverse=True)
        sums = torch.zeros(len(distinct), rows.shape[1], dtype=torch.float32, device="cpu")
        sums.index_add_(0, places, torch.from_numpy(rows))
        norms.append(_norm(torch.view_as_complex(sums) if parameter.is_complex() else sums, order))
    own = _norm(torch.stack(norms), order).numpy()
    parts = post.exchange(dict.fromkeys(post.ranks, [own]))
    return _norm(torch.tensor([float(part[0]) for part in parts.values()], device="cpu"), order)


def _shares(parameter: Tensor, count: int, weight: float) -> list[Message]:
    """The weighted gradient as ids and rows, dealt out by id."""
    if isinstance(parameter, TableWeight):
        width = parameter.shape[1]
    else:
        width = 2 if parameter.is_complex() else math.gcd(parameter.numel(), 1024)
    ids, rows = torch.arange(0, device="cpu"), torch.empty(0, width, device="cpu")
    if isinstance(parameter, TableWeight) and parameter.gradient.exists():
        ids, rows = parameter.gradient.merged(parameter.like)
    elif (gradient := parameter.grad) is not None:
        rows = as_real(gradient.to_dense() if gradient.is_sparse else gradient).reshape(-1, width)
        ids = torch.arange(len(rows), device="cpu")
    rows = rows.to("cpu", torch.float32) * weight
    return [[some[ids % count == i].numpy() for some in (ids, rows)] for i in range(count)]
