"""SIGKILL at random moments. SLUICE_CHAOS_SEEDS=100 runs more seeds, and -s shows what they hit."""

import collections
import contextlib
import json
import os
import random
import re
import signal
import subprocess

import pytest
from servers import make_certificates, read_metric
from supervisors import Kubelet, Launcher, state_and_parent

SEEDS = int(os.environ.get("SLUICE_CHAOS_SEEDS", "5"))
LAST_STEP = r"step 120/120|resuming after step 120"


@pytest.fixture(scope="module")
def tally():
    hits = collections.Counter()
    yield hits
    print("", *(f"{count:4} {' '.join(hit)}" for hit, count in sorted(hits.items())), sep="\n")


class Killer:
    """Each moment's method waits for it and kills. A kill is counted under what it really hit."""

    def __init__(self, job, seed):
        self.job, self.draw = job, random.Random(seed)
        self.hits = []
        self.logged = 0

    def in_start_up(self):
        self.job.run_for(self.draw.uniform(0, 0.1))
        self.kill()

    def in_training(self):
        self.job.until_logged(f"epoch {self.draw.randint(1, 9)}/")
        self.job.run_for(self.draw.uniform(0, 0.02))
        self.kill()

    def at_the_end(self):
        self.job.until_logged(LAST_STEP)
        self.job.run_for(self.draw.uniform(0, 0.15) ** 2)
        self.kill()

    def soon_after(self):
        self.job.run_for(self.draw.uniform(0, 0.8) ** 3)
        self.kill()

    def in_a_save(self):
        self.job.until_logged(f"epoch {self.draw.randint(1, 5)}/")
        self.in_a_file("save", lambda partial: partial.exists())

    def in_a_fold(self):
        """In a full save of a server whose last one built on others."""

        def is_fold(partial):
            step = int(re.search(r"step(\d+)", partial.name)[1])
            before = partial.with_name(partial.stem.replace(f"step{step}", f"step{step - 1}"))
            return names_a_base(before) and names_a_base(partial) is False

        self.job.until_logged("on top of")
        self.in_a_file("fold", is_fold)

    def in_a_file(self, phase, is_wanted):
        """Freezes a process whose file is half written, so that it stays so until the kill."""
        job = self.job
        # With no server, rank 0 writes.
        names = job.plan.names[: max(job.plan.servers, 1)]
        writers = [job.pid(name) for name in names]
        while not self.has_ended():
            job.until(lambda: self.partial_file() or self.has_ended(), pause=0.0001)
            if not (partial := self.partial_file()):
                continue
            index = int(re.search(r"server(\d+)of", partial.name)[1])
            os.kill(writers[index], signal.SIGSTOP)
            job.until(lambda pid=writers[index]: is_frozen(pid), pause=0.0001)
            caught = is_wanted(partial)
            if caught:
                self.kill(phase, self.draw.choice([names[index], None]))
            job.signal(names[index], signal.SIGCONT)
            if caught:
                return
        self.kill()

    def partial_file(self):
        return next(self.job.checkpoints.glob("*.ckpt.partial"), None)

    def has_ended(self):
        return re.search(LAST_STEP, self.job.log()[self.logged :]) is not None

    def phase(self):
        if self.has_ended():
            return "end"
        if re.search("epoch|resuming", self.job.log()[self.logged :]):
            return "training"
        return "recovery" if self.hits else "start-up"

    def kill(self, phase=None, victim=None):
        def attempt():
            name = victim or self.draw.choice(self.job.plan.names)
            return self.job.signal(name, signal.SIGKILL) and name

        name = self.job.until(attempt)
        self.hits.append((name.split()[0], phase or self.phase()))
        self.logged = len(self.job.log())
        print("killed", name, "in", self.hits[-1][1])


def names_a_base(file):
    """Whether the preamble of a checkpoint's file does. None if that is not written."""
    with contextlib.suppress(FileNotFoundError):
        if start := file.read_bytes()[:96]:
            return b".ckpt" in start
    return None


def is_frozen(pid):
    threads = os.listdir(f"/proc/{pid}/task")
    return all(state_and_parent(f"{pid}/task/{thread}")[0] in "TX" for thread in threads)


def assert_same_result(report, expected):
    assert report["steps"] == expected["steps"] == 120
    assert report["weights_digest"] == expected["weights_digest"]


