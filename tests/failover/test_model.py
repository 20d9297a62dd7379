"""spin checks cluster/failover.pml, and finds the fault when a guard is taken out of it."""

import shutil
import subprocess
from pathlib import Path

import pytest
from waiting import PATIENCE

MODEL = Path(__file__).resolve().parents[2] / "cluster" / "failover.pml"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("spin"), reason="needs spin")]


def check(folder, *defines):
    commands = [
        ["spin", *defines, "-a", MODEL],
        ["gcc", "-O1", "-w", "-DSAFETY", "-o", "pan", "pan.c"],
        ["./pan", "-w24"],
    ]
    for command in commands:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_no_acknowledged_write_is_lost_and_no_replaced_primary_acknowledges(tmp_path):
    report = check(tmp_path)
    assert "errors: 0" in report
    assert "too small" not in report and "Search not completed" not in report
    # Only the ends of the two processes are never reached, so every rule has been used.
    assert report.count(", state ") == report.count('"-end-"') == 2


@pytest.mark.parametrize("without", ["-DNO_FENCE", "-DNO_SWAP"])
def test_a_write_is_lost_without_a_guard(tmp_path, without):
    assert "assertion violated ((acknowledged&" in check(tmp_path, without)
