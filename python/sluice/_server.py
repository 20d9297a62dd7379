import math
import os
import time

from . import _native
from ._errors import choose
from ._job import MODES, Credentials, Mode, Path, credential_options
from ._log import follow_log
from ._pending import TURN, Resource, wait


class Server(Resource):
    """A parameter server on threads of this process. The options are those of `pserver`.

    With no `trainers` it is a plain variable store. Times are in seconds.
    """

    def __init__(
        self,
        listen: str = "127.0.0.1:0",
        *,
        trainers: int = 0,
        mode: Mode = "sync",
        staleness: int | None = None,
        geo_steps: int | None = None,
        step_timeout: float | None = None,
        heartbeat_timeout: float | None = None,
        threads: int | None = None,
        max_memory_bytes: int | None = None,
        config_file: Path = "",
        checkpoint_dir: Path = "",
        checkpoint_every: int | None = None,
        checkpoint_keep: int | None = None,
        serve: bool = False,
        server_index: int | None = None,
        server_count: int | None = None,
        metrics_listen: str = "",
        trace_dir: Path = "",
        credentials: Credentials | None = None,
        read_token: str = "",
        insecure: bool = False,
        shared_memory: bool = True,
        cluster: Path = "",
        backups: int = 0,
        partitions: int | None = None,
        advertise: str = "",
        failover_timeout: float | None = None,
    ) -> None:
        options = credential_options(credentials) | {
            "listen": listen,
            "trainers": trainers,
            "mode": choose("mode", mode, MODES),
            "staleness": staleness,
            "geo_steps": geo_steps,
            "step_timeout": step_timeout,
            "heartbeat_timeout": heartbeat_timeout,
            "threads": threads,
            "max_memory_bytes": max_memory_bytes,
            "config_file": os.fspath(config_file),
            "checkpoint_dir": os.fspath(checkpoint_dir),
            "checkpoint_every": checkpoint_every,
            "checkpoint_keep": checkpoint_keep,
            "serve": serve,
            "server_index": server_index,
            "server_count": server_count,
            "metrics_listen": metrics_listen,
            "trace_dir": os.fspath(trace_dir),
            "read_token": read_token,
            "insecure": insecure,
            "shared_memory": shared_memory,
            "cluster": os.fspath(cluster),
            "backups": backups,
            "partitions": partitions,
            "advertise": advertise,
            "failover_timeout": failover_timeout,
        }
        self._handle = _native.Server()
        super().__init__(self._handle, self._handle.open(options))
        follow_log()
        self.address: str = self._handle.address()
        """HOST:PORT, with the port that was bound."""
        self.metrics_port: int | None = self._handle.metrics_port() or None
        """The port that was bound for `metrics_listen`."""

    def wait_for_job(self, timeout: float = math.inf) -> bool:
        """Returns whether the job has ended: every trainer finished and left, or it failed."""
        deadline = time.monotonic() + timeout
        while not self._handle.wait(max(0, min(TURN, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                return False
        return True

    def close(self, grace: float = 10) -> None:
        """Stops, giving transfers `grace` seconds, and takes a checkpoint if it has a folder.

        Raises the job's error, or the checkpoint's.
        """
        try:
            if self._finalizer.alive and not _native.forked():
                wait(self._handle.stop(grace))
        finally:
            super().close()


def tune_process_for_transfers() -> None:
    """Lets glibc's malloc keep more freed memory, and turns off Abseil's deadlock detector.

    Both hold for the whole process, and speed up large transfers over TCP a little.
    """
    _native.tune_process_for_transfers()
