"""Release 1's own tests, on today's library and on each mix of the two releases."""

import functools
import os
import shutil
import subprocess
import sys

import pytest
from builds import EXEMPT, HERE, mix
from old_tests import CppTests

# For each pairing, the folders of release 1's tests that have something to say about it.
CPP_SUITES = {
    "today": [
        "checkpoint",
        "client",
        "collective",
        "core",
        "executor",
        "fluid",
        "geo",
        "serde",
        "trainer",
    ],
    "old_client": ["client", "fluid", "geo"],
    "old_server": ["client", "fluid", "geo"],
}
PYTHON_SUITES = {
    "today": ["bench", "chaos", "client", "fluid", "launch", "observe", "package", "python"],
    "old_client": ["chaos", "observe", "python"],
    "old_server": ["chaos", "observe", "python"],
}


def each(suites):
    pairs = [(pairing, suite) for pairing in suites for suite in suites[pairing]]
    return pytest.mark.parametrize(("pairing", "suite"), pairs)


@pytest.fixture(scope="module")
def pairings(release1, today):
    """The client's build and the server's."""
    return {
        "today": (today, today),
        "old_client": (release1, today),
        "old_server": (today, release1),
    }


@pytest.fixture(scope="module")
def cpp_tests(release1, pairings):
    @functools.cache
    def configure(pairing):
        folder = release1.source.parent / pairing
        return CppTests(folder, release1, CPP_SUITES[pairing], *pairings[pairing])

    return configure


@pytest.fixture
def environment(data_dir):
    variables = {**os.environ, "SLUICE_TEST_DATA": str(data_dir)}
    variables.pop("PYTEST_ADDOPTS", None)
    return variables


@each(CPP_SUITES)
def test_cpp(cpp_tests, pairing, suite):
    assert cpp_tests(pairing).run(suite) == 0


@pytest.mark.parametrize("pairing", CPP_SUITES)
def test_trainer_jobs(release1, pairings, pairing, environment, tmp_path):
    """These tests only run programs, so release 1's build of them serves as it is."""
    program = mix(tmp_path, *pairings[pairing]).program("trainer_test")
    shutil.copy2(release1.program("trainer_test"), program)
    exempt = ":".join(f"{name}:{name}/*" for name in EXEMPT["cpp"])
    chosen = f"--gtest_filter=Jobs.*:*Strategies.*:*Modes.*-{exempt}"
    assert subprocess.run([program, chosen], env=environment).returncode == 0


@each(PYTHON_SUITES)
def test_python(release1, pairings, pairing, suite, environment, tmp_path):
    build, server = pairings[pairing]
    assert build.has_python(), "the old tests would skip, because the Python module is not built"
    command = [sys.executable, "-m", "pytest", "-q", f"tests/{suite}"]
    exempt = EXEMPT["python"] | EXEMPT.get(f"python_{pairing}", {})
    command += [f"--deselect={name}" for name in exempt]
    if build is not server:
        build = mix(tmp_path, build, server)
        command += ["-p", "pserver_as_server"]
        environment["PYTHONPATH"] = str(HERE / "plugins")
    environment["SLUICE_BIN_DIR"] = str(build.folder / "bin")
    assert subprocess.run(command, cwd=release1.source, env=environment).returncode == 0


def test_every_exempt_python_test_exists(release1):
    for name in EXEMPT["python"] | EXEMPT["python_old_client"]:
        path, test = name.split("::")
        assert f"def {test.partition('[')[0]}(" in (release1.source / path).read_text()
