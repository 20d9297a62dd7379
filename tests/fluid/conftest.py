import pytest


@pytest.fixture
def pserver(start_pserver, tmp_path):
    """Starts servers, with a config given as text. Each must exit cleanly when the test ends."""
    from plain_client import Pserver

    started = []

    def start(*flags, config=None):
        if config is not None:
            (tmp_path / "config.toml").write_text(config)
            flags += ("--config", tmp_path / "config.toml")
        started.append(Pserver(start_pserver(*flags)))
        return started[-1]

    yield start
    assert [server.stop() for server in started] == [0] * len(started)
