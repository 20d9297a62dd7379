"""Finds today's build and release 1's, and mixes their parts."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import tomllib

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FIXTURES = HERE / "fixtures"
EXEMPT = tomllib.loads((HERE / "exempt.toml").read_text())


@dataclass(frozen=True)
class Build:
    """A build folder, and the tree that it was built from."""

    folder: Path
    source: Path

    def program(self, name):
        return self.folder / "bin" / name

    def has_python(self):
        return any(self.folder.glob("python/sluice/_native*.so"))

    def python_environment(self):
        return {**os.environ, "PYTHONPATH": str(self.folder / "python")}


def find_release1():
    """The build that `./run test-release` prepared, or None outside that command."""
    if "SLUICE_RELEASE1_SOURCE" not in os.environ:
        return None
    return Build(*(Path(os.environ[f"SLUICE_RELEASE1_{part}"]) for part in ("BUILD", "SOURCE")))


def mix(folder, client, server):
    """Makes `folder` a build with `server`'s pserver, and all else from `client`.

    The programs are copies, because each finds the others beside its own file.
    """
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    for name in ("trainer", "sluice", "nccl_ring"):
        shutil.copy2(client.program(name), folder / "bin")
    shutil.copy2(server.program("pserver"), folder / "bin")
    (folder / "python").unlink(missing_ok=True)
    (folder / "python").symlink_to(client.folder / "python")
    return Build(folder, client.source)


def output_of(*command, timeout=600, **options):
    """Runs a command that must succeed, and returns its standard output."""
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, f"{' '.join(words)}\n{done.stdout}{done.stderr}"
    return done.stdout
