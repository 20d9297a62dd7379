import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from ._bags import pool_rows
from ._embedding import Embedding, EmbeddingBag, RemoteRows
from ._limit import set_max_copy_bytes
from ._rows import Rows, all_ids, lay_over
from ._table import TableSettings, scan


class EmbeddingById(nn.Module):
    """The rows of a table without a height. An id that has none reads as on the servers."""

    ids: Tensor

    def __init__(self, ids: Tensor, weight: nn.Parameter, settings: TableSettings) -> None:
        super().__init__()
        self.register_buffer("ids", ids.to(weight.device))
        self.weight = weight
        self.padding_idx = settings.padding
        self._first_rows = settings.first_rows()

    def forward(self, input: Tensor) -> Tensor:
        ids = input.long()
        rows = lay_over(self.ids, self.weight, ids, self._first_rows(ids).to(self.weight.dtype))
        if self.padding_idx is None:
            return rows
        return torch.where((ids == self.padding_idx).unsqueeze(-1), rows.detach(), rows)


class EmbeddingBagById(nn.Module):
    def __init__(self, rows: EmbeddingById, mode: str, include_last_offset: bool) -> None:
        super().__init__()
        self.rows, self.mode, self.include_last_offset = rows, mode, include_last_offset

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        return pool_rows(
            self.rows(input),
            input,
            offsets,
            self.rows.padding_idx,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
        )


def to_plain(model: nn.Module) -> nn.Module:
    """A copy of `model` that needs no servers, for serving or `torch.export`.

    Tables of any size become torch.nn.Embedding and torch.nn.EmbeddingBag. One without a height
    becomes a module that finds its rows by a search among their ids.
    """
    # What copy.deepcopy takes for the copies of the objects with these ids.
    copies: dict[int, Any] = {}
    ids: dict[int, Tensor] = {}
    limit = set_max_copy_bytes(math.inf)
    try:
        for path, module in model.named_modules():
            if isinstance(module, RemoteRows) and (settings := module._settings) is not None:
                settings.guess_seed(path or "embedding")
                source = id(module if module._reader else module.weight)
                if source not in ids:
                    rows, trains = _whole_rows(module, settings)
                    ids[source], copies[source] = rows.ids, nn.Parameter(rows.values, trains)
                copies[id(module)] = _plain_module(module, settings, ids[source], copies[source])
    finally:
        set_max_copy_bytes(limit)
    return copy.deepcopy(model, copies)


def _whole_rows(module: RemoteRows, settings: TableSettings) -> tuple[Rows, bool]:
    """With whether they are trained."""
    if (weight := module._table_weight) is not None:
        return weight.table.copy().lend(weight.like, anew=True), weight.trains
    reader: Any = module._reader
    ids = all_ids(settings.height) if settings.height else scan(reader.client, settings).ids
    return Rows(ids, reader.read(ids).to(module._follows_model)), False


def _plain_module(
    module: RemoteRows, settings: TableSettings, ids: Tensor, weight: nn.Parameter
) -> nn.Module:
    if type(module).forward not in (Embedding.forward, EmbeddingBag.forward):
        raise TypeError(
            f"{type(module).__name__} has a forward of its own, which a plain module would lose; "
            "give it an embedding as a member, not as its base class"
        )
    bag: dict[str, Any] = {}
    if isinstance(module, EmbeddingBag):
        bag = {"mode": module.mode, "include_last_offset": module.include_last_offset}
    plain: nn.Module
    if settings.height:
        kind = nn.EmbeddingBag if bag else nn.Embedding
        plain = kind.from_pretrained(weight, padding_idx=settings.padding, **bag)
        plain.weight = weight
    else:
        plain = EmbeddingById(ids, weight, settings)
        plain = EmbeddingBagById(plain, **bag) if bag else plain
    return plain.train(module.training)
