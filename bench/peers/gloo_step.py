"""A synchronous step on 64 MiB with 2 and 4 trainers: one pserver beside Gloo's allreduce.

Usage: python bench/peers/gloo_step.py [SLUICE], with step_bench beside SLUICE
"""

import os
import subprocess
import sys
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch
import torch.distributed as dist
from common import DEFAULT_SLUICE, ELEMENTS, RATE, REPEATS, free_port, median_seconds, report


def run(rank: int, world: int, port: int, results: "SimpleQueue[float]") -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // world))
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)
    weights = torch.zeros(ELEMENTS)
    gradient = torch.ones(ELEMENTS)

    def step() -> None:
        # Buckets in flight together use all of Gloo's threads, as DistributedDataParallel does.
        for work in [dist.all_reduce(part, async_op=True) for part in gradient.chunk(4)]:
            work.wait()
        weights.add_(gradient, alpha=-RATE / world)

    seconds = median_seconds(step)
    if not torch.equal(gradient, torch.full_like(gradient, world ** (REPEATS + 2))):
        raise RuntimeError("Gloo gave the wrong sum")
    if rank == 0:
        results.put(seconds)
    dist.destroy_process_group()


def sluice_step(sluice: str, world: int, path: str) -> float:
    program = str(Path(sluice).with_name("step_bench"))
    command = [sluice, "launch", "--servers", "1", "--trainers", str(world), "--", program, path]
    output = subprocess.run(command, check=True, capture_output=True, text=True, timeout=300).stdout
    return float(output.split("seconds")[1].split()[0])


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sluice = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_SLUICE
    for world in (2, 4):
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        torch.multiprocessing.spawn(run, args=(world, free_port(), results), nprocs=world)
        gloo = results.get()
        for path in ("tcp", "shm"):
            report(f"{world} trainers, {path}", sluice_step(sluice, world, path), "Gloo", gloo)


if __name__ == "__main__":
    main()
