import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def bin_dir():
    """The folder of the built programs."""
    return Path(os.environ.get("SLUICE_BIN_DIR", ROOT / "build" / "bin")).resolve()


@pytest.fixture(scope="session")
def data_dir():
    """Data sets that are not in the repository. Skip the test if yours is missing."""
    return Path(os.environ.get("SLUICE_TEST_DATA", ROOT.parent / "shared" / "data")).resolve()
