"""`sluice bench` between two new network namespaces, with round trips of 1 ms and 10 ms.

Usage, as root: python bench/peers/long_link.py [SLUICE], with delay_line beside SLUICE
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from common import DEFAULT_SLUICE, report, sluice_bench

NEAR, FAR = f"sluice{os.getpid()}a", f"sluice{os.getpid()}b"
ADDRESSES = {NEAR: "192.0.2.1", FAR: "192.0.2.2"}


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


@contextmanager
def link(delay_line: str, round_trip_ms: int) -> Iterator[None]:
    with ExitStack() as stack:
        for name in ADDRESSES:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        command = ["ip", "netns", "exec", NEAR, delay_line, NEAR, FAR, str(round_trip_ms * 500)]
        line = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        if line.stdout is None or not line.stdout.readline():
            raise RuntimeError("the delay line did not start")
        ip(f"-n {NEAR} link set {FAR} netns {FAR}")
        for name, address in ADDRESSES.items():
            ip(f"-n {name} address add {address}/24 dev {name}")
            ip(f"-n {name} link set {name} mtu 9000 txqueuelen 10000 up")
            ip(f"-n {name} link set lo up")
        yield


def main() -> None:
    sluice = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_SLUICE
    command = ["ip", "netns", "exec", NEAR, sluice, "bench", "--peer-host", ADDRESSES[FAR]]
    command += ["--peer-prefix", f"ip,netns,exec,{FAR}"]
    for round_trip_ms in (1, 10):
        with link(str(Path(sluice).with_name("delay_line")), round_trip_ms):
            for case, result in sluice_bench(command, ["put_64mib", "get_64mib"]).items():
                for baseline, seconds in result["baselines"].items():
                    report(f"{round_trip_ms} ms, {case}", result["seconds"], baseline, seconds)


if __name__ == "__main__":
    main()
