import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from waiting import PATIENCE, wait_until

ROOT = Path(__file__).resolve().parent.parent
SANITIZER_REPORT = re.compile(r"ERROR: \w+Sanitizer|runtime error:")


@pytest.fixture(scope="session")
def bin_dir():
    """The folder of the built programs."""
    return Path(os.environ.get("SLUICE_BIN_DIR", ROOT / "build" / "bin")).resolve()


@pytest.fixture(scope="session")
def data_dir():
    """Data sets that are not in the repository. Skip the test if yours is missing."""
    return Path(os.environ.get("SLUICE_TEST_DATA", ROOT.parent / "shared" / "data")).resolve()


@pytest.fixture(scope="session")
def package_dir(bin_dir):
    folder = bin_dir.parent / "python"
    if not list(folder.glob("sluice/_native*.so")):
        pytest.skip("the Python module is not built; configure with -DSLUICE_PYTHON=ON")
    return folder


@pytest.fixture(scope="session")
def sluice(package_dir):
    sys.path.insert(0, str(package_dir))
    return importlib.import_module("sluice")


class PserverProcess:
    """A running `pserver`, with its `process`, `port` and `address`."""

    def __init__(self, command, folder, **popen):
        self._log, self._port_file = folder / "log", folder / "port"
        with self._log.open("w") as log:
            words = map(str, [*command, "--port-file", self._port_file])
            self.process = subprocess.Popen(list(words), stderr=log, **popen)

    def wait_until_ready(self):
        wait_until(lambda: self._port_file.exists() or self.process.poll() is not None)
        assert self._port_file.exists(), self.log()
        self.port = int(self._port_file.read_text())
        self.address = f"127.0.0.1:{self.port}"

    def log(self):
        """Its standard error so far."""
        return self._log.read_text(errors="replace")

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        return self.process.wait(PATIENCE)


@pytest.fixture
def start_pserver(bin_dir, tmp_path_factory):
    """Starts a server with the given flags, and returns its PserverProcess once it is ready.

    `prefix` goes before the program, and other keywords go to Popen. What still runs when the test
    ends is killed.
    """
    started = []

    def start(*flags, listen="127.0.0.1:0", prefix=(), **popen):
        command = [*prefix, bin_dir / "pserver", "--listen", listen, *flags]
        started.append(PserverProcess(command, tmp_path_factory.mktemp("pserver"), **popen))
        started[-1].wait_until_ready()
        return started[-1]

    yield start
    for server in started:
        server.process.kill()
        server.process.wait()
        print(server.log(), file=sys.stderr)
    assert not [server for server in started if SANITIZER_REPORT.search(server.log())]


@pytest.fixture
def sluice_command(bin_dir):
    """Runs `sluice` with the given arguments, and returns the CompletedProcess, with text."""

    def run(*arguments, prefix=(), **options):
        command = list(map(str, [*prefix, bin_dir / "sluice", *arguments]))
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)

    return run
