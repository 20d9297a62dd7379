"""One seeded run: a job on hosts of its own, while one server at a time fails.

Usage: unshare --map-root-user --net python chaos_run.py BIN_DIR FOLDER SEED
PYTHONPATH must have the package and the folder `tests`.
"""

import contextlib
import random
import re
import sys
import time
from pathlib import Path

from network import HUB, Network
from servers_of_cluster import Cluster, Etcd
from waiting import PATIENCE, wait_until
from workloads import CountingJob, GeoJob, SspJob, Store, SyncJob

import sluice

FAULTS = ["kill", "freeze", "cut", "cut from servers"]
FAILOVER_SECONDS = 0.5


class Run:
    def __init__(self, cluster, network, job, draw):
        self.cluster, self.network, self.job, self.draw = cluster, network, job, draw

    @contextlib.contextmanager
    def fault(self, server, kinds=FAULTS):
        kind = self.draw.choice(kinds)
        print(f"{time.strftime('%T')} {kind}: {server.address}", flush=True)
        if kind.startswith("cut"):
            with self.network.cut(server.address.partition(":")[0], from_clients=kind == "cut"):
                yield
            return
        server.kill() if kind == "kill" else server.freeze()
        yield
        server.start() if kind == "kill" else server.thaw()

    def pause(self, most):
        time.sleep(self.draw.uniform(0, most))

    def outage(self):
        """The job must go on while the server is away."""
        with self.fault(self.draw.choice(self.cluster.servers)):
            self.job.advance(10)
            self.pause(1)

    def flicker(self):
        """The server is back at about the moment when the others give it up."""
        with self.fault(self.draw.choice(self.cluster.servers)):
            self.pause(2 * FAILOVER_SECONDS)

    def during_catch_up(self):
        first = self.draw.choice(self.cluster.servers)
        with self.fault(first, ["kill", "freeze", "cut"]):
            self.job.advance(10)
        self.pause(0.8)
        second = self.draw.choice(self.cluster.servers)
        # Another server may have the only copy of some shards now.
        with self.fault(second, FAULTS if second is first else FAULTS[1:]):
            self.pause(3 * FAILOVER_SECONDS)

    def during_move(self):
        cluster, adds = self.cluster, len(self.cluster.servers) < self.draw.choice([3, 4])
        moved = cluster.start_server() if adds else self.draw.choice(cluster.servers)
        moved.wait_until_ready()
        change = ["resize", "--add" if adds else "--remove", moved.address]
        change += ["--servers", ",".join(cluster.addresses)]
        print(*change, flush=True)
        cluster.servers += [moved] if adds else []
        stays = [server for server in cluster.servers if adds or server is not moved]
        with cluster.command(*change) as resize:
            resize.stdout.readline()
            self.pause(0.15)
            with self.fault(self.draw.choice(cluster.servers)):
                self.pause(4 * FAILOVER_SECONDS)
            if self.draw.random() < 0.5:
                resize.kill()
            resize.communicate(timeout=PATIENCE)
        cluster.servers = stays
        # It is safe to ask again, and a server that was removed may have come back as a spare.
        wait_until(lambda: self.has_resized(change, moved, adds))

    def has_resized(self, change, moved, adds):
        if not adds and moved.process.poll() == 0:
            return True
        status, output = self.cluster.run(*change)
        print(output, end="", flush=True)
        return adds and status == 0

    def play(self):
        scenes = [self.outage, self.flicker, self.during_catch_up, self.during_move]
        for scene in [self.outage, *self.draw.sample(scenes, 2)]:
            self.cluster.wait_until_settled()
            self.pause(0.2)
            print(f"scene: {scene.__name__}", flush=True)
            scene()
            self.job.advance()
        self.cluster.wait_until_settled()
        self.job.check()


def main(bin_dir, folder, seed):
    draw = random.Random(seed)
    kind = [SyncJob, Store, SyncJob, CountingJob, SyncJob, SspJob, SyncJob, Store, GeoJob][seed % 9]
    with contextlib.ExitStack() as stack:
        network = Network(stack)
        etcd = Etcd(folder, HUB) if seed % 2 else None
        if etcd:
            stack.callback(etcd.kill)
        flags = ["--backups", 1, "--failover-timeout", FAILOVER_SECONDS]
        flags += ["--partitions", draw.choice([4, 6, 12])]
        flags += kind(sluice, []).server_flags
        flags += [] if draw.random() < 0.3 else ["--no-shared-memory"]
        cluster = Cluster(bin_dir, folder, *flags, etcd=etcd, hosts=network.add_host)
        stack.callback(lambda: print(cluster.logs()))
        stack.callback(cluster.close)
        addresses = cluster.begin(draw.choice([2, 3, 3]))
        print(kind.__name__, "on etcd" if etcd else "on a folder", *addresses, *flags, flush=True)
        Run(cluster, network, kind(sluice, addresses).start(), draw).play()
        assert not re.search("begin anew|has failed|Sanitizer|runtime error", cluster.logs())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
