"""The shared-memory path between separate processes."""

import os
import stat
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

np = pytest.importorskip("numpy")

OWN_PROCESSES = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]


def segment_modes(pid):
    modes = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:sluice" in os.readlink(fd):
                modes.append(stat.S_IMODE(fd.stat().st_mode))
    return modes


@pytest.fixture
def start_server(bin_dir):
    with ExitStack() as stack:

        def start(*prefix):
            command = [*prefix, bin_dir / "pserver", "--listen", "127.0.0.1:0"]
            server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
            stack.callback(server.kill)
            line = next(line for line in server.stderr if b"listening on" in line)
            return server, line.split()[-1].decode()

        yield start


def test_a_server_in_a_container_falls_back_to_sockets(start_server, bin_dir, tmp_path):
    if subprocess.run([*OWN_PROCESSES, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs a process namespace")
    _, address = start_server(*OWN_PROCESSES)
    values = np.arange(8_000_000, dtype=np.int32)
    np.save(tmp_path / "in.npy", values)
    for verb, name in (("put", "in.npy"), ("get", "out.npy")):
        command = [bin_dir / "sluice", verb, "w", tmp_path / name, "--servers", address]
        subprocess.run(command, check=True, capture_output=True, timeout=120)
    assert np.array_equal(np.load(tmp_path / "out.npy"), values)


def test_segments_are_private_and_leave_nothing_after_sigkill(start_server, sluice):
    before = set(os.listdir("/dev/shm"))
    server, address = start_server()
    with sluice.Client(address) as client:
        for _ in range(50):
            client.put("w", np.zeros(4_000_000, np.float32))
            if segment_modes(server.pid):
                break
        assert set(segment_modes(server.pid)) == {0o600}
        server.kill()
        server.wait()
    assert set(os.listdir("/dev/shm")) <= before
