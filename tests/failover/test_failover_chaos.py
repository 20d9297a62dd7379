"""Servers are killed, frozen and cut off. SLUICE_CHAOS_SEEDS=200 runs more seeds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from waiting import PATIENCE

SEEDS = int(os.environ.get("SLUICE_CHAOS_SEEDS", "5"))
# With a process namespace, all that the run has started ends with it.
ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


@pytest.fixture
def run_alone(bin_dir, package_dir, tmp_path):
    if subprocess.run([*ALONE, "true"]).returncode != 0:
        pytest.skip("needs user, network and process namespaces")
    variables = os.environ | {"PYTHONPATH": f"{package_dir}:{Path(__file__).parents[1]}"}

    def run(script, *arguments):
        command = [sys.executable, Path(__file__).with_name(script), bin_dir, tmp_path, *arguments]
        return subprocess.run([*ALONE, *command], env=variables, timeout=4 * PATIENCE).returncode

    return run


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_write_is_lost_or_repeated(run_alone, seed):
    if not shutil.which("etcd"):
        pytest.skip("needs etcd")
    assert run_alone("chaos_run.py", str(seed)) == 0


def test_failover_needs_no_name_server(run_alone):
    assert run_alone("dns_outage_run.py") == 0
