from dataclasses import dataclass

import torch
from torch import Tensor

from .._errors import InvalidArgumentError
from ._table import Table, TableReader
from ._table_weight import TableWeight


@dataclass(slots=True, eq=False)
class Feature:
    """One table's part of a batch: its ids, and how their rows make up the result."""

    table: Table | TableReader
    learner: TableWeight | None
    """What takes the gradient, if there is to be one."""
    read_only: bool
    dtype: torch.dtype
    padding: int | None
    given: Tensor
    """The ids as int64, in any shape."""
    device: torch.device
    count: int
    shape: tuple[int, ...]
    """That of the result, without the width."""
    results: int
    """How many rows that has."""

    amends: bool = False
    """What its table said of that just before the lookup."""
    mode: str | None = None
    """How a bag is pooled, or None for a row for each id."""
    offsets: Tensor | None = None
    """Where each bag begins, counted from `origin`. None if all are equally long."""
    origin: int = 0
    end: Tensor | None = None
    """Where the last bag ends, if that was given."""
    weights: Tensor | None = None
    pools_on_servers: bool = False

    @property
    def ids(self) -> Tensor:
        return self.given.reshape(-1)

    def cut_into_bags(
        self, mode: str, offsets: Tensor | None, has_end: bool, weights: Tensor | None
    ) -> None:
        """Takes the arguments of torch.nn.EmbeddingBag. The values of `offsets` are not read."""
        if weights is not None:
            if mode != "sum":
                raise NotImplementedError(
                    f"table {self.table.settings.name!r} was given weights, which need mode 'sum' "
                    f"and not {mode!r}; pass its ids in a batch that has no weights"
                )
            if weights.shape != self.shape:
                raise self.error(f"weights of shape {[*weights.shape]} for ids of {[*self.shape]}")
            self.weights = weights.reshape(-1)
        self.mode = mode
        if len(self.shape) == 2 and offsets is None:
            self.shape, self.results = self.shape[:1], self.shape[0]
            return
        if len(self.shape) != 1 or offsets is None or offsets.dim() != 1:
            raise self.error("neither ids of two dimensions, nor ids and offsets of one")
        if offsets.is_floating_point() and len(offsets):
            raise self.error(f"offsets of {offsets.dtype}, which must be integers")
        offsets = offsets.to(self.device, torch.int64)
        if has_end and len(offsets):
            offsets, self.end = offsets[:-1], offsets[-1:]
        self.offsets, self.shape, self.results = offsets, (len(offsets),), len(offsets)
        if not len(offsets):
            self._keep_first(0)

    def check_offsets(self) -> None:
        """Waits for the GPU. Leaves out the ids past the last bag's end."""
        if self.offsets is None or not len(self.offsets):
            return
        ends = [] if self.end is None else self.end.tolist()
        bounds = [at - self.origin for at in self.offsets.tolist() + ends] + [self.count]
        if bounds[0] != 0 or bounds != sorted(bounds):
            raise self.error(f"offsets that do not rise from 0 to at most {self.count}")
        if ends:
            self._keep_first(bounds[-2])

    def error(self, what: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"table {self.table.settings.name!r} was given {what}")

    def _keep_first(self, count: int) -> None:
        self.given, self.count, self.end = self.ids[:count], count, None
        self.weights = None if self.weights is None else self.weights[:count]


def joined(tensors: list[Tensor]) -> Tensor:
    """It may be one of them."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def ids_of(features: list[Feature], *, copy: bool = False) -> Tensor:
    """In one dimension. Unless `copy`, it may share the memory of one."""
    given = [one.given for one in features]
    if len(given) == 1:
        return given[0].reshape(-1).clone() if copy else given[0].reshape(-1)
    # Most batches need no reshaping of each.
    alike = len({tensor.shape[1:] for tensor in given}) == 1 and all(map(Tensor.dim, given))
    return torch.cat(given if alike else [one.ids for one in features]).reshape(-1)


def on_device(numbers: list[int], device: torch.device) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


def host_copy(tensor: Tensor) -> Tensor:
    """Pinned memory is the faster to reach from a GPU, and PyTorch keeps it for the next batch."""
    memory = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return memory.copy_(tensor)
