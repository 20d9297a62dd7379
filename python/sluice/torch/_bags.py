import itertools
from typing import Any

import torch
from torch import Tensor

from ._feature import Feature, joined, on_device


class Bags:
    """The bags of several features of one mode, as if those were one."""

    def __init__(self, features: list[Feature], dtype: torch.dtype) -> None:
        """Sums are of `dtype`. If a feature has offsets, this waits for the GPU to check them."""
        self._features, self._device = features, features[0].device
        self.length: int | None = None
        """That of every bag, if it is known to be the same and not 0."""
        self._offsets = self._join_offsets()
        self.kept: Tensor | None = None
        """Which ids are no padding, or None for all."""
        self.weights: Tensor | None = None
        self.divisors: Tensor | None = None
        """A column with what each bag's sum is divided by."""
        if any(one.padding is not None for one in features):
            self.kept = joined([_is_kept(one) for one in features])
        if any(one.weights is not None for one in features):
            self.weights = torch.cat([_weights_of(one, dtype) for one in features])
        if features[0].mode == "mean" and not self.are_single_ids():
            self.divisors = self.offsets_of_kept().diff().clamp_(min=1).to(dtype).unsqueeze(1)

    @property
    def offsets(self) -> Tensor:
        """Where each bag begins, and the end."""
        if self._offsets is None:
            total = sum(one.count for one in self._features)
            self._offsets = torch.arange(0, total + 1, self.length or 1, device=self._device)
        return self._offsets

    def are_single_ids(self) -> bool:
        return self.length == 1 and self.kept is None and self.weights is None

    def offsets_of_kept(self) -> Tensor:
        """What `offsets` would be without the padding."""
        if self.kept is None:
            return self.offsets
        return torch.nn.functional.pad(self.kept.cumsum(0), (1, 0))[self.offsets]

    def bags_of(self, indexes: Tensor) -> Tensor:
        """The bag of the id at each of these indexes."""
        if self.length is not None:
            return indexes.div(self.length, rounding_mode="floor")
        return torch.bucketize(indexes, self.offsets[1:], right=True)

    def _join_offsets(self) -> Tensor | None:
        """None if it sets `length`."""
        features, device = self._features, self._device
        sizes, counts = [one.count for one in features], [one.results for one in features]
        if all(one.offsets is None for one in features):
            lengths = {size // max(count, 1) for size, count in zip(sizes, counts, strict=True)}
            if len(lengths) == 1 and (length := lengths.pop()):
                self.length = length
                return None
        bases = [0, *itertools.accumulate(sizes)]
        shifts = [base - one.origin for base, one in zip(bases, features, strict=False)] + bases[
            -1:
        ]
        offsets = on_device(shifts, device).repeat_interleave(
            on_device([*counts, 1], device), output_size=sum(counts) + 1
        )
        offsets[:-1] += joined([_own_offsets(one) for one in features])
        if any(one.offsets is not None for one in features) and not self._are_sound(offsets, bases):
            for one in features:
                one.check_offsets()
            return self._join_offsets()
        return offsets

    def _are_sound(self, offsets: Tensor, bases: list[int]) -> bool:
        """Whether each feature's bags have exactly its own ids."""
        firsts = [0, *itertools.accumulate(one.results for one in self._features)]
        ends = [(one.end, one.origin + one.count) for one in self._features if one.end is not None]
        falls = (offsets[1:] < offsets[:-1]).sum(0, keepdim=True)
        found = [falls, offsets[on_device(firsts, self._device)], *(end for end, _ in ends)]
        return torch.cat(found).tolist() == [0, *bases, *(due for _, due in ends)]


def _own_offsets(feature: Feature) -> Tensor:
    if feature.offsets is not None:
        return feature.offsets
    length = feature.count // max(feature.results, 1)
    return torch.arange(feature.results, device=feature.device) * length


def _is_kept(feature: Feature) -> Tensor:
    if feature.padding is None:
        return torch.ones_like(feature.ids, dtype=torch.bool)
    return feature.ids != feature.padding


def _weights_of(feature: Feature, dtype: torch.dtype) -> Tensor:
    if feature.weights is None:
        return torch.ones_like(feature.ids, dtype=dtype)
    return feature.weights.detach().to(feature.device, dtype)


def sum_lists(rows: Tensor, sources: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    """Row r sums weights[i] * rows[sources[i]], in order, for i from starts[r] to starts[r + 1]."""
    if not len(sources):
        return rows.new_zeros(len(starts) - 1, rows.shape[1])
    return torch.nn.functional.embedding_bag(
        sources, rows, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def pool_rows(
    rows: Tensor, ids: Tensor, offsets: Tensor | None, padding: int | None, **options: Any
) -> Tensor:
    """As torch.nn.functional.embedding_bag, from a row for each of `ids`."""
    # Row 0 stands for the padding.
    rows = torch.nn.functional.pad(rows.reshape(-1, rows.shape[-1]), (0, 0, 1, 0))
    places = torch.arange(1, ids.numel() + 1, device=ids.device).reshape(ids.shape)
    if padding is not None:
        places = places.masked_fill(ids == padding, 0)
    offsets = offsets if offsets is None else offsets.long()
    return torch.nn.functional.embedding_bag(places, rows, offsets, padding_idx=0, **options)
