"""Installs the package as a user would. It compiles everything, so it runs only on request:

SLUICE_TEST_WHEEL=1 python3 -m pytest tests/python/test_wheel.py
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(
    not os.environ.get("SLUICE_TEST_WHEEL"), reason="set SLUICE_TEST_WHEEL=1 to build a wheel"
)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_gives_the_package_and_the_commands(tmp_path, source):
    def call(*command):
        variables = {**os.environ, "PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}"}
        variables.pop("PYTHONPATH", None)
        return subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)

    call(sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        call("pip", "wheel", "--no-deps", ROOT)
        call("pip", "install", *tmp_path.glob("*.whl"))
    else:
        call("pip", "install", f"git+{ROOT.as_uri()}")

    assert list(tmp_path.glob("venv/lib/*/site-packages/sluice/py.typed"))
    for command in ("pserver", "trainer", "sluice"):
        assert "--help" in call(tmp_path / "venv/bin" / command, "--help")
    script = "import sluice; print('version', sluice.Client().put('x', [1]))"
    assert "version 1" in call("sluice", "launch", "--", "python", "-c", script)
    for page in (ROOT / "docs/python.md", *ROOT.glob("README.md")):
        for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)[:1]:
            assert call("python", "-c", example)
