"""Measures what backups cost, how long a failover takes, and what a resize moves and holds up.

python bench/python/cluster.py steps [CASE...] [--bin build/bin] [--rounds 3]
python bench/python/cluster.py kill|resize [--rows 20000000] [--backups 1]

`steps` takes the cases of loads.py. The others train on a table of 16 floats a row with Adagrad.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import loads
import numpy as np

import sluice

CASES = [f"{load},{way},4,4" for way in ("shm", "tcp") for load in ("dlrm", "sparse", "dense")]
WIDTH, BATCH = 16, 4096
# An id, the weights and Adagrad's sums.
ROW_BYTES = 8 + 2 * 4 * WIDTH


class Job:
    """One trainer that steps on a thread, and the servers of its cluster."""

    def __init__(self, programs: Path, stack: contextlib.ExitStack, backups: int) -> None:
        self.programs, self.stack, self.backups = programs, stack, backups
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.servers: dict[str, subprocess.Popen[bytes]] = {}
        self.steps, self.longest = 0, 0.0

    def start_server(self, listen: str = "127.0.0.1:0") -> str:
        port = self.folder / "port"
        port.unlink(missing_ok=True)
        flags = ["--listen", listen, "--port-file", port, "--trainers", 1, "--no-shared-memory"]
        flags += ["--cluster", self.folder / "map", "--backups", self.backups]
        command = list(map(str, [self.programs / "pserver", *flags]))
        process = self.stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        self.stack.callback(process.kill)
        until(port.exists)
        address = f"127.0.0.1:{int(port.read_text())}"
        self.servers[address] = process
        return address

    def command(self, *words: str) -> bytes:
        servers = ["--servers", ",".join(self.servers)]
        return subprocess.check_output([self.programs / "sluice", *words, *servers])

    def has_settled(self) -> bool:
        maps = [status["cluster"] for status in json.loads(self.command("status", "--json"))]
        return not any(m["moves"] or self.backups * m["shards_without_backup"] for m in maps)

    def copied_bytes(self) -> dict[str, int]:
        statuses = json.loads(self.command("status", "--json"))
        return {status["server"]: status["cluster"]["copied_bytes"] for status in statuses}

    @contextlib.contextmanager
    def training(self, rows: int) -> Iterator[None]:
        """Checks at the end that every step has applied once."""
        client = self.stack.enter_context(sluice.Client(list(self.servers), rank=0))
        client.declare_table("t", WIDTH, sluice.Adagrad(lr=0.1))
        client.declare("count", np.zeros(1, np.float32), sluice.SGD(lr=1))
        for first in range(0, rows, 1 << 18):
            client.lookup("t", np.arange(first, min(first + (1 << 18), rows)))
        client.push_pull({})
        until(self.has_settled)
        done, draw = threading.Event(), np.random.default_rng(0)

        def work() -> None:
            while not done.is_set():
                began, ids = time.monotonic(), draw.integers(0, rows, BATCH)
                gradient = sluice.SelectedRows(ids, client.lookup("t", ids))
                client.push_pull({"t": gradient, "count": -np.ones(1, np.float32)})
                self.longest = max(self.longest, time.monotonic() - began)
                self.steps += 1

        thread = threading.Thread(target=work)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        statuses = json.loads(self.command("status", "--json"))
        held = sum(table["rows"] for status in statuses for table in status["tables"])
        if (held, client.pull(["count"])["count"][0]) != (rows, self.steps):
            sys.exit("rows or steps were lost")

    def longest_step(self, during: Callable[[], object]) -> float:
        self.longest = 0
        during()
        goal = self.steps + 20
        until(lambda: self.steps >= goal)
        return self.longest


def until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("the job hangs")
        time.sleep(0.02)


def measure_kills(job: Job, rows: int) -> None:
    addresses = [job.start_server() for _ in range(3)]
    with job.training(rows):
        for address in addresses:
            pause = job.longest_step(job.servers[address].kill)
            job.servers[address].wait()
            job.start_server(address)
            began = time.monotonic()
            held = job.longest_step(lambda: until(job.has_settled))
            print(
                f"SIGKILL: steps go on after {pause:.2f} s; new copies take "
                f"{time.monotonic() - began:.1f} s, and the longest step then {held:.2f} s"
            )


def measure_resize(job: Job, rows: int) -> None:
    first = [job.start_server() for _ in range(2)][0]

    def change(flag: str, address: str, share: float) -> None:
        """`share` of all copies must move for the servers to hold the same."""
        before, began = job.copied_bytes(), time.monotonic()
        held = job.longest_step(lambda: job.command("resize", flag, address))
        took = time.monotonic() - began
        if flag == "--remove":
            job.servers.pop(address).wait()
        moved = sum(count - before[server] for server, count in job.copied_bytes().items())
        least = share * (1 + job.backups) * rows * ROW_BYTES
        print(
            f"{flag}: {moved / 1e6:.0f} MB, {moved / least:.2f}x the least, in {took:.1f} s; "
            f"the longest step takes {held:.2f} s"
        )

    with job.training(rows):
        for count in (3, 4):
            change("--add", job.start_server(), 1 / count)
        change("--remove", first, 1 / 4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["steps", "kill", "resize"])
    parser.add_argument("cases", nargs="*", metavar="case", default=CASES)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--backups", type=int, default=1)
    flags = parser.parse_args()
    if flags.what == "steps":
        for case in flags.cases:
            loads.compare(case, [(flags.bin, ["--backups", "1"]), (flags.bin, [])], flags.rounds)
    else:
        with contextlib.ExitStack() as stack:
            measure = measure_kills if flags.what == "kill" else measure_resize
            measure(Job(flags.bin, stack, flags.backups), flags.rows)
