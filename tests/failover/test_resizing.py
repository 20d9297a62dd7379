"""`sluice resize`, on jobs that run meanwhile."""

import numpy as np
import pytest
from waiting import wait_until
from workloads import CountingJob, Store, SyncJob


def copies(shown):
    return sorted((server["primaries"], server["backups"]) for server in shown["servers"])


@pytest.mark.parametrize("backups", [0, 1])
def test_a_job_goes_from_two_to_four_to_three_servers_with_the_same_bits(start_job, backups):
    cluster, job = start_job(SyncJob, 2, backups=backups)
    for _ in range(2):
        cluster.add()
        job.advance()
    assert copies(cluster.wait_until_settled()) == [(3, 3 * backups)] * 4
    cluster.remove(cluster.servers[0])
    job.advance()
    assert copies(cluster.wait_until_settled()) == [(4, 4 * backups)] * 3
    job.check()
    assert [server.wait() for server in cluster.servers] == [0] * 3


@pytest.mark.parametrize("kind", [Store, CountingJob])
def test_clients_go_on_when_all_the_servers_that_they_were_given_have_left(start_job, kind):
    cluster, job = start_job(kind, 2, backups=0)
    for old in list(cluster.servers):
        cluster.add()
        cluster.remove(old)
        job.advance()
    job.addresses = cluster.addresses
    job.check()


def test_no_shard_is_without_a_backup_while_it_moves(start_job):
    # Small partitions move before the first of these pings is due.
    cluster, job = start_job(CountingJob, 2, "--failover-timeout", "10s")
    for _ in range(4):
        cluster.remove(cluster.add())
        job.advance()
    assert "no backup" not in cluster.logs()
    job.check()


def test_only_the_new_servers_share_is_copied(new_cluster, connect):
    cluster = new_cluster()
    cluster.begin(3)
    client, value = connect(cluster), np.arange(6 << 20, dtype=np.float32).reshape(-1, 256)
    client.put("split", value)
    cluster.add()
    copied = sum(cluster.map(server)["copied_bytes"] for server in cluster.servers)
    assert value.nbytes / 4 <= copied <= 1.01 * value.nbytes / 4
    assert np.array_equal(client.get("split"), value)


def test_a_server_that_is_too_small_is_named_and_can_be_taken_away_again(new_cluster, connect):
    cluster = new_cluster()
    cluster.begin(1)
    client, value = connect(cluster), np.ones((48 << 10, 1024), np.float32)
    client.put("large", value)
    small = cluster.start_server("--max-memory", "8MiB")
    small.wait_until_ready()
    status, output = cluster.run("resize", "--add", small.address)
    assert status != 0 and "--max-memory" in output, output
    cluster.servers.append(small)
    cluster.remove(small)
    assert np.array_equal(client.get("large"), value)
    cluster.add()
    assert np.array_equal(client.get("large"), value)


def test_the_links_to_backups_leave_a_small_server_its_memory(new_cluster, connect):
    cluster = new_cluster("--backups", 1, "--max-memory", "40MiB")
    cluster.begin(2)
    client, value = connect(cluster, shared_memory=False), np.ones((1024, 1024), np.float32)
    for i in range(7):
        client.put(f"v{i}", value)
        cluster.wait_until_settled()
    assert "has failed" not in cluster.logs()


def test_adding_a_server_that_has_gone_down_is_no_success(new_cluster, connect):
    cluster = new_cluster("--backups", 1)
    first, _ = cluster.begin(2)
    connect(cluster)
    added = cluster.add()
    added.freeze()
    cluster.wait_until_settled(cluster.servers[:2])
    status, output = cluster.run(
        "resize", "--add", added.address, "--servers", first, "--timeout=1"
    )
    assert status != 0 and f"cannot reach {added.address}" in output, output


def test_a_resize_that_cannot_be_done_says_why(new_cluster, connect, start_pserver):
    cluster = new_cluster("--partitions", 1)
    (first,) = cluster.begin(1)
    spare = cluster.start_server()
    spare.wait_until_ready()

    def refusal(*flags):
        status, output = cluster.run("resize", *flags, "--servers", first)
        assert status != 0, output
        return output

    assert "has not formed yet" in refusal("--add", spare.address)
    connect(cluster).put("kept", np.ones(1))
    assert "--add HOST:PORT or --remove" in refusal()
    assert "a higher --partitions" in refusal("--add", spare.address)
    assert "is the last running server" in refusal("--remove", first)
    plain = start_pserver()
    assert "is in no cluster" in refusal("--add", plain.address)
    plain.stop()
    assert "has no server" in refusal("--remove", plain.address)


def test_a_drain_goes_on_without_the_command_which_can_be_repeated(start_job):
    cluster, job = start_job(CountingJob, 2)
    leaving = cluster.servers.pop()
    removal = "resize", "--remove", leaving.address, "--servers", cluster.addresses[0]
    status, output = cluster.run(*removal, "--no-wait")
    assert status == 0 and "no shard has a backup" in output
    assert leaving.wait() == 0
    wait_until(lambda: len(cluster.map()["servers"]) == 1)
    assert cluster.run(*removal)[0] == 0
    job.check()


@pytest.mark.slow
def test_a_removal_does_not_wait_for_the_server_that_has_exited(new_cluster, connect):
    cluster = new_cluster()
    cluster.begin(1)
    connect(cluster)
    for _ in range(4):
        leaving = cluster.add()
        # The command must leave the exited server in time to ask the other one.
        status, output = cluster.run("resize", "--remove", leaving.address, "--timeout=2s")
        assert status == 0, output
        assert leaving.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_server_that_does_not_answer_leaves_time_to_ask_the_next(new_cluster, connect, fault):
    cluster = new_cluster()
    (first,) = cluster.begin(1)
    connect(cluster)
    silent, added = cluster.start_server(), cluster.start_server()
    silent.wait_until_ready()
    added.wait_until_ready()
    getattr(silent, fault)()
    asked = "--servers", f"{silent.address},{first}", "--timeout=2s"
    status, output = cluster.run("resize", "--add", added.address, *asked)
    assert status == 0, output


def test_changes_that_cannot_all_be_made_are_refused_before_the_first(new_cluster, connect):
    cluster = new_cluster("--backups", 1)
    first, second = cluster.begin(2)
    connect(cluster)
    cluster.wait_until_settled()
    status, output = cluster.run("resize", "--remove", first, "--remove", second)
    assert status != 0 and "last running server" in output and "nothing was changed" in output
    status, output = cluster.run("resize", "--add", first, "--remove", first)
    assert status != 0 and "both added and removed" in output
    assert copies(cluster.wait_until_settled()) == [(6, 6)] * 2


def test_one_command_replaces_every_server(start_job):
    cluster, job = start_job(CountingJob, 2, backups=0)
    old, new = cluster.servers, cluster.start_server()
    new.wait_until_ready()
    removals = [word for server in old for word in ("--remove", server.address)]
    status, output = cluster.run(
        "resize", "--add", new.address, *removals, "--servers", old[0].address
    )
    assert status == 0, output
    assert [server.wait() for server in old] == [0, 0]
    job.addresses = [new.address]
    job.check()

    status, output = cluster.run("resize", *removals, "--timeout=1s")
    assert status != 0 and "name a running one with --servers" in output, output
