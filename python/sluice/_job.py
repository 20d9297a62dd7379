import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from . import _native

Mode = Literal["sync", "async", "ssp", "geo"]
MODES: tuple[Mode, ...] = get_args(Mode)
Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Job:
    """This process's place in a distributed job. An endpoint is HOST:PORT."""

    rank: int = 0
    world: int = 1
    local_rank: int = 0
    servers: Sequence[str] = ()
    """The parameter servers, if the job has any."""
    endpoints: Sequence[str] = ()
    """Every trainer's endpoint by rank, if the launcher gives them."""
    endpoint: str = ""
    coordinator: str = ""
    """Where rank 0 can listen in a job with no servers."""
    id: str = ""
    restart: int = 0
    """How many times the launcher has restarted the job."""
    restart_is_per_host: bool = False
    """Whether `restart` counts only this host's failures, as torchrun's does on several hosts."""


def find_job() -> Job:
    """Reads what `sluice launch`, torchrun, Slurm, Open MPI, Paddle or Kubernetes has set.

    With none of them, the job is this process alone.
    """
    return Job(*_native.find_job())


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """How one end proves itself to the other. Files hold PEM."""

    token: str = field(default="", repr=False)
    """The job's secret. By default, from SLUICE_TOKEN or SLUICE_TOKEN_FILE."""
    ca_file: Path = ""
    """Who signs the other end. Turns on TLS in a client, and mutual TLS in a server."""
    cert_file: Path = ""
    key_file: Path = ""


def credential_options(credentials: Credentials | None) -> dict[str, Any]:
    return {key: os.fspath(value) for key, value in vars(credentials or Credentials()).items()}


def endpoint_list(endpoints: str | Sequence[str]) -> list[str]:
    if isinstance(endpoints, str):
        return [endpoint.strip() for endpoint in endpoints.split(",")]
    return list(endpoints)
