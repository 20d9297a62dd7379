"""A 64 MiB gradient in, SGD, and the weights out: Sluice beside MXNet's ps-lite store.

Usage: python bench/peers/mxnet_store.py [SLUICE], with mxnet 1.9.1 and numpy below 1.24
"""

import os
import subprocess
import sys

from common import (
    DEFAULT_SLUICE,
    ELEMENTS,
    RATE,
    REPEATS,
    free_port,
    median_seconds,
    report,
    sluice_bench,
)


def play_role() -> None:
    import mxnet as mx  # In a scheduler or a server, the import serves until the job ends.

    store = mx.kv.create("dist_sync")
    weights = mx.nd.zeros(ELEMENTS)
    gradient = mx.nd.ones(ELEMENTS)
    store.init(0, weights)
    store.set_optimizer(mx.optimizer.SGD(learning_rate=RATE))

    def step() -> None:
        store.push(0, gradient)
        store.pull(0, out=weights)
        weights.wait_to_read()

    seconds = median_seconds(step)
    # A pull also lands in the array that was pushed, so each later gradient is the weights.
    if (weights.asnumpy() != -RATE * (1 - RATE) ** (REPEATS + 1)).any():
        raise RuntimeError(f"MXNet gave the weight {weights[0].asscalar()}")
    print(seconds)


def measure() -> float:
    job = {
        **os.environ,
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(free_port()),
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": "1",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, __file__], env={**job, "DMLC_ROLE": role}, stdout=subprocess.PIPE
        )
        for role in ("scheduler", "server", "worker")
    ]
    try:
        return float(processes[-1].communicate(timeout=300)[0])
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main() -> None:
    sluice = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_SLUICE
    ours = sluice_bench([sluice, "bench"], ["pushpull_64mib", "shm_pushpull_64mib"])
    theirs = measure()
    for case, result in ours.items():
        report(case, result["seconds"], "ps-lite", theirs)


if __name__ == "__main__":
    play_role() if "DMLC_ROLE" in os.environ else main()
