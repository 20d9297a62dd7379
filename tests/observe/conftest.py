import json
import socket
import subprocess

import numpy as np
import pytest


@pytest.fixture
def start_process():
    """Starts a program in the background. What still runs when the test ends is killed."""
    started = []

    def start(*command, **popen):
        started.append(subprocess.Popen(list(map(str, command)), text=True, **popen))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def start_trainer(bin_dir, start_process, tmp_path):
    """Starts one of two trainers, which by default goes on until the test ends."""
    data = tmp_path / "train.csv"
    data.write_text("x,word,label\n" + "".join(f"{i},w{i % 7},{i % 2}\n" for i in range(64)))

    def start(servers, rank, steps=10**9):
        job = ["--servers", ",".join(s.address for s in servers), "--rank", rank, "--world", 2]
        model = ["--train", data, "--batch", 4, "--hidden", 4, "--steps", steps]
        return start_process(bin_dir / "trainer", *job, *model)

    return start


@pytest.fixture
def status_of(sluice_command):
    """A server's entry in `sluice status --json`."""

    def look(server):
        result = sluice_command("status", "--servers", server.address, "--json", "--timeout", 60)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)[0]

    return look


@pytest.fixture
def tensor_file(tmp_path):
    """Holds 4000 bytes."""
    np.save(tmp_path / "tensor.npy", np.arange(1000, dtype=np.float32))
    return tmp_path / "tensor.npy"


@pytest.fixture
def dead_address():
    """A port that stays taken, and refuses connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
