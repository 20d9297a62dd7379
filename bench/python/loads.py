"""Compares two builds on the loads of bench/server/load_bench.cc, which must agree in bits.

python bench/python/loads.py OTHER_BIN [CASE...] [--bin build/bin] [--rounds N]

A case is LOAD,WAY,SERVERS,TRAINERS, such as dense,tcp,4,1.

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
CASES = [
    *(
        f"{load},{way},1,{trainers}"
        for way, load, trainers in itertools.product(("shm", "tcp"), ("dlrm", "sparse"), (1, 8))
    ),
    *(f"dense,tcp,{layout}" for layout in ("1,1", "4,1", "4,4")),
]


def run(folder: Path, case: str, *flags: str) -> tuple[float, str]:
    """A step's milliseconds, and the digest."""
    load, way, servers, trainers = case.split(",")
    launch = [folder / "sluice", "launch", "--servers", servers, "--trainers", trainers, *flags]
    command = [*map(str, [*launch, "--", folder / "load_bench", load, way, STEPS])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if not (found := re.search(r"step_ms (\S+) digest (\S+)", done.stdout + done.stderr)):
        sys.exit(done.stdout + done.stderr)
    return float(found[1]), found[2]


def compare(case: str, ways: list[tuple[Path, list[str]]], rounds: int) -> None:
    """Runs two folders of programs in turn, each with its flags, and prints the ratio of times."""
    runs = [run(folder, case, *flags) for folder, flags in ways * rounds]
    if len({digest for _, digest in runs}) > 1:
        sys.exit(f"{case} ends with different weights")
    first, second = (statistics.median(ms for ms, _ in runs[start::2]) for start in (0, 1))
    print(f"{case:24} {first:6.1f} ms against {second:6.1f}: {first / second:.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("other", type=Path)
    parser.add_argument("cases", nargs="*", metavar="case", default=CASES)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    for case in flags.cases:
        compare(case, [(flags.other, []), (flags.bin, [])], flags.rounds)
