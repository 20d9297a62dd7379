"""Checkpoints, as status, metrics and traces show them."""

from servers import METRICS, read_metrics
from traces import named, read_trace
from waiting import wait_until


def test_checkpoints_show_everywhere(
    start_pserver, start_trainer, status_of, sluice_command, tmp_path
):
    saving = [*METRICS, "--trainers", 2, "--checkpoint-dir", tmp_path / "saved"]
    servers = [start_pserver(*saving, "--checkpoint-every", 5) for _ in range(2)]
    server = servers[1]
    assert status_of(server)["checkpoints"]["last"] is None
    assert "sluice_checkpoint_age_seconds" not in read_metrics(server.log())
    for rank in range(2):
        start_trainer(servers, rank)
    last = wait_until(lambda: status_of(server)["checkpoints"]["last"])
    assert last["step"] % 5 == 0 and last["bytes"] > 0
    metrics = read_metrics(server.log())
    assert metrics["sluice_checkpoint_step"] >= last["step"]
    assert metrics["sluice_checkpoint_age_seconds"] <= metrics["sluice_uptime_seconds"] + 1
    assert metrics["sluice_checkpoints_written_total"] >= 1
    assert metrics["sluice_checkpoints_failed_total"] == 0

    def traces_a_save():
        flags = ["--servers", server.address, "--duration", 0.3, "--timeout", 60]
        assert sluice_command("trace", tmp_path / "trace.json", *flags).returncode == 0
        served = read_trace(tmp_path / "trace.json")[f"server {server.address}"]
        return all(named(served, "checkpoints", name) for name in ["snapshot", "write checkpoint"])

    wait_until(traces_a_save)
