"""A table's rows as plain tensors. Everything here is made of PyTorch's own operators."""

from dataclasses import dataclass

import torch
from torch import Tensor

_LOW = (1 << 32) - 1


def _signed(bits: int) -> int:
    return (bits + (1 << 63)) % (1 << 64) - (1 << 63)


def _fold(x: Tensor, shift: int) -> Tensor:
    """x ^ (x >> shift), as if x were unsigned."""
    return x ^ ((x >> shift) & ((1 << (64 - shift)) - 1))


def _mix(x: Tensor) -> Tensor:
    x = _fold(x, 30) * _signed(0xBF58476D1CE4E5B9)
    return _fold(_fold(x, 27) * _signed(0x94D049BB133111EB), 31)


def _scramble(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW
    return x ^ (x >> 16)


class FirstRows:
    """What an id reads as before it has a row, bit for bit as InitialRow in params/ has it."""

    def __init__(self, width: int, seed: int, scale: float, padding: int | None) -> None:
        self._width, self._scale, self._padding = width, scale, padding
        self._key = int(_mix(torch.tensor(_signed(seed + 0x9E3779B97F4A7C15), device="cpu")))

    def __call__(self, ids: Tensor) -> Tensor:
        seeds = _mix(ids ^ self._key).unsqueeze(-1)
        counters = torch.arange(self._width, device=ids.device) ^ (seeds & _LOW)
        bits = _scramble((_scramble(counters) + ((seeds >> 32) & _LOW)) & _LOW)
        odd = (((bits ^ (1 << 31)) - (1 << 31)) >> 7) | 1
        rows = odd.float() * 2.0**-24 * self._scale + 0.0
        if self._padding is None:
            return rows
        return rows.masked_fill((ids == self._padding).unsqueeze(-1), 0)


def lay_over(own_ids: Tensor, own_rows: Tensor, ids: Tensor, under: Tensor) -> Tensor:
    """The rows of `ids`: those of the ascending `own_ids` where they have one, else `under`'s."""
    if own_ids.shape[0] == 0:
        return under
    places = torch.searchsorted(own_ids, ids.contiguous()).clamp(max=own_ids.shape[0] - 1)
    found = (own_ids[places] == ids).unsqueeze(-1).to(under.device)
    return torch.where(found, own_rows[places].to(under), under)


@dataclass
class Rows:
    """Distinct ids in ascending order, on the CPU, and a row for each."""

    ids: Tensor
    values: Tensor

    @classmethod
    def none(cls, width: int) -> "Rows":
        return cls(all_ids(0), torch.empty(0, width, device="cpu"))

    @classmethod
    def sorted(cls, ids: Tensor, values: Tensor) -> "Rows":
        ids, order = ids.sort()
        return cls(ids, values[order])

    def __len__(self) -> int:
        return len(self.ids)

    def over(self, ids: Tensor, under: Tensor) -> Tensor:
        return lay_over(self.ids, self.values, ids, under)

    def updated(self, newer: "Rows") -> "Rows":
        kept = ~torch.isin(self.ids, newer.ids)
        values = torch.cat([self.values[kept].to(newer.values), newer.values])
        return Rows.sorted(torch.cat([self.ids[kept], newer.ids]), values)

    def differing(self, before: Tensor) -> "Rows":
        """Those that differ from their row of `before` in their own dtype, as CPU float32."""
        changed = (self.values != before.to(self.values)).any(1)
        return Rows(self.ids[changed.cpu()], self.values[changed].to("cpu", torch.float32))

    def batches(self) -> list["Rows"]:
        size = rows_in_a_batch(self.values.shape[1])
        return list(map(Rows, self.ids.split(size), self.values.split(size))) if len(self) else []


def all_ids(height: int) -> Tensor:
    return torch.arange(height, device="cpu")


def rows_in_a_batch(width: int) -> int:
    return max(1, (1 << 21) // (width + 2))
