import pytest
from builds import ROOT, Build, find_release1


@pytest.fixture(scope="session")
def today(bin_dir):
    return Build(bin_dir.parent, ROOT)


@pytest.fixture(scope="session")
def today_with_python(today):
    if not today.has_python():
        pytest.skip("the Python module is not built; configure with -DSLUICE_PYTHON=ON")
    return today


@pytest.fixture(scope="session")
def release1():
    return find_release1() or pytest.skip("run ./run test-release")
