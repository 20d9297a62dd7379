"""What a Follower loads versions into: a model, tensors by name, or a function."""

import abc
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._errors import InvalidArgumentError
from .._publishing import Names, Ranges, ranges_by_name
from .._variables import Device, Slice, Transfer, gpu_of, resolve
from ._embedding import RemoteRows
from ._shards import Ranks, left_sharded, own_part
from ._table_state import tables_left_out

Shape = tuple[int, ...]
_HOST = torch.device("cpu")


class Fetched(NamedTuple):
    """One tensor of a fetched version."""

    name: str
    dtype: str
    shape: list[int]
    """Of the whole tensor, of which `dims` have been fetched."""
    dims: list[int]
    first: int
    """The index of the first tensor that is tied to this one, or its own."""
    has_deltas: bool


class MisfitError(Exception):
    pass


class Binding(NamedTuple):
    memory: list[Tensor | None]
    """For each fetched tensor, what to patch or fill, if anything."""
    finish: Callable[[], None]
    """Call it when that memory holds the version."""


class Target(abc.ABC):
    def __init__(self, group: Any) -> None:
        self.ranks = Ranks((), group)
        self.ranges: dict[str, Ranges] = {}
        self.takes_all = True
        """Whether to fetch the variables that `ranges` leaves out too."""
        self.gpu: int | None = None
        # The last version of the tensors that cannot be patched where they are used.
        self._copies: dict[str, Tensor] = {}

    @abc.abstractmethod
    def bind(self, version: _native.FetchedVersion, fetched: list[Fetched]) -> Binding:
        """Changes nothing yet."""

    def _copy_for(
        self,
        version: _native.FetchedVersion,
        fetched: list[Fetched],
        index: int,
        device: torch.device,
        copies: dict[str, Tensor],
    ) -> Tensor:
        """Adds it to `copies`, which replace the earlier ones once the version is loaded."""
        one = fetched[fetched[index].first]
        if one.name not in copies:
            copy, dtype = self._copies.get(one.name), getattr(torch, one.dtype, None)
            if dtype is None or (device == _HOST and not one.has_deltas):
                copy = Transfer(_HOST).value(version.values(index))
            elif copy is None or (copy.dtype, list(copy.shape)) != (dtype, one.dims):
                copy = torch.empty(one.dims, dtype=dtype, device=device)
            copies[one.name] = copy
        return copies[one.name]


class FunctionTarget(Target):
    def __init__(
        self,
        load: Callable[[Iterable[tuple[str, Tensor]]], object],
        names: Names | None,
        device: Device,
        group: Any,
    ) -> None:
        super().__init__(group)
        self._load, self._device = load, resolve(device) or _HOST
        self.gpu = gpu_of(self._device)
        if names is not None:
            self.ranges, self.takes_all = _by_plain_name(ranges_by_name(names)), False

    def bind(self, version: _native.FetchedVersion, fetched: list[Fetched]) -> Binding:
        copies: dict[str, Tensor] = {}
        memory = [
            self._copy_for(version, fetched, i, self._device, copies) for i in range(len(fetched))
        ]

        def finish() -> None:
            self._copies = copies
            self._load([(one.name, copy) for one, copy in zip(fetched, memory, strict=True)])

        return Binding([*memory], finish)


