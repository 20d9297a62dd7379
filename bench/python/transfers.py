"""Compares the Python client's 64 MiB put and get over TCP with the C++ client's.

python bench/python/transfers.py [--bin build/bin] [--rounds N]

Each contender is a process of its own, with a server in another, and they take turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import sluice

CASES = ("put_64mib", "get_64mib")
BYTES = 64 << 20


def median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(25):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[4:])


def measure(tuned: bool) -> None:
    """Runs under `sluice launch`, and prints what `sluice bench --json` does."""
    if tuned:
        sluice.tune_process_for_transfers()
    sent = np.random.default_rng(0).random(BYTES // 4, dtype=np.float32)
    received = np.zeros_like(sent)
    with sluice.Client(shared_memory=False) as client:
        put = median_seconds(lambda: client.put("tensor", sent))
        get = median_seconds(lambda: client.get("tensor", out=received))
        client.finish()
    if not np.array_equal(sent, received):
        sys.exit("the result is wrong")
    print(json.dumps({"put_64mib": {"seconds": put}, "get_64mib": {"seconds": get}}))


def compare(program: Path, rounds: int) -> None:
    python = ["launch", "--", sys.executable, __file__, "--measure"]
    contenders = {
        "C++": ["bench", "--quick", "--only", ",".join(CASES), "--json"],
        "Python, tuned": [*python, "tuned"],
        "Python": [*python, "plain"],
    }
    reports: dict[str, list[dict[str, dict[str, float]]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, arguments in contenders.items():
            output = subprocess.check_output([program, *arguments], text=True)
            reports[name].append(json.loads(output[output.index("{") : output.rindex("}") + 1]))
    for case in CASES:
        medians = {
            name: statistics.median(report[case]["seconds"] for report in runs)
            for name, runs in reports.items()
        }
        for name, seconds in medians.items():
            rate, ratio = BYTES / seconds / 1e9, medians["C++"] / seconds
            print(f"{case}  {name:14} {seconds * 1e3:6.1f} ms {rate:5.2f} GB/s {ratio:5.2f}x C++")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", choices=("tuned", "plain"), help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.measure:
        measure(flags.measure == "tuned")
    else:
        compare(flags.bin / "sluice", flags.rounds)
