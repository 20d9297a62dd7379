"""One seeded run that mixes every operation and fault, and checks the servers against a model.

To add an operation, give MixedRun a method and a weight in OPERATIONS.
"""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jobs import scanned
from site_of_servers import MIB, rows_of_shard
from waiting import wait_until

MODES = ["sync", "async", "ssp", "geo", "store"]
TRAINERS = 2
LIMIT = 40 * MIB
# What a server may hold beyond its limit, as docs/operations.md states it.
ALLOWANCE = 128 * MIB
# A call that runs this much past its timeout has hung.
SLACK = 10
TIMEOUT = 30

DENSE = {"split": (48, 32), "streamed": (300, 333), **{f"w{i}": (3,) for i in range(4)}}
TABLE_ROWS = 300
STORED = ["a", "b", "run/c", "run/d"]
SCOPE = "run/model"
# The rows of a table that only edits change.
EDITED = [f"row {row}" for row in range(6)]

OPERATIONS = {
    "step": 8,
    "streamed_step": 3,
    "refuse_push": 2,
    "prefetch": 3,
    "pooled_step": 2,
    "write": 8,
    "refuse_write": 1,
    "read": 4,
    "checkpoint": 2,
    "checkpoint_beside_writes": 1,
    "kill": 3,
    "stop": 1,
    "freeze": 1,
    "cut_links": 2,
    "stall_followers": 1,
}
NEEDS_TRAINERS = {"step", "streamed_step", "refuse_push", "prefetch", "pooled_step"}


class History:
    """The versions that a name may read as, oldest first. None stands for its absence."""

    def __init__(self):
        self.versions = [None]
        # The oldest that a kill may bring back, and the oldest that may be read until then.
        self.saved = self.current = 0

    def check(self, name, value):
        """Invariant 2. Whatever has been read stays, until the next write or kill."""
        allowed = range(self.current, len(self.versions))
        matches = [i for i in allowed if same(self.versions[i], value)]
        expected = [summary(self.versions[i]) for i in allowed] if not matches else None
        assert matches, f"{name} reads as {summary(value)}, not as one of {expected}"
        self.current = matches[0]


def same(a, b):
    if a is None or b is None:
        return a is b
    return a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)


def summary(value):
    return value and {key: (array.shape, np.unique(array).tolist()) for key, array in value.items()}