@pytest.mark.parametrize(
    "strategy, seed",
    [("ps", seed) for seed in range(SEEDS)]
    + [(strategy, seed) for strategy in ("hybrid", "allreduce") for seed in range(SEEDS // 5)],
)
def test_two_kills_change_no_bit(start_job, undisturbed, tally, strategy, seed):
    supervisor = (Kubelet, Launcher)[seed % 2]
    moments = ["in_a_save", "in_training", "at_the_end", "in_a_save", "in_start_up"]
    servers = 0 if strategy == "allreduce" else (2, 3, 1)[seed % 3]
    killer = Killer(start_job(supervisor, strategy=strategy, servers=servers), seed)
    getattr(killer, moments[seed % 5])()
    killer.soon_after()
    assert_same_result(killer.job.finish(), undisturbed(strategy))
    tally.update((strategy, supervisor.__name__, *hit) for hit in killer.hits)


# A layer of 1 MiB, which travels in chunks and is stepped as they arrive.
LARGE_LAYER = "--hidden", "512,512"


@pytest.mark.parametrize("seed", range(max(4, SEEDS // 2)))
def test_kills_in_streamed_steps_change_no_bit(start_job, undisturbed, seed):
    channel = ("--no-shared-memory",) * (seed % 4 != 3)
    job = start_job(Kubelet, *LARGE_LAYER, servers=1 + seed % 2, server_flags=channel)
    killer = Killer(job, seed)
    killer.in_training()
    killer.soon_after()
    assert_same_result(job.finish(), undisturbed("ps", *LARGE_LAYER))


@pytest.mark.parametrize("channel", ["shared memory", "TCP", "gRPC"])
def test_every_channel_gives_the_same_bits(start_job, undisturbed, tmp_path, channel):
    server, client = ("--no-shared-memory",) * (channel != "shared memory"), ()
    if channel == "gRPC":
        make_certificates(tmp_path / "server")
        server += "--tls-key", tmp_path / "server.key", "--tls-cert", tmp_path / "server.pem"
        client = "--tls-ca", tmp_path / "server.pem"
    server += "--metrics-listen", "127.0.0.1:0"
    job = start_job(Kubelet, *LARGE_LAYER, *client, servers=1, every=None, server_flags=server)
    job.until_logged(LAST_STEP)
    command = [job.bin_dir / "sluice", "status", "--json", "--servers", job.addresses(), *client]
    status = subprocess.check_output([*command, "--token-file", job.token_file])
    assert {kind for one in json.loads(status)[0]["clients"] for kind in one["channels"]} == {
        channel
    }
    assert read_metric(job.log(), "streamed_steps_total") > 0
    assert_same_result(job.finish(), undisturbed("ps", *LARGE_LAYER))


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_save_changes_no_bit(start_job, undisturbed, tmp_path):
    # On a busy machine, a whole job can pass while this process waits for its turn.
    for seed in range(20):
        killer = Killer(start_job(Kubelet, every=1, checkpoints=tmp_path / str(seed)), seed)
        killer.in_a_save()
        assert_same_result(killer.job.finish(), undisturbed())
        if killer.hits[0][1] == "save":
            return
    pytest.fail("no kill fell in a save")


@pytest.fixture(scope="module")
def wide_rows(tmp_path_factory):
    """Flags for a table of which a step changes so little that most saves are incremental."""
    folder = tmp_path_factory.mktemp("many-users")
    rows = (f"u{row},{row % 7 / 7:.2f},{int(row % 7 > 2)}\n" for row in range(1920))
    (folder / "train").write_text("user,price,clicked\n" + "".join(rows))
    return [
        "--train",
        folder / "train",
        "--optimizer",
        "adam",
        "--hidden",
        "8",
        "--batch",
        "8",
        "--epochs",
        "1",
        "--embedding-dim",
        "64",
    ]


@pytest.mark.parametrize("seed", range(max(2, SEEDS // 5)))
def test_a_kill_while_a_chain_is_folded_changes_no_bit(
    start_job, undisturbed, wide_rows, tmp_path, seed
):
    for attempt in range(20):
        folder = tmp_path / str(attempt)
        supervisor = (Kubelet, Launcher)[seed % 2]
        job = start_job(supervisor, every=1, checkpoints=folder, instead=wide_rows)
        killer = Killer(job, seed)
        killer.in_a_fold()
        killer.soon_after()
        assert_same_result(job.finish(), undisturbed(instead=tuple(wide_rows)))
        if killer.hits[0][1] == "fold":
            return
    pytest.fail("no kill fell in a fold")
