import contextlib
import re
import shutil
import signal
import socket
import subprocess

import pytest
from servers import METRICS, metrics_page, read_metrics
from waiting import PATIENCE, wait_until

ODD_TABLE = """
[[tables]]
name = 'a "b" \\ {c} é'
width = 2
optimizer = { type = "sgd", lr = 0.1 }
"""


def test_bytes_requests_and_errors_match_the_traffic(start_pserver, sluice_command, tensor_file):
    server = start_pserver(*METRICS)
    to = ["--servers", server.address]
    for name in "abc":
        assert sluice_command("put", name, tensor_file, *to).returncode == 0
    assert sluice_command("get", "a", tensor_file, *to).returncode == 0
    assert sluice_command("put", "d", tensor_file, "--fluid", *to).returncode == 0
    assert sluice_command("get", "none", tensor_file, "--fluid", *to).returncode == 1
    metrics = read_metrics(server.log())
    assert metrics['sluice_received_bytes_total{op="put"}'] == 12000
    assert metrics['sluice_sent_bytes_total{op="get"}'] == 4000
    assert metrics['sluice_request_duration_seconds_count{op="put"}'] == 3
    assert metrics['sluice_request_duration_seconds_bucket{op="put",le="100"}'] == 3
    assert metrics['sluice_request_duration_seconds_sum{op="put"}'] > 0
    assert metrics['sluice_request_errors_total{op="put"}'] == 0
    assert 4000 < metrics['sluice_received_bytes_total{op="fluid"}'] < 4200
    assert metrics['sluice_request_errors_total{op="fluid"}'] == 1
    assert metrics["sluice_memory_bytes"] >= 16000
    assert "sluice_step" not in metrics


def test_a_frozen_trainer_shows_as_holding_up_the_step(start_pserver, start_trainer, status_of):
    server = start_pserver(*METRICS, "--trainers", 2, "--heartbeat-timeout", PATIENCE)
    slow = [start_trainer([server], rank) for rank in range(2)][1]
    wait_until(lambda: read_metrics(server.log())["sluice_step"] >= 3)
    slow.send_signal(signal.SIGSTOP)
    waited = 'sluice_trainer_waited_seconds_total{rank="0"}'
    before = read_metrics(server.log())[waited]
    wait_until(lambda: read_metrics(server.log())[waited] > before + 1)
    metrics = read_metrics(server.log())
    step = metrics["sluice_step"]
    assert [metrics[f'sluice_trainer_steps{{rank="{r}"}}'] for r in "01"] == [step + 1, step]
    assert [metrics[f'sluice_trainer_holding_up{{rank="{r}"}}'] for r in "01"] == [0, 1]
    assert metrics["sluice_staleness_steps"] == metrics['sluice_trainers{state="waiting"}'] == 1
    assert metrics["sluice_update_duration_seconds_count"] == step
    tables = status_of(server)["tables"]
    assert sum(table["rows"] for table in tables) >= 7
    assert all(metrics[f'sluice_table_rows{{table="{t["name"]}"}}'] == t["rows"] for t in tables)
    slow.send_signal(signal.SIGCONT)
    held_up = 'sluice_trainer_held_up_seconds_total{rank="1"}'
    wait_until(lambda: read_metrics(server.log())[held_up] > metrics[held_up] + 0.5)


@pytest.fixture
def odd_server(start_pserver, tmp_path):
    (tmp_path / "odd.toml").write_text(ODD_TABLE)
    flags = ["--config", tmp_path / "odd.toml", "--checkpoint-dir", tmp_path / "saved"]
    return start_pserver(*METRICS, "--trainers", 2000, *flags)


def test_names_stay_text_and_series_are_bounded(odd_server):
    metrics = read_metrics(odd_server.log())
    assert metrics[r'sluice_table_rows{table="a \"b\" \\ {c} é"}'] == 0
    assert all(name.startswith("sluice_") for name in metrics)
    assert sum(name.startswith("sluice_trainer_steps") for name in metrics) == 1024
    assert metrics['sluice_trainers{state="absent"}'] == 2000


@pytest.mark.skipif(
    not shutil.which("promtool"), reason="needs promtool, of the package prometheus"
)
def test_promtool_accepts_the_page(odd_server):
    command = ["promtool", "check", "metrics"]
    result = subprocess.run(
        command, input=metrics_page(odd_server.log()), capture_output=True, text=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_silent_and_odd_connections_do_not_stop_a_scrape(start_pserver):
    server = start_pserver(*METRICS)
    address = ("127.0.0.1", int(re.search(r":(\d+)/metrics", server.log())[1]))
    with contextlib.ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(socket.create_connection(address))
        for request, code in [
            (b"GET /metrics?a=b HTTP/1.0\n\n", b"200"),
            (b"GET /other HTTP/1.1\r\n\r\n", b"404"),
            (b"POST /metrics HTTP/1.1\r\n\r\n", b"405"),
            (b"\xff\r\n\r\n", b"400"),
            (b"a" * 16384, b"431"),
        ]:
            connection = stack.enter_context(socket.create_connection(address, PATIENCE))
            connection.sendall(request)
            assert connection.recv(100).split()[1] == code
        assert server.stop() == 0


def test_an_address_that_cannot_be_served_is_named(bin_dir):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        in_use = f"127.0.0.1:{taken.getsockname()[1]}"
        for address, cause in [
            (in_use, f"{in_use}: Address already in use"),
            ("9170", "has no port"),
        ]:
            command = [bin_dir / "pserver", "--listen", "127.0.0.1:0", "--metrics-listen", address]
            result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
            assert result.returncode == 1
            assert "cannot serve metrics" in result.stderr and cause in result.stderr


def test_a_server_without_credentials_keeps_its_metrics_on_loopback(bin_dir):
    command = [bin_dir / "pserver", "--listen", "127.0.0.1:0", "--metrics-listen", "0.0.0.0:0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1
    assert "--insecure" in done.stderr
