import os
import signal
import subprocess

import pytest
from traces import named, read_trace
from waiting import PATIENCE, wait_until


def calls_seen_twice(trace, trainer, server):
    """The trainer's requests from the time in which that server recorded too."""
    served = [span["ts"] for span in named(trace[server], trainer, "train")]
    calls = named(trace.get(trainer, {}), server, "train") if served else []
    return [call for call in calls if min(served) < call["ts"] and call["end"] < max(served)]


def assert_nested(spans):
    ends = []
    for span in spans:
        ends = [end for end in ends if end > span["ts"]]
        assert all(span["end"] <= end for end in ends)
        ends.append(span["end"])


@pytest.fixture
def record(sluice_command, tmp_path):
    def run(*servers, seconds=0.5, path=tmp_path / "trace.json", **options):
        flags = ["--servers", ",".join(servers), "--duration", seconds, "--timeout", 5]
        return sluice_command("trace", path, *flags, **options)

    return run


def test_servers_and_trainers_share_one_time_line(
    start_pserver, start_trainer, status_of, record, tmp_path
):
    servers = [start_pserver("--trainers", 2) for _ in range(2)]
    trainers = [start_trainer(servers, rank) for rank in range(2)]
    wait_until(lambda: status_of(servers[1])["step"] > 0)
    names = [f"server {server.address}" for server in servers]

    def trace_of_some_steps():
        result = record(*(server.address for server in servers))
        assert result.returncode == 0, result.stderr
        trace = read_trace(tmp_path / "trace.json")
        trainers = [f"trainer {rank}" for rank in "01"]
        enough = all(len(calls_seen_twice(trace, t, s)) > 3 for t in trainers for s in names)
        return trace if enough else None

    trace = wait_until(trace_of_some_steps)
    assert list(trace) == [*names, "trainer 0", "trainer 1"]
    assert f"pid {trainers[1].pid})" in (tmp_path / "trace.json").read_text()
    for process in trace.values():
        for spans in process.values():
            assert_nested(spans)
    for name in names:
        applied = named(trace[name], "updates", "apply")
        steps = [int(span["args"]["detail"].split()[1]) for span in applied]
        assert steps == list(range(steps[0], steps[0] + len(steps)))
        assert any(named(trace[name], f"trainer {rank}", "wait for the step") for rank in "01")
        served = named(trace[name], "trainer 1", "train")
        for call in calls_seen_twice(trace, "trainer 1", name):
            assert any(call["ts"] < span["ts"] < call["end"] for span in served)
    assert named(trace["trainer 0"], "calls", "between calls")


def test_one_trace_runs_at_a_time_and_ctrl_c_keeps_it(
    start_pserver, start_process, bin_dir, record, sluice_command, tensor_file, tmp_path
):
    server = start_pserver()
    to = ["--servers", server.address]
    command = [bin_dir / "sluice", "trace", tmp_path / "long.json", "--duration", "1h", *to]
    long = start_process(*command, stderr=subprocess.DEVNULL)

    def is_refused():
        nonlocal long
        if long.poll() is not None:  # The short trace came first.
            long = start_process(*command, stderr=subprocess.DEVNULL)
        return "another trace is being recorded" in record(server.address, seconds=0.01).stderr

    wait_until(is_refused)
    assert sluice_command("put", "a", tensor_file, *to).returncode == 0
    long.send_signal(signal.SIGINT)
    assert long.wait(PATIENCE) == 0
    served = read_trace(tmp_path / "long.json")[f"server {server.address}"]
    assert len(named(served, "other clients", "put")) == 1
    assert record(server.address, seconds=0.01).returncode == 0
    assert not read_trace(tmp_path / "trace.json")[f"server {server.address}"]


def test_a_dead_server_is_named_and_the_others_are_kept(
    start_pserver, sluice_command, dead_address, tmp_path
):
    live = start_pserver().address
    flags = ["--servers", f"{dead_address},{live}", "--duration", 0.1, "--timeout", 3]
    result = sluice_command("trace", tmp_path / "trace.json", *flags)
    assert result.returncode == 1 and dead_address in result.stderr
    assert list(read_trace(tmp_path / "trace.json")) == [f"server {live}"]


def test_a_reader_and_a_bad_path_are_refused(start_pserver, record, tmp_path):
    (tmp_path / "reader").write_text("reader")
    writer = {**os.environ, "SLUICE_TOKEN": "writer"}
    server = start_pserver("--read-token-file", tmp_path / "reader", env=writer)
    result = record(server.address, env={**os.environ, "SLUICE_TOKEN": "reader"})
    assert result.returncode == 1 and "read-only token cannot record" in result.stderr
    assert not (tmp_path / "trace.json").exists()
    result = record(server.address, seconds="1h", path=tmp_path / "no" / "trace.json", env=writer)
    assert result.returncode == 1 and "cannot write in the folder" in result.stderr
