from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, get_args

from . import _native
from ._errors import InvalidArgumentError, choose
from ._job import Credentials, Job, credential_options, endpoint_list, find_job
from ._pending import Resource, wait
from ._variables import (
    Array,
    Device,
    SelectedRows,
    Transfer,
    as_array,
    empty_like,
    gpu_of,
    is_torch,
    resolve,
)

Op = Literal["sum", "mean", "min", "max"]
Backend = Literal["gloo", "nccl", "heterogeneous"]
Collective = Callable[[_native.Tensor, _native.Tensor, dict[str, Any]], _native.Call]


def _op(op: Op) -> int:
    return choose("op", op, get_args(Op))


class Communicator(Resource):
    """Collectives between the ranks of `job`, by default the one that `find_job` gives.

    They run over NCCL if every `device` is a GPU, over Gloo if none is, and over both for a mix.
    The ranks meet at the job's first server, else at their endpoints, else at its coordinator.

    Every rank makes the same calls in the same order, from one thread at a time. A call on a GPU
    is queued on the current stream. A rank that dies, is interrupted, misses a deadline or
    disagrees about a call fails the communicator on every rank; see `reform`.
    """

    def __init__(
        self,
        job: Job | None = None,
        *,
        device: Device = None,
        ring: int = 0,
        timeout: float | None = None,
        heartbeat_timeout: float | None = None,
        credentials: Credentials | None = None,
        insecure: bool = False,
        interface: str = "",
        heterogeneous: bool = False,
        share_gpu: bool = False,
    ) -> None:
        job = job or find_job()
        options = credential_options(credentials) | {
            "rank": job.rank,
            "world": job.world,
            "servers": endpoint_list(job.servers),
            "endpoints": endpoint_list(job.endpoints),
            "coordinator": job.coordinator,
            "job": job.id or None,
            "generation": 0 if job.restart_is_per_host else job.restart,
            "gpu": gpu_of(resolve(device)),
            "ring": ring,
            "timeout": timeout,
            "heartbeat_timeout": heartbeat_timeout,
            "insecure": insecure,
            "interface": interface,
            "heterogeneous": heterogeneous,
            "share_gpu": share_gpu,
        }
        handle = _native.Communicator()
        self._adopt(handle, handle.open(options))

    def all_reduce(self, array: Array, op: Op = "sum", *, timeout: float | None = None) -> Array:
        """Reduces `array` in place, and returns it."""
        return self._dense(self._handle.all_reduce, None, array, op=_op(op), timeout=timeout)

    def broadcast(self, array: Array, root: int = 0, *, timeout: float | None = None) -> Array:
        """Fills `array` with rank `root`'s values, and returns it."""
        return self._dense(self._handle.broadcast, None, array, root=root, timeout=timeout)

    def all_gather(self, array: Array, *, timeout: float | None = None) -> Array:
        """Every rank's array, joined along the first dimension. A scalar counts as one row."""
        array = as_array(array)
        rows, *rest = array.shape or (1,)
        output = empty_like(array, (rows * self.world, *rest))
        return self._dense(self._handle.all_gather, array, output, timeout=timeout)

    def reduce_scatter(
        self, array: Array, op: Op = "sum", *, timeout: float | None = None
    ) -> Array:
        """This rank's equal share of the reduced rows."""
        array = as_array(array)
        rows, *rest = array.shape or (1,)
        if rows % self.world:
            raise InvalidArgumentError(f"{rows} rows cannot be shared among {self.world} ranks")
        output = empty_like(array, (rows // self.world, *rest))
        return self._dense(self._handle.reduce_scatter, array, output, op=_op(op), timeout=timeout)

    def all_reduce_sparse(
        self, rows: SelectedRows, *, merge: bool = False, timeout: float | None = None
    ) -> SelectedRows:
        """Every rank's rows in rank order. `merge` adds up equal rows, and sorts them."""
        transfer = Transfer(rows.values.device if is_torch(rows.values) else None)
        lent = transfer.rows(rows)
        call = self._handle.all_reduce_sparse(lent, transfer.options(merge=merge, timeout=timeout))
        self._wait(call)
        result: SelectedRows = transfer.results(call)["rows"]
        return result

    def barrier(self, *, timeout: float | None = None) -> None:
        """Returns once every rank has called it and has finished its earlier calls."""
        self._wait(self._handle.barrier({"timeout": timeout}))

    def synchronize(self) -> None:
        """Waits for the calls queued on the GPU, and raises if one failed."""
        self._wait(self._handle.synchronize())

    def abort(self, reason: str) -> None:
        """Fails the communicator on every rank. May be called from any thread."""
        self._handle.abort(reason)

    def lost_ranks(self) -> list[int]:
        """The ranks that died, froze or left, if that is why it failed."""
        return self._handle.lost_ranks()

    def reform(self) -> Communicator:
        """After a failure, a new communicator of the ranks that are left. Each must call it."""
        successor, handle = Communicator.__new__(Communicator), _native.Communicator()
        successor._adopt(handle, handle.reform(self._handle))
        return successor

    def _adopt(self, handle: _native.Communicator, opening: _native.Call) -> None:
        super().__init__(handle, opening)
        self._handle = handle
        rank, world, backend = handle.describe()
        self.rank: int = rank
        self.world: int = world
        self.backend: Backend = get_args(Backend)[backend]

    def _wait(self, call: _native.Call) -> None:
        wait(call, lambda: self.abort("it was interrupted"))

    def _dense(
        self, collective: Collective, source: Array | None, output: Array, **options: Any
    ) -> Array:
        transfer = Transfer()
        target = transfer.output(output)
        lent = target if source is None else transfer.tensor(source)
        self._wait(collective(lent, target, transfer.options(**options)))
        transfer.finish()
        return output


def prepare_process_to_share_gpu() -> None:
    """Lets several ranks use one GPU, for trying things out, by setting NCCL_HOSTID.

    Call it before NCCL is first used, and pass `share_gpu` to the Communicator.
    """
    _native.prepare_process_to_share_gpu()
