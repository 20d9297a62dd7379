from collections.abc import Callable

from .._client import Client
from .._optimizers import Optimizer as Rule
from . import _calls
from ._groups import send_rules
from ._members import Members
from ._optimizer_state import State, write_state
from ._team import Team


class Changes:
    """What a script has done since the last step to weights, settings and optimizer state."""

    def __init__(self, client: Client, members: Members) -> None:
        self._client, self._team, self._members = client, Team.of(client), members
        self.states: dict[str, State] = {}
        """What replaces the servers' state of these names. An empty one is fresh."""

    def send(self, rules: dict[str, Rule]) -> Callable[[], None]:
        """Has the open step start from them. Call the result when it has ended."""
        known = self._team.rules
        send_rules(self._client, {n: r for n, r in rules.items() if n not in self.states}, known)
        edited = self._edited()
        if edited is None:
            return lambda: None
        check = self._team.edit_for_all(lambda: self._write(edited, rules))
        known.update({name: rules[name] for name in self.states})
        self.drop()
        return check

    def send_last(self, rules: dict[str, Rule]) -> None:
        """For a rank that takes no more steps."""
        edited = self._edited()
        if edited is not None and (self._client.rank == 0 or not self._team.lockstep):
            self._write(edited, rules)
            self._team.rules.update({name: rules[name] for name in self.states})
            self.drop()
        for table in self._members.remote_tables():
            table.defers = True

    def drop(self) -> None:
        self.states.clear()
        self._members.dense.accept()
        for table in self._members.remote_tables():
            table.drop_edits()

    def _edited(self) -> list[str] | None:
        """The dense parameters that were edited, or None if nothing at all was."""
        tables = self._members.remote_tables()
        for table in tables:
            table.end_loan()
        edited = self._members.dense.edited()
        return edited if edited or self.states or any(table.amends() for table in tables) else None

    def _write(self, edited: list[str], rules: dict[str, Rule]) -> None:
        restarts: dict[tuple[Rule, int], list[str]] = {}
        for name, state in self.states.items():
            restarts.setdefault((rules[name], int(state.get("step", 0))), []).append(name)
        for (rule, steps), names in restarts.items():
            _calls.restart_optimizer(self._client, rule, names, steps)
        self._members.dense.send(edited)
        for table in self._members.remote_tables():
            table.send_edits()
        for name, state in self.states.items():
            write_state(self._client, name, self._members[name], rules[name], state)
