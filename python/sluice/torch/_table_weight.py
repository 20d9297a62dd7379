import warnings
from typing import Any

import torch
from torch import Tensor

from ._callers import Caller, eagerly, find_caller
from ._rows import Rows, all_ids
from ._table import LocalTable, Table
from ._table_gradient import TableGradient

_as_plain_tensor = getattr(torch._C, "DisableTorchFunctionSubclass", torch._C.DisableTorchFunction)

_BLIND = (Caller.MOVE, Caller.DDP, Caller.OTHER_OPTIMIZER, Caller.OTHER_ZERO_GRAD)
_VIEWS = {"data", "T", "mT", "H", "mH", "real"}
# These methods need no values, and neither do `is_...` and the properties that are not views.
_WITHOUT_VALUES = {
    *("requires_grad_", "element_size", "get_device", "__dir__"),
    *("_has_compatible_shallow_copy_type", "_is_view", "has_names", "backward", "data_ptr"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "share_memory_"),
}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_BY_POSITION = {"__getitem__", "__setitem__", "embedding", "embedding_bag", "index_select"}
_REFUSED = {"grad", "register_hook", "register_post_accumulate_grad_hook"}
NO_MAX_NORM = "max_norm is not supported; call weight.renorm_ under no_grad before forward"


class _WholeTable(torch.autograd.Function):
    """Gives a copy of all rows, and keeps its gradient for the optimizer."""

    @staticmethod
    def forward(ctx: Any, weight: "TableWeight", rows: Rows) -> Tensor:
        ctx.weight, ctx.ids = weight, rows.ids
        return rows.values.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        if ctx.weight.trains:
            ctx.weight.gradient.add(ctx.ids, gradients[0].detach(), None)
        return None, None


