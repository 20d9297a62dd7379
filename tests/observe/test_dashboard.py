"""The alert rules and the Grafana dashboard of monitoring/."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from servers import METRICS, metrics_page
from waiting import wait_until

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "monitoring/alerts.yaml"
PANELS = json.loads((ROOT / "monitoring/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]

# For each alert, series that must raise it. HEALTHY has the others. A sample is a quarter minute.
HEALTHY = {
    "sluice_job_failed": "0x120",
    "sluice_step": "0+10x120",
    'sluice_trainers{state="waiting"}': "1x120",
    'sluice_trainer_held_up_seconds_total{rank="3"}': "0+1x120",
    "sluice_memory_bytes": "80x120",
    "sluice_memory_limit_bytes": "100x120",
    "sluice_checkpoint_age_seconds": "600x120",
    "sluice_checkpoint_step": "0x120",
    "sluice_checkpoints_failed_total": "2x120",
    "sluice_cluster_shards_without_backup": "0x116 85x3",
    "sluice_cluster_backups": "1x120",
    "sluice_cluster_arbiter_up": "1x120",
}
TROUBLES = {
    "SluiceJobFailed": {"sluice_job_failed": "0x119 1"},
    "SluiceStepsStopped": {"sluice_step": "0+10x60 600x59"},
    "SluiceStraggler": {'sluice_trainer_held_up_seconds_total{rank="3"}': "0+9x120"},
    "SluiceMemoryRunningOut": {"sluice_memory_bytes": "95x120"},
    "SluiceCheckpointsStopped": {"sluice_checkpoint_age_seconds": "3000+15x120"},
    "SluiceCheckpointFailed": {"sluice_checkpoints_failed_total": "2x100 3x19"},
    "SluiceShardsWithoutBackup": {"sluice_cluster_shards_without_backup": "85x120"},
    "SluiceArbiterDown": {"sluice_cluster_arbiter_up": "1x100 0x19"},
}
ENDED = {
    "sluice_step": "0x120",
    'sluice_trainers{state="waiting"}': "0x120",
    "sluice_checkpoint_age_seconds": "9000+15x120",
}
NO_BACKUPS = {"sluice_cluster_backups": "0x120", "sluice_cluster_shards_without_backup": "256x120"}


@pytest.fixture
def promtool(tmp_path):
    """Runs it on a file, or on one with that content."""
    if not shutil.which("promtool"):
        pytest.skip("needs promtool, of the package prometheus")

    def run(command, content):
        file = content if isinstance(content, Path) else tmp_path / "file.yaml"
        if file is not content:
            file.write_text(json.dumps(content))
        done = subprocess.run(["promtool", *command.split(), file], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_promtool_accepts_the_rules_and_the_panels_queries(promtool):
    assert f"{len(TROUBLES)} rules found" in promtool("check rules", ALERTS)
    rules = [{"record": f"panel{i}", "expr": query} for i, query in enumerate(QUERIES)]
    promtool("check rules", {"groups": [{"name": "panels", "rules": rules}]})


def test_each_trouble_raises_its_own_alert_and_no_other(promtool):
    def case(changes, *alerts):
        series = [
            {"series": name, "values": values} for name, values in (HEALTHY | changes).items()
        ]
        firing = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "30m",
            "exp_samples": [{"labels": f'{{alertname="{one}"}}', "value": 1} for one in alerts],
        }
        return {"interval": "15s", "input_series": series, "promql_expr_test": [firing]}

    cases = [case(changes, alert) for alert, changes in TROUBLES.items()]
    cases += [case({}), case(ENDED), case(NO_BACKUPS)]
    promtool("test rules", {"rule_files": [str(ALERTS)], "tests": cases})


def test_every_query_of_the_manual_has_a_panel():
    listed = re.findall(
        r"^\|[^|`]+\| `(.*sluice_.*)` \|$", (ROOT / "docs/monitoring.md").read_text(), re.M
    )
    shown = {query.replace('{job="$job"}', "") for query in QUERIES}
    assert len(listed) == 5 and {query.partition(" > ")[0] for query in listed} <= shown


def test_a_real_job_has_every_metric_that_they_use(start_pserver, start_trainer, tmp_path):
    flags = ["--cluster", tmp_path / "map", "--checkpoint-dir", tmp_path / "saved"]
    server = start_pserver(
        *METRICS, *flags, "--partitions", 1, "--trainers", 2, "--checkpoint-every", 5
    )
    for rank in range(2):
        start_trainer([server], rank)
    wait_until(lambda: "sluice_checkpoint_step" in metrics_page(server.log()))
    used = set(re.findall(r"sluice_\w+", ALERTS.read_text() + " ".join(QUERIES)))
    assert used <= set(re.findall(r"^sluice_\w+", metrics_page(server.log()), re.M))
