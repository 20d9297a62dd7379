import contextlib
import json
import math

import numpy as np

from .._errors import NotFoundError
from . import _calls
from ._team import Team

Message = list[np.ndarray]


class Post:
    """Passes messages among the ranks of one synchronous step, through stored variables."""

    def __init__(self, team: Team, purpose: str) -> None:
        self._team, self._client, self._purpose = team, team.client, purpose
        self._step, ended = _calls.standing(self._client)
        self.ranks = [rank for rank, steps in enumerate(ended) if steps <= self._step]
        if team.posted[0] != self._step:
            team.posted = self._step, 0

    def meet(self) -> None:
        self.exchange(dict.fromkeys(self.ranks, [np.array(0)]))

    def exchange(self, outgoing: dict[int, Message]) -> dict[int, Message]:
        """Leaves out a rank that finishes, or ends the step, without a message."""
        step, count = self._team.posted = self._step, self._team.posted[1] + 1
        own, tag = self._client.rank or 0, np.array([step, count])
        # A rank is at most one exchange ahead of the others, so a name is free again after two.
        name = f"@resume/torch.post{count % 2}.from{{}}.to{{}}".format
        packed = {name(own, r): _pack([tag, *outgoing[r]]) for r in self.ranks if r != own}
        self._client.start_put(packed).wait()
        received = {}
        for rank in self.ranks:
            message = outgoing[own] if rank == own else self._receive(rank, name(rank, own), tag)
            if message:
                received[rank] = message
        return received

    def _receive(self, rank: int, name: str, tag: np.ndarray) -> Message:
        def read() -> Message | None:
            with contextlib.suppress(NotFoundError):
                found, *message = _unpack(self._client.get(name))
                return message if np.array_equal(found, tag) else None
            return None

        def attempt() -> Message | None:
            message = read()
            if message is None and _calls.standing(self._client)[1][rank] > self._step:
                # It may have written just before it ended the step.
                return read() or []
            return message

        return self._team.await_result(f"rank {rank} to {self._purpose}", attempt)


# NumPy's own files are read with ast.literal_eval, which Python 3.11 cannot run on two threads.
def _pack(message: Message) -> np.ndarray:
    head = json.dumps([(array.dtype.str, array.shape) for array in message]).encode()
    return np.frombuffer(b"".join([head, b"\n", *(a.tobytes() for a in message)]), np.uint8)


def _unpack(data: np.ndarray) -> Message:
    head, _, body = data.tobytes().partition(b"\n")
    message, offset = [], 0
    for dtype, shape in json.loads(head):
        message.append(np.frombuffer(body, dtype, math.prod(shape), offset).reshape(shape))
        offset += message[-1].nbytes
    return message
