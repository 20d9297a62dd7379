"""These tests build an image and start containers, so only `./run test-containers` runs them."""

import os
import secrets
from pathlib import Path

import pytest
from container_engine import IMAGE, Engine


@pytest.fixture(scope="session", autouse=True)
def requested():
    if not os.environ.get("SLUICE_TEST_CONTAINERS"):
        pytest.skip("run ./run test-containers")


@pytest.fixture(scope="session")
def engine(requested):
    os.environ.setdefault("CONTAINERS_CONF", str(Path(__file__).with_name("containers.conf")))
    return Engine(os.environ["SLUICE_CONTAINER_ENGINE"])


@pytest.fixture(scope="session")
def image(engine, tmp_path_factory):
    """The CPU image, built from its Dockerfile unless SLUICE_IMAGE names one."""
    if built := os.environ.get("SLUICE_IMAGE"):
        return built
    engine.build_image(tmp_path_factory.mktemp("image"))
    return IMAGE


@pytest.fixture
def name():
    """A prefix for what one test makes in the engine."""
    return f"sluice-test-{secrets.token_hex(4)}"


@pytest.fixture
def adult(data_dir):
    """The folder to mount as /data, and the trainer's flags for it."""
    if not (data_dir / "adult").is_dir():
        pytest.skip(f"{data_dir}/adult is missing")
    flags = ["--train=/data/adult.data", "--test=/data/adult.test", "--positive=>50K"]
    return data_dir / "adult", flags