class TableWeight(torch.nn.Parameter):
    """Stands for a table among a model's parameters, and holds none of its rows.

    Its `.grad` has one row for each distinct id that backward reached. Any other use of its values
    reads the whole table, and what is written to them reaches the table.
    """

    table: Table
    gradient: TableGradient
    hides_from_clipping: bool

    def __new__(cls, table: Table, like: Tensor, requires_grad: bool = True) -> "TableWeight":
        empty = like.detach().new_empty(0)
        weight: TableWeight = Tensor._make_subclass(cls, empty, requires_grad)
        weight.table, weight.hides_from_clipping = table, False
        weight.gradient = TableGradient(table.settings.width)
        return weight

    @property
    def trains(self) -> bool:
        with _as_plain_tensor():
            return self.requires_grad

    @property
    def like(self) -> Tensor:
        """An empty tensor with the model's dtype and device."""
        with _as_plain_tensor():
            return self.detach()

    def dtype_and_trains(self) -> tuple[torch.dtype, bool]:
        with _as_plain_tensor():
            return self.dtype, self.requires_grad

    def load(self, values: Tensor, ids: Tensor | None = None) -> None:
        """Replaces all rows."""
        values = values.detach()
        if ids is None:
            self.table.load(Rows(all_ids(len(values)), values))
        else:
            self.table.load(Rows.sorted(ids.to("cpu", torch.int64), values))

    @property
    def grad(self) -> Tensor | None:
        if not self.gradient.exists():
            return None
        caller = find_caller()
        if caller is Caller.MODULE_ZERO_GRAD:
            self.gradient.clear(to_none=False)
            return self.like
        if caller is Caller.OTHER_ZERO_GRAD and self.gradient.stepped:
            self.gradient.clear()
        if caller is Caller.OTHER_OPTIMIZER and isinstance(self.table, LocalTable):
            raise RuntimeError(
                "only a sluice.torch.Optimizer can train a table; for another optimizer, convert "
                "the model with sluice.torch.to_plain"
            )
        if caller is Caller.CLIP_BY_NORM and self.hides_from_clipping:
            warnings.warn(
                "PyTorch's clip_grad_norm_ leaves tables out here, since each rank has other rows "
                "of their gradient; sluice.torch.clip_grad_norm_ takes them in",
                stacklevel=2,
            )
            return None
        if caller in _BLIND:
            return None
        rows = self.gradient.merged(self.like)[1]
        # An empty tensor has no infinity norm.
        return None if caller is Caller.CLIP_BY_NORM and len(rows) == 0 else rows

    @grad.setter
    def grad(self, rows: Tensor | None) -> None:
        if rows is not None:
            self.gradient.replace_rows(rows, self.like)
        elif find_caller() not in _BLIND:
            self.gradient.clear()

    @grad.deleter
    def grad(self) -> None:
        self.gradient.clear()

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        """A table without a height counts as having no rows."""
        settings = self.table.settings
        return torch.Size(
            (0,) if find_caller() in _BLIND else (settings.height or 0, settings.width)
        )

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    ndimension = dim

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    nelement = numel

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.numel() * self.element_size()

    def set_(self, source: Tensor) -> "TableWeight":  # type: ignore[override]
        """PyTorch's does not pass through __torch_function__."""
        self._assign(source)
        return self

    def __hash__(self) -> int:
        """As Tensor's, which is slow to reach through __torch_function__."""
        return id(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        settings = self.table.settings
        return f"TableWeight({settings.height}, {settings.width}, name={settings.name!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableWeight":
        memo[id(self)] = copy = TableWeight(self.table.copy(), self.like, self.trains)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return TableWeight, (self.table.copy(), self.like, self.trains)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, access = kwargs or {}, func.__name__
        is_property = access in ("__get__", "__set__")
        name = getattr(func.__self__, "__name__", "") if is_property else access
        if name == "requires_grad" and access == "__get__" and find_caller() is Caller.DDP:
            return False
        without_values = name in _WITHOUT_VALUES or name.startswith("is_")
        if (name not in _VIEWS if is_property else without_values) or find_caller() in _BLIND:
            with _as_plain_tensor():
                return func(*args, **kwargs)
        if name in _REFUSED:
            raise RuntimeError(
                f"{name} does not work on a table's weight; use it on the module's output, or "
                "read weight.grad after backward"
            )
        if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
            raise RuntimeError(NO_MAX_NORM)
        if access == "__set__":
            return args[0]._assign(args[1])
        target = args[0] if args else next(iter(kwargs.values()))
        in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        detached = name in ("data", "detach") or not torch.is_grad_enabled()

        def values_of(item: Any) -> Any:
            if type(item) in (list, tuple):
                return type(item)(map(values_of, item))
            if not isinstance(item, TableWeight):
                return item
            return eagerly(TableWeight._values)(
                item, name, detached or (in_place and item is target)
            )

        result = func(*values_of(args), **{key: values_of(item) for key, item in kwargs.items()})
        return target if in_place and result is not None and isinstance(target, cls) else result

    def _values(self, use: str, detached: bool) -> Tensor:
        if not self.table.settings.height and use in _BY_POSITION:
            raise RuntimeError(
                "the weight of a table without a height cannot be indexed by id; call the module, "
                "or use the client's lookup and set_rows"
            )
        lent = self.table.lend(self.like)
        if not lent:
            warnings.warn(
                "this table has no height and no rows yet, so its weight is empty; init_scale and "
                "seed decide how its rows start",
                stacklevel=4,
            )
        if detached or not self.trains:
            return lent.values
        values: Tensor = _WholeTable.apply(self, lent)
        return values

    def _assign(self, values: Tensor) -> None:
        lent = self.table.lend(self.like)
        if values.shape != lent.values.shape:
            raise RuntimeError(
                f"a table of shape {tuple(lent.values.shape)} cannot take one of "
                f"{tuple(values.shape)}; make a new module with another name"
            )
        # The earlier tensor keeps its values, for a script that puts it back later.
        lent.values = values.detach().to(lent.values)
