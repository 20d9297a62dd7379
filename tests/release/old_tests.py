"""Builds release 1's C++ tests against a chosen library."""

import os
import re
import shutil
import subprocess

import tomllib
from builds import EXEMPT, HERE, mix, output_of

LEFT_OUT = tomllib.loads((HERE / "left_out.toml").read_text())
JOBS = os.environ.get("SLUICE_JOBS", "1")


def definition_of(name):
    """Matches a test, as Suite.Test or Suite.*, or a function or class, in formatted code."""
    if "." in name:
        suite, test = name.replace("*", r"\w+").split(".")
        head = rf"TEST(?:_[FP])?\({suite},\s+{test}\)"
    else:
        head = rf"(?:class {name}\b|\w[^\n(]* {name}\()"
    return re.compile(rf"^{head}.*?^\}};?\n", re.M | re.S)


def prepare_sources(source, target, groups):
    """Copies release 1's tree, less what `groups` and exempt.toml name. Unchanged files stay."""

    def listed(key):
        return [entry for group in groups for entry in group.get(key, [])]

    tests = source / "tests"
    texts = {path: path.read_text() for path in (*tests.glob("*/*.cc"), *tests.glob("*/*.h"))}
    for pattern in listed("files"):
        assert (paths := list(tests.glob(pattern))), f"release 1 has no tests/{pattern}"
        for path in paths:
            del texts[path]
    removals = {name: definition_of(name) for name in (*listed("names"), *EXEMPT["cpp"])}
    removals |= {name: re.compile(f'#include "{name}"\n') for name in listed("includes")}
    for name, pattern in removals.items():
        assert any(map(pattern.search, texts.values())), f"release 1's tests have no {name}"
        texts = {path: pattern.sub("", text) for path, text in texts.items()}

    ignored = shutil.ignore_patterns("*.cc", "*.h", "*.py")
    shutil.copytree(tests, target / "tests", ignore=ignored, dirs_exist_ok=True)
    for folder in ("collective", "core", "proto", "serde"):
        shutil.copytree(source / folder, target / folder, dirs_exist_ok=True)
    for path in target.glob("tests/*/*.cc"):
        if source / path.relative_to(target) not in texts:
            path.unlink()
    for path, text in texts.items():
        if "Client::Connect(" in text:
            text = re.sub(r"\bClient::Connect\(", "ConnectAndNoteServers(", text)
            text = '#include "connect.h"\n' + text
        copy = target / path.relative_to(source)
        if not copy.exists() or copy.read_text() != text:
            copy.write_text(text)


def defined_symbols(*arguments):
    lines = output_of("nm", "--defined-only", *arguments).splitlines()
    return {words[2] for words in map(str.split, lines) if words[1:2] == ["T"]}


class CppTests:
    """Release 1's tests on `client`'s library. If `server` is another build, its pserver serves."""

    def __init__(self, folder, release1, suites, client, server):
        self._folder = folder
        self._library = client.folder / "lib/libsluice.so"
        mixed = client is not server
        groups = LEFT_OUT["private"] + (LEFT_OUT["embedded"] if mixed else [])
        prepare_sources(release1.source, folder / "source", groups)
        mix(folder, client, server)
        settings = {
            "OLD_SOURCE": folder / "source",
            "SLUICE_INCLUDE": client.source / "include",
            "SLUICE_LIBRARY": self._library,
            "SUITES": ";".join(suites),
            "PSERVER_AS_SERVER": mixed,
            "CMAKE_CXX_COMPILER_LAUNCHER": shutil.which("ccache") or "",
        }
        flags = [f"-D{name}={value}" for name, value in settings.items()]
        output_of("cmake", "-GNinja", "-S", HERE / "cpp", "-B", folder, *flags)

    def run(self, suite):
        """Builds and runs one suite, and returns CTest's exit status."""
        program = f"{suite}_test"
        output_of("ninja", "-C", self._folder, "-j", JOBS, "-k", "0", program, timeout=3600)
        shadowed = defined_symbols(self._folder / "bin" / program)
        shadowed &= defined_symbols("-D", self._library)
        assert not shadowed, f"release 1's helpers would run in place of the library's {shadowed}"
        flags = ["-L", f"^{suite}$", "-j", JOBS, "--output-on-failure", "--no-tests=error"]
        return subprocess.run(["ctest", "--test-dir", self._folder, *flags]).returncode
