"""A 64 MiB gradient in, SGD, and the weights out: Sluice beside PyTorch RPC.

Usage: python bench/peers/torch_rpc.py [SLUICE]
"""

import os
import sys
from multiprocessing.queues import SimpleQueue

import torch
from common import (
    DEFAULT_SLUICE,
    ELEMENTS,
    RATE,
    REPEATS,
    free_port,
    median_seconds,
    report,
    sluice_bench,
)
from torch.distributed import rpc

held: dict[str, torch.Tensor] = {}

# TensorPipe's multiplexed channel spreads a tensor over several sockets. The better one counts.
OVER_TCP = (["basic"], ["mpt_uv", "basic"])


def push_pull(gradient: torch.Tensor) -> torch.Tensor:
    return held["weights"].add_(gradient, alpha=-RATE)


def run(rank: int, port: int, channels: list[str] | None, results: "SimpleQueue[float]") -> None:
    held["weights"] = torch.zeros(ELEMENTS)
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://127.0.0.1:{port}",
        _transports=["uv"] if channels else None,
        _channels=channels,
    )
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 1:
        gradient = torch.ones(ELEMENTS)

        def step() -> None:
            held["weights"] = rpc.rpc_sync("rank0", push_pull, args=(gradient,))

        seconds = median_seconds(step)
        if not torch.equal(held["weights"], gradient * -RATE * (REPEATS + 2)):
            raise RuntimeError("PyTorch RPC gave the wrong weights")
        results.put(seconds)
    rpc.shutdown()


def measure(channels: list[str] | None) -> float:
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(run, args=(free_port(), channels, results), nprocs=2)
    return float(results.get())


def main() -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    sluice = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_SLUICE
    ours = sluice_bench([sluice, "bench"], ["pushpull_64mib", "shm_pushpull_64mib"])
    over_tcp = min(measure(channels) for channels in OVER_TCP)
    report("over TCP", ours["pushpull_64mib"]["seconds"], "PyTorch RPC", over_tcp)
    report("on one host", ours["shm_pushpull_64mib"]["seconds"], "PyTorch RPC", measure(None))


if __name__ == "__main__":
    main()
