"""A parameter server, variable store and collectives for NumPy and PyTorch."""

from . import _native
from ._client import Client
from ._communicator import Communicator, prepare_process_to_share_gpu
from ._errors import (
    AbortedError,
    DataLossError,
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    NotFoundError,
)
from ._job import Credentials, Job, find_job
from ._optimizers import FTRL, SGD, Adagrad, Adam, AdamW, Optimizer
from ._pending import Pending
from ._results import Progress, Snapshot, VariableInfo
from ._server import Server, tune_process_for_transfers
from ._variables import LoDTensor, NcclId, SelectedRows, Slice

__version__: str = _native.version

__all__ = [
    "FTRL",
    "SGD",
    "AbortedError",
    "Adagrad",
    "Adam",
    "AdamW",
    "Client",
    "Communicator",
    "Credentials",
    "DataLossError",
    "DeadlineExceededError",
    "Error",
    "InvalidArgumentError",
    "Job",
    "LoDTensor",
    "NcclId",
    "NotFoundError",
    "Optimizer",
    "Pending",
    "Progress",
    "SelectedRows",
    "Server",
    "Slice",
    "Snapshot",
    "VariableInfo",
    "find_job",
    "prepare_process_to_share_gpu",
    "tune_process_for_transfers",
]
