"""How Python's values become the C++ library's, and back. PyTorch is imported only on request."""

import functools
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from . import _native
from ._errors import InvalidArgumentError

if TYPE_CHECKING:
    import torch

Array: TypeAlias = Any
"""A NumPy array or a PyTorch tensor. As an input, also whatever NumPy makes an array of."""
Device: TypeAlias = "str | torch.device | None"
"""Where results go. None gives NumPy arrays, and a device gives PyTorch tensors."""
_DLPACK_CUDA = 2
Native: TypeAlias = _native.Tensor | _native.Rows | _native.NcclId


@dataclass(frozen=True, eq=False)
class LoDTensor:
    """An array with levels of offsets that cut its rows into sequences."""

    values: Array
    lod: Sequence[Sequence[int]]


@dataclass(frozen=True, eq=False)
class SelectedRows:
    """`values[i]` belongs to row `rows[i]`. Rows may repeat. Height 0 allows any 64-bit id."""

    rows: Array
    values: Array
    height: int = 0


@dataclass(frozen=True, eq=False)
class Slice:
    """`values` is the part of a published tensor of that `shape` that begins at `offsets`."""

    values: Array
    offsets: Sequence[int]
    shape: Sequence[int]


@dataclass(slots=True, eq=False)
class Lent:
    """A gradient that the library has borrowed already. Only sluice.torch makes one."""

    native: _native.Rows | _native.BagGradient
    gpu: int | None


class NcclId(bytes):
    """The 128 bytes of an ncclUniqueId."""


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_array(value: Array) -> Array:
    if isinstance(value, np.ndarray) or is_torch(value):
        return value
    if is_foreign_gpu_array(value):
        return value
    if hasattr(value, "__dlpack__"):
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError, TypeError):
            # NumPy's DLPack refuses some dtypes, and in older releases read-only arrays.
            if not hasattr(value, "__array__"):
                raise
    return np.asarray(value)


def is_foreign_gpu_array(value: object) -> bool:
    """Whether it is on a CUDA device and belongs to another library, such as CuPy or JAX."""
    device = getattr(value, "__dlpack_device__", None)
    return device is not None and not is_torch(value) and device()[0] == _DLPACK_CUDA


def _borrow_foreign(array: Any, lod: Sequence[Sequence[int]] = ()) -> _native.Tensor:
    try:
        # Its library has the default stream wait for the array's work, and our calls follow that.
        return _native.Tensor.borrow_as_it_is(array.__dlpack__(stream=1), lod)
    except TypeError:
        raise InvalidArgumentError("a GPU array of another library must be contiguous") from None


def as_ids(value: Array) -> Array:
    """As int64. Unsigned 64-bit ids keep their bits."""
    if is_torch(value) and _torch_dtype_name(value.dtype) == "int64":
        return value
    ids = as_array(on_host(value) if is_foreign_gpu_array(value) else value)
    if isinstance(value, list) and ids.dtype == float and all(type(id) is int for id in value):
        # NumPy makes floats of a list in which only some ids are beyond int64.
        ids = np.array([id % (1 << 64) for id in value], np.uint64)
    if math.prod(ids.shape) and not str(ids.dtype).removeprefix("torch.").startswith(("i", "u")):
        raise InvalidArgumentError(f"ids must be integers, not {ids.dtype}")
    return ids.long() if is_torch(ids) else ids.astype(np.int64, copy=False)


def on_host(value: Array) -> Array:
    """Waits for a GPU tensor's current stream."""
    if is_foreign_gpu_array(value):
        return _to_array(_borrow_foreign(value).on_host(), None)
    return value.detach().cpu() if is_torch(value) else value


def name_list(names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"expected several names; write [{names!r}]")
    return list(names)


