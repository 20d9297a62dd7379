"""Uses Sluice from outside the checkout. Two tests take minutes, and run only on request:

SLUICE_TEST_FETCH=1 python3 -m pytest tests/package -k fetch           # what is committed
SLUICE_TEST_DEB=build/sluice-ps_*.deb python3 -m pytest tests/package -k deb    # as root
"""

import fnmatch
import glob
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOUR_OUTPUT = "2 4 6 "

pytestmark = pytest.mark.slow


def output_of(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def functions_in(*arguments):
    listing = output_of("nm", "--defined-only", *arguments)
    return set(re.findall(r"^\w+ T (\S+)$", listing, re.M))


def test_find_package_gives_a_working_library(prefix, build_consumer):
    assert output_of(build_consumer(f"-DCMAKE_PREFIX_PATH={prefix}") / "tour") == TOUR_OUTPUT


def test_programs_and_packages_have_one_version(prefix):
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    for program in ("pserver", "trainer", "sluice"):
        assert version in output_of(prefix / "bin" / program, "--version").split()
    assert list(prefix.glob(f"lib*/**/libsluice.so.{version}"))


def test_installed_schemas_compile(prefix, tmp_path):
    folder = prefix / "share/sluice"
    schemas = [f"proto/{name}.proto" for name in ("checkpoint", "send_recv", "sluice")]
    subprocess.run(["protoc", "-I", folder, f"--python_out={tmp_path}", *schemas], check=True)
    assert len(list(tmp_path.glob("proto/*_pb2.py"))) == len(schemas)


def test_library_exports_every_public_function_and_nothing_else(build_dir):
    library = build_dir / "lib/libsluice.so"
    names = output_of("nm", "-DC", "--defined-only", "--format=just-symbols", library)
    headers = "".join(path.read_text() for path in ROOT.glob("include/sluice/*.h"))
    declared = set(re.findall(r"\w+", re.sub(r"//.*", "", headers)))
    assert {re.search(r"sluice::(\w+)", name)[1] for name in names.splitlines()} <= declared

    defined = functions_in(*build_dir.glob("**/libsluice_*.a"))
    patterns = re.findall(r"_Z\w+\*", (build_dir / "exports.map").read_text())
    public = {name for pattern in patterns for name in fnmatch.filter(defined, pattern)}
    assert public
    assert public <= functions_in("-D", library)


@pytest.mark.skipif(not os.environ.get("SLUICE_TEST_FETCH"), reason="set SLUICE_TEST_FETCH=1")
def test_fetch_content_builds_only_the_library(build_consumer, tmp_path):
    commit = output_of("git", "-C", ROOT, "rev-parse", "HEAD").strip()
    output = build_consumer(
        f"-DSLUICE_URL={ROOT.as_uri()}", f"-DSLUICE_TAG={commit}", "-DCMAKE_UNITY_BUILD=ON"
    )
    assert output_of(output / "tour") == TOUR_OUTPUT
    subprocess.run(["cmake", "--install", output, "--prefix", tmp_path / "prefix"], check=True)
    assert not (tmp_path / "prefix").exists()


@pytest.mark.skipif(not os.environ.get("SLUICE_TEST_DEB"), reason="set SLUICE_TEST_DEB to a .deb")
def test_deb_works_in_a_clean_debian(data_dir, clean_debian):
    if not (data_dir / "adult").is_dir():
        pytest.skip(f"{data_dir}/adult is missing")
    (package,) = glob.glob(os.environ["SLUICE_TEST_DEB"])
    root, isolated = clean_debian("bookworm")
    shutil.copy(package, root / "sluice.deb")
    shutil.copytree(data_dir / "adult", root / "adult")
    shutil.copytree(ROOT / "tests/package/consumer", root / "consumer")

    def inside(script):
        variables = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "DEBIAN_FRONTEND": "noninteractive"}
        return output_of(*isolated, "sh", "-ec", script, env=variables)

    inside("apt-get update; apt-get install -y --no-install-recommends /sluice.deb")
    inside(
        "sluice launch --servers 2 --trainers 2 -- trainer --train /adult/adult.data"
        " --test /adult/adult.test --positive '>50K' --report /report.json"
    )
    assert json.loads((root / "report.json").read_text())["auc"] >= 0.905

    # This time with the packages that it recommends.
    inside("apt-get purge -y sluice-ps; apt-get install -y /sluice.deb")
    inside("apt-get install -y --no-install-recommends cmake g++ make")
    inside("cmake -S /consumer -B /output; cmake --build /output")
    assert inside("/output/tour") == TOUR_OUTPUT
