"""What tests of several folders need to set a server up and to look at it."""

import contextlib
import random
import re
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
from waiting import PATIENCE

METRICS = ["--metrics-listen", "127.0.0.1:0"]
# Linux gives none of these to a connection or to a server that asks for any port.
_unused_ports = random.SystemRandom().sample(range(12000, 29000), 17000)


def free_port():
    """Never the same one twice."""
    while True:
        port = _unused_ports.pop()
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def make_certificates(*names, address="127.0.0.1", hosts=()):
    """Writes NAME.key, and its own certificate for `address` and `hosts` as NAME.pem.

    A name may be a path.
    """
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    for name in names:
        request = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
            f"-subj /CN={Path(name).name} -addext subjectAltName=IP:{address}"
        ) + "".join(f",DNS:{host}" for host in hosts)
        files = "-keyout", f"{name}.key", "-out", f"{name}.pem"
        subprocess.run([*request.split(), *files], check=True, capture_output=True)


def build_preload(folder, source):
    """Compiles C++ functions that replace libc's, and returns the file for LD_PRELOAD."""
    library = folder / "preload.so"
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True, timeout=PATIENCE)
    return library


def metrics_page(log):
    """The page of the server that has written `log`. It needs the flags `METRICS`."""
    url = re.search(r"metrics at (\S+/metrics)", log)[1]
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url, timeout=PATIENCE) as response:
        return response.read().decode()


def read_metrics(log):
    """Each sample's value, by its name with its labels."""
    samples = [line.rsplit(" ", 1) for line in metrics_page(log).splitlines() if line[0] != "#"]
    return {name: float(value) for name, value in samples}


def read_metric(log, name):
    return read_metrics(log)[f"sluice_{name}"]
