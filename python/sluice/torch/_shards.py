"""Tensors that are cut over several ranks: DTensor, and the ShardedTensor of the older FSDP."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from .._errors import AbortedError, DeadlineExceededError, InvalidArgumentError
from .._variables import Slice

_TIMED_OUT, _FAILED = -1, -2


def own_part(value: Any) -> Any:
    """A Slice that shares this rank's memory, for a tensor that is cut. Others stay as they are."""
    if hasattr(value, "device_mesh"):
        with torch.no_grad():
            local = value.to_local()
        if not _is_cut(value):
            return local
        offsets, dims = _place(value.shape, value.device_mesh, tuple(value.placements))
        if local.numel() and tuple(local.shape) != dims:
            raise InvalidArgumentError(
                f"a DTensor of {tuple(value.shape)} with {value.placements} should have {dims} on "
                f"this rank, but has {tuple(local.shape)}; redistribute it"
            )
        return Slice(local.reshape(dims) if not local.numel() else local, offsets, value.shape)
    if hasattr(value, "local_shards"):
        shards, shape = value.local_shards(), value.size()
        if len(shards) > 1:
            raise InvalidArgumentError("a ShardedTensor may have only one shard on each rank")
        if shards:
            return Slice(shards[0].tensor, shards[0].metadata.shard_offsets, shape)
        return Slice(torch.empty([0] * len(shape), dtype=value.dtype), [0] * len(shape), shape)
    return value


def _is_cut(tensor: Any) -> bool:
    cuts = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return any(ranks > 1 and not placement.is_replicate() for placement, ranks in cuts)


@functools.lru_cache(maxsize=4096)
def _place(
    shape: torch.Size, mesh: Any, placements: tuple[Any, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offsets and the dims of this rank's part of a DTensor."""
    here = mesh.get_coordinate()
    if here is None:
        raise InvalidArgumentError("this rank is not in the mesh of a DTensor")
    cuts = [
        (getattr(one, "split_factor", 1), getattr(one, "dim", None), index, ranks)
        for one, index, ranks in zip(placements, here, mesh.shape, strict=True)
        if ranks > 1 and not one.is_replicate()
    ]
    offsets, dims, pieces = [0] * len(shape), list(shape), [1] * len(shape)
    # FSDP cuts what tensor parallelism has cut before it, and notes that as a split factor.
    for factor, dim, index, ranks in sorted(cuts, key=lambda cut: cut[0]):
        if dim is None or factor not in (1, pieces[dim]):
            raise InvalidArgumentError(
                f"a DTensor with {placements} is no plain slice on each rank; redistribute it"
            )
        size = math.ceil(dims[dim] / ranks)
        begin = min(index * size, dims[dim])
        offsets[dim] += begin
        dims[dim] = min(size, dims[dim] - begin)
        pieces[dim] *= ranks
    return tuple(offsets), tuple(dims)


def left_sharded(model: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Meanwhile the older FSDP gives and takes each rank's shards, and not the whole model."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not fsdp.FullyShardedDataParallel.fsdp_modules(model):
        return contextlib.nullcontext()
    sharded = fsdp.StateDictType.SHARDED_STATE_DICT
    context: contextlib.AbstractContextManager[Any]
    context = fsdp.FullyShardedDataParallel.state_dict_type(model, sharded)
    return context


class Ranks:
    """Those that hold a model together: `group`, or else all over which its tensors are cut."""

    def __init__(self, values: Iterable[Any], group: Any = None) -> None:
        meshes: list[Any] = []
        for value in values if group is None else ():
            if hasattr(value, "local_shards"):
                group = value._process_group
            elif hasattr(value, "device_mesh") and value.device_mesh not in meshes:
                meshes += [value.device_mesh] if _is_cut(value) else []
        self._groups = [mesh.get_group(dim) for mesh in meshes for dim in range(mesh.ndim)]
        self.place = (0, 1)
        """This rank's number among them, and how many they are."""
        if group is not None:
            self._groups, self.place = [group], (dist.get_rank(group), dist.get_world_size(group))
        elif meshes:
            ranks = sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()})
            self.place = (ranks.index(dist.get_rank()), len(ranks))

    def compare(self, work: Callable[[], int]) -> tuple[int, int]:
        """The lowest and highest result of `work`, which is not negative. If one raises, all do."""
        try:
            own = work()
        except Exception as error:
            self._span(_TIMED_OUT if isinstance(error, DeadlineExceededError) else _FAILED)
            raise
        low, high = self._span(own)
        if low == _TIMED_OUT:
            raise DeadlineExceededError("another rank of the model has timed out")
        if low == _FAILED:
            raise AbortedError("another rank of the model has failed; its error says why")
        return low, high

    def _span(self, own: int) -> tuple[int, int]:
        low = high = own
        for group in self._groups:
            device = "cpu" if "gloo" in dist.get_backend(group) else "cuda"
            both = torch.tensor([-low, high], device=device)
            dist.all_reduce(both, dist.ReduceOp.MAX, group)
            negated, high = both.tolist()
            low = -negated
        return low, high
