import contextlib

import pytest
from site_of_servers import Relay, Site


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoints"


@pytest.fixture
def start_site(start_pserver, bin_dir):
    return lambda count, *flags, **options: Site(start_pserver, bin_dir, count, flags, **options)


@pytest.fixture
def relay():
    """Returns a new Relay to an address."""
    with contextlib.ExitStack() as stack:
        yield lambda address: stack.enter_context(contextlib.closing(Relay(address)))


@pytest.fixture
def connect(sluice, start_pserver, relay):
    """Returns a client of these addresses, which splits even small variables."""
    with contextlib.ExitStack() as stack:

        def new_client(addresses, **options):
            options = {"split_bytes": 4096, "timeout": 30, **options}
            return stack.enter_context(sluice.Client(list(addresses), **options))

        yield new_client
