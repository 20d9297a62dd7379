"""The mixed run on servers that have backups, where a kill must lose nothing."""

import time

from mixed_run import OPERATIONS, MixedRun
from servers import free_port
from waiting import wait_until


class MixedClusterRun(MixedRun):
    # A stalled follower needs links of its own, but the map leads every client to the same ones.
    operations = OPERATIONS | {"stall_followers": 0, "kill_all": 1, "resize": 2}

    def start_servers(self, start_site, count, flags, folder):
        flags += ["--cluster", folder.with_name("map"), "--backups", 1, "--partitions", 6]
        # The links pass through this process, which may be slow.
        flags += ["--failover-timeout", "20s"]
        self.site = start_site(0, *flags, folder=folder, placed=False)
        self.links = []
        for _ in range(max(count, 2)):
            self.start_another()

    def start_another(self):
        address = f"127.0.0.1:{free_port()}"
        self.links.append(self.new_relay(address))
        self.site.add(address, "--advertise", self.links[-1].address)

    def wait_for_backups(self):
        def is_protected():
            maps = [status["cluster"] for status in self.site.status()]
            states = {server["state"] for one in maps for server in one["servers"]}
            busy = any(one["shards_without_backup"] or one["moves"] for one in maps)
            return states == {"up"} and not busy and len({one["epoch"] for one in maps}) == 1

        wait_until(is_protected)

    def beside_work(self, disturb):
        self.wait_for_backups()
        with self.writes_in_background():
            calls = self.start_step()
            time.sleep(0.005)
            disturb()
            self.finish(calls)
        self.read()

    def kill(self):
        index = self.random.randrange(len(self.links))
        self.check_memory()
        self.beside_work(lambda: self.site.crash(index))

    def kill_all(self):
        self.site.kill(*range(len(self.links)))
        for index in range(len(self.links)):
            self.site.start(index)
        self.kept = {}
        self.recover()

    def stop(self):
        index = self.random.randrange(len(self.links))

        def restart():
            assert self.site.servers[index].stop() == 0
            self.site.start(index)

        self.beside_work(restart)

    def name_of(self, index):
        return self.links[index].address

    def freeze(self):
        # Until then, a server may have nothing to serve.
        self.wait_for_backups()
        super().freeze()

    def resize(self):
        if len(self.links) < 3:
            self.start_another()
            self.beside_work(lambda: self.site.resize("--add", self.links[-1].address))
        else:
            self.beside_work(lambda: self.site.resize("--remove", self.links[-1].address))
            self.site.forget_last()
            self.links.pop()
