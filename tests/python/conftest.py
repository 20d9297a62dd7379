import contextlib
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def torch(sluice):
    """Also imports sluice.torch."""
    module = pytest.importorskip("torch")
    importlib.import_module("sluice.torch")
    module.set_num_threads(1)
    return module


@pytest.fixture
def cuda(torch):
    if not torch.cuda.is_available():
        (pytest.fail if os.environ.get("SLUICE_REQUIRE_GPU") else pytest.skip)("needs a GPU")
    return "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, torch):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture
def serve(sluice):
    """Starts servers, and returns a function that connects a client to them."""
    with contextlib.ExitStack() as stack:

        def start(count=2, **options):
            servers = [stack.enter_context(sluice.Server(**options)).address for _ in range(count)]
            return lambda **options: stack.enter_context(sluice.Client(servers, **options))

        yield start


@pytest.fixture
def client(serve):
    """The only trainer of two servers."""
    return serve(trainers=1)(rank=0)


@pytest.fixture
def run(package_dir, bin_dir):
    """Runs Python with these arguments, under `sluice launch` if given flags for it."""

    def run_python(*arguments, launch=None, status=0):
        prefix = [bin_dir / "sluice", "launch", *launch.split(), "--"] if launch else []
        result = subprocess.run(
            [*prefix, sys.executable, *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": str(package_dir), "OMP_NUM_THREADS": "1"},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run_python
