"""Jobs that run on threads until they are told to end, and then check what the servers have."""

import hashlib
import itertools
import threading
import time

import numpy as np
from servers_of_cluster import TOKEN
from waiting import PATIENCE, wait_until


class Workload:
    server_flags = ()
    threads = 2

    def __init__(self, sluice, addresses, **client_options):
        self.sluice, self.addresses = sluice, addresses
        self._options = {"credentials": sluice.Credentials(token=TOKEN)} | client_options
        self._errors = []
        self.steps = [0] * self.threads
        self.longest_step = 0
        self.last_step = None

    def connect(self, rank=None):
        return self.sluice.Client(
            self.addresses, rank=rank, timeout=PATIENCE, split_bytes=4096, **self._options
        )

    def start(self):
        self._threads = [
            threading.Thread(target=self._run, args=[index], daemon=True)
            for index in range(self.threads)
        ]
        for thread in self._threads:
            thread.start()
        self.advance()
        self.longest_step = 0
        return self

    def _run(self, index):
        try:
            self.work(index)
        except BaseException as error:
            self._errors.append(error)

    def each_step(self, index):
        for step in itertools.count():
            if self.last_step is not None and step >= self.last_step:
                return
            began = time.monotonic()
            yield step
            self.longest_step = max(self.longest_step, time.monotonic() - began)
            self.steps[index] = step + 1

    def raise_errors(self):
        if self._errors:
            raise self._errors[0]

    def advance(self, steps=3):
        """Waits until every thread has taken that many more steps."""
        goals = [done + steps for done in self.steps]
        wait_until(lambda: self._errors or all(map(int.__ge__, self.steps, goals)))
        self.raise_errors()

    def end(self):
        self.last_step = self.last_step or max(self.steps) + 5
        wait_until(lambda: self._errors or not any(t.is_alive() for t in self._threads))
        self.raise_errors()


class SyncJob(Workload):
    """All that the trainers read goes into their gradients, and into the digest."""

    server_flags = ("--trainers", 2)

    def work(self, rank):
        sluice = self.sluice
        with self.connect(rank) as client:
            client.resume()
            client.declare("wide", np.ones((600, 512), np.float32), sluice.Adam(lr=0.01))
            client.declare("bias", np.zeros(7, np.float32), sluice.SGD(lr=0.1, momentum=0.9))
            client.declare_table("rows", 8, sluice.Adagrad(lr=0.1), seed=1)
            rare = {"admit_after": 3, "evict_after_idle_steps": 12}
            client.declare_table("rare", 4, sluice.Adam(lr=0.01), seed=2, **rare)
            client.declare_table("edited", 2, sluice.SGD(lr=0.5))
            dense = client.pull(["wide", "bias"])
            for step in self.each_step(rank):
                dense = self._step(client, rank, step, dense)
            client.finish()
            client.wait_for_trainers()
            if rank == 0:
                self.digest = self._digest(client)

    def _step(self, client, rank, step, dense):
        draw = np.random.default_rng([rank, step])
        ids = {"rows": draw.integers(0, 50_000, 300), "rare": draw.integers(0, 3000, 300)}
        rows = client.start_lookup(ids).wait()
        sparse = {name: self.sluice.SelectedRows(ids[name], np.sin(rows[name] * 9)) for name in ids}
        gradients = {"bias": dense["bias"] + draw.random(7, np.float32)}
        if step % 4 == 0:
            gradients["wide"] = dense["wide"] * draw.random((600, 1), np.float32)
        if rank == 0 and step % 5 == 0:
            edited = np.arange(step % 50, step % 50 + 40)
            client.set_rows("edited", edited, np.full((40, 2), step, np.float32))
            client.set_learning_rate(0.1 / (1 + step % 7), ["bias"])
        gradients["edited"] = self.sluice.SelectedRows(np.arange(60), np.ones((60, 2), np.float32))
        if step % 3 == rank:
            client.start_push(sparse, end_step=False).wait()
            sparse = {}
        samples = 1 + rank + step % 2
        return client.push_pull(gradients | sparse, ["wide", "bias"], samples=samples)

    def _digest(self, client):
        digest = hashlib.sha256()
        for name in ("wide", "bias"):
            digest.update(client.get(name).tobytes())
        for table in map(client.get, ("rows", "rare", "edited")):
            digest.update(np.asarray(table.rows).tobytes() + table.values.tobytes())
        return digest.hexdigest()

    def check(self):
        self.end()
        with self.sluice.Server(trainers=2) as server:
            undisturbed = SyncJob(self.sluice, [server.address])
            undisturbed.last_step = self.last_step
            undisturbed.start().end()
        assert self.digest == undisturbed.digest


