import contextlib
import re
import shutil

import pytest
from servers_of_cluster import Cluster, Etcd


@pytest.fixture
def new_cluster(bin_dir, tmp_path):
    """Returns a Cluster with no servers yet. Those of one test share their folder."""
    clusters = []

    def make(*flags, **options):
        clusters.append(Cluster(bin_dir, tmp_path, *flags, **options))
        return clusters[-1]

    yield make
    for cluster in clusters:
        cluster.close()
        print(cluster.logs())
    assert not [one for one in clusters if re.search("Sanitizer|runtime error:", one.logs())]


@pytest.fixture
def etcd(tmp_path):
    if not shutil.which("etcd"):
        pytest.skip("needs etcd")
    with contextlib.ExitStack() as stack:
        server = Etcd(tmp_path)
        stack.callback(server.kill)
        yield server


@pytest.fixture
def start_job(sluice, new_cluster):
    """Starts a Workload on a cluster of its own, and returns both once all is copied."""

    def start(kind, servers, *flags, backups=1, **options):
        flags = *kind(sluice, []).server_flags, "--backups", backups, *flags
        cluster = new_cluster(*flags, **options)
        job = kind(sluice, cluster.begin(servers)).start()
        cluster.wait_until_settled()
        return cluster, job

    return start


@pytest.fixture
def connect(sluice, new_cluster):
    with contextlib.ExitStack() as stack:
        yield lambda cluster, **options: stack.enter_context(cluster.connect(sluice, **options))
