"""What only a process of its own can show: signals, fork, exit, imports and the examples."""

import importlib.util
import re

import pytest
from beside import check_beside
from servers import free_port

INTERRUPTS = """
import signal, socket, time, numpy as np, sluice
from concurrent.futures import ThreadPoolExecutor

def interrupt(wait):
    start = time.monotonic()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        wait()
    except KeyboardInterrupt:
        assert time.monotonic() - start < 60
        print("interrupted")

# The same handler as Ctrl-C's.
signal.signal(signal.SIGALRM, signal.default_int_handler)
server = sluice.Server(trainers=2)
client = sluice.Client(server.address, rank=1)
silent = socket.create_server(("127.0.0.1", 0))
interrupt(lambda: client.get("never", min_version=1))
interrupt(lambda: client.declare("w", np.ones(1, "f"), sluice.SGD()))
interrupt(server.wait_for_job)
interrupt(lambda: sluice.Client("127.0.0.1:%d" % silent.getsockname()[1]))
interrupt(lambda: sluice.Communicator(sluice.Job(world=2, servers=[server.address], id="alone")))

jobs = [sluice.Job(rank, 2, servers=[server.address]) for rank in range(2)]
rings = list(ThreadPoolExecutor().map(sluice.Communicator, jobs))
interrupt(rings[0].barrier)
try:
    rings[1].barrier()
except sluice.Error as error:
    print(error)
assert client.put("still", [1]) == 1
"""


def test_ctrl_c_interrupts_every_kind_of_wait(run):
    output = run("-c", INTERRUPTS)
    assert output.splitlines().count("interrupted") == 6
    assert "rank 0 aborted: it was interrupted" in output


FORKS = """
import os, sys, sluice

def in_child(work):
    if os.fork() == 0:
        work()
        sys.exit()
    assert os.wait()[1] == 0

def use():
    with sluice.Server() as server, sluice.Client(server.address) as client:
        assert client.put("x", [1]) == 1

def refused():
    for call in (lambda: client.get("x"), pending.wait, server.wait_for_job, use):
        try:
            call()
        except sluice.Error as error:
            print(error)

in_child(use)
server = sluice.Server()
client = sluice.Client(server.address)
pending = client.start_get(["x"], min_version=1)
in_child(refused)
client.put("x", [7])
assert pending.wait()["x"] == 7
"""


def test_use_after_fork_is_refused_and_the_parent_goes_on(run):
    assert run("-c", FORKS).count("cannot be used after fork") == 4


def test_exit_is_quiet_with_calls_in_flight(run):
    script = """
import numpy as np, sluice, sys
server = sluice.Server()
client = sluice.Client(server.address)
calls = [client.start_put({"x": np.ones(1 << 22)}), client.start_get(["y"], min_version=1)]
assert "torch" not in sys.modules
"""
    assert run("-c", script) == ""


def test_exit_is_quiet_while_a_daemon_thread_waits(run):
    script = """
import sluice, threading, time
server = sluice.Server()
server._finalizer.detach()
threading.Thread(target=server.wait_for_job, daemon=True).start()

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

last_to_go = Slow()
"""
    assert run("-c", script) == ""


@pytest.mark.parametrize("order", ["sluice, torch, grpc", "grpc, torch, sluice"])
def test_imports_beside_torch_and_grpcio(run, torch, order):
    if not importlib.util.find_spec("grpc"):
        pytest.skip("needs grpcio")
    check_beside(order.split(", "), lambda program: run("-c", program))


def test_remote_scope_example(run):
    output = run("examples/remote_scope.py")
    assert "run7/touched selected_rows" in output and "sum: 7.5" in output


def test_recommender_example_under_torchrun(run, torch, tmp_path):
    torchrun = f"-m torch.distributed.run --nproc_per_node 2 --master_port {free_port()}"
    # Debian 12's torchrun cannot parse its own defaults for these two.
    torchrun += " --redirects=1 --tee=1 --monitor_interval=0.1"
    output = run(*torchrun.split(), "--log_dir", tmp_path, "examples/recommender.py")
    accuracies = [float(text) for text in re.findall(r"of 2: accuracy (\d\.\d+)", output)]
    assert len(accuracies) == 2 and min(accuracies) > 0.95


def test_next_day_example(run, bin_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(bin_dir), prepend=":")
    output = run("examples/next_day.py", tmp_path)
    days = re.findall(r"day \d: (\d+) users, error (\S+)", output)
    assert [users for users, _ in days] == ["500", "499"]
    assert 0 < float(days[0][1]) < 0.05 and float(days[1][1]) < float(days[0][1]) / 10
    assert "17\tno\n18\tyes\n" in output
    exported = (tmp_path / "day2.safetensors").read_bytes()[-499 * (8 + 32) :][: 499 * 8]
    assert list(memoryview(exported).cast("q")) == [user for user in range(500) if user != 17]


def test_follow_weights_example(run, torch):
    output = run("examples/follow_weights.py", launch="--trainers 2")
    assert "[trainer 1] version 5: error 0.0000" in output
