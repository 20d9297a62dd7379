import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._variables import Lent, SelectedRows


@dataclass(slots=True)
class PackedPiece:
    """A gradient that is ready for the wire, as most are never looked at before they leave."""

    for_wire: Lent
    unpack: Callable[[int], tuple[Tensor, Tensor]]
    """Given `index`, it returns the ids, and a row for each."""
    index: int


class TableGradient:
    """What backward has left for a table: rows, each for an id. It lasts until it is cleared."""

    def __init__(self, width: int) -> None:
        self._width = width
        # Ids on the CPU, with their rows. None is no gradient, which is not the same as no rows.
        self._pieces: list[tuple[Tensor, Tensor]] | None = None
        # It comes before the pieces, and is unpacked once anything but a step needs its rows.
        self._packed: PackedPiece | None = None
        # Set while the only piece is merged and in the user's hands: whether it had any value then.
        self._had_values: Tensor | None = None
        self._ever_cleared = False
        self.stepped = False
        """Whether a step has applied it."""

    def add(self, ids: Tensor, rows: Tensor, padding: int | None) -> None:
        if padding is not None:
            kept = (ids != padding).nonzero().squeeze(1)
            ids, rows = ids[kept], rows[kept]
        self._begin_adding()
        self._pieces = [*(self._pieces or ()), (ids, rows)]

    def add_packed(self, piece: PackedPiece) -> None:
        self._begin_adding()
        if self._pieces or self._packed is not None:
            self.add(*piece.unpack(piece.index), None)
        else:
            self._pieces, self._packed = [], piece

    def _begin_adding(self) -> None:
        self._notice_zeroing()
        if self.stepped and not self._ever_cleared:
            self._ever_cleared = True
            warnings.warn(
                "a table's gradient adds up over steps, as in PyTorch, until it is cleared; call "
                "zero_grad() on the sluice.torch.Optimizer or on the model",
                stacklevel=3,
            )
        self._had_values, self.stepped = None, False

    def clear(self, to_none: bool = True) -> None:
        if self._pieces is not None:
            self._pieces = None if to_none else []
            self._ever_cleared = True
        self._packed, self._had_values, self.stepped = None, None, False

    def exists(self) -> bool:
        return self._pieces is not None

    def merged(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Its distinct ids and their rows. Writing to the rows changes it. Requires `exists`."""
        if self._had_values is not None and self._pieces:
            return self._pieces[0]
        ids, rows = self._joined(like)
        distinct, places = ids.unique(return_inverse=True)
        sums, places = rows.new_zeros(len(distinct), self._width), places.to(rows.device)
        # Each adds in a fixed order on that kind of device.
        if rows.is_cuda:
            sums.index_put_((places,), rows, accumulate=True)
        else:
            sums.index_add_(0, places, rows)
        self._pieces, self._had_values = [(distinct, sums)], sums.any()
        return distinct, sums

    def replace_rows(self, rows: Tensor, like: Tensor) -> None:
        ids, own = self.merged(like) if self.exists() else (None, None)
        if ids is None or own is None or rows.shape != own.shape or rows.is_sparse:
            raise RuntimeError(
                "a table's .grad has one row for each distinct id that backward reached; assign "
                "None or a tensor of that shape, or change it in place"
            )
        self._pieces = [(ids, rows)]

    def for_wire(self) -> SelectedRows | Lent:
        self._notice_zeroing()
        if self._packed is not None and not self._pieces:
            return self._packed.for_wire
        ids, rows = self._joined(None)
        return SelectedRows(ids, rows.float() if rows.dtype == torch.float64 else rows)

    def _joined(self, like: Tensor | None) -> tuple[Tensor, Tensor]:
        if self._packed is not None:
            first = self._packed.unpack(self._packed.index)
            self._pieces, self._packed = [first, *(self._pieces or ())], None
        if not self._pieces:
            none = torch.empty(0, self._width, device="cpu")
            return torch.arange(0, device="cpu"), none if like is None else none.to(like)
        if len(self._pieces) == 1:
            return self._pieces[0]
        ids, rows = zip(*self._pieces, strict=True)
        return torch.cat(ids), torch.cat([some.to(rows[-1]) for some in rows])

    def _notice_zeroing(self) -> None:
        """As with PyTorch's sparse gradients, `zero_()` leaves no rows."""
        if self._had_values is not None and self._pieces:
            zeroed = self._had_values & ~self._pieces[0][1].any()
            if zeroed:
                self.clear(to_none=False)
