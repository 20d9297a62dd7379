import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from .._client import Client
from .._errors import InvalidArgumentError, choose
from .._variables import as_ids
from ._bags import pool_rows
from ._callers import F, compiler_is, eagerly
from ._feature import Feature
from ._lookup import look_up
from ._rows import Rows, all_ids
from ._table import LocalTable, TableReader, TableSettings, check_size
from ._table_state import load_table, save_table
from ._table_weight import NO_MAX_NORM, TableWeight
from ._team import live_optimizers

T = TypeVar("T", bound="RemoteRows")
Plan = tuple[Feature, Callable[[Tensor], Tensor] | None]
"""What to look up for a module, and what to do with the result, if anything."""

_TABLE_OPTIONS = [
    name
    for name, parameter in inspect.signature(Client.declare_table).parameters.items()
    if parameter.kind == parameter.KEYWORD_ONLY and name not in ("height", "padding_id")
]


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

    def _has_table(self) -> bool:
        return self._reader is not None or self._table_weight is not None

    def _feature_of(self, ids: Tensor) -> Feature:
        """For a row for each id. Requires a table."""
        if self.max_norm is not None:
            raise RuntimeError(NO_MAX_NORM)
        ids = ids if ids.dtype is torch.int64 else as_ids(ids)
        count = ids.numel()
        given = ids, ids.device, count, tuple(ids.shape), count
        if (weight := self._table_weight) is None:
            reader: Any = self._reader
            return Feature(reader, None, True, self._follows_model.dtype, self.padding_idx, *given)
        if _is_blank(weight):
            _find_optimizer(weight)
        dtype, trains = weight.dtype_and_trains()
        learner = weight if trains and torch.is_grad_enabled() else None
        # Only training with a gradient counts as use.
        read_only = learner is None or not self.training
        return Feature(weight.table, learner, read_only, dtype, self.padding_idx, *given)

    def _plan(self, *arguments: Any) -> Plan:
        """Takes the arguments of `forward`. Requires a table."""
        raise NotImplementedError

    def _with_plain_weight(self, *arguments: Any) -> Tensor:
        """What `forward` gives once an ordinary parameter has taken the table's place."""
        raise NotImplementedError

    def _look_up(self, *arguments: Any) -> Tensor:
        if not self._has_table():
            return self._with_plain_weight(*arguments)
        feature, finish = self._plan(*arguments)
        (result,) = look_up([feature])
        return result if finish is None else finish(result)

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


def _find_optimizer(weight: TableWeight) -> None:
    """A new table may have been added to a model that is being trained."""
    for optimizer in live_optimizers():
        if any(parameter is weight for parameter in optimizer._model.parameters()):
            optimizer._follow_model()
    if _is_blank(weight):
        raise RuntimeError(
            "this embedding has no server yet; give its model to sluice.torch.Optimizer, "
            "or pass name and client to read a table that exists"
        )


def outside_graphs(function: F) -> F:
    """For what reads a table."""
    # Inside torch.compile, some versions of PyTorch claim to be exporting.
    exporting = compiler_is("exporting") and not compiler_is("dynamo_compiling")
    if exporting or getattr(torch.jit, "is_tracing", bool)():
        raise RuntimeError("a graph cannot hold a table; convert it with sluice.torch.to_plain")
    return eagerly(function)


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
        return outside_graphs(RemoteRows._look_up)(self, input)

    def _with_plain_weight(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return torch.nn.functional.embedding(input, self.weight, self.padding_idx, self.max_norm)

    def _plan(self, input: Tensor) -> Plan:  # type: ignore[override]
        return self._feature_of(input), None


class EmbeddingBag(RemoteRows):
    """torch.nn.EmbeddingBag with its rows on the servers. See Embedding.

    With `pool_on_servers`, the servers sum the bags, so that one row travels for each bag. The last
    bits of the sums then depend on the number of servers.
    """

    pool_on_servers = False

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        pool_on_servers: bool = False,
        sparse: bool = True,
        name: str | None = None,
        client: Client | None = None,
        **table_options: Any,
    ) -> None:
        settings = TableSettings(num_embeddings, embedding_dim, padding_idx, name, table_options)
        super().__init__(settings, client)
        choose("mode", mode, ("sum", "mean") if pool_on_servers else ("sum", "mean", "max"))
        self.mode, self.pool_on_servers = mode, pool_on_servers
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        return outside_graphs(RemoteRows._look_up)(self, input, offsets, per_sample_weights)

    def _with_plain_weight(  # type: ignore[override]
        self, input: Tensor, offsets: Tensor | None, per_sample_weights: Tensor | None
    ) -> Tensor:
        return torch.nn.functional.embedding_bag(
            input,
            self.weight,
            offsets,
            self.max_norm,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )

    def _plan(  # type: ignore[override]
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Plan:
        feature, weights = self._feature_of(input), per_sample_weights
        if self._needs_each_row(weights):
            return feature, lambda rows: pool_rows(
                rows,
                input,
                offsets,
                self.padding_idx,
                mode=self.mode,
                per_sample_weights=weights,
                include_last_offset=self.include_last_offset,
            )
        feature.cut_into_bags(self.mode, offsets, self.include_last_offset, weights)
        feature.pools_on_servers = self.pool_on_servers
        return feature, None

    def _needs_each_row(self, weights: Tensor | None) -> bool:
        """Whether backward does, so that PyTorch must pool them."""
        learns_weights = weights is not None and weights.requires_grad and torch.is_grad_enabled()
        return learns_weights or self.mode not in ("sum", "mean")
