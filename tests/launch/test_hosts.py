"""Rings over two hosts whose own names resolve to 127.0.1.1."""

import time

import pytest
from hosts import ADDRESSES, two_hosts
from waiting import PATIENCE, wait_until


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as both:
        yield both


@pytest.fixture
def check(bin_dir):
    """Starts `sluice check` on a host."""

    def start(host, *flags, **variables):
        command = [bin_dir / "sluice", "check", "--device=cpu", "--max-bytes=1KiB", "--timeout=30"]
        # The leak checker cannot read /proc from inside a PID namespace.
        return host.start(*command, *flags, LSAN_OPTIONS="detect_leaks=0", **variables)

    return start


def start_pserver_on(host, bin_dir, folder, listen, **variables):
    port_file = folder / "port"
    host.start(bin_dir / "pserver", "--listen", listen, "--port-file", port_file, **variables)
    wait_until(port_file.exists)


def assert_linked_by_wire(ranks, names):
    report, *_ = [rank.finish() for rank in ranks]
    for rank, name in enumerate(names):
        assert f"rank {rank}: host {name}, CPU, interface wire ({ADDRESSES[name]})" in report


@pytest.mark.parametrize(
    "meeting", ["--coordinator=alpha:6200", "--endpoints=alpha:6200,alpha:6201,beta:6200"]
)
def test_ranks_meet_at_a_name_that_is_loopback_on_its_own_host(hosts, check, meeting):
    alpha, beta = hosts
    ranks = [
        check(host, meeting, f"--rank={rank}", "--world=3", SLUICE_TOKEN="secret")
        for rank, host in enumerate((alpha, alpha, beta))
    ]
    assert_linked_by_wire(ranks, ("alpha", "alpha", "beta"))


def test_such_a_name_needs_a_token(hosts, check):
    rank = check(hosts[0], "--coordinator=alpha:6200", "--rank=0", "--world=2")
    assert rank.process.wait() == 1
    assert "SLUICE_TOKEN" in rank.output()


def test_the_pserver_may_be_localhost_for_some_ranks(hosts, check, bin_dir, tmp_path):
    alpha, beta = hosts
    start_pserver_on(alpha, bin_dir, tmp_path, "0.0.0.0:6170", SLUICE_TOKEN="secret")
    ranks = [
        check(host, f"--servers={name}:6170", f"--rank={rank}", "--world=2", SLUICE_TOKEN="secret")
        for rank, (host, name) in enumerate(((alpha, "localhost"), (beta, "alpha")))
    ]
    assert_linked_by_wire(ranks, ("alpha", "beta"))


def test_a_job_leaves_the_next_master_port_to_another(hosts, check, bin_dir, tmp_path):
    alpha, _ = hosts
    start_pserver_on(alpha, bin_dir, tmp_path, "127.0.0.1:29501")
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    for rank in [check(alpha, RANK=rank, **job) for rank in range(2)]:
        assert "check passed" in rank.finish()


def learn_late(hosts, names):
    time.sleep(1)
    for host in hosts:
        for name, address in zip(names, ADDRESSES.values(), strict=False):
            host.learn_name(name, address)


def test_ranks_wait_for_a_name_server_that_is_late(hosts, check):
    meeting = "--endpoints=rank-0:6200,rank-1:6200"
    ranks = [
        check(host, meeting, f"--rank={rank}", SLUICE_TOKEN="secret")
        for rank, host in enumerate(hosts)
    ]
    learn_late(hosts, ["rank-0", "rank-1"])
    assert_linked_by_wire(ranks, ("alpha", "beta"))


@pytest.mark.parametrize("flag", ["--listen", "--metrics-listen"])
def test_a_server_waits_for_a_name_server_that_is_late(hosts, bin_dir, tmp_path, flag):
    port_file = tmp_path / "port"
    command = bin_dir / "pserver", flag, "ps:6170", "--port-file", port_file
    server = hosts[0].start(*command, SLUICE_TOKEN="secret")
    learn_late(hosts, ["ps"])
    wait_until(lambda: port_file.exists() or server.process.poll() is not None)
    assert port_file.exists(), server.output()


@pytest.mark.slow
def test_a_server_names_the_host_that_never_resolves(hosts, bin_dir):
    server = hosts[0].start(bin_dir / "pserver", "--listen=ps:6170", SLUICE_TOKEN="secret")
    assert server.process.wait(PATIENCE) == 1
    assert 'cannot resolve "ps"' in server.output()
