"""Two days in the life of a table: train, export, import, erase a user, train on, and serve.

PATH=build/bin:$PATH python examples/next_day.py FOLDER

The folder gets the checkpoints and the exports. Each `sluice` and `pserver` command here is one
that you would type.
"""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import sluice

USERS, WIDTH, BATCH, STEPS = 500, 8, 128, 40
LEAVES = 17


def taste_of(users: NDArray[np.int64]) -> NDArray[np.float32]:
    """What a user's row should come to be."""
    return np.sin(np.outer(users, np.arange(1, WIDTH + 1))).astype(np.float32)


def train(servers: str, rank: int, day: int) -> None:
    """One trainer's process."""
    with sluice.Client(servers, rank=rank) as client:
        first = client.resume().steps
        client.declare_table("users", WIDTH, sluice.SGD(lr=0.5 if day == 1 else 0.9))
        for step in range(first, STEPS):
            users = np.unique(np.random.default_rng([day, rank, step]).integers(0, USERS, BATCH))
            if day == 2:
                users = users[users != LEAVES]
            error = client.lookup("users", users) - taste_of(users)
            client.push({"users": sluice.SelectedRows(users, error)})
        client.finish()
        client.wait_for_trainers()


def run_trainers(servers: str, count: int, day: int) -> None:
    commands = [[sys.executable, __file__, servers, str(rank), str(day)] for rank in range(count)]
    trainers = [subprocess.Popen(command) for command in commands]
    statuses = [trainer.wait() for trainer in trainers]
    if any(statuses):
        sys.exit("a trainer failed")


@contextlib.contextmanager
def pservers(folder: Path, count: int, *flags: str) -> Iterator[str]:
    """Runs servers on the checkpoints in `folder`, and gives their addresses."""
    folder.mkdir(parents=True, exist_ok=True)
    addresses = []
    with contextlib.ExitStack() as stack:
        for index in range(count):
            port = folder.with_suffix(".port")
            command = ["pserver", "--listen", "127.0.0.1:0", "--port-file", str(port), *flags]
            command += ["--server-index", str(index), "--server-count", str(count)]
            server = stack.enter_context(subprocess.Popen([*command, "--checkpoint-dir", folder]))
            stack.callback(server.terminate)
            while not port.exists():
                if server.poll() is not None:
                    sys.exit("a server failed")
                time.sleep(0.01)
            addresses.append(f"127.0.0.1:{int(port.read_text())}")
            port.unlink()
        yield ",".join(addresses)


def run_sluice(*words: object) -> None:
    subprocess.run(["sluice", *map(str, words)], check=True)


def report(day: int, servers: str) -> None:
    with sluice.Client(servers) as client:
        users = np.concatenate([batch.rows for batch in client.scan_rows("users")])
        error = np.abs(client.lookup("users", users) - taste_of(users)).mean()
    print(f"day {day}: {len(users)} users, error {error:.4f}", flush=True)


def main(folder: Path) -> None:
    # With --serve, the servers stay when their trainers have finished.
    with pservers(folder / "day1", 2, "--trainers", "2", "--serve") as servers:
        run_trainers(servers, 2, day=1)
        report(1, servers)
        run_sluice("export", folder / "day1.safetensors", "--servers", servers)

    with pservers(folder / "day2", 3, "--trainers", "3") as servers:
        run_sluice("import", folder / "day1.safetensors", "--servers", servers)
        run_sluice("delete-rows", "users", LEAVES, "--servers", servers)
        run_trainers(servers, 3, day=2)
    run_sluice("inspect", folder / "day2")
    run_sluice("export", folder / "day2.safetensors", "--checkpoint-dir", folder / "day2")

    # With no trainers, they answer from the folder's newest checkpoint.
    with pservers(folder / "day2", 1, "--serve") as servers:
        report(2, servers)
        run_sluice("has-rows", "users", LEAVES, LEAVES + 1, "--servers", servers)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        train(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    elif len(sys.argv) == 2:
        main(Path(sys.argv[1]))
    else:
        sys.exit(__doc__)