def checked_mapping(values: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise TypeError(f"expected a mapping from names to values, not {type(values)}")
    return values


def empty_like(array: Array, shape: Sequence[int]) -> Array:
    if is_foreign_gpu_array(array):
        raise InvalidArgumentError("this call makes its result, so pass torch.from_dlpack(array)")
    return array.new_empty(shape) if is_torch(array) else np.empty(shape, array.dtype.name)


def resolve(device: Device) -> "torch.device | None":
    """With the number of the GPU filled in."""
    if device is None:
        return None
    import torch

    chosen = torch.device(device)
    if chosen.type not in ("cpu", "cuda"):
        raise InvalidArgumentError(f"device must be the CPU or a CUDA device, not {chosen}")
    if chosen.type == "cuda" and chosen.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return chosen


def gpu_of(device: "torch.device | None") -> int | None:
    return device.index if device is not None and device.type == "cuda" else None


@functools.cache
def _torch_dtype_name(dtype: "torch.dtype") -> str:
    return str(dtype).removeprefix("torch.")


def _numpy_dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        raise InvalidArgumentError(
            f'NumPy has no {name}; pass device="cpu" for a PyTorch tensor, or import ml_dtypes'
        ) from None


def _to_array(tensor: _native.Tensor, device: "torch.device | None") -> Array:
    dims = tensor.dims()
    if device is None:
        dtype = _numpy_dtype(tensor.dtype())
        return np.empty(dims, dtype) if 0 in dims else tensor.to_numpy().view(dtype)
    import torch

    if (torch_dtype := getattr(torch, tensor.dtype(), None)) is None:
        raise InvalidArgumentError(f"PyTorch {torch.__version__} has no {tensor.dtype()}")
    if 0 in dims:
        return torch.empty(dims, dtype=torch_dtype, device=device)
    return torch.from_dlpack(tensor.to_dlpack()).view(torch_dtype)


class Transfer:
    """Lends one call's arrays to the library, and hands back its results."""

    def __init__(self, device: Device = None) -> None:
        self._device = resolve(device)
        self._gpus: set[int] = set()
        self._outputs: dict[str, Array] = {}
        self._stand_ins: list[tuple[Array, Array]] = []

    def tensor(self, value: Array, lod: Sequence[Sequence[int]] = ()) -> _native.Tensor:
        array = self._dense(value)
        if is_torch(array):
            return self._torch_tensor(array, lod)
        if is_foreign_gpu_array(array):
            return _borrow_foreign(array, lod)
        # Older NumPy releases export few dtypes, but always these.
        name = array.dtype.name
        if name == "complex128":
            return _native.Tensor.borrow(array, name, lod)
        if array.dtype.hasobject or array.itemsize not in (1, 2, 4, 8):
            raise InvalidArgumentError(f"dtype {name} is not supported")
        return _native.Tensor.borrow(array.view(f"i{array.itemsize}"), name, lod)

    def _torch_tensor(self, dense: Array, lod: Sequence[Sequence[int]]) -> _native.Tensor:
        torch = sys.modules["torch"]
        if dense.is_cuda:
            self._gpus.add(dense.get_device())
        name = _torch_dtype_name(dense.dtype)
        exported = dense
        if name == "bool" or name.startswith(("uint", "float8")):
            exported = dense.view(getattr(torch, f"int{8 * dense.element_size()}"))
        return _native.Tensor.borrow(torch.utils.dlpack.to_dlpack(exported), name, lod)

    def rows(self, value: SelectedRows) -> _native.Rows:
        ids = as_ids(value.rows)
        if ids.ndim != 1:
            raise InvalidArgumentError(f"rows must have one dimension, not {ids.ndim}")
        ids = ids.cpu() if is_torch(ids) else ids
        return _native.Rows.wrap(self.tensor(ids), value.height, self.tensor(value.values))

    def variables(self, values: Mapping[str, Any]) -> dict[str, Native]:
        return {name: self._variable(value) for name, value in checked_mapping(values).items()}

    def gradients(self, values: Mapping[str, Any]) -> dict[str, Native | _native.BagGradient]:
        natives: dict[str, Native | _native.BagGradient] = {}
        for name, value in values.items():
            natives[name] = value.native if type(value) is Lent else self._variable(value)
            if type(value) is Lent and value.gpu is not None:
                self._gpus.add(value.gpu)
        return natives

    def output(self, array: Array) -> _native.Tensor:
        """For an array to write to. If it is not contiguous, `finish` copies the result into it."""
        if is_foreign_gpu_array(array) and hasattr(array, "fill"):
            return _borrow_foreign(array)
        if not is_torch(array) and not (isinstance(array, np.ndarray) and array.flags.writeable):
            raise InvalidArgumentError("an output must be a writable array or a tensor")
        dense = self._dense(array)
        self._stand_ins.append((array, dense))
        return self.tensor(dense)

    def outputs(self, out: Mapping[str, Array] | None, names: Sequence[str]) -> dict[str, Native]:
        self._outputs = dict(out or {})
        if unknown := self._outputs.keys() - names:
            raise InvalidArgumentError(f"out has {min(unknown)!r}, which this call does not read")
        return {name: self.output(array) for name, array in self._outputs.items()}

    def options(self, **options: Any) -> dict[str, Any]:
        """Call it after the arrays have been lent."""
        options.update(gpu=gpu_of(self._device), in_place=bool(self._outputs))
        if self._gpus:
            # torch.cuda.current_stream takes many times as long.
            streams = set(map(sys.modules["torch"]._C._cuda_getCurrentRawStream, self._gpus))
            if len(streams) > 1:
                raise InvalidArgumentError("one call cannot follow the streams of several GPUs")
            options["stream"] = streams.pop()
        return options

    def copy_of(self, value: Array) -> Array:
        """In row-major order, beside `value`."""
        dense = self._dense(value)
        return dense.clone() if is_torch(dense) else dense.copy()

    def finish(self) -> None:
        for array, dense in self._stand_ins:
            if is_torch(array):
                _written(array, dense)
            elif dense is not array:
                array[...] = dense

    def results(self, call: _native.Call) -> dict[str, Any]:
        self.finish()
        return {
            name: self._outputs[name]
            if name in self._outputs and isinstance(value, _native.Tensor)
            else self.value(value)
            for name, value in call.results().items()
        }

    @staticmethod
    def _dense(value: Array) -> Array:
        """The same memory if it is in row-major order, and otherwise a copy."""
        if is_torch(value):
            value = _in_own_memory(value)
            ready = value.is_contiguous() and not value.is_neg() and not value.is_conj()
            return value if ready else value.resolve_conj().resolve_neg().contiguous()
        array = as_array(value)
        if is_foreign_gpu_array(array):
            return array
        return np.require(array, array.dtype.newbyteorder("="), ("C", "A"))

    def _variable(self, value: Any) -> Native:
        if isinstance(value, SelectedRows):
            return self.rows(value)
        if isinstance(value, LoDTensor):
            return self.tensor(value.values, [[int(i) for i in level] for level in value.lod])
        if isinstance(value, Slice):
            raise InvalidArgumentError("a Slice can only be published")
        if isinstance(value, NcclId):
            return _native.NcclId.of(bytes(value))
        return self.tensor(value)

    def value(self, value: Native) -> Any:
        if isinstance(value, _native.NcclId):
            return NcclId(value.data())
        if isinstance(value, _native.Rows):
            host = None if self._device is None else resolve("cpu")
            values = _to_array(value.values(), self._device)
            return SelectedRows(_to_array(value.rows(), host), values, value.height())
        array = _to_array(value, self._device)
        return LoDTensor(array, lod) if (lod := value.lod()) else array


def _in_own_memory(tensor: Any) -> Any:
    """A plain tensor of the same elements. Native code would read any other kind's null pointer."""
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor:
        tensor = _unwrapped(tensor)
    elif tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        raise InvalidArgumentError(
            f"pass a sparse tensor as sluice.SelectedRows, or call to_dense() on {tensor.layout}"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise InvalidArgumentError(f"a tensor must be on the CPU or on CUDA, not {tensor.device}")
    if tensor.is_quantized or tensor.is_nested:
        raise InvalidArgumentError("a quantized or nested tensor must be passed as its plain parts")
    return tensor


def _unwrapped(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    if hasattr(tensor, "device_mesh"):
        cuts = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
        if any(ranks > 1 and not placement.is_replicate() for placement, ranks in cuts):
            raise InvalidArgumentError(
                "this rank has only a part of a DTensor; pass its full_tensor() or its to_local(), "
                "or publish it with sluice.torch"
            )
        return _unwrapped(tensor.to_local())
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        raise InvalidArgumentError(
            f"a {type(tensor).__name__} has no elements of its own; pass the tensors inside it"
        )
    return tensor


def _written(tensor: "torch.Tensor", dense: "torch.Tensor") -> None:
    import torch

    own = _in_own_memory(tensor)
    if dense.data_ptr() != own.data_ptr():
        own.copy_(dense)
    elif hasattr(torch.autograd.graph, "increment_version") and not tensor.is_inference():
        # So that autograd notices if it had saved the old values.
        torch.autograd.graph.increment_version(tensor)
