from collections.abc import Mapping

import torch

from .._client import Client, Snapshot
from .._errors import DeadlineExceededError
from .._pending import Pending


def publish(
    client: Client, scope: str, weights: torch.nn.Module | Mapping[str, torch.Tensor]
) -> int:
    """Commits a model's `state_dict` as the scope's next version, and returns its number."""
    if isinstance(weights, torch.nn.Module):
        weights = weights.state_dict()
    return client.publish(scope, weights)


class Follower:
    """Loads the versions published in `scope` into `model`, each one whole.

    It keeps the last version in host memory, so that only changes travel. The model is written to
    only inside `wait` and `poll`.
    """

    def __init__(self, client: Client, scope: str, model: torch.nn.Module) -> None:
        self.version = 0
        """What the model holds. 0 until the first load."""
        self._client, self._scope, self._model = client, scope, model
        self._have: Snapshot | None = None
        self._next: Pending[Snapshot] | None = None

    def wait(self, timeout: float | None = None) -> int:
        """Waits for a newer version, loads it, and returns its number."""
        pending, self._next = self._next, None
        if pending is not None:
            if pending.done() and self._load_if_arrived(pending):
                return self.version
            pending.cancel()
        self._load(self._fetch(timeout).wait())
        return self.version

    def poll(self) -> bool:
        """Loads a version if one has arrived, and fetches the next in the background."""
        if self._next is not None and not self._next.done():
            return False
        pending, self._next = self._next, None
        loaded = pending is not None and self._load_if_arrived(pending)
        self._next = self._fetch(None)
        return loaded

    def _fetch(self, timeout: float | None) -> Pending[Snapshot]:
        return self._client.start_follow(self._scope, self._have, device="cpu", timeout=timeout)

    def _load_if_arrived(self, pending: Pending[Snapshot]) -> bool:
        try:
            self._load(pending.wait())
        except DeadlineExceededError:
            return False
        return True

    def _load(self, snapshot: Snapshot) -> None:
        # load_state_dict would copy the tensors that fit before it reports those that do not.
        own = self._model.state_dict()
        for name in sorted(own.keys() | snapshot.keys()):
            mine, theirs = (tuple(d[name].shape) if name in d else None for d in (own, snapshot))
            if mine != theirs:
                raise RuntimeError(
                    f"version {snapshot.version} of {self._scope!r} does not fit the model: "
                    f"{name} has shape {theirs} there and {mine} here"
                )
        self._model.load_state_dict(dict(snapshot))
        self._have, self.version = snapshot, snapshot.version
