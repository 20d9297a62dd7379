"""A job that holds one of everything that a checkpoint can, for either release's Python package.

Usage: checkpoint_job.py write|restore PSERVER FOLDER MODE SERVERS

It prints JSON that describes what the servers held: after `write`, at the checkpoint; after
`restore`, at the start and again after more work. That work brings out what no read shows, such as
optimizer state, learning rates and counts towards admission.
"""

import contextlib
import hashlib
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import sluice

STEPS = 4
# Each parameter's rows and optimizer. With 64 bytes or more, a variable is split over the servers.
PARAMETERS = {
    "momentum": (2, sluice.SGD(0.1, momentum=0.9)),
    "adagrad": (2, sluice.Adagrad(0.1)),
    "adam": (11, sluice.Adam(0.1)),
    "adamw": (2, sluice.AdamW(0.1)),
    "ftrl": (7, sluice.FTRL(0.1, l1=0.01)),
}
TABLES = {
    "admitting": {"optimizer": sluice.Adam(0.1), "admit_after": 3, "seed": 7},
    "evicting": {"optimizer": sluice.Adagrad(0.1, row_wise=True), "evict_after_idle_steps": 3},
}


def ramp(rows, start, dtype=np.float32):
    return ((np.arange(rows * 3) * 7 + start) % 23 - 11).reshape(rows, 3).astype(dtype)


def describe(value):
    if isinstance(value, sluice.SelectedRows):
        order = np.argsort(value.rows, kind="stable")
        return (
            f"rows {value.rows[order].tolist()} of {value.height}: {describe(value.values[order])}"
        )
    if isinstance(value, sluice.LoDTensor):
        return f"lod {[list(level) for level in value.lod]}: {describe(value.values)}"
    if isinstance(value, sluice.NcclId):
        return f"id {hashlib.sha256(value).hexdigest()[:12]}"
    return f"{value.dtype} {list(value.shape)} {hashlib.sha256(value.tobytes()).hexdigest()[:12]}"


def observe(client):
    seen = {}
    for info in client.list("stored"):
        seen[info.name] = f"version {info.version}, {describe(client.get(info.name))}"
    published = client.follow("published")
    for name, value in published.items():
        seen[f"published/{name}"] = f"version {published.version}, {describe(value)}"
    if client.trainers:
        seen |= {name: describe(client.get(name)) for name in (*PARAMETERS, *TABLES)}
    return seen


def store(client, start):
    values = {
        "small": ramp(1, start, np.int8),
        "split": ramp(13, start, np.float64),
        "empty": ramp(0, start),
        "ragged": sluice.LoDTensor(ramp(9, start, np.float16), [[0, 2, 9]]),
        "sparse": sluice.SelectedRows(np.array([5, 1, 5, 80, 2, 9]), ramp(6, start), 100),
        "id": sluice.NcclId(bytes(range(start, start + 128))),
    }
    client.start_put({f"stored/{name}": value for name, value in values.items()}).wait()
    client.publish("published", {"split": ramp(12, start), "same": ramp(2, 0)})


def train(client, first):
    for name, (rows, optimizer) in PARAMETERS.items():
        client.declare(name, ramp(rows, 0) / 8, optimizer)
    for name, options in TABLES.items():
        client.declare_table(name, 3, **options)
    if first > 0 and client.mode == "geo":
        # Release 1 wrongly returns to the declared rate here, and its results are the reference.
        client.set_learning_rate(0.1, ["adam", "admitting"])
    for step in range(first, first + STEPS):
        if step == 2 and client.rank == 0:
            client.set_learning_rate(0.03, ["adam", "admitting"])
        ids = np.array([-1, step % 3, 10 + step // 3, 20 + step, 2**40 + client.rank])
        gradients = {name: ramp(rows, step) / 4 for name, (rows, _) in PARAMETERS.items()}
        for name in TABLES:
            gradients[name] = sluice.SelectedRows(ids, client.lookup(name, ids) + ramp(5, step))
        client.push(gradients, samples=client.rank + 1, position=b"after %d" % step)


def start_servers(stack, pserver, folder, mode, count, trainers):
    flags = [f"--trainers={trainers}", f"--mode={mode}"] if trainers else []
    flags += ["--geo-steps=2"] if mode == "geo" else []
    flags += ["--listen=127.0.0.1:0", f"--checkpoint-dir={folder}", "--checkpoint-keep=1"]
    ports = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    addresses = []
    for index in range(count):
        port = ports / str(index)
        place = [f"--server-index={index}", f"--server-count={count}", f"--port-file={port}"]
        server = subprocess.Popen([pserver, *flags, *place], stdout=sys.stderr)
        stack.callback(server.wait)
        # Unlike SIGTERM, this causes no further checkpoint.
        stack.callback(server.kill)
        while not port.exists():
            with contextlib.suppress(subprocess.TimeoutExpired):
                sys.exit(f"pserver ended with {server.wait(0.01)}")
        addresses.append(f"127.0.0.1:{int(port.read_text())}")
    return addresses


def main(action, pserver, folder, mode, count):
    # Only in sync do two trainers give the same bits on every run.
    trainers = {"store": 0, "sync": 2}.get(mode, 1)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = start_servers(stack, pserver, folder, mode, int(count), trainers)
        reader, *ranks = (
            stack.enter_context(sluice.Client(servers, rank=rank, split_bytes=64, timeout=60))
            for rank in (None, *range(trainers))
        )
        progress = list(pool.map(sluice.Client.resume, ranks))
        if action == "write":
            store(reader, 1)
            store(reader, 2)
            list(pool.map(train, ranks, [0] * trainers))
            reader.checkpoint()
            return observe(reader)
        restored = observe(reader)
        store(reader, 3)
        list(pool.map(train, ranks, [each.steps for each in progress]))
        return {
            "progress": [[each.steps, each.position.decode()] for each in progress],
            "restored": restored,
            "continued": observe(reader),
        }


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
