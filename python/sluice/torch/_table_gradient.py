import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from .._variables import BagGradient, SelectedRows


@dataclass(slots=True)
class PooledPiece:
    """The gradient of bags that the servers pooled. The tensors may describe other bags too."""

    for_wire: BagGradient
    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    first_bag: int

    def spread(self) -> tuple[Tensor, Tensor]:
        """Its ids, and a row for each."""
        rows = self.for_wire.rows
        offsets = self.offsets[self.first_bag : self.first_bag + len(rows) + 1]
        own = slice(int(offsets[0]), int(offsets[-1]))
        rows = rows.repeat_interleave(offsets.diff().to(rows.device), 0)
        return self.ids[own], rows if self.weights is None else rows * self.weights[own, None].to(
            rows
        )


class TableGradient:
    """What backward has left for a table: rows, each for an id. It lasts until it is cleared."""

    def __init__(self, width: int) -> None:
        self._width = width
        # Ids on the CPU, with their rows. None is no gradient, which is not the same as no rows.
        self._pieces: list[tuple[Tensor, Tensor]] | None = None
        # It comes before the pieces, and is spread once anything but a step needs its rows.
        self._pooled: PooledPiece | None = None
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

    def add_pooled(self, piece: PooledPiece) -> None:
        self._begin_adding()
        if self._pieces or self._pooled is not None:
            self.add(*piece.spread(), None)
        else:
            self._pieces, self._pooled = [], piece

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
        self._pooled, self._had_values, self.stepped = None, None, False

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

    def for_wire(self) -> SelectedRows | BagGradient:
        self._notice_zeroing()
        if self._pooled is not None and not self._pieces:
            return self._pooled.for_wire
        ids, rows = self._joined(None)
        return SelectedRows(ids, rows.float() if rows.dtype == torch.float64 else rows)

    def _joined(self, like: Tensor | None) -> tuple[Tensor, Tensor]:
        if self._pooled is not None:
            self._pieces, self._pooled = [self._pooled.spread(), *(self._pieces or ())], None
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
