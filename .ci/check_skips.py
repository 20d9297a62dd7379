"""Fails if a test skipped that expected_skips.toml does not expect to skip in this stage.

Usage: check_skips.py STAGE REPORT...

Each REPORT is a JUnit file from CTest or pytest.
"""

import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import tomllib


def skips_in(report: str) -> Iterator[tuple[str, str]]:
    """The name of each test that did not run, and what it said."""
    for case in ElementTree.parse(report).iter("testcase"):
        skipped = case.find("skipped")
        if skipped is None and case.get("status") not in ("disabled", "notrun"):
            continue
        module, name = case.get("classname", ""), case.get("name", "")
        # CTest repeats the name as the class, and has the reason only in the test's output.
        said = "" if skipped is None else skipped.get("message", "")
        yield name if module in ("", name) else f"{module}.{name}", said + "".join(case.itertext())


def expects(entry: dict[str, Any], stage: str, test: str, said: str) -> bool:
    return (
        stage in entry["stages"]
        and any(fnmatchcase(test, pattern) for pattern in entry["tests"])
        and any(words in said for words in entry["says"])
    )


def main(stage: str, *reports: str) -> int:
    entries = tomllib.loads(Path(__file__).with_name("expected_skips.toml").read_text())["skip"]
    skips = [skip for report in reports for skip in skips_in(report)]
    unexpected = [skip for skip in skips if not any(expects(e, stage, *skip) for e in entries)]
    for test, said in unexpected:
        print(f"unexpected skip of {test}: {said.strip()}")
    print(f"{stage}: {len(skips)} tests skipped, {len(unexpected)} of them unexpectedly")
    if unexpected:
        print("Make them run, or give the reason in .ci/expected_skips.toml")
    return 1 if unexpected else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
