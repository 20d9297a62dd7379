import shutil
import subprocess
from pathlib import Path

import pytest

CONSUMER = Path(__file__).resolve().parent / "consumer"


@pytest.fixture(scope="session")
def build_dir(bin_dir):
    if not (bin_dir.parent / "lib/libsluice.so").exists():
        pytest.skip("the library is not built; run ./run build")
    return bin_dir.parent


@pytest.fixture(scope="session")
def prefix(build_dir, tmp_path_factory):
    """An installation of the build, moved after it was made."""
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run(["cmake", "--install", build_dir, "--prefix", folder / "first"], check=True)
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def build_consumer(tmp_path):
    """Builds a copy of the consumer project with more CMake arguments, and returns the folder.

    With `source`, that text is the project's only program, `main`.
    """

    def build(*arguments, source=None):
        project, output = tmp_path / "project", tmp_path / "output"
        shutil.copytree(CONSUMER, project)
        if source is not None:
            (project / "tour.cc").rename(project / "main.cc").write_text(source)
        subprocess.run(["cmake", "-S", project, "-B", output, "-GNinja", *arguments], check=True)
        subprocess.run(["cmake", "--build", output], check=True)
        return output

    return build


@pytest.fixture
def clean_debian(tmp_path):
    """Makes a minimal root of a Debian suite. Returns it, and what runs a command inside it."""
    root = tmp_path / "root"

    def make(suite):
        subprocess.run(["debootstrap", "--variant=minbase", suite, root], check=True)
        return root, ["unshare", "--pid", "--fork", "--mount-proc", f"--root={root}"]

    yield make
    shutil.rmtree(root, ignore_errors=True)
