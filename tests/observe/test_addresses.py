"""Names, IPv6, advertised addresses and real launchers, from end to end."""

import os
import shutil
import socket
import subprocess

import pytest
from servers import free_port
from waiting import PATIENCE

SMALL_CHECK = ["check", "--device", "cpu", "--max-bytes", "4KiB"]


@pytest.fixture(params=["localhost", "[::1]"])
def host(request):
    family = socket.AF_INET6 if ":" in request.param else socket.AF_INET
    try:
        socket.create_server((request.param.strip("[]"), 0), family=family).close()
    except OSError:
        pytest.skip(f"cannot listen on {request.param}")
    return request.param


@pytest.fixture
def run_ranks(start_process, bin_dir):
    """Runs `sluice check` once for each list of flags, all of which must pass."""

    def run(*ranks):
        started = [start_process(bin_dir / "sluice", *SMALL_CHECK, *flags) for flags in ranks]
        assert [process.wait(PATIENCE) for process in started] == [0] * len(ranks)

    return run


def test_a_job_trains_and_forms_a_ring_through_its_server(
    host, start_pserver, start_trainer, run_ranks, sluice_command
):
    server = start_pserver("--trainers", 2, "--metrics-listen", f"{host}:0", listen=f"{host}:0")
    server.address = f"{host}:{server.port}"
    assert sluice_command("health", server.address, "--timeout", 60).returncode == 0
    run_ranks(*(["--servers", server.address, "--rank", rank, "--world", 2] for rank in range(2)))
    trainers = [start_trainer([server], rank, steps=3) for rank in range(2)]
    assert [trainer.wait(PATIENCE) for trainer in trainers] == [0, 0]
    assert server.process.wait(PATIENCE) == 0


def test_a_ring_forms_at_its_own_endpoints(host, run_ranks):
    endpoints = [f"{host}:{free_port()}" for _ in range(2)]
    run_ranks(*(["--endpoints", ",".join(endpoints), "--endpoint", own] for own in endpoints))


def test_a_pod_name_gives_the_server_index(start_pserver, bin_dir):
    start_pserver("--server-index", "sluice-pserver-1", "--server-count", 2)
    pserver = [bin_dir / "pserver", "--listen", "127.0.0.1:0", "--server-count", "2"]
    for name, cause in [
        ("sluice-pserver-37", "37"),
        ("sluice-pserver", "a name such as pserver-0"),
        ("-1", "a number from 0"),
    ]:
        command = [*pserver, f"--server-index={name}"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert result.returncode != 0 and cause in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun, of the package openmpi-bin")
def test_mpirun_gives_rank_and_world(start_pserver, sluice_command):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3]
    environment = {**os.environ, "SLUICE_SERVERS": start_pserver().address}
    result = sluice_command(*SMALL_CHECK, prefix=mpirun, env=environment)
    assert result.returncode == 0, result.stderr
    assert "rank 2 of 3" in result.stdout
