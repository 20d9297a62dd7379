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


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_write_is_lost_or_repeated(bin_dir, package_dir, tmp_path, seed):
    if not shutil.which("etcd"):
        pytest.skip("needs etcd")
    if subprocess.run([*ALONE, "true"]).returncode != 0:
        pytest.skip("needs user, network and process namespaces")
    run = [sys.executable, Path(__file__).with_name("chaos_run.py"), bin_dir, tmp_path, str(seed)]
    variables = os.environ | {"PYTHONPATH": f"{package_dir}:{Path(__file__).parents[1]}"}
    assert subprocess.run([*ALONE, *run], env=variables, timeout=4 * PATIENCE).returncode == 0
