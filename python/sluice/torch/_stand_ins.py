"""What a script gets where torch.optim would give it things that only the servers have."""

from typing import Any, NoReturn

from torch import Tensor

from ._changes import Changes
from ._members import Members


class StateHandle(dict[Tensor, Any]):
    """An optimizer's `state`. It stays empty, and what is cleared in it starts afresh."""

    def __init__(self, members: Members, changes: Changes) -> None:
        self._members, self._changes = members, changes

    def __missing__(self, parameter: Tensor) -> dict[str, Any]:
        return {}

    def __setitem__(self, parameter: Tensor, state: Any) -> None:
        if state:
            raise RuntimeError("the optimizer's state is on the servers; use load_state_dict")
        if (name := self._members.names.get(id(parameter))) is not None:
            self._changes.states[name] = {}

    def __delitem__(self, parameter: Tensor) -> None:
        self[parameter] = {}

    def pop(self, parameter: Tensor, default: Any = None) -> Any:
        del self[parameter]
        return default

    def clear(self) -> None:
        self._changes.states.update({name: {} for name in self._members.names.values()})


class CopiedOptimizer:
    """Lets an object that holds an optimizer be copied or pickled."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise RuntimeError(
            "a copy of a sluice.torch.Optimizer cannot be used; make a new one, and load the "
            "original's state_dict() into it"
        )
