import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from .._client import Client
from .._errors import DeadlineExceededError, NotFoundError
from .._optimizers import Optimizer as Rule
from . import _calls

if TYPE_CHECKING:
    from ._optimizer import Optimizer
    from ._prefetch import Prefetched

T = TypeVar("T")

_EDITED = "@resume/torch.edited"
_teams: "weakref.WeakKeyDictionary[Client, Team]" = weakref.WeakKeyDictionary()


def live_optimizers() -> list["Optimizer"]:
    return [optimizer for team in list(_teams.values()) for optimizer in team.optimizers()]


class Team:
    """What the optimizers of one client share, and how they keep in step with the other ranks."""

    def __init__(self, client: Client) -> None:
        # A real reference would keep the client from ever being collected.
        self.client: Client = weakref.proxy(client)
        self.lockstep = client.mode == "sync" and client.trainers > 1
        self.owners: dict[str, weakref.ref[Any]] = {}
        """The parameter that each name on the servers stands for."""
        self.shapes: dict[str, tuple[int, ...] | None] = {}
        """Its shape there, or None for a table."""
        self.found_at_start: set[str] = set()
        """What was restored or imported, as far as this rank can tell."""
        self.rules: dict[str, Rule | None] = {}
        """What the servers run for each name, where that is known."""
        self.slots: list[Callable[[], Optimizer | None]] = []
        """One for each model. An optimizer that replaces another takes its slot."""
        self.steps: dict[int, int] = {}
        """How many each slot has ended."""
        self.slot_of: dict[str, int] = {}
        self.scopes: dict[int, str] = {}
        self.prefetching: weakref.WeakSet[Prefetched] = weakref.WeakSet()
        self.posted = (-1, 0)
        """The last step in which the ranks exchanged messages, and how many times."""

    @classmethod
    def of(cls, client: Client) -> "Team":
        if client not in _teams:
            _teams[client] = cls(client)
        return _teams[client]

    def optimizers(self) -> list["Optimizer"]:
        return [optimizer for slot in self.slots if (optimizer := slot()) is not None]

    def refresh_prefetched(self) -> None:
        for prefetched in list(self.prefetching):
            prefetched.refresh(self.client)

    def retire(self, older: list["Optimizer"], slot: int, successor: "Optimizer") -> None:
        for optimizer in older:
            self.slots[optimizer._slot] = lambda: None
        self.slots[slot] = weakref.ref(successor)

    def name_of(self, parameter: Any) -> str | None:
        return next((name for name, owner in self.owners.items() if owner() is parameter), None)

    def await_result(self, what: Callable[[], str] | str, attempt: Callable[[], T | None]) -> T:
        """Repeats `attempt` until it gives something, for as long as a step may take."""
        began, patience = time.monotonic(), self.client._handle.step_timeout()
        while (result := attempt()) is None:
            if (waited := time.monotonic() - began) > patience:
                what = what if isinstance(what, str) else what()
                raise DeadlineExceededError(f"waited {waited:.0f} s for {what}")
            time.sleep(min(0.05, 0.0002 + waited / 8))
        return result

    def await_other_ranks(self) -> None:
        """Returns when they have ended the open step, and so read no more of what it began with."""

        def missing() -> list[int]:
            now, ended = _calls.standing(self.client)
            return [r for r, steps in enumerate(ended) if steps <= now and r != self.client.rank]

        if self.lockstep:
            self.await_result(
                lambda: f"ranks {missing()} to end the step", lambda: not missing() or None
            )

    def edit_for_all(self, edit: Callable[[], None]) -> Callable[[], None]:
        """Has `edit` run once, before the open step. Call the result when that step has ended.

        Every rank is about to make the same edit, which it may have worked out from the servers'
        values. So the first rank makes it, and only when all the others have ended the step.
        """
        if not self.lockstep:
            edit()
            return lambda: None
        step, ended = _calls.standing(self.client)
        if self.client.rank != next(r for r, steps in enumerate(ended) if steps != float("inf")):
            return lambda: self._check_edited(step)
        self.await_other_ranks()
        edit()
        self.client.put(_EDITED, np.array([step]))
        return lambda: None

    def _check_edited(self, step: int) -> None:
        try:
            if self.client.get(_EDITED)[0] == step:
                return
        except NotFoundError:
            pass
        raise RuntimeError(
            f"rank {self.client.rank} changed weights or optimizer state before this step, but the "
            "first rank did not, so the change is lost; make it on every rank"
        )