class TensorsTarget(Target):
    """A tensor that has the published dtype is patched where it is. Others are set from a copy."""

    def __init__(self, tensors: Mapping[str, Any], names: Names | None, group: Any) -> None:
        super().__init__(group)
        if isinstance(names, Mapping):
            raise InvalidArgumentError("give slices as sluice.Slice values beside their names")
        self._names = None if names is None else _by_plain_name(ranges_by_name(names)).keys()
        self._tensors, self.ranks = tensors, Ranks(tensors.values(), group)
        parts = self._parts(tensors)
        for name, part in parts.items():
            cut = isinstance(part, Slice)
            spans = zip(part.offsets, part.values.shape, strict=False) if cut else ()
            self.ranges[name] = [(int(begin), int(begin) + size) for begin, size in spans]
            if _local(part).is_cuda:
                self.gpu = _local(part).device.index
        self.takes_all = False

    def _parts(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        parts = {
            name: own_part(value)
            for name, value in _by_plain_name(tensors).items()
            if self._names is None or name in self._names
        }
        for name, part in parts.items():
            if not isinstance(_local(part), Tensor):
                raise InvalidArgumentError(f"{name} is a {type(_local(part))}, not a tensor")
        return parts

    def bind(self, version: _native.FetchedVersion, fetched: list[Fetched]) -> Binding:
        parts = self._parts(self._tensors)
        _check_fit({name: _shape(part) for name, part in parts.items()}, fetched)
        _check_memory(parts, version, fetched)
        return self._bind_parts(parts, version, fetched)

    def _bind_parts(
        self, parts: dict[str, Any], version: _native.FetchedVersion, fetched: list[Fetched]
    ) -> Binding:
        memory: list[Tensor | None] = []
        copies: dict[str, Tensor] = {}
        converted = []
        for index, one in enumerate(fetched):
            own = _local(parts[one.name]) if one.name in parts else None
            if own is not None and list(own.shape) != one.dims:
                raise MisfitError(f"{one.name} is cut in another way than when following began")
            if own is not None and own.dtype != getattr(torch, one.dtype, None):
                converted.append((own, self._copy_for(version, fetched, index, _HOST, copies)))
                own = converted[-1][1]
            memory.append(own)

        def finish() -> None:
            self._copies = copies
            with torch.inference_mode():
                for own, copy in converted:
                    own.copy_(copy)

        return Binding(memory, finish)


class ModelTarget(TensorsTarget):
    """A model that loads its state in a way of its own gets a copy through `load_state_dict`."""

    def __init__(
        self, model: torch.nn.Module, tables: bool, names: Names | None, group: Any
    ) -> None:
        self._model, self._tables = model, tables
        self._loads_itself = any(map(_loads_itself, model.modules()))
        super().__init__(self._state(), names, group)
        self._tensors = {}
        self.takes_all = self._names is None
        if self._names is not None:
            known = self.ranges.keys() | _tables_in(model).keys()
            if unknown := {name for name in self._names if name.removesuffix(".ids") not in known}:
                raise InvalidArgumentError(f"the model has no {min(unknown)}")
            self.ranges = {name: self.ranges.get(name, []) for name in self._names}

    def _state(self) -> dict[str, Any]:
        with tables_left_out(), left_sharded(self._model):
            return self._model.state_dict(keep_vars=True)

    def bind(self, version: _native.FetchedVersion, fetched: list[Fetched]) -> Binding:
        state = self._state()
        parts = self._parts(state)
        shapes = {name: _shape(part) for name, part in parts.items()}
        ignored, table_keys = self._add_tables(shapes, fetched)
        _check_fit(shapes, [one for one in fetched if one.name not in ignored])
        _check_memory(parts, version, fetched)
        own = {id(one) for one in itertools.chain(self._model.parameters(), self._model.buffers())}
        plain = all(id(value) in own and _is_plain(value) for value in state.values())
        if plain and not table_keys and not self._loads_itself:
            return self._bind_parts(parts, version, fetched)

        copies: dict[str, Tensor] = {}
        memory = [
            None if one.name in ignored else self._copy_for(version, fetched, i, _HOST, copies)
            for i, one in enumerate(fetched)
        ]

        def finish() -> None:
            self._copies = copies
            keys = {_native.plain_name(key): key for key in state} | table_keys
            given = {}
            for one, copy in zip(fetched, memory, strict=True):
                if copy is None:
                    continue
                key, part = keys[one.name], parts.get(one.name)
                given[key] = copy
                if part is not None and part is not state[key]:
                    _local(part).copy_(copy)
                    given[key] = state[key]
            with tables_left_out(), left_sharded(self._model):
                self._model.load_state_dict(given, strict=self.takes_all)

        return Binding(memory, finish)

    def _add_tables(
        self, shapes: dict[str, Shape], fetched: list[Fetched]
    ) -> tuple[set[str], dict[str, str]]:
        """Returns the names of the tables that stay as they are, and the keys of the others."""
        ignored, keys = set(), {}
        for name, (key, height, width) in _tables_in(self._model).items():
            ids = f"{name}.ids"
            if not self._tables or width is None or not (self.takes_all or name in self.ranges):
                ignored |= {name, ids}
            elif height:
                shapes[name], keys[name] = (height, width), key
            else:
                rows = next((sum(one.shape[:1]) for one in fetched if one.name == ids), 0)
                shapes |= {name: (rows, width), ids: (rows,)}
                keys |= {name: key, ids: f"{key}.ids"}
        return ignored, keys


def _by_plain_name(values: Mapping[str, Any]) -> dict[str, Any]:
    return {_native.plain_name(name): value for name, value in values.items()}


def _local(part: Any) -> Any:
    return part.values if isinstance(part, Slice) else part


def _shape(part: Any) -> Shape:
    return tuple(part.shape)


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) or hasattr(tensor, "device_mesh")


def _loads_itself(module: torch.nn.Module) -> bool:
    """Whether code other than PyTorch's and ours takes part in its `load_state_dict`."""
    hooks = [
        type(module).load_state_dict,
        type(module)._load_from_state_dict,
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    ]
    for hook in hooks:
        inner = getattr(hook, "hook", None) or getattr(hook, "func", hook)
        if not (getattr(inner, "__module__", None) or "").startswith(("torch.", "sluice.")):
            return True
    return False


def _check_fit(shapes: dict[str, Shape], fetched: list[Fetched]) -> None:
    given = {one.name: tuple(one.shape) for one in fetched}
    if given == shapes:
        return
    name = min(key for key in shapes | given if shapes.get(key) != given.get(key))
    if any(
        f"module.{key}" in b for a, b in [(shapes, given), (given, shapes)] for key in a.keys() - b
    ):
        raise MisfitError("one of them is wrapped, as by DistributedDataParallel; pass its .module")
    if name not in given or name not in shapes:
        raise MisfitError(f"only the {'version' if name in given else 'model'} has {name}")
    raise MisfitError(f"{name} has shape {given[name]} there and {shapes[name]} here")


def _check_memory(
    parts: dict[str, Any], version: _native.FetchedVersion, fetched: list[Fetched]
) -> None:
    """What is one element here must be one there."""
    firsts: dict[object, int] = {}
    for index, one in enumerate(fetched):
        own = _local(parts.get(one.name))
        if own is None or not _is_plain(own) or own.layout is not torch.strided or not own.numel():
            continue
        strides = own.stride()
        if 0 in strides and any(n > 1 and not s for n, s in zip(own.shape, strides, strict=True)):
            raise MisfitError(f"{one.name} is expanded here, so it cannot be written to")
        first = firsts.setdefault((own.data_ptr(), own.shape, strides), index)
        if fetched[first].first != one.first and not version.have_same_values(first, index):
            raise MisfitError(
                f"{fetched[first].name} and {one.name} are tied here, but differ there"
            )


def _tables_in(model: torch.nn.Module) -> dict[str, tuple[str, int | None, int | None]]:
    """The key, height and width of each, by its name. One that is only read has no width."""
    tables = {
        f"{path}.weight".lstrip("."): module
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, RemoteRows) and module._settings is not None
    }
    return _by_plain_name(
        {
            key: (key, table.num_embeddings, None if table._reader else table.embedding_dim)
            for key, table in tables.items()
        }
    )
