"""Finds the edits of tensors that nothing trains. One through `.data` shows only in the values."""

import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ._rank_state import bytes_of

# Up to these, the values are searched at every step.
_FEW_TENSORS, _FEW_BYTES = 32, 1 << 24
# Beyond them, this many times as long as a search took passes before the next.
TIME_BETWEEN_SEARCHES = 20
# It is odd, so that the same change in every word of a line does not add up to nothing.
_WORDS_IN_A_LINE = 1023


def _sums_of(tensor: Tensor) -> Tensor:
    """Those of each row and each column of its bits, which a reordering changes too."""
    data = bytes_of(tensor)
    whole = len(data) - len(data) % (8 * _WORDS_IN_A_LINE)
    if not whole:
        return data.clone()
    aligned = data.clone() if data.storage_offset() % 8 else data
    grid = aligned[:whole].view(torch.int64).view(-1, _WORDS_IN_A_LINE)
    return torch.cat([grid.sum(0).view(torch.uint8), grid.sum(1).view(torch.uint8), data[whole:]])


def _writes_to(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Watched:
    """The tensor that `find` gives, and what it held when it was last accepted."""

    def __init__(self, key: str, find: Callable[[], Tensor]) -> None:
        self.key, self.find = key, find
        self.was_edited_unseen = False
        self.accept()

    def accept(self) -> None:
        self.tensor = self.find()
        self._writes, self._sums = _writes_to(self.tensor), _sums_of(self.tensor)

    def shows_edit(self) -> bool:
        return self.find() is not self.tensor or _writes_to(self.tensor) != self._writes

    def has_other_values(self) -> bool:
        return not torch.equal(_sums_of(self.tensor).to(self._sums.device), self._sums)


class Watch:
    def __init__(self) -> None:
        self.by_name: dict[str, Watched] = {}
        self.is_behind = False
        """Whether the last call of `edited` left some values unread."""
        self._next_search = 0.0

    def edited(self, thorough: bool) -> list[str]:
        """A tensor that has once been edited through `.data` is always searched."""
        watched, began = self.by_name, time.monotonic()
        searches = thorough or began >= self._next_search or self._is_small()
        found = []
        for name, one in watched.items():
            if one.shows_edit():
                found.append(name)
            elif (searches or one.was_edited_unseen) and one.has_other_values():
                found.append(name)
                if self.is_behind and not one.was_edited_unseen:
                    _warn_of_late_edit(one.key)
                one.was_edited_unseen = True
        self.is_behind = not searches
        if searches:
            self._next_search = began + (time.monotonic() - began) * TIME_BETWEEN_SEARCHES
        return found

    def _is_small(self) -> bool:
        sizes = (one.tensor.numel() * one.tensor.element_size() for one in self.by_name.values())
        return len(self.by_name) <= _FEW_TENSORS and sum(sizes) <= _FEW_BYTES


def _warn_of_late_edit(key: str) -> None:
    warnings.warn(
        f"{key} was edited through .data, so the checkpoints and exports of the last few steps may "
        "have its earlier value; edit the tensor itself, under torch.no_grad()",
        stacklevel=2,
    )
