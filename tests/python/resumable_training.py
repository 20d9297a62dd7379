"""Trains a model whose steps depend on random state, buffers, a schedule and Adam's moments, and
prints a digest of it. Usage: resumable_training.py DEVICE [VICTIM@STEP...]

Attempt i of the job kills the i-th victim, "trainer" or "server", in the middle of that step.
"""

import hashlib
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import sluice.torch

ROWS, STEPS = 40, 24


def kill(victim):
    pid = os.getpid()
    if victim == "server":
        launcher = os.getppid()
        siblings = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
        pid = next(int(x) for x in siblings if Path(f"/proc/{x}/comm").read_text() == "pserver\n")
    os.kill(pid, signal.SIGKILL)


def main(device, *kills):
    job = sluice.find_job()
    victim, _, fatal_step = [*kills, ""][job.restart].partition("@")
    torch.manual_seed(job.rank)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1)
    model = nn.Sequential(sluice.torch.Embedding(ROWS, 4, init_scale=1), *layers).to(device)
    optimizer = sluice.torch.Optimizer(model, sluice.Adam(0.05), bucket_bytes=0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    progress = optimizer.resume(scheduler)
    print(f"from step {progress.steps} at {progress.position}", flush=True)
    for step in range(progress.steps, STEPS):
        ids = torch.randint(ROWS, (16,)).to(device)
        optimizer.zero_grad()
        (model(ids).squeeze(1) - ids % 3).square().mean().backward()
        if job.rank == job.world - 1 and str(step) == fatal_step:
            kill(victim)
        optimizer.step(position=b"batch %d" % step)
        scheduler.step()

    table = optimizer.client.get("0", device="cpu")
    tensors = [table.rows, table.values, *model.state_dict().values()]
    digest = hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors))
    print(f"rank {job.rank} digest {digest.hexdigest()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
