"""Removes the repeats from many lists of ids at once, on the device that has them."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _native
from .._client import Client
from .._variables import Transfer
from ._feature import host_copy, on_device
from ._rows import shard_of

# For fewer ids, launching a GPU's kernels takes longer than the whole work does on the host.
SORTED_FROM = 1 << 14


@dataclass(slots=True)
class Numbering:
    """The lists are read as one, but an id is a repeat only of another in its own list."""

    ids: Tensor
    """The distinct ones, list after list, in host memory."""
    counts: list[int]
    """How many of those each list has."""
    places: Tensor
    """For each id given, where it is in `ids`."""
    order: Tensor
    """The indexes of the ids given, sorted by their places, and then by themselves."""
    starts: Tensor
    """Where each place begins in `order`, and the end."""

    def part(self, lengths: list[int], begin: int, end: int) -> "Numbering":
        """That of these lists alone. `lengths` are those of all lists."""
        if end - begin == len(lengths):
            return self
        first, last = sum(lengths[:begin]), sum(lengths[:end])
        base, top = sum(self.counts[:begin]), sum(self.counts[:end])
        return Numbering(
            self.ids[base:top],
            self.counts[begin:end],
            self.places[first:last] - base,
            self.order[first:last] - first,
            self.starts[base : top + 1] - first,
        )


def number(ids: Tensor, lengths: list[int], client: Client | None) -> Numbering:
    """`client` lends its threads, and says which server has which id."""
    by_sorting = ids.is_cuda and len(ids) >= SORTED_FROM
    return (number_by_sorting if by_sorting else number_on_host)(ids, lengths, client)


def number_on_host(ids: Tensor, lengths: list[int], client: Client | None) -> Numbering:
    count, lend = len(ids), Transfer().tensor
    distinct = torch.empty(count, dtype=torch.int64, device="cpu")
    out = torch.empty(3 * count + 1, dtype=torch.int64, device="cpu", pin_memory=ids.is_cuda)
    lists = lend(host_copy(ids) if ids.is_cuda else ids).split(lengths)
    counts = _native.number_ids(
        client._handle if client else None, lists, lend(distinct), lend(out)
    )
    found = sum(counts)
    out = out[: 2 * count + found + 1].to(ids.device, non_blocking=True)
    return Numbering(distinct[:found], counts, *out.split_with_sizes([count, count, found + 1]))


def number_by_sorting(ids: Tensor, lengths: list[int], client: Client | None) -> Numbering:
    """Each list's ids come server by server, so their rows travel with no work on the host."""
    ends = on_device(list(itertools.accumulate(lengths)), ids.device)
    ids, order = ids.sort(stable=True)
    runs = torch.bucketize(order, ends, right=True, out_int32=True)
    if servers := list(client._handle.servers_of_shards() if client else ()):
        runs = runs * len(servers) + on_device(servers, ids.device)[shard_of(ids)]
    # Sorting takes a pass for each byte.
    narrow = torch.uint8 if len(lengths) <= 256 and not servers else torch.int32
    runs, again = runs.to(narrow).sort(stable=True)
    ids, order = ids.index_select(0, again), order.index_select(0, again)
    is_first = torch.ones(len(ids) + 1, dtype=torch.bool, device=ids.device)
    torch.logical_or(ids[1:] != ids[:-1], runs[1:] != runs[:-1], out=is_first[1:-1])
    places = torch.empty_like(order).scatter_(0, order, is_first[:-1].cumsum(0).sub_(1))
    starts = is_first.nonzero().squeeze(1)
    found = host_copy(
        torch.cat([torch.searchsorted(starts, ends), ids.index_select(0, starts[:-1])])
    )
    bounds = [0, *found[: len(lengths)].tolist()]
    counts = [end - begin for begin, end in itertools.pairwise(bounds)]
    return Numbering(found[len(lengths) :], counts, places, order, starts)
