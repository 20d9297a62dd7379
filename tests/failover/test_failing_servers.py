"""Servers that die or stop, with and without a copy elsewhere."""

import time

import numpy as np
import pytest
from servers import build_preload, make_certificates, read_metric
from servers_of_cluster import TOKEN
from waiting import wait_until
from workloads import CountingJob, Store, SyncJob, TunedJob

ONES = np.ones((96, 64), np.float32)


def train(sluice, client, steps):
    """Adds 1 to every weight in each step. Returns the step at which it began."""
    first = client.resume().steps
    client.declare("w", 0 * ONES, sluice.SGD(lr=1))
    client.declare_table("t", 64, sluice.SGD(lr=1), init_scale=0)
    assert set(client.get("w").flat) | set(client.get("t").values.flat) == {first}
    for _ in range(steps):
        client.push_pull({"w": -ONES, "t": sluice.SelectedRows(np.arange(96), -ONES)})
    return first


def test_a_job_outlives_every_server_in_turn_while_it_takes_checkpoints(start_job, tmp_path):
    saves = "--checkpoint-dir", tmp_path / "saved", "--checkpoint-every", 4
    cluster, job = start_job(SyncJob, 2, *saves)
    for server in cluster.servers:
        server.kill()
        server.start()
        job.advance(9)
        cluster.wait_until_settled()
    job.check()
    assert "begin anew" not in cluster.logs()


def test_with_both_copies_lost_the_job_returns_to_its_checkpoint(
    sluice, new_cluster, connect, tmp_path
):
    saves = "--checkpoint-dir", tmp_path / "saved", "--checkpoint-every", 0
    cluster = new_cluster("--trainers", 1, "--backups", 1, *saves)
    cluster.begin(3)
    client = connect(cluster, rank=0)
    train(sluice, client, 3)
    cluster.wait_until_settled()
    cluster.crash(cluster.servers[2])
    client.checkpoint()
    assert train(sluice, client, 2) == 3
    cluster.wait_until_settled()
    cluster.crash(*cluster.servers[:2])
    with pytest.raises(sluice.Error, match=r"checkpoint|restart"):
        train(sluice, client, 1)
    client.close()
    assert train(sluice, connect(cluster, rank=0), 2) == 3


def test_with_both_copies_lost_and_no_checkpoint_the_job_fails_by_name(
    sluice, new_cluster, connect
):
    cluster = new_cluster("--trainers", 1, "--backups", 1)
    cluster.begin(2)
    client = connect(cluster, rank=0)
    train(sluice, client, 3)
    cluster.crash(*cluster.servers)
    with pytest.raises(sluice.DataLossError, match="restarted empty"):
        client.push_pull({"w": -ONES})


def test_a_stopped_server_hands_over_without_waiting_to_be_missed(start_job):
    cluster, job = start_job(Store, 2, "--failover-timeout", "1h")
    for server in cluster.servers:
        assert server.stop() == 0
        job.advance()
        server.start()
        cluster.wait_until_settled()
    job.check()


@pytest.mark.parametrize("backups", [0, 1])
def test_servers_that_all_stop_lose_nothing_and_plain_ones_restore_their_checkpoint(
    sluice, new_cluster, connect, start_pserver, tmp_path, backups
):
    flags = "--trainers", 1, "--checkpoint-dir", tmp_path / "saved", "--drain-timeout", "0.3s"
    cluster = new_cluster("--backups", backups, *flags)
    cluster.begin(2)
    for first in (0, 3):
        assert train(sluice, connect(cluster, rank=0), 3) == first
        for server in cluster.servers:
            server.process.terminate()
        assert {server.wait() for server in cluster.servers} == {0}
        cluster.begin(3 * (first == 0))
    with sluice.Client([start_pserver(*flags).address], rank=0) as client:
        assert train(sluice, client, 1) == 6


@pytest.mark.parametrize(
    "kind, ending", [(CountingJob, "kill"), (SyncJob, "stop"), (TunedJob, "stop")]
)
def test_without_the_arbiter_training_goes_on_and_failover_waits(start_job, etcd, kind, ending):
    flags = "--failover-timeout", "0.5s", "--metrics-listen", "127.0.0.1:0", "--drain-timeout", 1
    cluster, job = start_job(kind, 2, *flags, etcd=etcd)
    survivor, victim = cluster.servers
    etcd.kill()
    wait_until(lambda: cluster.map()["arbiter_error"])
    job.advance(20)
    assert read_metric(survivor.log(), "cluster_arbiter_up") == 0
    epoch = cluster.map()["epoch"]
    getattr(victim, ending)()
    assert "failover must wait" in cluster.run("status", "--servers", survivor.address)[1]
    assert cluster.map()["epoch"] == epoch
    etcd.start()
    job.advance(20)
    shown = cluster.wait_until_settled([survivor])
    assert shown["shards_without_backup"] == 256 and shown["epoch"] > epoch
    for name, count in {"shards_without_backup": 256, "servers_down": 1, "moves": 0}.items():
        assert read_metric(survivor.log(), f"cluster_{name}") == count
    assert read_metric(survivor.log(), "cluster_epoch") == shown["epoch"]
    job.check()


