import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from .._client import Client
from .._errors import InvalidArgumentError
from . import _calls
from ._callers import compiler_is
from ._rows import Rows, all_ids
from ._table import LocalTable, TableSettings, check_size, fetch
from ._table_state import load_table, save_table
from ._table_weight import NO_MAX_NORM, TableWeight
from ._team import live_optimizers

T = TypeVar("T", bound="RemoteRows")

_TABLE_OPTIONS = [
    name
    for name, parameter in inspect.signature(Client.declare_table).parameters.items()
    if parameter.kind == parameter.KEYWORD_ONLY and name not in ("height", "padding_id")
]


class TableReader:
    """Reads a table that some other model trains."""

    def __init__(self, client: Client, settings: TableSettings) -> None:
        self.client, self.settings = client, settings
        self._masks: bool | None = None if settings.padding is not None else False

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableReader":
        return self

    def read(self, ids: Tensor) -> Tensor:
        rows = fetch(self.client, self.settings, ids, training=False)
        if self._masks is None:
            # Release 1 kept the padding out of its tables, and so does an import.
            self._masks = _calls.lacks_padding(self.client, str(self.settings.name))
        if not self._masks:
            return rows
        return rows.masked_fill((ids == self.settings.padding).unsqueeze(-1), 0)


class RemoteRows(torch.nn.Module):
    """What Embedding and EmbeddingBag share."""

    weight: torch.nn.Parameter
    _follows_model: Tensor
    max_norm: float | None = None

    def __init__(self, settings: TableSettings, client: Client | None) -> None:
        super().__init__()
        height, padding = settings.height, settings.padding
        if client is not None and settings.name is None:
            raise InvalidArgumentError("an embedding with its own client needs a name")
        factory = {key: settings.options.pop(key, None) for key in ("device", "dtype")}
        if settings.options.pop("max_norm", None) is not None:
            raise TypeError(NO_MAX_NORM)
        settings.options.pop("norm_type", None)
        if not settings.options.get("scale_grad_by_freq"):
            settings.options.pop("scale_grad_by_freq", None)
        if unknown := settings.options.keys() - _TABLE_OPTIONS:
            raise TypeError(f"{min(unknown)} is not supported; a table takes {_TABLE_OPTIONS}")
        if padding is not None and height:
            if not -height <= padding < height:
                raise InvalidArgumentError(f"padding_idx {padding} is outside the table")
            settings.padding = padding % height
        self.num_embeddings = height
        self.embedding_dim = settings.width
        self.padding_idx = settings.padding
        self._reader = None if client is None else TableReader(client, settings)
        if client is None:
            self.weight = TableWeight(LocalTable(settings), torch.empty(0, **factory))
        else:
            # Takes the dtype of `model.half()` and the like, as a weight would.
            self.register_buffer("_follows_model", torch.empty(0, **factory), persistent=False)

    @classmethod
    def from_pretrained(cls: type[T], embeddings: Tensor, freeze: bool = True, **options: Any) -> T:
        """Starts from these rows. As in torch.nn, only `freeze=False` trains them."""
        if embeddings.dim() != 2:
            raise InvalidArgumentError(f"embeddings have {embeddings.dim()} dimensions, not 2")
        if unfit := options.keys() & _TABLE_OPTIONS:
            raise InvalidArgumentError(f"{min(unfit)} is not for pretrained rows")
        constructor: Any = cls
        module: T = constructor(*embeddings.shape, **options)
        module._start_from(embeddings, freeze)
        return module.to(embeddings.device, embeddings.dtype)

    @property
    def name(self) -> str | None:
        """The table's name on the servers. By default an optimizer gives it."""
        return None if self._settings is None else self._settings.name

    @name.setter
    def name(self, name: str | None) -> None:
        if self._settings is not None:
            self._settings.name = name

    def reset_parameters(self) -> None:
        """Gives the table the rows that a new one starts with."""
        if (weight := self._table_weight) is not None and not _is_blank(weight):
            settings = weight.table.settings
            check_size(settings, settings.height or 0)
            ids = all_ids(settings.height or 0)
            weight.load(settings.first_rows()(ids), ids)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, name={self.name!r}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_table_options" not in state:
            return
        # Release 1 could pickle a module only before it had a table.
        shape = self.num_embeddings, self.embedding_dim, self.padding_idx
        settings = TableSettings(*shape, self.__dict__.pop("name"), state["_table_options"])
        self._reader = None
        self.weight = TableWeight(LocalTable(settings), self._follows_model)
        if state["_initial"] is not None:
            self._start_from(state["_initial"], state["_frozen"])

    @property
    def _table_weight(self) -> TableWeight | None:
        """None for a reader, and if an ordinary parameter has taken its place."""
        weight = self._parameters.get("weight")
        return weight if isinstance(weight, TableWeight) else None

    @property
    def _settings(self) -> TableSettings | None:
        if (weight := self._table_weight) is not None:
            return weight.table.settings
        return self._reader.settings if self._reader else None

    def _start_from(self, rows: Tensor, freeze: bool) -> None:
        if (weight := self._table_weight) is not None:
            values = rows.detach().float()
            weight.table = LocalTable(weight.table.settings, Rows(all_ids(len(rows)), values))
            weight.table.pretrained = True
            weight.requires_grad_(not freeze)

    def _rows(self, ids: Tensor) -> Tensor:
        # Inside torch.compile, some versions of PyTorch claim to be exporting.
        exporting = compiler_is("exporting") and not compiler_is("dynamo_compiling")
        if exporting or getattr(torch.jit, "is_tracing", bool)():
            raise RuntimeError("a graph cannot hold a table; convert it with sluice.torch.to_plain")
        if compiler_is("compiling"):
            return torch.compiler.disable(RemoteRows._rows)(self, ids)
        if self.max_norm is not None:
            raise RuntimeError(NO_MAX_NORM)
        if self._reader is not None:
            return self._reader.read(ids).to(self._follows_model.dtype)
        if (weight := self._table_weight) is None:
            return torch.nn.functional.embedding(ids, self.weight, self.padding_idx)
        if ids.is_floating_point() and ids.numel():
            raise InvalidArgumentError(f"ids must be integers, not {ids.dtype}")
        # It may have been added to a model that is being trained.
        for optimizer in live_optimizers() if _is_blank(weight) else ():
            if any(parameter is weight for parameter in optimizer._model.parameters()):
                optimizer._follow_model()
        if _is_blank(weight):
            raise RuntimeError(
                "this embedding has no server yet; give its model to sluice.torch.Optimizer, "
                "or pass name and client to read a table that exists"
            )
        return weight.rows(ids, self.training, self.padding_idx)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        before = self._table_weight
        super()._apply(fn, *args, **kwargs)
        # A move to or from some devices makes a new parameter.
        if before is not None and self._table_weight is None:
            self.weight = TableWeight(before.table, self.weight, before.trains)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        weight = self._table_weight
        if weight is not None:
            save_table(weight, f"{prefix}weight", destination, keep_vars)
        self._without_table(super()._save_to_state_dict, destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        key, errors = f"{prefix}weight", arguments[-1]
        if (weight := self._table_weight) is not None:
            errors.extend(filter(None, [load_table(weight, key, state)]))
        elif self._reader is not None and key in state:
            errors.append(
                f"{key} is of a module that reads the servers' table {self.name!r}; leave it out, "
                "or make the module without a client."
            )
        if weight is not None or self._reader is not None:
            state = {name: state[name] for name in state if name not in (key, f"{key}.ids")}
        self._without_table(super()._load_from_state_dict, state, prefix, *arguments)

    def _without_table(self, method: Callable[..., None], *arguments: Any) -> None:
        """Leaves a subclass's own parameters and buffers to PyTorch."""
        parameters, weight = self._parameters, self._table_weight
        self.__dict__["_parameters"] = {n: p for n, p in parameters.items() if p is not weight}
        try:
            method(*arguments)
        finally:
            self.__dict__["_parameters"] = parameters


def _is_blank(weight: TableWeight) -> bool:
    return isinstance(weight.table, LocalTable) and weight.table.rows is None


class Embedding(RemoteRows):
    """torch.nn.Embedding with its rows on the servers. Results are on the device of the ids.

    `num_embeddings` may be None, which accepts any 64-bit id. The row of `padding_idx` starts as
    zeros, and is not trained. The table takes the module's name in its model unless it is given
    one. With `name` and `client`, the module reads an existing table, and has no weight.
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
        settings = TableSettings(num_embeddings, embedding_dim, padding_idx, name, table_options)
        super().__init__(settings, client)

    def forward(self, input: Tensor) -> Tensor:
        return self._rows(input)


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
        settings = TableSettings(num_embeddings, embedding_dim, padding_idx, name, table_options)
        super().__init__(settings, client)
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
