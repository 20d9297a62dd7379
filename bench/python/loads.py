"""Compares two builds on the sparse loads of bench/server/load_bench.cc, which must agree in bits.

python bench/python/loads.py OTHER_BIN [--bin build/bin] [--trainers 1,8] [--rounds N]

Both folders have pserver, sluice and load_bench. For release 1, after ./run test-release:

  old=build-release1
  g++ -std=c++20 -O2 bench/server/load_bench.cc -o $old/build/bin/load_bench \\
    -I$old/source/include -L$old/build/lib -Wl,-rpath,$PWD/$old/build/lib \\
    -lsluice $(pkg-config --libs absl_statusor)
"""

import argparse
import itertools
import re
import statistics
import subprocess
import sys
from pathlib import Path

STEPS = 24


def run(folder: Path, trainers: int, load: str, way: str) -> tuple[float, str]:
    """A step's milliseconds, and the digest."""
    launch = [folder / "sluice", "launch", "--trainers", trainers, "--"]
    command = [*map(str, [*launch, folder / "load_bench", load, way, STEPS])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if not (found := re.search(r"step_ms (\S+) digest (\S+)", done.stdout + done.stderr)):
        sys.exit(done.stdout + done.stderr)
    return float(found[1]), found[2]


def compare(ours: Path, other: Path, counts: list[int], rounds: int) -> None:
    for way, load, trainers in itertools.product(("shm", "tcp"), ("dlrm", "sparse"), counts):
        runs = [run(folder, trainers, load, way) for folder in [ours, other] * rounds]
        if len({digest for _, digest in runs}) > 1:
            sys.exit(f"{load} with {trainers} trainers ends with different rows")
        own, theirs = (statistics.median(ms for ms, _ in runs[first::2]) for first in (0, 1))
        case = f"{load} {way}, {trainers} trainers"
        print(f"{case:24} {own:6.1f} ms against {theirs:6.1f}: {theirs / own:.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("other", type=Path)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--trainers", default="1,8")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    compare(flags.bin, flags.other, [*map(int, flags.trainers.split(","))], flags.rounds)
