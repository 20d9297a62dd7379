"""Real processes meet a cut link, a frozen peer or a full disk, and recover or name the cause."""

import contextlib
import json
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from waiting import PATIENCE, wait_until

np = pytest.importorskip("numpy")

TRAINING = ["--world", 2, "--steps", 6, "--batch", 32]
# The two ends of a link that exists only between a test's own namespaces.
NEAR, FAR = "10.77.0.1", "10.77.0.2"


@pytest.fixture
def spawn():
    """Starts a process, which is killed when the test ends."""
    with contextlib.ExitStack() as stack:

        def start(*command):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            process = stack.enter_context(subprocess.Popen(list(map(str, command)), **pipes))
            stack.callback(process.kill)
            return process

        yield start


def new_namespace(spawn, kind, inside=()):
    """Returns a prefix that runs a command in a new "net" or "mount" namespace, and a pid there."""
    unshare = [*inside, "unshare", f"--{kind}", *([] if inside else ["--map-root-user"])]
    holder = spawn(*unshare, "sh", "-c", "echo ready; exec sleep 600")
    if holder.stdout.readline() != "ready\n":
        pytest.skip(f"needs user and {kind} namespaces")
    enter = ["nsenter", "--target", str(holder.pid), "--user", f"--{kind}"]
    return [*enter, "--preserve-credentials"], holder.pid


class SmallDisk:
    """A file system at `path`, which only commands after `prefix` see."""

    def __init__(self, spawn, path):
        self.path = path
        self.prefix, pid = new_namespace(spawn, "mount")
        path.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "small", path]
        if subprocess.run([*self.prefix, *mount]).returncode != 0:
            pytest.skip("cannot mount a tmpfs")
        self.view = Path(f"/proc/{pid}/root{path}")

    def fill(self):
        with pytest.raises(OSError, match="No space left"):
            (self.view / "filler").write_bytes(bytes(5 << 20))

    def free(self):
        (self.view / "filler").unlink()


