import inspect
import zlib
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from .._client import Client
from .._errors import InvalidArgumentError
from .._optimizers import Optimizer
from .._variables import SelectedRows

T = TypeVar("T", bound="RemoteRows")

_TABLE_OPTIONS = [
    name
    for name, parameter in inspect.signature(Client.declare_table).parameters.items()
    if parameter.kind == parameter.KEYWORD_ONLY and name != "height"
]


class _Lookup(torch.autograd.Function):
    """Fetches rows, and keeps their gradient for the optimizer."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, module: "RemoteRows", ids: Tensor) -> Tensor:
        ctx.module, ctx.ids = module, ids.to("cpu", copy=True)
        # Autograd forbids writing to a result that is a view.
        return module._fetch(ctx.ids, read_only=not module.training).to(ids.device).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        rows = gradients[0].detach().reshape(-1, ctx.module.embedding_dim)
        ctx.module._gradients.append((ctx.ids.reshape(-1), rows))
        return None, None, None


class RemoteRows(torch.nn.Module):
    """What Embedding and EmbeddingBag share."""

    _follows_model: Tensor

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None,
        name: str | None,
        client: Client | None,
        table_options: dict[str, Any],
    ) -> None:
        super().__init__()
        if client is not None and name is None:
            raise InvalidArgumentError("an embedding with its own client needs a name")
        if unknown := table_options.keys() - _TABLE_OPTIONS:
            raise TypeError(f"{min(unknown)} is not supported; a table takes {_TABLE_OPTIONS}")
        if padding_idx is not None and num_embeddings:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise InvalidArgumentError(f"padding_idx {padding_idx} is outside the table")
            padding_idx %= num_embeddings
        # Takes the dtype of `model.half()` and the like, as a weight would.
        self.register_buffer("_follows_model", torch.empty(0), persistent=False)
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self.name = name
        self._client = client
        self._table_options = table_options
        self._initial: Tensor | None = None
        self._declared = False
        self._frozen = False
        self._gradients: list[tuple[Tensor, Tensor]] = []

    @classmethod
    def from_pretrained(cls: type[T], embeddings: Tensor, freeze: bool = True, **options: Any) -> T:
        """Starts from these rows. As in torch.nn, only `freeze=False` trains them."""
        if embeddings.dim() != 2:
            raise InvalidArgumentError(f"embeddings have {embeddings.dim()} dimensions, not 2")
        constructor: Any = cls
        module: T = constructor(*embeddings.shape, **options)
        if module._table_options:
            raise InvalidArgumentError(f"{min(module._table_options)} is not for pretrained rows")
        module._initial, module._frozen = embeddings.detach().float(), freeze
        return module.to(embeddings.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, name={self.name!r}"

    def _declare(self, client: Client, name: str, optimizer: Optimizer) -> None:
        if self._initial is not None:
            client.declare(name, self._initial, optimizer)
        else:
            options: dict[str, Any] = {"seed": zlib.crc32(name.encode()), **self._table_options}
            height = self.num_embeddings or 0
            client.declare_table(name, self.embedding_dim, optimizer, height=height, **options)
        self._client, self.name, self._declared = client, name, True

    def _take_gradient(self) -> SelectedRows | None:
        taken, self._gradients = self._gradients, []
        if len(taken) > 1:
            ids, rows = zip(*taken, strict=True)
            return SelectedRows(torch.cat(ids), torch.cat(rows))
        return SelectedRows(*taken[0]) if taken else None

    def _fetch(self, ids: Tensor, read_only: bool) -> Tensor:
        if self._client is None or self.name is None:
            raise RuntimeError(
                "this embedding has no server yet; give its model to sluice.torch.Optimizer, "
                "or pass name and client to read a table that exists"
            )
        rows: Tensor = self._client.lookup(self.name, ids, read_only=read_only)
        if rows.shape[-1] != self.embedding_dim:
            raise InvalidArgumentError(
                f"table {self.name!r} has width {rows.shape[-1]}, not {self.embedding_dim}"
            )
        return rows

    def _rows(self, ids: Tensor) -> Tensor:
        if self._declared and not self._frozen and torch.is_grad_enabled():
            # Autograd calls backward only if some input requires a gradient.
            rows: Tensor = _Lookup.apply(torch.empty(0, requires_grad=True), self, ids)
        else:
            rows = self._fetch(ids, read_only=True)
        return rows.to(self._follows_model.dtype)


class Embedding(RemoteRows):
    """torch.nn.Embedding with its rows on the servers. Results are on the device of the ids.

    `num_embeddings` may be None, which accepts any 64-bit id. `padding_idx` reads as zeros, or as
    its pretrained row, and is not trained. The table takes the module's name in its model unless it
    is given one. With `name` and `client`, the module reads an existing table without an optimizer.
    `table_options` go to `Client.declare_table`. Gradients are sparse whatever `sparse` says.
    """

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = True,
        name: str | None = None,
        client: Client | None = None,
        **table_options: Any,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, name, client, table_options)

    def forward(self, input: Tensor) -> Tensor:
        rows = self._rows(input)
        if self.padding_idx is None:
            return rows
        padding = (input == self.padding_idx).unsqueeze(-1)
        if self._initial is None:
            return rows.masked_fill(padding, 0)
        return torch.where(padding, rows.detach(), rows)


class EmbeddingBag(RemoteRows):
    """torch.nn.EmbeddingBag with its rows on the servers. See Embedding."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        sparse: bool = True,
        name: str | None = None,
        client: Client | None = None,
        **table_options: Any,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, name, client, table_options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        ids, places = torch.unique(input, return_inverse=True)
        padding = [] if self.padding_idx is None else (ids == self.padding_idx).nonzero().tolist()
        return torch.nn.functional.embedding_bag(
            places,
            self._rows(ids),
            offsets if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding[0][0] if padding else None,
        )
