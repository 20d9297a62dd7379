"""Installs the wheels of dist/ as a user would. `./run wheel` builds them."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from beside import check_beside
from manual import ROOT, check_output, examples
from waiting import PATIENCE

pytestmark = pytest.mark.skipif(
    not os.environ.get("SLUICE_TEST_WHEEL"), reason="run ./run test-wheel"
)

DEMO = "sluice launch --servers 2 --trainers 2 -- trainer"
(EXAMPLE,) = examples("README.md", "python")
(WITHOUT_TORCH,) = examples("docs/client.md", "python")


def shell(script, *prefix, program=None, **variables):
    """Returns the output. `program` is the standard input."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [*prefix, "bash", "-ec", script]
    return subprocess.check_output(
        command, env=inherited | variables, input=program, text=True, timeout=30 * PATIENCE
    )


def try_without_torch(run, wheels):
    """`run` is as `shell`, in a system that has Python, pip and NumPy."""
    print(run(f"time pip install --no-index --find-links {wheels} sluice-ps 2>&1"))
    assert "AUC" in run(DEMO)
    assert "check passed" in run("sluice launch --servers 0 --trainers 2 -- sluice check")
    check_output(WITHOUT_TORCH, run("python3", program=WITHOUT_TORCH))


def try_with_torch(run):
    check_output(EXAMPLE, run("python3", program=EXAMPLE))
    for order in itertools.permutations(["sluice", "torch", "grpc"]):
        check_beside(order, lambda program: run("python3", program=program))


def test_each_wheel_has_the_programs_and_the_licences_and_no_other_library(tmp_path):
    wheels = list(ROOT.glob("dist/sluice_ps-*manylinux_2_17*.whl"))
    assert {wheel.name.split("-")[3] for wheel in wheels} == {"abi3", "cp311", "cp310"}
    for wheel in wheels:
        names = zipfile.ZipFile(wheel).namelist()
        programs = {name.rpartition("/")[2] for name in names if ".data/scripts/" in name}
        assert programs - {""} == {"pserver", "trainer", "sluice"}
        assert "sluice/py.typed" in names and sum(".so" in name for name in names) == 1
        for name in names:
            if re.search(r"\.so$|\.data/scripts/.", name):
                dynamic = shell(f"readelf -d {zipfile.ZipFile(wheel).extract(name, tmp_path)}")
                assert "NEEDED" in dynamic and "PATH" not in dynamic
        licensed = {name.split("/")[3] for name in names if "/licenses/bundled/" in name}
        assert {"grpc", "openssl", "gloo", "nanobind", "cuda-cudart-static_linux-64"} <= licensed


# Debian 11 has an older glibc and libstdc++ than those of the machine that builds.
@pytest.mark.parametrize("suite", ["bookworm", "bullseye"])
def test_in_a_clean_debian(suite, clean_debian):
    root, isolated = clean_debian(suite)
    shutil.copytree(ROOT / "dist", root / "dist")

    def run(script, **options):
        return shell(script, *isolated, PATH="/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin", **options)

    apt = "DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends"
    if suite == "bullseye":
        # Its Python is too old for the package, but the programs need none.
        (wheel,) = ROOT.glob("dist/*abi3*.whl")
        zipfile.ZipFile(wheel).extractall(root / "wheel")
        assert "AUC" in run(f"install /wheel/*.data/scripts/* /usr/bin; {DEMO}")
    else:
        run(f"{apt} python3-venv python3-numpy; python3 -m venv --system-site-packages /venv")
        try_without_torch(run, "/dist")
        run(f"{apt} python3-torch python3-grpcio")
        try_with_torch(run)


@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_in_conda_forges_python(version, tmp_path):
    prefix = tmp_path / "environment"
    shell(f"micromamba create -qy -c conda-forge -p {prefix} python={version} pip numpy")

    def run(script, **options):
        return shell(f"cd {tmp_path}; {script}", PATH=f"{prefix}/bin:/usr/bin:/bin", **options)

    try_without_torch(run, ROOT / "dist")
    if version != "3.10":
        run("pip install -q torch grpcio")
        try_with_torch(run)
    shutil.rmtree(prefix)


def test_pip_builds_it_from_a_git_url(tmp_path):
    def run(script, **options):
        path = f"{tmp_path}/venv/bin:{os.environ['PATH']}"
        return shell(f"cd {tmp_path}; {script}", PATH=path, **options)

    run(f"{sys.executable} -m venv venv; venv/bin/pip install git+{ROOT.as_uri()}")
    assert "Name: sluice-ps" in run("pip show sluice-ps") and "AUC" in run(DEMO)
    check_output(WITHOUT_TORCH, run("python3", program=WITHOUT_TORCH))