class TwoHosts:
    """Two network namespaces and a link. The prefixes `near` and `far` run a command in one."""

    def __init__(self, spawn):
        self.near, _ = new_namespace(spawn, "net")
        self.far, far_pid = new_namespace(spawn, "net", inside=self.near)
        link = f"link add name wire type veth peer name wire netns {far_pid}"
        if subprocess.run([*self.near, "sh", "-c", f"ip {link}"]).returncode != 0:
            pytest.skip("needs veth devices and the ip command")
        for host, address in ((self.near, NEAR), (self.far, FAR)):
            self._ip(
                host, f"address add {address}/24 dev wire", "link set lo up", "link set wire up"
            )

    def set_link(self, state):
        self._ip(self.near, f"link set wire {state}")

    @staticmethod
    def _ip(host, *commands):
        subprocess.run(
            [*host, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True
        )


class Job:
    """A server and two trainers. `far` goes before trainer 0's command, and `near` the others'."""

    def __init__(self, fixtures, folder, timeout, near=(), far=(), host="127.0.0.1", flags=()):
        self._spawn, start_pserver, self._sluice, self._trainer = fixtures
        flags = ["--trainers", 2, "--heartbeat-timeout", timeout, "--insecure", *flags]
        self.server = start_pserver(*flags, listen=f"{host}:0", prefix=near)
        self.address = f"{host}:{self.server.port}"
        self._report = folder / f"report-{self.server.port}.json"
        self._near = near
        self.trainers = [self._start(0, far, timeout)]
        wait_until(lambda: self.first_trainer()["state"] == "waiting")

    def start_second_trainer(self):
        self.trainers.append(self._start(1, self._near, PATIENCE))

    def first_trainer(self):
        status = self._sluice("status", "--json", "--servers", self.address, prefix=self._near)
        return json.loads(status.stdout)[0]["trainers"][0]

    def digest(self):
        for trainer in self.trainers:
            output = trainer.communicate(timeout=PATIENCE)[0]
            assert trainer.returncode == 0, output
        return json.loads(self._report.read_text())["weights_digest"]

    def error_of(self, rank):
        output = self.trainers[rank].communicate(timeout=PATIENCE)[0]
        assert self.trainers[rank].returncode > 0, output
        return output

    def check_that_the_others_name_the_first_trainer(self):
        self.start_second_trainer()
        assert "trainer 0 has been silent" in self.error_of(1)
        assert self.server.process.wait(PATIENCE) == 1
        assert "trainer 0 has been silent" in self.server.log()

    def _start(self, rank, prefix, timeout):
        flags = ["--rank", rank, "--servers", self.address, "--timeout", timeout]
        return self._spawn(*prefix, self._trainer, *TRAINING, *flags, "--report", self._report)


@pytest.fixture
def start_job(spawn, start_pserver, sluice_command, bin_dir, tmp_path):
    """Starts a Job, and returns once its first trainer waits in a step for the second."""
    fixtures = spawn, start_pserver, sluice_command, bin_dir / "trainer"
    return lambda timeout=PATIENCE, **options: Job(fixtures, tmp_path, timeout, **options)


@pytest.fixture
def undisturbed(start_job):
    job = start_job()
    job.start_second_trainer()
    return job.digest()


def test_a_link_that_is_cut_and_mended_changes_no_bit(start_job, spawn, undisturbed):
    hosts = TwoHosts(spawn)
    job = start_job(near=hosts.near, far=hosts.far, host=NEAR)
    hosts.set_link("down")
    job.start_second_trainer()
    # The server has answered the first trainer, into the cut link, and waits for it in turn.
    wait_until(lambda: job.first_trainer()["holding_up"])
    wait_until(lambda: job.first_trainer()["silent_seconds"] > 1)
    hosts.set_link("up")
    assert job.digest() == undisturbed


@pytest.mark.slow
def test_a_link_that_stays_cut_is_named_at_both_ends(start_job, spawn):
    hosts = TwoHosts(spawn)
    job = start_job(timeout=5, near=hosts.near, far=hosts.far, host=NEAR)
    hosts.set_link("down")
    assert f"server {job.address}" in job.error_of(0)
    job.check_that_the_others_name_the_first_trainer()


@pytest.mark.slow
def test_a_frozen_trainer_or_server_that_thaws_changes_no_bit(start_job, undisturbed):
    job = start_job()
    job.trainers[0].send_signal(signal.SIGSTOP)
    job.start_second_trainer()
    wait_until(lambda: job.first_trainer()["holding_up"])
    job.server.process.send_signal(signal.SIGSTOP)
    job.trainers[0].send_signal(signal.SIGCONT)
    with pytest.raises(subprocess.TimeoutExpired):
        job.trainers[0].wait(1)
    job.server.process.send_signal(signal.SIGCONT)
    assert job.digest() == undisturbed


@pytest.mark.slow
def test_a_trainer_that_stays_frozen_is_named_and_fails_when_it_thaws(start_job):
    job = start_job(timeout=5)
    job.trainers[0].send_signal(signal.SIGSTOP)
    job.check_that_the_others_name_the_first_trainer()
    job.trainers[0].send_signal(signal.SIGCONT)
    assert job.address in job.error_of(0)


def test_a_job_trains_on_while_its_disk_is_full(start_job, spawn, tmp_path, undisturbed):
    disk = SmallDisk(spawn, tmp_path / "disk")
    job = start_job(
        near=disk.prefix, flags=["--checkpoint-dir", disk.path, "--checkpoint-every", 2]
    )
    disk.fill()
    job.start_second_trainer()
    assert job.digest() == undisturbed
    # The last checkpoint failed too.
    assert job.server.process.wait(PATIENCE) == 1
    assert f"{disk.path}/run1-step2" in job.server.log() and "No space left" in job.server.log()


@pytest.fixture
def store(sluice_command, tmp_path):
    """Wraps a server that holds one variable, whose elements are all the same."""

    class Store:
        def __init__(self, server):
            self.server = server

        def run(self, *words):
            return sluice_command(*words, "--servers", self.server.address)

        def put(self, value):
            np.save(tmp_path / "in.npy", np.full(100_000, value, np.float32))
            assert self.run("put", "w", tmp_path / "in.npy").returncode == 0

        def get(self):
            assert self.run("get", "w", tmp_path / "out.npy").returncode == 0
            return set(np.load(tmp_path / "out.npy"))

    return Store


def test_a_full_disk_is_named_and_the_older_checkpoint_stays(start_pserver, spawn, store, tmp_path):
    disk = SmallDisk(spawn, tmp_path / "disk")
    flags = ["--checkpoint-dir", disk.path, "--checkpoint-keep", 1]
    first = store(start_pserver(*flags, prefix=disk.prefix))
    first.put(1)
    assert first.run("checkpoint").returncode == 0
    disk.fill()
    files = set(disk.view.iterdir())
    first.put(2)
    refused = first.run("checkpoint")
    assert refused.returncode != 0
    assert "No space left" in refused.stderr and str(disk.path) in refused.stderr
    assert "No space left" in first.run("status").stdout
    assert first.get() == {2}
    assert set(disk.view.iterdir()) == files
    assert first.server.stop() == 1

    second = store(start_pserver(*flags, prefix=disk.prefix))
    assert second.get() == {1}
    second.put(3)
    assert second.run("checkpoint").returncode != 0
    disk.free()
    assert second.server.stop() == 0
    assert store(start_pserver(*flags, prefix=disk.prefix)).get() == {3}


def test_a_limit_on_file_size_fails_the_save_and_not_the_server(start_pserver, store, tmp_path):
    limited = store(start_pserver("--checkpoint-dir", tmp_path / "saves"))
    resource.prlimit(limited.server.process.pid, resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
    limited.put(1)
    assert "File too large" in limited.run("checkpoint").stderr
    assert limited.get() == {1}
