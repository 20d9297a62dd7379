import itertools

import torch
from torch import Tensor

from .._client import Client
from .._errors import NotFoundError


class RankState:
    """Keeps what a rank's steps depend on, and servers lack, in variables that checkpoints hold.

    That is PyTorch's random generators and the model's buffers. They are stored before each step
    ends, under two names in turn, so a checkpoint of any step has that step's copy.
    """

    def __init__(self, client: Client, model: torch.nn.Module, steps: int) -> None:
        self.steps = steps
        """How many this rank has ended."""
        self._client, self._model = client, model
        self._persistent = set(model.state_dict())
        tensors = itertools.chain(model.parameters(), model.buffers())
        self._gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})

    def save(self) -> None:
        """As the state after the step that is about to end."""
        pieces = [*self._generators(), *map(_bytes_of, self._buffers())]
        # Joining each device's pieces first takes one copy from a GPU in place of hundreds.
        runs = itertools.groupby(pieces, lambda piece: piece.device)
        joined = torch.cat([torch.cat(list(run)).cpu() for _, run in runs])
        self._client.put(self._name(self.steps + 1), joined)

    def load(self) -> None:
        try:
            joined = self._client.get(self._name(self.steps), device="cpu")
        except NotFoundError:
            return  # The steps came from a script that did not call `resume`.
        generators, buffers = self._generators(), self._buffers()
        sizes = [tensor.numel() * tensor.element_size() for tensor in (*generators, *buffers)]
        if sum(sizes) != len(joined):
            raise RuntimeError(
                f"{self._name(self.steps)} was saved with other buffers or another number of GPUs; "
                "to resume without the buffers and the random state, delete that variable"
            )
        pieces = (piece.clone() for piece in joined.split(sizes))
        torch.set_rng_state(next(pieces))
        for gpu in self._gpus:
            torch.cuda.set_rng_state(next(pieces), gpu)
        for buffer in buffers:
            buffer.detach().copy_(next(pieces).view(buffer.dtype).reshape(buffer.shape))

    def _name(self, steps: int) -> str:
        return f"@resume/torch.rank{self._client.rank}.{'odd' if steps % 2 else 'even'}"

    def _generators(self) -> list[Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._gpus)]

    def _buffers(self) -> list[Tensor]:
        buffers = self._model.named_buffers()
        return [buffer for name, buffer in buffers if name in self._persistent and buffer.numel()]


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
