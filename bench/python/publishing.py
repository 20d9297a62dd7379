"""Measures publishing a bfloat16 model in which 1% of the elements change at random each time.

python bench/python/publishing.py update [--device cuda] [--layers 64] [--tcp] [--plain]
python bench/python/publishing.py followers [--layers 4] [--plain]

`update` times the way from one model to another, and counts the payload that the server moves.
`followers` compares the server's peak memory for 1 and for 64 followers. A layer has 32 MiB.
`--plain` calls `publish` and not a Publisher, and with `update` it also runs on release 1.
"""

import argparse
import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import sluice
import sluice.torch

WIDTH = 4096
MIB = 1 << 20


class Server:
    def __init__(self, programs: Path, pid: int, address: str, log: Path) -> None:
        self._programs, self._pid, self.address, self._log = programs, pid, address, log

    def traffic(self) -> torch.Tensor:
        command = [str(self._programs / "sluice"), "status", "--json", "--servers", self.address]
        (status,) = json.loads(subprocess.check_output(command))
        return torch.tensor([status["received_bytes"], status["sent_bytes"]])

    def memory(self, field: str) -> int:
        status = Path(f"/proc/{self._pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) << 10

    def encodings(self) -> float:
        page = next(word for word in self._log.read_text().split() if word.endswith("/metrics"))
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(page) as metrics:
            return float(metrics.read().split(b"\nsluice_delta_encodings_total ")[1].split()[0])


@contextlib.contextmanager
def start_server(programs: Path) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        port, log = Path(folder, "port"), Path(folder, "log")
        command = [str(programs / "pserver"), "--listen", "127.0.0.1:0", "--port-file", str(port)]
        command += ["--metrics-listen", "127.0.0.1:0"]
        with log.open("w") as lines, subprocess.Popen(command, stderr=lines) as run:
            try:
                while not port.exists():
                    if run.poll() is not None:
                        sys.exit(log.read_text())
                    time.sleep(0.01)
                yield Server(programs, run.pid, f"127.0.0.1:{port.read_text().strip()}", log)
            finally:
                run.kill()


def new_model(layers: int, device: str) -> torch.nn.Module:
    def layer() -> torch.nn.Module:
        return torch.nn.Linear(WIDTH, WIDTH, bias=False, device=device, dtype=torch.bfloat16)

    return torch.nn.Sequential(*[layer() for _ in range(layers)])


def change(model: torch.nn.Module) -> None:
    for weight in model.parameters():
        weight.data += (torch.rand_like(weight, dtype=torch.float32) < 0.01) * 0.01


def check(a: torch.nn.Module, b: torch.nn.Module) -> None:
    if not all(map(torch.equal, a.parameters(), b.parameters())):
        sys.exit("the follower has other weights")


def new_publisher(client: sluice.Client, model: torch.nn.Module, plain: bool) -> Callable[[], int]:
    if plain:
        return functools.partial(sluice.torch.publish, client, "policy", model)
    return sluice.torch.Publisher(client, "policy", model).publish


def measure_update(flags: argparse.Namespace) -> None:
    source, target = new_model(flags.layers, flags.device), new_model(flags.layers, flags.device)
    size = 2 * sum(weight.numel() for weight in source.parameters())
    figures: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, work: Callable[[], object]) -> float:
        wait = torch.cuda.synchronize if flags.device == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        work()
        wait()
        figures[f"{name}, ms"].append(1e3 * (time.perf_counter() - start))
        return figures[f"{name}, ms"][-1]

    with start_server(flags.bin) as server, contextlib.ExitStack() as clients:
        writer, reader = (
            clients.enter_context(sluice.Client(server.address, shared_memory=not flags.tcp))
            for _ in range(2)
        )
        publish = new_publisher(writer, source, flags.plain)
        follower = sluice.torch.Follower(reader, "policy", target)
        steps = ["fetch", "apply"] if hasattr(follower, "fetch") else ["wait"]
        for _ in range(1 + flags.rounds):
            change(source)
            before = server.traffic()
            total = timed("publish", publish)
            total += sum(timed(step, getattr(follower, step)) for step in steps)
            figures["in all, ms"].append(total)
            for way, moved in zip(("up", "down"), server.traffic() - before, strict=True):
                figures[f"{way}, % of the bytes"].append(100 * int(moved) / size)
            check(source, target)
    if flags.device == "cuda":
        pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        on_gpu = torch.empty_like(pinned, device="cuda")
        for _ in range(1 + flags.rounds):
            timed("a whole copy from pinned memory", lambda: on_gpu.copy_(pinned))
    for name, (first, *updates) in figures.items():
        print(f"{name:36} {statistics.median(updates):9.2f}   (the first version: {first:.2f})")


def measure_followers(flags: argparse.Namespace, count: int) -> None:
    source = new_model(flags.layers, "cpu")
    with start_server(flags.bin) as server, contextlib.ExitStack() as clients:
        writer, *readers = (
            clients.enter_context(sluice.Client(server.address, shared_memory=not flags.tcp))
            for _ in range(1 + count)
        )
        # The first large call opens a client's channels.
        writer.put("opener", torch.zeros(4 * MIB))
        for reader in readers:
            reader.get("opener")
        writer.delete("opener")
        connections = server.memory("VmRSS")
        publish = new_publisher(writer, source, flags.plain)
        targets = [new_model(flags.layers, "meta").to_empty(device="cpu") for _ in readers]
        followers = [
            sluice.torch.Follower(reader, "policy", target)
            for reader, target in zip(readers, targets, strict=True)
        ]
        for _ in range(1 + flags.rounds):
            change(source)
            for follower in followers:
                follower.poll()
            version = publish()
            for follower, target in zip(followers, targets, strict=True):
                while follower.version < version:
                    follower.poll()
                check(source, target)
        print(
            f"{count:2} followers: {connections / MIB:.0f} MiB with their connections alone, "
            f"a peak of {(server.memory('VmHWM') - connections) / MIB:.0f} MiB beyond that, and "
            f"{server.encodings() / flags.rounds / flags.layers:.1f} encodings of each tensor"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("update", "followers"))
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tcp", action="store_true")
    parser.add_argument("--plain", action="store_true")
    arguments = parser.parse_args()
    if arguments.case == "update":
        measure_update(arguments)
    else:
        for followers in (1, 64):
            measure_followers(arguments, followers)
