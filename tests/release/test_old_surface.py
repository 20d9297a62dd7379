"""Every message field, flag and Python signature of release 1 is still there."""

import pytest
import surface
from builds import EXEMPT, FIXTURES

PROMISED = set((FIXTURES / "surface.txt").read_text().splitlines())


@pytest.mark.parametrize("part", surface.PARTS)
def test_nothing_is_gone_or_changed(today, request, part):
    if part == "python":
        request.getfixturevalue("today_with_python")
        pytest.importorskip("torch")
    promised = {line for line in PROMISED if line.startswith(part)}
    assert promised
    assert sorted(promised - set(surface.lines(today, part)) - set(EXEMPT["surface"])) == []


def test_every_exempt_line_exists():
    assert set(EXEMPT["surface"]) <= PROMISED


def test_the_fixture_describes_release_1(release1):
    assert {line for part in surface.PARTS for line in surface.lines(release1, part)} == PROMISED