class MixedRun:
    operations = OPERATIONS

    def __init__(self, seed, sluice, start_site, relay, folder):
        self.sluice, self.new_relay, self.random = sluice, relay, random.Random(seed)
        self.mode, servers = MODES[seed % len(MODES)], 1 + seed % 3
        flags = ["--max-memory", LIMIT, "--drain-timeout", "0.3s"]
        flags += ["--checkpoint-every", self.random.choice([0, 1, 3])]
        if self.mode != "store":
            flags += ["--trainers", TRAINERS, "--mode", self.mode]
        if self.mode == "geo":
            flags += ["--geo-steps", 1]
        self.start_servers(start_site, servers, flags, folder)
        self.log = [f"seed {seed}: {servers} servers with {flags}"]
        self.histories = {name: History() for name in [*STORED, SCOPE, *EDITED]}
        self.tag, self.steps, self.writes_may_fail = 0, 0, False
        self.published = np.zeros((64, 64), np.float32)
        self.full_shard = rows_of_shard(self.random.randrange(256), 5)
        self.clients = []
        self.connect()

    def start_servers(self, start_site, count, flags, folder):
        self.site = start_site(count, *flags, folder=folder, placed=self.random.random() < 0.7)
        self.links = [self.new_relay(address) for address in self.site.addresses]

    def run(self, operations):
        chosen = {
            name: weight
            for name, weight in self.operations.items()
            if self.trainers or name not in NEEDS_TRAINERS
        }
        try:
            for name in self.random.choices(list(chosen), list(chosen.values()), k=operations):
                self.log.append(name)
                getattr(self, name)()
            self.read()
            self.check_memory()
        except (Exception, pytest.fail.Exception) as error:
            raise AssertionError("\n".join(self.log)) from error
        finally:
            self.disconnect()

    # Clients

    def client(self, addresses, **options):
        options = {"timeout": TIMEOUT, "split_bytes": 4096, "chunk_bytes": 1 << 16, **options}
        return self.sluice.Client(addresses, **options)

    def connect(self):
        """Connects anew, and has the trainers go on to the step where they were."""
        linked = [link.address for link in self.links]
        ranks = range(TRAINERS if self.mode != "store" else 0)
        self.trainers = [self.client(linked, rank=r, shared_memory=r == 0) for r in ranks]
        channel = self.random.choice([{}, {"shared_memory": False}, {"data_sockets": False}])
        self.writer, self.reader = self.client(linked, **channel), self.client(self.site.addresses)
        self.second_writer = self.client(linked)
        self.clients = [*self.trainers, self.writer, self.second_writer, self.reader]
        self.publishers = [
            self.sluice._publishing.VersionWriter(client, SCOPE, keep=3, deltas=True)
            for client in (self.writer, self.writer, self.second_writer)
        ]
        # The last versions by number, which the servers keep unless they are killed.
        self.kept = {}
        self.followed, self.prefetched = None, []
        progress = [trainer.resume().steps for trainer in self.trainers]
        self.log.append(f"  the trainers resume at {progress} of {self.steps}")
        sgd = self.sluice.SGD(lr=1)
        for trainer in self.trainers:
            for name, shape in DENSE.items():
                trainer.declare(name, np.zeros(shape, np.float32), sgd)
            trainer.declare_table("table", 4, sgd, init_scale=0)
            trainer.declare_table("edited", 4, sgd)
            trainer.declare_table("full", 4, sgd, init_scale=0, max_bytes=256 * 44 * 4)
        for step in range(min(progress, default=self.steps), self.steps):
            self.finish(
                [
                    t.start_push(self.gradients(t.rank, step))
                    for t in self.trainers
                    if progress[t.rank] <= step
                ]
            )

    def disconnect(self):
        for client in self.clients:
            client.close()

    def finish(self, calls):
        """Invariant 4, for calls that must succeed."""
        deadline = time.monotonic() + TIMEOUT + SLACK
        while not all(call.done() for call in calls):
            assert time.monotonic() < deadline, "a call hangs"
            time.sleep(0.001)
        return [call.wait() for call in calls]

    # Training. Gradients are small whole numbers, so that every order of sums gives the same.

    def gradients(self, rank, step):
        numbers = np.random.default_rng([rank, step])

        def values(*shape):
            return numbers.integers(-8, 9, shape).astype(np.float32)

        rows = numbers.integers(0, TABLE_ROWS, 40)
        pushed = {name: values(*shape) for name, shape in DENSE.items()}
        pushed["table"] = self.sluice.SelectedRows(rows, values(40, 4))
        if step % 3 == 0:
            pushed["full"] = self.sluice.SelectedRows(np.array(self.full_shard[:4]), values(4, 4))
        return pushed

    def expected_weights(self):
        weights = {name: np.zeros(shape, np.float32) for name, shape in DENSE.items()}
        weights["table"] = np.zeros((TABLE_ROWS, 4), np.float32)
        share = 1 / TRAINERS if self.mode in ("sync", "geo") else 1
        for step in range(self.steps):
            for rank in range(TRAINERS):
                pushed = self.gradients(rank, step)
                for name in DENSE:
                    weights[name] -= share * pushed[name]
                np.subtract.at(
                    weights["table"], pushed["table"].rows, share * pushed["table"].values
                )
        return weights

    def start_step(self):
        """It pulls in the same trip, as `push_pull` does, so the servers stream it in `sync`."""
        self.steps += bool(self.trainers)
        return [
            t._start(self.gradients(t.rank, self.steps - 1), ["streamed"], {}, None, None)
            for t in self.trainers
        ]

    def check_weights(self):
        """Invariant 3: every push that was taken has applied once, and no other at all."""
        if not self.trainers:
            return
        actual = self.reader.pull(list(DENSE))
        actual["table"] = self.reader.lookup("table", np.arange(TABLE_ROWS), read_only=True)
        for name, expected in self.expected_weights().items():
            assert np.array_equal(actual[name], expected), f"{name} after {self.steps} steps"

    def step(self):
        self.random.choice(self.trainers).lookup(
            "table", np.array([self.random.randrange(TABLE_ROWS)])
        )
        self.finish(self.start_step())
        self.check_weights()

    def streamed_step(self):
        pulled = self.finish(self.start_step())
        if self.mode == "sync":
            expected = self.expected_weights()["streamed"]
            assert all(np.array_equal(one["streamed"], expected) for one in pulled)

    # The next three use what sluice.torch does, which a geo trainer does for itself.

    def lend(self, array):
        return self.sluice._variables.Transfer().tensor(array)

    def prefetch(self):
        """Takes the rows that the last call of this fetched, whatever has happened since."""
        if self.mode == "geo":
            return
        wait, table = self.sluice._pending.wait, self.expected_weights()["table"]
        for trainer, call, result, ids, rows in self.prefetched:
            wait(call)
            if self.random.random() < 0.5:
                wait(trainer._handle.refresh_early(result(), {"read_only": True}))
            wait(trainer._handle.read_rows([], result(), {}))
            assert np.array_equal(rows, table[ids]), "a prefetched row is stale"
        trainer = self.random.choice(self.trainers)
        ids, rows = np.array(self.random.sample(range(TABLE_ROWS), 90)), np.empty((90, 4), "f")
        request = "table", self.lend(ids), self.lend(rows)
        started = trainer._handle.read_early([request], {"read_only": True, "in_place": True})
        self.prefetched = [(trainer, *started, ids, rows)]

    def pooled_step(self):
        """Pushes the table's gradient as that of bags, and has the servers sum some."""
        if self.mode == "geo":
            return
        native, calls = self.sluice._native, []
        for trainer in self.trainers:
            pushed = self.gradients(trainer.rank, self.steps)
            ids, rows = pushed["table"].rows, pushed["table"].values
            (bags,) = native.Bags.split(self.lend(ids), self.lend(np.arange(41)), None, [40])
            pushed["table"] = self.sluice._variables.Lent(bags.with_gradient(self.lend(rows)), None)
            calls.append(trainer.start_push(pushed))
        self.steps += 1
        self.finish(calls)
        (bags,) = native.Bags.split(self.lend(ids), self.lend(np.arange(0, 41, 8)), None, [5])
        sums, options = np.empty((5, 4), "f"), {"in_place": True}
        self.sluice._pending.wait(
            self.reader._handle.read_rows([("table", bags, self.lend(sums))], [], options)
        )
        assert np.array_equal(sums, self.expected_weights()["table"][ids].reshape(5, 8, 4).sum(1))

    def refuse_push(self):
        trainer = self.random.choice(self.trainers)
        pushed = self.gradients(trainer.rank, self.steps)
        # In geo mode, new rows are refused when they are fetched, which is a lookup.
        cause = self.random.choice(["NaN", "is full", *(["--max-memory"] * (self.mode != "geo"))])
        if cause == "NaN":
            pushed[self.random.choice(["w3", "streamed"])][-1] = np.nan
        elif cause == "is full":
            pushed["full"] = self.sluice.SelectedRows(
                np.array(self.full_shard), np.ones((5, 4), "f")
            )
        else:
            # One server gets more than it can hold, and the others get little.
            trainer.declare_table("wide", 1 << 19, self.sluice.SGD())
            rows = rows_of_shard(self.random.randrange(256), 21)
            pushed["wide"] = self.sluice.SelectedRows(np.array(rows), np.zeros((21, 1 << 19), "f"))
        with pytest.raises(self.sluice.Error, match=cause):
            trainer.push_pull(pushed)
        self.step()

    # The store

    def next_write(self):
        """Returns a function that makes a random write, and notes it in the model."""
        self.tag += 1
        kinds = {"put": 6, "publish": 6, "delete": 1, "drop": 0.5, "roll back": bool(self.kept)}
        if self.trainers:
            kinds |= {"set rows": 3, "delete rows": 1}
        kind = self.random.choices(list(kinds), list(kinds.values()))[0]
        ids = range(len(EDITED))
        name = self.random.choice(STORED)
        if kind == "put":
            value = np.full((self.random.choice([1, 2, 64, 1024]), 64), self.tag, np.float32)
            changes, call = {name: {"": value}}, lambda: self.writer.put(name, value)
        elif kind == "publish":
            self.published = self.published.copy()
            columns = self.random.choice([1, 3, 64])
            self.published[self.random.sample(range(64), 3), -columns:] = self.tag
            values = {"w": self.published, f"b{self.tag % 2}": np.full(3, self.tag, np.float32)}
            way = self.random.choice(["values", "deltas", "deltas", "jointly", "jointly"])
            kind += f" {way}"
            changes, call = {SCOPE: values}, lambda: self.keep(self.publish(values, way), values)
        elif kind == "roll back":
            number, values = self.random.choice(list(self.kept.items()))
            changes = {SCOPE: values}
            call = lambda: self.keep(self.writer.roll_back(SCOPE, number), values)  # noqa: E731
        elif kind == "set rows":
            rows = np.full((len(ids), 4), self.tag, np.float32)
            changes = {one: {"": rows[0]} for one in EDITED}
            call = lambda: self.writer.set_rows("edited", ids, rows)  # noqa: E731
        elif kind == "delete rows":
            changes, call = dict.fromkeys(EDITED), lambda: self.writer.delete_rows("edited", ids)
        elif kind == "delete":
            changes, call = {name: None}, lambda: self.delete(name)
        else:
            changes = {one: None for one in self.histories if one.startswith("run/")}
            call, self.kept = lambda: self.writer.drop_scope("run"), {}

        def write():
            self.log.append(f"  {kind} {list(changes)} with tag {self.tag}")
            for one, value in changes.items():
                self.histories[one].versions.append(value)
            call()
            for one in changes:
                self.histories[one].current = len(self.histories[one].versions) - 1

        return write

    def publish(self, values, way):
        if way == "values":
            return self.writer.publish(SCOPE, values, keep=3)
        if way == "deltas":
            return self.publishers[0].publish(values, (0, 1), None)

        def publish_columns(writer):
            begin, end = (0, 62, 64)[writer : writer + 2]
            own = {"w": self.sluice.Slice(values["w"][:, begin:end], (0, begin), (64, 64))}
            # A kill may end one writer's call before the other's has begun.
            timeout = 2 if self.writes_may_fail else TIMEOUT
            return self.publishers[1 + writer].publish(values | own, (writer, 2), timeout)

        with ThreadPoolExecutor(2) as pool:
            (number,) = set(pool.map(publish_columns, range(2)))
        return number

    def keep(self, number, values):
        self.kept = {n: old for n, old in self.kept.items() if n > number - 3} | {number: values}

    def delete(self, name):
        with contextlib.suppress(self.sluice.NotFoundError):
            self.writer.delete(name)

    def write(self):
        self.next_write()()

    @contextlib.contextmanager
    def writes_in_background(self, may_fail=False):
        done, errors, self.writes_may_fail = threading.Event(), [], may_fail

        def keep_writing():
            try:
                while not done.is_set():
                    self.next_write()()
            except self.sluice.Error as error:
                errors.append(error)

        # The thread draws as many numbers as it has time for, which must not change the run.
        state = self.random.getstate()
        thread = threading.Thread(target=keep_writing)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(TIMEOUT + SLACK)
            assert not thread.is_alive(), "a write hangs"
            self.random.setstate(state)
            self.writes_may_fail = False
        assert may_fail or not errors, errors

    def refuse_write(self):
        too_large = np.zeros((len(self.links) * LIMIT // 1024 + 64, 256), np.float32)
        with pytest.raises(self.sluice.Error, match="--max-memory"):
            self.writer.put(self.random.choice(STORED), too_large)
        self.read()

    def read(self):
        for name in STORED:
            try:
                value = {"": self.reader.get(name)}
            except self.sluice.NotFoundError:
                value = None
            self.histories[name].check(name, value)
        history = self.histories[SCOPE]
        may_be_absent = any(one is None for one in history.versions[history.current :])
        is_known = len(history.versions) - 1 == history.current
        # Follow only what has changed, where there is sure to be a newer version.
        have = (
            self.followed
            if is_known and self.followed and not same(dict(self.followed), history.versions[-1])
            else None
        )
        try:
            self.followed = self.reader.follow(
                SCOPE, have, timeout=(0.05 if is_known else 1) if may_be_absent else TIMEOUT
            )
        except self.sluice.DeadlineExceededError:
            self.followed = None
        history.check(SCOPE, self.followed and dict(self.followed))
        for number, values in self.kept.items():
            cut = self.reader.follow(SCOPE, names={"w": np.s_[9:, 60:]}, version=number)
            assert np.array_equal(cut["w"], values["w"][9:, 60:]), f"version {number}"
        self.check_weights()
        if self.trainers:
            self.check_edited_rows()

    def check_edited_rows(self):
        """Outside `sync`, each server returns to its own save, so a kill may part an edit."""
        ids, rows = scanned(self.reader, "edited")
        for row, name in enumerate(EDITED):
            self.histories[name].check(name, {"": rows[ids.index(row)]} if row in ids else None)
        if self.mode == "sync" and ids:
            assert len(ids) == len(EDITED) and len(np.unique(rows)) == 1, (ids, rows)

    def checkpoint(self):
        saved = {name: history.current for name, history in self.histories.items()}
        self.reader.checkpoint()
        for name, history in self.histories.items():
            history.saved = saved[name]

    def checkpoint_beside_writes(self):
        with self.writes_in_background():
            self.checkpoint()

    # Faults

    def recover(self):
        self.disconnect()
        for history in self.histories.values():
            history.current = history.saved
        try:
            self.connect()
        except self.sluice.AbortedError:
            # Only the second trainer's last push was cut short, which the first could not know.
            self.log.append("  the second trainer has returned the job to a checkpoint")
            self.disconnect()
            self.connect()
        self.read()

    def kill(self):
        servers = range(len(self.links))
        victims = self.random.sample(servers, self.random.choice([1, 1, len(servers)]))
        pause = self.random.random() * 0.02
        self.log.append(f"  of servers {victims}")
        self.check_memory()
        with self.writes_in_background(may_fail=True):
            calls = self.start_step()
            time.sleep(pause)
            self.site.crash(*victims)
        self.recover()
        del calls

    def stop(self):
        """A server that is stopped loses nothing."""
        index = self.random.randrange(len(self.links))
        self.log.append(f"  of server {index}")
        assert self.site.servers[index].stop() == 0
        self.site.start(index)
        self.disconnect()
        self.connect()
        self.read()

    def name_of(self, index):
        """As the reader knows that server."""
        return self.site.addresses[index]

    def freeze(self):
        index = self.random.randrange(len(self.links))
        with self.writes_in_background(), self.site.frozen(index):
            calls = self.start_step()
            if self.trainers:
                began = time.monotonic()
                with pytest.raises(self.sluice.Error, match=self.name_of(index)):
                    self.reader.lookup("table", np.arange(TABLE_ROWS), read_only=True, timeout=0.05)
                assert time.monotonic() - began < SLACK
        self.finish(calls)
        self.read()

    def cut_links(self):
        pauses = [(self.random.random() * 0.005, self.random.choice(self.links)) for _ in range(3)]
        with self.writes_in_background():
            calls = self.start_step()
            for pause, link in pauses:
                time.sleep(pause)
                link.cut()
            self.finish(calls)
        self.read()

    def stall_followers(self):
        """Invariant 8: each follower stops halfway through a version that is then replaced."""
        rows = 3 * 1024 * len(self.links)
        with contextlib.ExitStack() as stack:
            for version in range(4):
                self.writer.publish("large", {"w": np.full((rows, 1024), version, np.float32)})
                links = [self.new_relay(address) for address in self.site.addresses]
                follower = self.client([link.address for link in links], shared_memory=False)
                stack.enter_context(follower)
                for link in links:
                    link.stall(after_bytes=1 << 16)
                    stack.callback(link.resume)
                stack.callback(follower.start_follow("large").cancel)
                wait_until(lambda links=links: all(link.is_stalled() for link in links))
            self.finish(self.start_step())
        self.writer.drop_scope("large")
        self.read()

    def check_memory(self):
        """Invariant 6."""
        assert max(self.site.memory()) <= LIMIT
        for index in range(len(self.links)):
            assert self.site.peak_resident_bytes(index) <= LIMIT + ALLOWANCE
