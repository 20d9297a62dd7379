"""The client of a script that was given none."""

import atexit
import functools
import os
from typing import Any

from .. import _native
from .._client import Client
from .._errors import InvalidArgumentError
from .._job import Job, find_job
from .._server import Server


class _SoloClient(Client):
    """Keeps its own server alive."""

    def __init__(self) -> None:
        self._server = Server(trainers=1)
        super().__init__(self._server.address, rank=0)


def join_job() -> Client:
    """Connects to the job's servers. If it has none, rank 0 hosts one."""
    job = find_job()
    if job.world == 1 and not job.servers and not _checkpoint_options():
        return _SoloClient()
    return _client_of_this_rank()


@functools.cache
def _client_of_this_rank() -> Client:
    """A second one would shut out the first."""
    job, server = find_job(), None
    servers = job.servers or [_meeting_point(job)]
    if job.rank == 0 and not job.servers:
        listen = _native.listen_address_for(servers[0])
        server = Server(listen, trainers=job.world, **_checkpoint_options())
        servers = [server.address] if job.world == 1 else servers
    client = Client(servers, rank=job.rank)
    atexit.register(_leave_job, client, server)
    return client


def _checkpoint_options() -> dict[str, Any]:
    folder = os.environ.get("SLUICE_CHECKPOINT_DIR")
    every = os.environ.get("SLUICE_CHECKPOINT_EVERY") or "0"
    if not folder:
        return {}
    if not every.isdecimal():
        raise InvalidArgumentError(f"SLUICE_CHECKPOINT_EVERY is {every!r}, not a number of steps")
    return {"checkpoint_dir": folder, "checkpoint_every": int(every), "server_count": 1}


def _meeting_point(job: Job) -> str:
    if job.world == 1:
        return "127.0.0.1:0"
    if not job.coordinator:
        raise InvalidArgumentError(
            f"this job of {job.world} trainers has no servers; set SLUICE_SERVERS, or "
            "SLUICE_COORDINATOR to the HOST:PORT at which rank 0 can host one"
        )
    # A job on one host stays on loopback, which needs no token, whatever host it was given.
    if os.environ.get("LOCAL_WORLD_SIZE") == str(job.world):
        return "127.0.0.1:" + job.coordinator.rpartition(":")[2]
    return job.coordinator


def _leave_job(client: Client, server: Server | None) -> None:
    if not _native.forked():
        _native.finish_if_exit_succeeds(
            client._handle if client._finalizer.alive else None,
            server._handle if server else None,
        )