@pytest.mark.parametrize("apart", [0.01, 0.05, 0.1])
def test_servers_that_stop_one_soon_after_another_all_succeed(
    new_cluster, connect, tmp_path, apart
):
    cluster = new_cluster("--backups", 1, "--checkpoint-dir", tmp_path / "saved")
    cluster.begin(3)
    with connect(cluster) as client:
        client.put("v", ONES)
    cluster.wait_until_settled()
    for server in cluster.servers:
        server.process.terminate()
        time.sleep(apart)
    assert [server.wait() for server in cluster.servers] == [0, 0, 0]
    cluster.begin(2)
    assert np.array_equal(connect(cluster).get("v"), ONES)


SLOW_DISK = """
#include <dlfcn.h>
#include <unistd.h>

extern "C" int fsync(int fd) {
  usleep(50000);
  return ((decltype(fsync)*)dlsym(RTLD_NEXT, "fsync"))(fd);
}
"""


@pytest.fixture(scope="module")
def slow_disk(tmp_path_factory):
    """The `hosts` of a Cluster whose saves, takeovers and changes of the map take a while."""
    library = build_preload(tmp_path_factory.mktemp("disk"), SLOW_DISK)
    return lambda: ("127.0.0.1", ["env", f"LD_PRELOAD={library}"])


@pytest.mark.parametrize("trainers", [0, 1])
@pytest.mark.parametrize("apart", [0.02, 0.1], ids=["before-the-map", "during-the-takeover"])
def test_a_stopping_server_saves_what_it_takes_over_after_its_drain_timeout(
    sluice, new_cluster, connect, tmp_path, slow_disk, apart, trainers
):
    flags = "--trainers", trainers, "--checkpoint-dir", tmp_path / "saved"
    cluster = new_cluster("--backups", 1, *flags, hosts=slow_disk)
    # The first has the time to hand its partitions over, and then does not save them.
    cluster.servers = [cluster.start_server("--drain-timeout", drain) for drain in ("2s", "1ms")]
    for server in cluster.servers:
        server.wait_until_ready()
    stored = {f"v{i}": i * ONES for i in range(24)}
    client = connect(cluster, rank=0) if trainers else connect(cluster)
    if trainers:
        train(sluice, client, 3)
    for name, value in stored.items():
        client.put(name, value)
    cluster.wait_until_settled()
    for server in cluster.servers:
        server.process.terminate()
        time.sleep(apart)
    assert [server.wait() for server in cluster.servers] == [0, 0]
    cluster.begin(2)
    if trainers:
        assert train(sluice, connect(cluster, rank=0), 1) == 3
    client = connect(cluster)
    assert all(np.array_equal(client.get(name), value) for name, value in stored.items())


def test_the_last_saves_make_one_checkpoint_however_often_a_partition_changes_hands(
    sluice, new_cluster, connect, tmp_path, slow_disk
):
    # With no time to hand its partitions over, each server saves them, and so does the next.
    flags = "--trainers", 1, "--checkpoint-dir", tmp_path / "saved", "--drain-timeout", "1ms"
    cluster = new_cluster("--backups", 1, *flags, hosts=slow_disk)
    cluster.begin(4)
    train(sluice, connect(cluster, rank=0), 3)
    client = connect(cluster)
    while cluster.servers:
        cluster.wait_until_settled()
        client.put("left", len(cluster.servers) * ONES)
        assert cluster.servers.pop().stop() == 0
    cluster.begin(2)
    assert train(sluice, connect(cluster, rank=0), 1) == 3
    assert np.array_equal(connect(cluster).get("left"), ONES)


def test_servers_reach_each_other_over_tls(sluice, new_cluster, tmp_path):
    make_certificates(tmp_path / "job")
    pem, key = tmp_path / "job.pem", tmp_path / "job.key"
    tls = "--tls-ca", pem, "--tls-cert", pem, "--tls-key", key
    cluster = new_cluster("--backups", 1, *tls, client_flags=tls)
    files = {"ca_file": pem, "cert_file": pem, "key_file": key}
    credentials = sluice.Credentials(token=TOKEN, **files)
    job = Store(sluice, cluster.begin(2), credentials=credentials).start()
    cluster.wait_until_settled()
    cluster.servers[0].kill()
    job.advance()
    job.check()
