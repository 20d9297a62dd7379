"""Sluice between two new network namespaces.

`sluice bench` runs with round trips of 1 ms and 10 ms, and then a dense step of 64 MiB over a link
that carries 1 Gbit/s each way.

Usage, as root: python bench/peers/long_link.py [SLUICE], with the other programs beside SLUICE
"""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from common import DEFAULT_SLUICE, report, sluice_bench

NEAR, FAR = f"sluice{os.getpid()}a", f"sluice{os.getpid()}b"
ADDRESSES = {NEAR: "192.0.2.1", FAR: "192.0.2.2"}
LIMIT = "rate 1gbit burst 256kb latency 50ms"


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


@contextmanager
def namespaces() -> Iterator[ExitStack]:
    with ExitStack() as stack:
        for name in ADDRESSES:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        yield stack


def bring_up(settings: str) -> None:
    """Each namespace has an interface of its own name by now."""
    for name, address in ADDRESSES.items():
        ip(f"-n {name} address add {address}/24 dev {name}")
        ip(f"-n {name} link set {name} {settings} up")
        ip(f"-n {name} link set lo up")


@contextmanager
def link(delay_line: str, round_trip_ms: int) -> Iterator[None]:
    with namespaces() as stack:
        command = ["ip", "netns", "exec", NEAR, delay_line, NEAR, FAR, str(round_trip_ms * 500)]
        line = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        if line.stdout is None or not line.stdout.readline():
            raise RuntimeError("the delay line did not start")
        ip(f"-n {NEAR} link set {FAR} netns {FAR}")
        bring_up("mtu 9000 txqueuelen 10000")
        yield


def step_on_slow_link(programs: Path) -> None:
    server = f"{ADDRESSES[FAR]}:6170"
    job = {"SLUICE_TOKEN": secrets.token_hex(), "SLUICE_SERVERS": server, "SLUICE_RANK": "0"}
    environment = os.environ | job | {"SLUICE_WORLD": "1"}
    with namespaces() as stack:
        ip(f"link add {NEAR} netns {NEAR} type veth peer name {FAR} netns {FAR}")
        bring_up("mtu 1500")
        for name in ADDRESSES:
            ip(f"netns exec {name} tc qdisc add dev {name} root tbf {LIMIT}")
        serve = [str(programs / "pserver"), "--listen", server, "--trainers", "1"]
        process = subprocess.Popen(["ip", "netns", "exec", FAR, *serve], env=environment)
        stack.enter_context(process)
        stack.callback(process.kill)
        train = ["ip", "netns", "exec", NEAR, str(programs / "load_bench"), "dense", "tcp", "9"]
        printed = subprocess.check_output(train, env=environment, text=True, timeout=120)
    seconds, one_way = float(printed.split()[1]) / 1e3, 8 * (64 << 20) / 1e9
    print(f"1 Gbit/s, a step: {seconds * 1e3:.0f} ms, {seconds / one_way:.2f}x the time of one way")


def main() -> None:
    sluice = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_SLUICE
    command = ["ip", "netns", "exec", NEAR, sluice, "bench", "--peer-host", ADDRESSES[FAR]]
    command += ["--peer-prefix", f"ip,netns,exec,{FAR}"]
    for round_trip_ms in (1, 10):
        with link(str(Path(sluice).with_name("delay_line")), round_trip_ms):
            for case, result in sluice_bench(command, ["put_64mib", "get_64mib"]).items():
                for baseline, seconds in result["baselines"].items():
                    report(f"{round_trip_ms} ms, {case}", result["seconds"], baseline, seconds)
    step_on_slow_link(Path(sluice).parent)


if __name__ == "__main__":
    main()
