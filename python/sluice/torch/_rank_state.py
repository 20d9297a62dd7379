import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from .._client import Client
from .._errors import NotFoundError
from ._table_state import tables_left_out


def _name(client: Client, steps: int) -> str:
    return f"@resume/torch.rank{client.rank}.{'odd' if steps % 2 else 'even'}"


class RankState:
    """Keeps what a rank's steps depend on, and servers lack, in variables that checkpoints hold.

    That is PyTorch's random generators and the model's buffers. They are stored before each step
    ends, under two names in turn, so a checkpoint of any step has that step's copy. `steps` counts
    those of all the rank's optimizers.
    """

    def __init__(self, client: Client, model: torch.nn.Module, slot: int) -> None:
        self._client, self._model = client, model
        self._suffix = f".model{slot}" if slot else ""
        with tables_left_out():
            self._persistent = set(model.state_dict())
        tensors = itertools.chain(model.parameters(), model.buffers())
        self._gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})

    def variables(self, steps: int) -> dict[str, Tensor]:
        """To store as the state after that many steps."""
        joined = join_on_host([*self._generators(), *self._buffers()])
        return {_name(self._client, steps) + self._suffix: joined}

    def load(self, steps: int) -> None:
        name = _name(self._client, steps) + self._suffix
        try:
            joined = self._client.get(name, device="cpu")
        except NotFoundError:
            return  # The rank is new, or its steps came from a script that did not call `resume`.
        generators, buffers = self._generators(), self._buffers()
        sizes = [tensor.numel() * tensor.element_size() for tensor in (*generators, *buffers)]
        if sum(sizes) != len(joined):
            raise RuntimeError(
                f"{name} was saved with other buffers or another number of GPUs; "
                "to resume without the buffers and the random state, delete that variable"
            )
        pieces = (piece.clone() for piece in joined.split(sizes))
        torch.set_rng_state(next(pieces))
        for gpu in self._gpus:
            torch.cuda.set_rng_state(next(pieces), gpu)
        for buffer in buffers:
            load_bytes(buffer, next(pieces))

    def _generators(self) -> list[Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._gpus)]

    def _buffers(self) -> list[Tensor]:
        buffers = self._model.named_buffers()
        return [buffer for name, buffer in buffers if name in self._persistent and buffer.numel()]


def counts_to_store(client: Client, by_slot: dict[int, int]) -> dict[str, Tensor]:
    """How a rank's steps fall to its optimizers, unless the first has taken all."""
    if by_slot.keys() <= {0}:
        return {}
    counts = [by_slot.get(slot, 0) for slot in range(max(by_slot) + 1)]
    return {_name(client, sum(counts)) + ".steps": torch.tensor(counts, device="cpu")}


def load_counts(client: Client, steps: int) -> dict[int, int]:
    """A new rank takes rank 0's."""
    own = _name(client, steps) + ".steps"
    for name in (own, own.replace(f"rank{client.rank}.", "rank0.")) if steps else ():
        try:
            counts = client.get(name).tolist()
        except NotFoundError:
            continue
        if sum(counts) == steps:
            return dict(enumerate(counts))
    return {0: steps}


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def load_bytes(tensor: Tensor, data: Tensor) -> None:
    if tensor.numel():
        values = data.clone().view(tensor.dtype).reshape(tensor.shape)
        # An expanded tensor cannot be written to, and usually need not be.
        if not torch.equal(bytes_of(tensor).cpu(), data):
            tensor.detach().copy_(values)


def join_on_host(tensors: Iterable[Tensor]) -> Tensor:
    pieces = [bytes_of(tensor) for tensor in tensors if tensor.numel()]
    # Joining each device's pieces first takes one copy from a GPU in place of hundreds.
    runs = itertools.groupby(pieces, lambda piece: piece.device)
    none = torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.cat([none, *(torch.cat(list(run)).cpu() for _, run in runs)])
