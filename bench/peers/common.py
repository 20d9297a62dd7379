"""What the scripts that measure other systems share."""

import json
import socket
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ELEMENTS = 16 * 1024 * 1024  # 64 MiB of float32.
RATE = 0.5
REPEATS = 9
DEFAULT_SLUICE = str(Path(__file__).resolve().parents[2] / "build" / "bin" / "sluice")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def median_seconds(work: Callable[[], object]) -> float:
    """The median of REPEATS calls, after two that warm up."""
    times = []
    for _ in range(REPEATS + 2):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def sluice_bench(command: list[str], cases: list[str]) -> dict[str, Any]:
    """Runs cases of `sluice bench`. `command` is everything up to and including `bench`."""
    flags = ["--quick", "--json", "--only", ",".join(cases)]
    output = subprocess.run([*command, *flags], check=True, stdout=subprocess.PIPE, timeout=600)
    return dict(json.loads(output.stdout))


def report(what: str, ours: float, peer: str, theirs: float) -> None:
    ratio = theirs / ours
    print(f"{what}: Sluice {ours * 1e3:.1f} ms, {peer} {theirs * 1e3:.1f} ms, {ratio:.2f}x")
