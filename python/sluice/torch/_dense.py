import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._client import Client
from .._errors import Error
from .._variables import SelectedRows

# Smaller parameters are compared together, which on a GPU takes one wait in place of many.
_JOINED_BELOW = 1 << 18
_JOINED_BELOW_ON_GPU = 1 << 22


def as_real(tensor: Tensor) -> Tensor:
    """The servers hold a complex number as two, as PyTorch's optimizers do."""
    tensor = tensor.detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def for_wire(gradient: Tensor) -> Tensor | SelectedRows:
    if gradient.is_sparse and (gradient.is_complex() or gradient.sparse_dim() != 1):
        gradient = gradient.to_dense()
    gradient = as_real(gradient)
    if gradient.dtype == torch.float64:
        gradient = gradient.float()
    if not gradient.is_sparse:
        return gradient
    gradient = gradient.coalesce()
    return SelectedRows(gradient.indices()[0], gradient.values())


def _joined(tensors: list[Tensor]) -> Tensor:
    """In one dimension. A lone tensor may share its memory."""
    with torch.no_grad():
        joined = as_real(torch._utils._flatten_dense_tensors(tensors))
    return joined if joined.dim() == 1 else joined.reshape(-1)


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    a, b = (t if t.stride() == (1,) else t.reshape(-1).contiguous() for t in (a, b))
    ends = (x * a.element_size() for x in (a.numel(), a.storage_offset(), b.storage_offset()))
    # PyTorch compares element by element, so wide ones are quicker.
    if a.is_cuda or not a.numel() or any(end % 8 for end in ends):
        return torch.equal(a, b)
    return torch.equal(a.view(torch.int64), b.view(torch.int64))


class DenseWeights:
    """A model's dense parameters, and a copy of what they last got from the servers.

    A write through `.data` leaves no other trace, so only that copy shows what has been edited.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self.parameters: dict[str, Tensor] = {}
        self._copies: list[tuple[list[str], Tensor]] = []
        self._replaced: set[str] = set()

    def add(self, added: dict[str, Tensor], *, as_edits: bool = False) -> None:
        """They must be declared. They take the servers' values, or `as_edits` keep their own."""
        self.parameters.update(added)
        if as_edits:
            self._replaced.update(added)
        else:
            self._load(added, lambda out: self._client.pull(out, out=out))
        self._remember(added)

    def remove(self, names: set[str]) -> None:
        edited = self.edited()
        self.parameters = {n: p for n, p in self.parameters.items() if n not in names}
        self.accept()
        self._replaced = set(edited) - names

    def edited(self) -> list[str]:
        found = set(self._replaced)
        for names, copy in self._copies:
            if (now := self._now(names)) is None or not same_bits(now, copy):
                before = self._split(names, copy)
                found.update(n for n in names if self._differs(n, before[n]).any())
        return sorted(found)

    def send(self, names: list[str]) -> None:
        before = {n: t for some, copy in self._copies for n, t in self._split(some, copy).items()}
        for name in names:
            value = as_real(self.parameters[name])
            if value.element_size() < 4 and name not in self._replaced:
                # The elements that were left alone keep their float32 values.
                exact = self._client.pull([name], device=value.device)[name]
                changed = self._differs(name, before[name]).reshape(value.shape)
                value = torch.where(changed, value.float(), exact)
            self._client.set_parameter(name, value)
        self.accept()

    def accept(self) -> None:
        """Takes the parameters as they are now to be the servers'."""
        self._copies, self._replaced = [], set()
        self._remember(self.parameters)

    def exchange(
        self,
        gradients: dict[str, Any] | None,
        meanwhile: Callable[[], None] = lambda: None,
        **options: Any,
    ) -> None:
        """Pushes, unless `gradients` is None, and loads every parameter.

        `meanwhile` runs once the call has started.
        """

        def read(out: dict[str, Tensor]) -> None:
            call = self._client._start(gradients, [*out], {}, out, None, **options)
            try:
                meanwhile()
            except BaseException:
                call.cancel()
                with contextlib.suppress(Error):
                    call.wait()
                raise
            call.wait()

        try:
            self._load(self.parameters, read)
        finally:
            self._replaced.clear()
            self._refresh_copies()

    def _refresh_copies(self) -> None:
        for names, copy in self._copies:
            now = self._now(names)
            if now is None or (now.shape, now.dtype, now.device) != (
                copy.shape,
                copy.dtype,
                copy.device,
            ):
                return self.accept()
            copy.copy_(now)

    def _now(self, names: list[str]) -> Tensor | None:
        """Those parameters joined, unless they have come to differ in device or dtype."""
        some = [self.parameters[name] for name in names]
        return _joined(some) if len({(p.device, p.dtype) for p in some}) == 1 else None

    @staticmethod
    def _load(parameters: dict[str, Tensor], read: Callable[[dict[str, Tensor]], Any]) -> None:
        own = {name: as_real(p) for name, p in parameters.items()}
        out = {
            name: p if p.dtype == torch.float32 else torch.empty_like(p, dtype=torch.float32)
            for name, p in own.items()
        }
        read(out)
        for name, parameter in own.items():
            if out[name] is not parameter:
                parameter.copy_(out[name])

    def _remember(self, parameters: dict[str, Tensor]) -> None:
        groups: dict[Any, list[str]] = {}
        for name, p in parameters.items():
            small = p.numel() < (_JOINED_BELOW_ON_GPU if p.is_cuda else _JOINED_BELOW)
            key = (p.device, p.dtype) if small else name
            groups.setdefault(key, []).append(name)
        for names in groups.values():
            self._copies.append((names, _joined([parameters[name] for name in names]).clone()))

    def _split(self, names: list[str], copy: Tensor) -> dict[str, Tensor]:
        sizes = [as_real(self.parameters[name]).numel() for name in names]
        if sum(sizes) != len(copy):
            raise RuntimeError(
                f"one of {names} has changed its shape; assign a new torch.nn.Parameter instead"
            )
        return dict(zip(names, copy.split(sizes), strict=True))

    def _differs(self, name: str, before: Tensor) -> Tensor:
        now = as_real(self.parameters[name]).reshape(-1)
        return now != before.to(now)
