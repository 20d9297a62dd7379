"""Runs the README's examples. A comment `prints X` in one says that its output holds X."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from servers import free_port
from waiting import PATIENCE

ROOT = Path(__file__).resolve().parents[2]
# `./run test` is what runs this file, and tests/containers and tests/python/test_wheel.py have the
# rest, which takes minutes.
RUN_ELSEWHERE = re.compile(r"^(\./run (test|package)|pip install|docker|kubectl|sudo)\b.*$", re.M)

pytestmark = pytest.mark.slow


def examples(language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)
    assert found, f"the README has no {language} example"
    return pytest.mark.parametrize("example", found, ids=range(len(found)))


def check_run(example, command, folder, **variables):
    """Runs `command`, ends what it left in the background, and compares its output."""
    log = folder / "output.log"
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, start_new_session=True
        )
    try:
        assert process.wait(PATIENCE) == 0, log.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    for promised in re.findall(r"(?:#|//) .*\bprints (\S+)", example):
        assert promised in log.read_text()


@examples("sh")
def test_shell_example(example, build_dir, data_dir, tmp_path):
    # The files that the examples take the reader to have.
    for name in re.findall(r"adult\.\w+", example):
        if not (data_dir / "adult" / name).exists():
            pytest.skip(f"{data_dir}/adult is missing")
        (tmp_path / name).write_bytes((data_dir / "adult" / name).read_bytes())
    np.save(tmp_path / "weights.npy", np.arange(6, dtype=np.float32))
    (tmp_path / "build").symlink_to(build_dir)

    script = RUN_ELSEWHERE.sub("", example).replace(":6170", f":{free_port()}")
    check_run(
        example,
        ["bash", "-e", "-o", "pipefail", "-c", script.replace("./run ", f"'{ROOT}/run' ")],
        tmp_path,
        PATH=f"{build_dir}/bin:{os.environ['PATH']}",
        SLUICE_BUILD_DIR=build_dir,
        SLUICE_CMAKE_ARGS="",
    )


@examples("python")
def test_python_example(example, bin_dir, tmp_path):
    package_dir = bin_dir.parent / "python"
    if not list(package_dir.glob("sluice/_native*.so")):
        pytest.skip("the Python module is not built; configure with -DSLUICE_PYTHON=ON")
    check_run(example, [sys.executable, "-c", example], tmp_path, PYTHONPATH=package_dir)


@examples("cpp")
def test_cpp_example(example, prefix, build_consumer, tmp_path):
    output = build_consumer(f"-DCMAKE_PREFIX_PATH={prefix}", source=example)
    check_run(example, [output / "main"], tmp_path)
