"""A save writes only the rows that have changed, and restores to what a full one would."""

import json
import os
import shutil
import signal
import struct

import numpy as np
import pytest
from jobs import MODES, job_flags, ones_for, read_safetensors, rows_for, scanned
from waiting import wait_until

ROWS, WIDTH = 20_000, 16


class Job:
    """One trainer, whose step number alone decides what it changes."""

    def __init__(self, sluice, connect, site, **table):
        self.sluice, self.connect, self.site, self.table = sluice, connect, site, table
        self.join()

    def join(self):
        self.trainer = self.connect(self.site.addresses, rank=0)
        self.steps = self.trainer.resume().steps
        self.trainer.declare_table("t", WIDTH, self.sluice.Adagrad(lr=0.5), **self.table)
        if self.steps == 0:
            self.trainer.set_rows("t", range(ROWS), rows_for(range(ROWS), WIDTH))

    def step(self, save=True):
        numbers = np.random.default_rng(self.steps)
        self.trainer.delete_rows("t", numbers.integers(0, ROWS, 10))
        ids = numbers.integers(0, ROWS + 200, ROWS // 100)
        self.trainer.lookup("t", ids)
        self.trainer.push({"t": ones_for(self.sluice, ids, WIDTH)})
        self.steps += 1
        if save:
            self.trainer.checkpoint()

    def run_to(self, steps, save=True):
        while self.steps < steps:
            self.step(save)
        ids, rows = scanned(self.trainer, "t")
        return ids, rows.tobytes()


@pytest.fixture
def start_job(sluice, start_site, connect, folder):
    def start(mode="sync", *flags, servers=2, folder=folder, **table):
        site = start_site(
            servers, *job_flags(mode), "--drain-timeout", "0.3s", *flags, folder=folder
        )
        return Job(sluice, connect, site, **table)

    return start


@pytest.fixture
def newest(sluice_command, folder):
    """The files of the newest checkpoint."""
    return lambda: json.loads(sluice_command("inspect", folder, "--json").stdout)["files"]


@pytest.mark.parametrize("mode", MODES)
def test_a_save_writes_the_changes_and_a_long_chain_is_folded(start_job, newest, mode):
    job = start_job(mode, servers=1)
    saved = []
    for _ in range(20):
        job.step()
        saved += newest()
    bases = [len(file["bases"]) for file in saved]
    assert bases[:4] == [0, 1, 2, 3] and bases.count(0) in (2, 3)
    assert all(file["bytes"] < 0.03 * saved[0]["bytes"] for file in saved if file["bases"])


@pytest.mark.parametrize("servers", [1, 2, 3])
@pytest.mark.parametrize(
    "table", [{}, {"admit_after": 2, "evict_after_idle_steps": 9}], ids=["plain", "ageing"]
)
def test_a_chain_restores_rows_state_and_age(start_job, newest, servers, table):
    expected = start_job(folder=None, **table).run_to(12, save=False)
    job = start_job(**table)
    job.run_to(6)
    assert [len(file["bases"]) for file in newest()] == [5, 5]
    job.site.kill(0, 1)
    assert start_job(servers=servers, **table).run_to(12) == expected


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_an_export_of_a_chain_equals_that_of_the_servers(
    start_job, sluice_command, folder, tmp_path, mode
):
    job = start_job(mode)
    job.run_to(5)
    job.trainer.export_weights(tmp_path / "live.safetensors")
    assert (
        sluice_command(
            "export", tmp_path / "saved.safetensors", "--checkpoint-dir", folder
        ).returncode
        == 0
    )
    assert (tmp_path / "live.safetensors").read_bytes() == (
        tmp_path / "saved.safetensors"
    ).read_bytes()


def test_a_table_that_is_replaced_or_changes_its_optimizer_is_saved_whole(sluice, start_job):
    job = start_job()
    job.run_to(2)
    job.trainer.set_optimizer(sluice.Adam())
    expected = job.run_to(4)
    job.site.crash(0, 1)
    job.join()
    assert job.run_to(4) == expected
    job.run_to(6)
    job.trainer.drop("t")
    job.trainer.declare_table("t", WIDTH, sluice.Adagrad(lr=0.5))
    expected = job.run_to(7)
    job.site.crash(0, 1)
    job.join()
    assert job.run_to(7) == expected and len(expected[0]) <= ROWS // 100


@pytest.mark.parametrize("victim", [0, 1])
def test_kills_while_a_chain_is_folded_change_no_bit(sluice, start_job, newest, folder, victim):
    """A server is frozen while its full file is half written, and killed then."""
    job = start_job("sync", "--checkpoint-keep", 1)
    for _ in range(20):
        job.run_to(job.steps + 3)
        assert all(file["bases"] for file in newest())
        job.step(save=False)
        process = job.site.servers[victim].process
        fold = job.trainer.start_checkpoint(full=True)
        partial = f"*server{victim}of2.ckpt.partial"
        while not (fold.done() or any(folder.glob(partial))):
            pass
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        caught = any(folder.glob(partial))
        job.site.crash(victim)
        job.join()
        if caught:
            break
    assert caught
    end = job.steps + 4
    assert job.run_to(end) == start_job(folder=None).run_to(end, save=False)


@pytest.mark.parametrize("harm", ["damaged", "removed"])
def test_a_harmed_base_returns_the_job_to_a_checkpoint_that_does_not_need_it(
    start_job, newest, folder, harm
):
    job = start_job("sync", "--checkpoint-keep", 2)
    job.run_to(2)
    job.step(save=False)
    job.trainer.checkpoint(full=True)
    expected = job.run_to(7)
    job.site.kill(0, 1)
    base = folder / newest()[1]["bases"][-1]
    if harm == "removed":
        base.unlink()
    else:
        with base.open("r+b") as file:
            file.seek(base.stat().st_size // 2)
            file.write(b"harm")
    job = start_job()
    assert job.steps == 2
    assert any(base.name in server.log() for server in job.site.servers)
    assert job.run_to(7) == expected


def test_a_lost_base_with_no_other_checkpoint_is_refused_by_name(
    start_job, newest, folder, sluice_command, tmp_path
):
    job = start_job(servers=1)
    job.run_to(3)
    job.site.kill(0)
    (file,) = newest()
    alone = tmp_path / "alone"
    alone.mkdir()
    shutil.copy(folder / file["name"], alone)
    result = sluice_command("export", tmp_path / "w.safetensors", "--checkpoint-dir", alone)
    assert result.returncode != 0 and "builds on" in result.stderr
    assert any(base in result.stderr for base in file["bases"])


def test_a_base_that_is_removed_under_a_running_job_is_not_built_on(start_job, newest, folder):
    job = start_job()
    job.run_to(3)
    for file in folder.glob("*.ckpt"):
        file.unlink()
    job.step()
    assert [file["bases"] for file in newest()] == [[], []]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_an_erased_id_has_left_the_folder_after_as_many_full_saves_as_are_kept(
    start_job, folder, sluice_command, tmp_path, mode
):
    job = start_job(mode, "--checkpoint-keep", 2)
    secret = 0x1122334455667788
    job.trainer.set_rows("t", [secret], np.ones((1, WIDTH)))
    job.run_to(3)
    job.trainer.delete_rows("t", [secret])
    job.step()
    sluice_command("export", tmp_path / "w.safetensors", "--checkpoint-dir", folder)
    assert secret not in read_safetensors(tmp_path / "w.safetensors")["t.ids"]

    def files_with_it():
        return [path for path in folder.iterdir() if struct.pack("<q", secret) in path.read_bytes()]

    assert files_with_it()
    for _ in range(2):
        result = sluice_command("checkpoint", "--full", "--servers", ",".join(job.site.addresses))
        assert result.returncode == 0, result.stderr
    job.site.stop()
    wait_until(lambda: not files_with_it())
