"""The client of a script that was given none."""

import atexit
import os
import sys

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
    if job.world == 1 and not job.servers:
        return _SoloClient()
    servers = job.servers or [_meeting_point(job)]
    hosts = job.rank == 0 and not job.servers
    server = Server(servers[0], trainers=job.world) if hosts else None
    client = Client(servers, rank=job.rank)
    atexit.register(_leave_job, client, server)
    return client


def _meeting_point(job: Job) -> str:
    if not job.coordinator:
        raise InvalidArgumentError(
            f"this job of {job.world} trainers has no servers; set SLUICE_SERVERS, or "
            "SLUICE_COORDINATOR to the HOST:PORT at which rank 0 can host one"
        )
    # torchrun names the host even when all ranks are on it, and loopback needs no token.
    if os.environ.get("LOCAL_WORLD_SIZE") == str(job.world):
        return "127.0.0.1:" + job.coordinator.rpartition(":")[2]
    return job.coordinator


def _leave_job(client: Client, server: Server | None) -> None:
    # A script that crashed must not look finished to the other trainers.
    if _native.forked() or hasattr(sys, "last_value"):
        return
    if client._finalizer.alive:
        with client:
            client.finish()
    if server is not None:
        with server:
            server.wait_for_job()
