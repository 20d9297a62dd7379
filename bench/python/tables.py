"""Measures import, scan, export, incremental saves and restores on tables of 16 floats a row.

python bench/python/tables.py FOLDER [--bin build/bin] [--rows 2000000 20000000] [--rounds 3]

The folder needs 400 bytes for each row. Times are medians. Memory is the most by which a process's
peak exceeded what it held before, or for an import what it holds afterwards.
"""

import argparse
import contextlib
import functools
import json
import os
import shutil
import statistics
import struct
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import sluice

WIDTH = 16
BATCH = 1 << 18
MIB = 1 << 20
SCAN = """import sluice, sys
rows = sum(len(batch.rows) for batch in sluice.Client(sys.argv[1]).scan_rows("t"))
sys.exit(rows != int(sys.argv[2]))"""


def ids_at(places: np.ndarray) -> np.ndarray:
    """Ascending, and spread over many bits."""
    return places.astype(np.int64) * 1_000_000_007


def write_table(path: Path, rows: int) -> None:
    """As `sluice export` would."""
    ends = [8 * rows, (8 + 4 * WIDTH) * rows]
    header = {
        "t": {"data_offsets": ends, "dtype": "F32", "shape": [rows, WIDTH]},
        "t.ids": {"data_offsets": [0, ends[0]], "dtype": "I64", "shape": [rows]},
    }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    sizes = [min(BATCH, rows - first) for first in range(0, rows, BATCH)]
    numbers = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(ids_at(np.arange(n) + i * BATCH).tobytes() for i, n in enumerate(sizes))
        file.writelines(numbers.random((n, WIDTH), np.float32).tobytes() for n in sizes)


def memory_of(pid: int, field: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) << 10


class Bench:
    def __init__(self, programs: Path, folder: Path, rows: int) -> None:
        self.programs, self.folder, self.rows = programs, folder, rows
        self.figures: dict[str, list[float]] = defaultdict(list)

    @contextlib.contextmanager
    def server(self, *flags: object) -> Iterator[tuple[int, str]]:
        """Gives its process id and address, once it has restored."""
        port = self.folder / "port"
        command = [self.programs / "pserver", "--listen", "127.0.0.1:0", "--port-file", port]
        with subprocess.Popen(list(map(str, [*command, *flags])), stderr=subprocess.DEVNULL) as run:
            try:
                while not port.exists():
                    if run.poll() is not None:
                        sys.exit("the server failed")
                    time.sleep(0.002)
                yield run.pid, f"127.0.0.1:{int(port.read_text())}"
            finally:
                run.kill()
                port.unlink(missing_ok=True)

    def measure(self, case: str, server: int | None, *command: object) -> None:
        os.sync()
        if server is not None:
            Path(f"/proc/{server}/clear_refs").write_text("5")
            before = memory_of(server, "VmRSS")
        start = time.perf_counter()
        # A child's peak would include this process's, which `time` keeps out.
        timed = ["/usr/bin/time", "-f", "%M", *map(str, command)]
        result = subprocess.run(timed, capture_output=True, text=True)
        self.figures[f"{case}: seconds"].append(time.perf_counter() - start)
        if result.returncode != 0:
            sys.exit(f"{case} failed: {result.stderr}")
        self.figures[f"{case}: client MiB"].append(int(result.stderr.split()[-1]) / 1024)
        if server is not None:
            held = memory_of(server, "VmRSS") if case == "import" else before
            self.figures[f"{case}: server MiB"].append((memory_of(server, "VmHWM") - held) / MIB)

    def transfer(self, source: Path) -> None:
        program, exported = self.programs / "sluice", self.folder / "exported.safetensors"
        with self.server() as (pid, address):
            self.measure("import", pid, program, "import", source, "--servers", address)
            self.measure("scan", pid, sys.executable, "-c", SCAN, address, self.rows)
            self.measure("export", pid, program, "export", exported, "--servers", address)
        subprocess.run(["cmp", source, exported], check=True)
        # What the machine takes for an export's two files, the one that sorts and the result.
        copy_twice = 'rm "$1" && cp "$0" "$1.sort" && cp "$1.sort" "$1" && sync "$1" && rm "$1"*'
        self.measure("two plain copies", None, "sh", "-c", copy_twice, source, exported)

    def save_chain(self, source: Path, full: Path, chain: Path) -> None:
        """Changes 1% of the rows for each save, until the next would be a full one."""
        numbers = np.random.default_rng(1)
        flags = ["--trainers", 1, "--checkpoint-dir", chain, "--checkpoint-keep", 100]
        with self.server(*flags) as (_, address), sluice.Client(address, rank=0) as client:
            client.import_weights(source)
            client.declare_table("t", WIDTH, sluice.SGD())
            client.checkpoint()
            (base,) = saved = set(chain.glob("*.ckpt"))
            full.mkdir()
            os.link(base, full / base.name)
            while True:
                ids = ids_at(numbers.choice(self.rows, self.rows // 100, replace=False))
                client.push({"t": sluice.SelectedRows(ids, np.ones((len(ids), WIDTH), "f"))})
                client.checkpoint()
                (newest,) = set(chain.glob("*.ckpt")) - saved
                share = newest.stat().st_size / base.stat().st_size
                if share > 0.5:
                    break
                saved.add(newest)
                self.figures["a save of 1%: percent of the bytes"].append(100 * share)
        newest.unlink()
        self.figures["longest chain: files"].append(len(saved))

    def restore(self, case: str, folder: Path) -> None:
        start = time.perf_counter()
        with self.server("--serve", "--checkpoint-dir", folder, "--server-count", 1) as (
            _,
            address,
        ):
            self.figures[f"restore {case}: seconds"].append(time.perf_counter() - start)
            with sluice.Client(address) as client:
                if client.list()[0].shape != (self.rows, WIDTH):
                    sys.exit("the restored table is wrong")

    def run(self, rounds: int) -> dict[str, float]:
        source, full, chain = (self.folder / name for name in ("t.safetensors", "full", "chain"))
        self.folder.mkdir(parents=True)
        write_table(source, self.rows)
        for _ in range(rounds):
            self.transfer(source)
        self.save_chain(source, full, chain)
        export = functools.partial(
            self.measure, "export of the chain", None, self.programs / "sluice"
        )
        for _ in range(rounds):
            self.restore("a full save", full)
            self.restore("the chain", chain)
            export("export", source, "--checkpoint-dir", chain)
        shutil.rmtree(self.folder)
        return {
            name: statistics.median(values) if name.endswith("seconds") else max(values)
            for name, values in self.figures.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--rows", type=int, nargs=2, default=[2_000_000, 20_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    few, many = (
        Bench(options.bin, options.folder / str(rows), rows).run(options.rounds)
        for rows in options.rows
    )
    print(f"{'rows':40}{options.rows[0]:10}{options.rows[1]:10}")
    for name in few:
        ratio = f"{many[name] / few[name]:8.1f}x" if name.endswith("seconds") else ""
        print(f"{name:40}{few[name]:10.2f}{many[name]:10.2f}{ratio}")


if __name__ == "__main__":
    main()
