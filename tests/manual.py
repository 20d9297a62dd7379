"""Reads and runs the manual's examples. A comment `prints X` says that the output holds X."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

from waiting import PATIENCE

ROOT = Path(__file__).resolve().parents[1]


def examples(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    assert found, f"{page} has no {language} example"
    return found


def check_output(example, output):
    """Each promise must hold after the one before it."""
    rest = output
    for promised in re.findall(r"(?:#|//) prints (.+)", example):
        _, found, rest = rest.partition(promised)
        assert found, f"{promised!r} is missing from:\n{output}"


def check_run(example, command, folder, **variables):
    """Runs `command`, ends what it left in the background, and checks its output."""
    log = folder / "output.log"
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, start_new_session=True
        )
    try:
        assert process.wait(2 * PATIENCE) == 0, log.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    check_output(example, log.read_text())


def check_script(script, folder, **variables):
    check_run(script, ["bash", "-e", "-o", "pipefail", "-c", script], folder, **variables)


def ring_guide():
    """Its commands, less the first, which builds the image."""
    return "".join(examples("docs/guides/ring.md", "sh")[1:])
