"""What the servers keep of a model besides the parameters that they train.

The other ranks start from it, and `sluice export --torch` reads it. For the model in slot N:

@resume/torch.modelN           JSON that says where each entry of its state_dict is
@resume/torch.modelN.first     The small buffers, joined, as they were when that was written
@resume/torch.modelN.buffers   The same, as they are now
@resume/torch.modelN.at.KEY    A frozen parameter or a large buffer, as bytes
"""

import functools
import json
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._client import Client
from .._errors import Error
from . import _calls
from ._layers import Layers, Slot
from ._limit import fits
from ._rank_state import bytes_of, join_on_host, load_bytes
from ._table_weight import TableWeight
from ._watch import Watch, Watched

_SMALL_BYTES = 1 << 16
Entry = dict[str, Any]


def unwrapped(model: nn.Module) -> nn.Module:
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    model = getattr(model, "_orig_mod", model)
    return unwrapped(model.module) if isinstance(model, wrappers) else model


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _digest(tensor: Tensor) -> int:
    return zlib.crc32(bytes_of(tensor).cpu().numpy().data)


def _always(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor


class ModelRecord:
    def __init__(self, client: Client, slot: int, model: nn.Module) -> None:
        self._client, self._model = client, unwrapped(model)
        self.name = f"@resume/torch.model{slot}"
        self._layers = Layers(self._model)
        self._buffers: list[Slot] = []
        self._last_buffers: Tensor | None = None
        self._layout: list[tuple[Any, ...]] = []
        self.watch = Watch()
        """Has the tensors that are stored one by one."""
        self.has_other_layers = False
        """Whether the model has gained or lost a trained parameter since the record was saved."""

    def load(self, text: Any, trained: Mapping[int, str]) -> None:
        """Takes the values of all that is not `trained`, which has names by parameters' ids."""
        entries = {entry["key"]: entry for entry in json.loads(bytes(text))["tensors"]}
        first: Tensor | None = None
        # Before the first step has ended, rank 0 may already have stored what its forward changed.
        source = "first" if _calls.standing(self._client)[0] == 0 else "buffers"
        for key, (tensor, _) in self._tensors().items():
            entry = entries.get(key, {})
            if id(tensor) in trained or not entry.keys() & {"offset", "stored", "digest"}:
                continue
            if any(entry[field] != own for field, own in self._describe(key, tensor).items()):
                warnings.warn(f"{key} has another shape or dtype on rank 0", stacklevel=4)
            elif "stored" in entry:
                load_bytes(tensor, self._client.get(entry["stored"], device="cpu"))
            elif "offset" in entry:
                if first is None:
                    first = self._client.get(f"{self.name}.{source}", device="cpu")
                load_bytes(tensor, first[entry["offset"] :][: _size(tensor)])
            elif entry["digest"] is not None and entry["digest"] != _digest(tensor):
                raise RuntimeError(
                    f"{key} differs from what rank 0 began with, and the frozen weights are too "
                    "large to send; load the same ones on every rank, or call "
                    "sluice.torch.set_max_copy_bytes"
                )

    def save(self, trained: Mapping[int, str]) -> None:
        """Writes all of it. The JSON comes last, since the other ranks wait for that."""
        owners = {id(tensor): slot for slot, tensor in self._layers.tensors()}
        buffers = set(map(id, self._model.buffers()))
        entries, places, offset, total = [], {}, 0, 0
        self._buffers, self._last_buffers, self.has_other_layers = [], None, False
        edited = self.watch.edited(thorough=True)
        unchanged = {name: one for name, one in self.watch.by_name.items() if name not in edited}
        self.watch.by_name, self._layout = {}, self._layout_now(trained)
        for key, (tensor, persistent) in self._tensors().items():
            if id(tensor) in places:
                pass
            elif id(tensor) in trained:
                places[id(tensor)] = self._place_of_trained(tensor, trained[id(tensor)])
            elif not isinstance(tensor, Tensor) or tensor.is_sparse or tensor.is_meta:
                places[id(tensor)] = {}
            elif id(tensor) in buffers and _size(tensor) <= _SMALL_BYTES:
                places[id(tensor)] = {"offset": offset}
                offset += _size(tensor)
                self._buffers.append(owners[id(tensor)])
            else:
                total += _size(tensor)
                owner = owners.get(id(tensor))
                find = functools.partial(getattr, *owner) if owner else _always(tensor)
                places[id(tensor)] = self._store(key, find, unchanged, fits(total))
            entries.append(
                {**self._describe(key, tensor), "saved": persistent} | places[id(tensor)]
            )
        self._update_buffers()
        if self._last_buffers is not None:
            self._client.put(f"{self.name}.first", self._last_buffers)
        text = json.dumps({"tensors": entries}).encode()
        self._client.put(self.name, torch.frombuffer(bytearray(text), dtype=torch.uint8))

    def update(
        self, trained: Mapping[int, str], await_readers: Callable[[], None], thorough: bool
    ) -> None:
        """Writes what has changed. It first calls `await_readers` if a late rank may need that."""
        if self.has_other_layers or self._layout != self._layout_now(trained):
            await_readers()
            return self.save(trained)
        if edited := self.watch.edited(thorough):
            await_readers()
        for name in edited:
            self._client.put(name, bytes_of(self.watch.by_name[name].find()))
            self.watch.by_name[name].accept()
        self._update_buffers()

    def _layout_now(self, trained: Mapping[int, str]) -> list[tuple[Any, ...]]:
        tensors = self._layers.tensors()
        return [(slot, t.shape, t.dtype) for slot, t in tensors if id(t) not in trained]

    def _update_buffers(self) -> None:
        if not self._buffers:
            return
        joined = join_on_host([getattr(module, name) for module, name in self._buffers])
        if self._last_buffers is None or not torch.equal(joined, self._last_buffers):
            self._client.put(f"{self.name}.buffers", joined)
            self._last_buffers = joined

    def _tensors(self) -> dict[str, tuple[Any, bool]]:
        """By key, with whether the state_dict has each."""
        saved = self._model.state_dict(keep_vars=True)
        known = {id(value) for value in saved.values()}
        found = {key: (value, True) for key, value in saved.items()}
        found |= {n: (b, False) for n, b in self._model.named_buffers() if id(b) not in known}
        return {key.replace("_orig_mod.", ""): value for key, value in found.items()}

    @staticmethod
    def _describe(key: str, tensor: Any) -> Entry:
        if not isinstance(tensor, Tensor):
            return {"key": key, "dtype": type(tensor).__name__, "dims": []}
        return {"key": key, "dtype": str(tensor.dtype)[len("torch.") :], "dims": [*tensor.shape]}

    @staticmethod
    def _place_of_trained(tensor: Tensor, name: str) -> Entry:
        if not isinstance(tensor, TableWeight):
            return {"parameter": name}
        settings = tensor.table.settings
        first = {"seed": settings.options["seed"], "init_scale": settings.init_scale}
        return {"parameter": name, **first, "padding_id": settings.padding}

    def _store(
        self, key: str, find: Callable[[], Tensor], unchanged: dict[str, Watched], small: bool
    ) -> Entry:
        name, tensor = f"{self.name}.at.{key.replace('/', '.')}", find()
        try:
            if small and (name not in unchanged or unchanged[name].tensor is not tensor):
                self._client.put(name, bytes_of(tensor))
        except Error as error:
            if error.code != "RESOURCE_EXHAUSTED":
                raise
            small = False
        if not small:
            return {"digest": _digest(tensor) if self._client.trainers > 1 else None}
        self.watch.by_name[name] = Watched(key, find)
        return {"stored": name}
