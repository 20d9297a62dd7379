from __future__ import annotations

import builtins
import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from . import _native
from ._edits import Edits
from ._errors import InvalidArgumentError, choose
from ._job import MODES, Credentials, Mode, credential_options, endpoint_list, find_job
from ._optimizers import Optimizer, optimizer_options
from ._pending import Pending, Resource, wait
from ._publishing import JointCalls, Publishing
from ._results import Progress, VariableInfo, wait_for_listing
from ._training_call import start_training
from ._variables import Array, Device, SelectedRows, Transfer, checked_mapping, name_list, on_host


class Client(Resource, Edits, Publishing):
    """One program's link to a job's servers. Thread-safe. Closing it cancels the calls in flight.

    `servers` lists every HOST:PORT, in the same order in every client. Without it, the servers and
    the rank come from `find_job`. A client with no rank can do everything but push.

    A value is an array, a LoDTensor, SelectedRows or an NcclId. Results are NumPy arrays, or
    PyTorch tensors on `device`, or are written into `out`. Times are in seconds.

    Large payloads travel in pieces of `chunk_bytes`, and variables of at least `split_bytes` are
    split over the servers. Without `data_sockets`, gRPC carries all that shared memory does not.
    With `local_state`, a synchronous job takes only the checkpoints that a trainer asks for, and
    returns to the last one whenever this trainer restarts.
    """

    def __init__(
        self,
        servers: str | Sequence[str] | None = None,
        *,
        rank: int | None = None,
        timeout: float | None = None,
        credentials: Credentials | None = None,
        connections: int | None = None,
        chunk_bytes: int | None = None,
        split_bytes: int | None = None,
        shared_memory: bool = True,
        data_sockets: bool = True,
        local_state: bool = False,
        wire_dtype: Literal["float32", "float16", "bfloat16"] = "float32",
    ) -> None:
        if servers is None:
            job = find_job()
            servers, rank = job.servers, job.rank if rank is None else rank
            if not servers:
                raise InvalidArgumentError(
                    "no server is known; pass servers, set SLUICE_SERVERS, or use `sluice launch`"
                )
        options = credential_options(credentials) | {
            "servers": endpoint_list(servers),
            "rank": rank,
            "timeout": timeout,
            "connections": connections,
            "chunk_bytes": chunk_bytes,
            "split_bytes": split_bytes,
            "shared_memory": shared_memory,
            "data_sockets": data_sockets,
            "local_state": local_state,
            "wire_dtype": wire_dtype,
        }
        self._handle = _native.Client()
        super().__init__(self._handle, self._handle.open(options))
        self._joint_calls = collections.defaultdict(JointCalls)
        self.rank: int | None = rank
        self.mode: Mode = MODES[self._handle.mode()]
        self.trainers: int = self._handle.trainers()
        """How many trainers the servers expect; 0 for a plain store."""

    # Stored variables. A name is a path such as "run7/w", and reads fall back to parent scopes.

    def put(self, name: str, value: Any, *, timeout: float | None = None) -> int:
        """Stores `value`, and returns its version. The first is 1."""
        return self.start_put({name: value}, timeout=timeout).wait()[name]

    def get(
        self,
        name: str,
        *,
        out: Array | None = None,
        device: Device = None,
        min_version: int = 0,
        timeout: float | None = None,
    ) -> Any:
        """Reads a variable, or a whole table. With `min_version`, waits for that version."""
        outs = None if out is None else {name: out}
        return self.start_get(
            [name], out=outs, device=device, min_version=min_version, timeout=timeout
        ).wait()[name]

    def start_put(
        self, values: Mapping[str, Any], *, timeout: float | None = None
    ) -> Pending[dict[str, int]]:
        """`put` for many variables at once, in the background."""
        transfer = Transfer()
        call = self._handle.put(transfer.variables(values), transfer.options(timeout=timeout))
        names = list(values)
        return Pending(self, call, lambda: {name: call.version(name) for name in names})

    def start_get(
        self,
        names: Iterable[str],
        *,
        out: Mapping[str, Array] | None = None,
        device: Device = None,
        min_version: int = 0,
        timeout: float | None = None,
    ) -> Pending[dict[str, Any]]:
        """`get` for many variables at once, in the background."""
        names, transfer = name_list(names), Transfer(device)
        outputs = transfer.outputs(out, names)
        options = transfer.options(min_version=min_version, timeout=timeout)
        call = self._handle.get(names, outputs, options)
        return Pending(self, call, lambda: transfer.results(call))

    def list(self, scope: str = "") -> builtins.list[VariableInfo]:
        """Everything in `scope` and below it, sorted by name."""
        return wait_for_listing(*self._handle.list(scope))

    def delete(self, name: str) -> None:
        wait(self._handle.delete(name))

    def drop_scope(self, scope: str) -> None:
        wait(self._handle.drop_scope(scope))

    # Training. Pushes and reads take effect in the order of the calls.

    def declare(self, name: str, initial: Array, optimizer: Optimizer) -> None:
        """Creates a float32 parameter, or joins the one that exists if shape and optimizer agree.

        In a synchronous job the values are rank 0's. One that was restored or imported keeps its
        values, and takes the settings that are declared first.
        """
        values = Transfer().tensor(on_host(initial))
        wait(self._handle.declare(name, values, optimizer_options(optimizer)))

    def declare_table(
        self,
        name: str,
        width: int,
        optimizer: Optimizer,
        *,
        height: int = 0,
        init_scale: float = 0.01,
        seed: int = 0,
        admit_after: int = 1,
        evict_after_idle_steps: int = 0,
        max_bytes: int = 0,
        when_full: Literal["refuse", "evict"] = "refuse",
        padding_id: int | None = None,
    ) -> None:
        """Creates or joins a table of float32 rows that appear on first use.

        Height 0 accepts any 64-bit id. A new row is uniform in [-init_scale, init_scale], and
        depends on the seed and its id alone. That of `padding_id` starts as zeros.
        """
        options = {
            "width": width,
            "height": height,
            "init_scale": init_scale,
            "seed": seed,
            "admit_after": admit_after,
            "evict_after_idle_steps": evict_after_idle_steps,
            "max_bytes": max_bytes,
            "padding_id": padding_id,
            "when_full": choose("when_full", when_full, ("refuse", "evict")),
        }
        wait(self._handle.declare_table(name, optimizer_options(optimizer), options))

    def set_learning_rate(self, lr: float, names: Iterable[str] | None = None) -> None:
        """For the named parameters and tables, or for all."""
        chosen = [] if names is None else name_list(names)
        if chosen or names is None:
            wait(self._handle.set_learning_rate(lr, chosen))

    def push(
        self,
        gradients: Mapping[str, Array | SelectedRows],
        *,
        samples: int = 1,
        position: bytes = b"",
        timeout: float | None = None,
    ) -> None:
        """Hands over gradients, named after their parameters, and ends this trainer's step.

        A synchronous step applies the mean of the trainers' gradients, weighted by `samples`.
        `position`, up to 4 KiB, says where the trainer then stands in its data; see `resume`.
        """
        self.start_push(gradients, samples=samples, position=position, timeout=timeout).wait()

    def start_push(
        self,
        gradients: Mapping[str, Array | SelectedRows],
        *,
        samples: int = 1,
        position: bytes = b"",
        end_step: bool = True,
        timeout: float | None = None,
    ) -> Pending[None]:
        """`push` in the background. Without `end_step`, more of the step's gradients follow."""
        options = {
            "samples": samples,
            "position": position,
            "end_step": end_step,
            "timeout": timeout,
        }
        call, _ = start_training(
            self._handle, checked_mapping(gradients), [], {}, None, None, **options
        )
        return Pending(self, call, lambda: None)

    def pull(
        self,
        names: Iterable[str],
        *,
        out: Mapping[str, Array] | None = None,
        device: Device = None,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """Reads dense parameters, all from one step."""
        return self._start(None, name_list(names), {}, out, device, timeout=timeout).wait()

    def push_pull(
        self,
        gradients: Mapping[str, Array | SelectedRows],
        names: Iterable[str] | None = None,
        *,
        lookups: Mapping[str, Array] | None = None,
        samples: int = 1,
        position: bytes = b"",
        out: Mapping[str, Array] | None = None,
        device: Device = None,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """`push` then `pull` in one round trip. `names` defaults to the dense gradients'.

        `lookups` has ids by table, whose rows then come with the results.
        """
        gradients = checked_mapping(gradients)
        if names is None:
            names = (name for name, g in gradients.items() if not isinstance(g, SelectedRows))
        options = {"samples": samples, "position": position, "timeout": timeout}
        return self._start(
            gradients, name_list(names), lookups or {}, out, device, **options
        ).wait()

    def lookup(
        self,
        table: str,
        ids: Array,
        *,
        out: Array | None = None,
        read_only: bool = False,
        timeout: float | None = None,
    ) -> Array:
        """Rows of a table or of a dense parameter, shaped [*ids.shape, width], beside `ids`.

        With `read_only`, it creates no rows and does not count as use.
        """
        outs = None if out is None else {table: out}
        return self.start_lookup(
            {table: ids}, out=outs, read_only=read_only, timeout=timeout
        ).wait()[table]

    def start_lookup(
        self,
        ids: Mapping[str, Array],
        *,
        out: Mapping[str, Array] | None = None,
        read_only: bool = False,
        timeout: float | None = None,
    ) -> Pending[dict[str, Array]]:
        """`lookup` for many tables in one round trip, in the background."""
        return self._start(None, [], ids, out, None, read_only=read_only, timeout=timeout)

    def finish(self) -> None:
        """This trainer pushes no more, and steps go on without it. It can still read."""
        wait(self._handle.finish())

    def wait_for_trainers(self, timeout: float | None = None) -> None:
        """Waits until every trainer has finished, so that reads give the final weights."""
        wait(self._handle.wait_for_trainers({"timeout": timeout}))

    # Recovery. After AbortedError, a trainer makes a new client and resumes.

    def resume(self) -> Progress:
        """Where this trainer must go on from. Call it before the first push."""
        call, progress = self._handle.resume()
        wait(call)
        return Progress(*progress())

    def checkpoint(self, *, full: bool = False, timeout: float | None = None) -> None:
        """Returns when every server has a checkpoint on disk. A `full` one builds on no other."""
        self.start_checkpoint(full=full, timeout=timeout).wait()

    def start_checkpoint(
        self, *, full: bool = False, timeout: float | None = None
    ) -> Pending[None]:
        """`checkpoint` in the background. Between synchronous steps, it saves that very state."""
        call = self._handle.checkpoint({"full": full, "timeout": timeout})
        return Pending(self, call, lambda: None)

    def _start(self, *arguments: Any, **options: Any) -> Pending[dict[str, Array]]:
        return Pending(self, *start_training(self._handle, *arguments, **options))
