"""Removes the repeats from many lists of ids at once, on the device that has them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _native
from .._client import Client
from .._variables import Transfer


@dataclass(slots=True)
class Numbering:
    """The lists are read as one, but an id is a repeat only of another in its own list."""

    ids: list[_native.Tensor]
    """The distinct ones of each list, in host memory."""
    counts: list[int]
    """How many those are."""
    places: Tensor
    """For each id given, where it is among all the distinct ones."""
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
            self.ids[begin:end],
            self.counts[begin:end],
            self.places[first:last] - base,
            self.order[first:last] - first,
            self.starts[base : top + 1] - first,
        )

    def ids_of(self, index: int) -> Tensor:
        """A copy of the distinct ones of that list."""
        ids: Tensor = Transfer("cpu").value(self.ids[index])
        return ids.clone()


def number(ids: Tensor, lengths: list[int], height: int, client: Client | None) -> Numbering:
    """Ids outside a `height` that is not 0 may keep their repeats.

    `client` lends its threads, and says which server has which id.
    """
    on_gpu = ids.is_cuda and _native.with_cuda
    own, count, transfer = ids if on_gpu else ids.cpu(), ids.shape[0], Transfer()
    out, scratch = own.new_empty(3 * count + 1), None
    if on_gpu:
        size = _native.gpu_numbering_bytes(ids.get_device(), count, len(lengths))
        scratch = transfer.tensor(own.new_empty(size, dtype=torch.uint8))
    distinct, counts = _native.number_ids(
        client._handle if client else None,
        transfer.tensor(own),
        lengths,
        transfer.tensor(out),
        scratch,
        transfer.options(height=height),
    )
    found = sum(counts)
    out = out if own is ids else out.to(ids.device)
    places, order, starts, _ = out.split_with_sizes([count, count, found + 1, count - found])
    return Numbering(distinct, counts, places, order, starts)
