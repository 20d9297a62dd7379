from collections.abc import Mapping

import torch

from .._client import Client, Snapshot
from .._errors import DeadlineExceededError
from .._pending import Pending
from ._embedding import RemoteRows
from ._table_state import is_of_a_table, tables_left_out


def publish(
    client: Client,
    scope: str,
    weights: torch.nn.Module | Mapping[str, torch.Tensor],
    *,
    tables: bool = False,
) -> int:
    """Commits a model's `state_dict` as the scope's next version, and returns its number.

    Its tables are left out, unless `tables` asks for them.
    """
    if isinstance(weights, torch.nn.Module):
        with tables_left_out(not tables):
            weights = weights.state_dict()
    chosen = {name: value for name, value in weights.items() if tables or not is_of_a_table(value)}
    return client.publish(scope, chosen)


class Follower:
    """Loads the versions published in `scope` into `model`, each one whole.

    It keeps the last version in host memory, so that only changes travel. The model is written to
    only inside `wait` and `poll`. Its tables stay as they are, unless `tables` asks for them.
    """

    def __init__(
        self, client: Client, scope: str, model: torch.nn.Module, *, tables: bool = False
    ) -> None:
        self._tables = tables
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
        with tables_left_out():
            own = {name: tuple(value.shape) for name, value in self._model.state_dict().items()}
        given = dict(snapshot)
        for key, (height, width) in _tables_in(self._model).items():
            if not self._tables or width is None:
                given.pop(key, None)
                given.pop(f"{key}.ids", None)
            elif height:
                own[key] = (height, width)
            else:
                rows = len(given.get(f"{key}.ids", ()))
                own |= {key: (rows, width), f"{key}.ids": (rows,)}
        for name in sorted(own.keys() | given.keys()):
            mine, theirs = own.get(name), tuple(given[name].shape) if name in given else None
            if mine != theirs:
                raise RuntimeError(
                    f"version {snapshot.version} of {self._scope!r} does not fit the model: "
                    f"{name} has shape {theirs} there and {mine} here"
                )
        with tables_left_out():
            self._model.load_state_dict(given)
        self._have, self.version = snapshot, snapshot.version


def _tables_in(model: torch.nn.Module) -> dict[str, tuple[int | None, int | None]]:
    """The height and width of each, by its key. One that is only read has no width."""
    return {
        f"{path}.weight".lstrip("."): (
            module.num_embeddings,
            None if module._reader else module.embedding_dim,
        )
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, RemoteRows) and module._settings is not None
    }