class TunedJob(Workload):
    """A tool changes the learning rate without a pause. The rows stay equal only if every
    partition makes each change between the same two steps."""

    server_flags = ("--trainers", 1)
    IDS = np.arange(300)

    def work(self, index):
        sluice = self.sluice
        with self.connect(0 if index == 0 else None) as client:
            if index == 1:
                wait_until(lambda: self.steps[0])
                for step in self.each_step(index):
                    client.set_optimizer(sluice.SGD(lr=1 + step % 2))
                return
            client.declare_table("rows", 1, sluice.SGD(lr=1), init_scale=0)
            rows = sluice.SelectedRows(self.IDS, np.full((len(self.IDS), 1), -1, np.float32))
            for _ in self.each_step(index):
                client.push_pull({"rows": rows})
            self._threads[1].join()
            self.sums = set(client.get("rows").values.flat)
            client.finish()

    def check(self):
        self.end()
        assert len(self.sums) == 1 and self.steps[0] < min(self.sums) < 2 * self.steps[0]


class CountingJob(Workload):
    """Every push adds 1 to all elements, so they say how many pushes have applied."""

    mode = "async"
    IDS = np.arange(0, 2000, 7)

    @property
    def server_flags(self):
        return "--trainers", 2, "--mode", self.mode

    def work(self, rank):
        sluice = self.sluice
        with self.connect(rank) as client:
            client.declare("wide", np.zeros((600, 256), np.float32), sluice.SGD(lr=1))
            client.declare_table("rows", 4, sluice.SGD(lr=1), init_scale=0)
            rows = sluice.SelectedRows(self.IDS, np.full((len(self.IDS), 4), -1, np.float32))
            gradients = {"wide": np.full((600, 256), -1, np.float32), "rows": rows}
            for step in self.each_step(rank):
                seen = client.push_pull(gradients, ["wide"], position=str(step).encode())
                assert self.mode == "geo" or seen["wide"].min() > step
            if self.mode != "geo":
                progress = client.resume()
                assert (progress.steps, progress.position) == (step + 1, str(step).encode())
            client.finish()
            client.wait_for_trainers()
            self.counts = {*client.get("wide").flat, *client.get("rows").values.flat}

    def check(self):
        self.end()
        # A geo trainer sends its part of the mean.
        assert self.counts == {sum(self.steps) / (2 if self.mode == "geo" else 1)}


class SspJob(CountingJob):
    mode = "ssp"


class GeoJob(CountingJob):
    mode = "geo"


class Store(Workload):
    """A writer of variables, two that publish together, and a reader of both."""

    threads = 4

    def work(self, index):
        with self.connect() as client:
            [self._put, self._publish, self._publish, self._read][index](client, index)

    def _put(self, client, index):
        for step in self.each_step(index):
            values = {"small": np.int64([step]), "split": np.full((96, 64), step, np.float32)}
            assert client.start_put(values).wait() == {"small": step + 1, "split": step + 1}
            client.put(f"gone/{step}", np.int64([step]))
            client.delete(f"gone/{step}")

    def _publish(self, client, index):
        for step in self.each_step(index):
            half = np.zeros((48, 64), np.float32)
            half[::5, 3] = step + 1
            part = {"w": self.sluice.Slice(half, (48 * (index - 1), 0), (96, 64))}
            assert client.publish("model", part, keep=2, writer=index - 1, writers=2) == step + 1

    def _read(self, client, index):
        have, newest = client.follow("model"), 0
        for _ in self.each_step(index):
            at_least = self.steps[0]
            values = set(client.get("split", min_version=1).flat)
            assert len(values) == 1 and min(values) + 1 >= max(newest, at_least)
            newest = min(values) + 1
            if have.version < self.steps[1]:
                have = client.follow("model", have)
                assert set(have["w"].reshape(2, 48, 64)[:, ::5, 3].flat) == {have.version}
            time.sleep(0.002)

    def end(self):
        self.last_step = self.last_step or max(self.steps[1:3]) + 5
        super().end()

    def check(self):
        self.end()
        with self.connect() as client:
            versions = {info.name: info.version for info in client.list()}
            assert client.get("small") == self.steps[0] - 1
        puts, publishes = self.steps[:2]
        assert versions == {"small": puts, "split": puts, "model/w": publishes}
