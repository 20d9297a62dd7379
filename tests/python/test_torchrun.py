"""Real torchrun agents, on hosts whose own names resolve to 127.0.1.1."""

import sys

import pytest
from hosts import two_hosts
from waiting import wait_until

# Writes its sum to a file. Before the crash, it then stays in the ring until that fails.
WORKER = """
import pathlib, sys, time
import numpy as np
import sluice

folder, job = pathlib.Path(sys.argv[1]), sluice.find_job()
phase = "after" if (folder / "crashed").exists() else "before"
with sluice.Communicator(timeout=60) as ring:
    total = ring.all_reduce(np.array([10**ring.rank])).item()
    (folder / f"{phase}-{ring.rank}").write_text(f"restart {job.restart}, sum {total}")
    while phase == "before":
        ring.barrier()
        time.sleep(0.05)
"""


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as both:
        yield both


@pytest.fixture
def torchrun(torch, package_dir):
    """Starts an agent on a host."""

    def start(host, flags, *program, **variables):
        # Debian 12's torchrun cannot parse its own defaults for --redirects and --tee.
        flags += " --nproc_per_node=2 --redirects=1 --tee=1 --monitor_interval=0.1 --no_python"
        command = [sys.executable, "-m", "torch.distributed.run", *flags.split(), *program]
        return host.start(*command, PYTHONPATH=package_dir, OMP_NUM_THREADS=1, **variables)

    return start


def test_a_standalone_job_needs_no_token(hosts, torchrun, bin_dir):
    check = [bin_dir / "sluice", "check", "--device=cpu", "--max-bytes=1KiB", "--timeout=30"]
    assert "ring of 2 over Gloo" in torchrun(hosts[0], "--standalone", *check).finish()


def test_the_ring_forms_again_after_one_node_crashes(hosts, torchrun, tmp_path):
    def start_agent(node):
        flags = f"--nnodes=2 --node_rank={node} --master_addr=alpha --max_restarts=1"
        worker = [sys.executable, "-c", WORKER, tmp_path]
        return torchrun(hosts[node], flags, *worker, SLUICE_TOKEN="secret")

    def results(phase):
        return [file.read_text() for file in sorted(tmp_path.glob(f"{phase}-*"))]

    survivor, victim = start_agent(0), start_agent(1)
    formed = ["restart 0, sum 1111"] * 4
    wait_until(lambda: results("before") == formed or survivor.process.poll() is not None)
    assert results("before") == formed

    (tmp_path / "crashed").touch()
    victim.kill()
    replacement = start_agent(1)
    survivor.finish()
    replacement.finish()
    assert results("after") == ["restart 1, sum 1111"] * 2 + ["restart 0, sum 1111"] * 2


TRAINER = """
import torch, sluice.torch

model = torch.nn.Linear(2, 1)
optimizer = sluice.torch.Optimizer(model, sluice.SGD(lr=0.1))
model(torch.ones(2)).sum().backward()
optimizer.step()
"""


def test_rank_zero_hosts_a_server_that_the_other_host_reaches(hosts, torch, package_dir):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "alpha", "MASTER_PORT": 29500, "SLUICE_TOKEN": "secret"}
    ranks = [
        host.start(sys.executable, "-c", TRAINER, RANK=rank, PYTHONPATH=package_dir, **job)
        for rank, host in enumerate(hosts)
    ]
    for rank in ranks:
        rank.finish()
