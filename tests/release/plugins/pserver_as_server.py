"""A pytest plugin that gives release 1's `serve` fixture pserver processes, not embedded servers.

That pairs the Python client of one release with the server of another.
"""

import pytest


@pytest.fixture(autouse=True)
def serve_from_processes(request, monkeypatch):
    if request.path.parent.name != "python" or "serve" not in request.fixturenames:
        return
    start_pserver = request.getfixturevalue("start_pserver")
    sluice = request.getfixturevalue("sluice")
    embedded = sluice.Server

    class Server:
        def __init__(self, credentials=None, **options):
            # Bad options must raise the package's own errors.
            embedded(**options).close()
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
            if credentials:
                token = request.getfixturevalue("tmp_path") / "token"
                token.write_text(credentials.token)
                flags.append(f"--token-file={token}")
            self.address = start_pserver(*flags).address

        def __enter__(self):
            return self

        def __exit__(self, *_):
            """`start_pserver` ends the process."""

    monkeypatch.setattr(sluice, "Server", Server)
