"""What people do to a checkpoint folder loses nothing, and mixes nothing."""

import shutil

import numpy as np
import pytest
from jobs import job_flags

ONES = np.ones((64, 32), np.float32)


@pytest.fixture
def train(sluice, start_site, connect):
    """Returns a site on the folder, and its trainer after that many saved steps."""

    def start(folder, steps, mode="sync", lr=1):
        site = start_site(2, *job_flags(mode), "--drain-timeout", "0.3s", folder=folder)
        trainer = connect(site.addresses, rank=0)
        trainer.declare("w", 0 * ONES, sluice.SGD(lr=lr))
        for _ in range(steps):
            trainer.push({"w": ONES})
            trainer.checkpoint()
        return site, trainer

    return start


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_folder_that_is_made_anew_under_a_job_stays_that_jobs(train, folder, connect, mode):
    site, trainer = train(folder, 1, mode)
    shutil.rmtree(folder)
    folder.mkdir()
    trainer.push({"w": ONES})
    trainer.checkpoint()
    site.crash(1)
    trainer = connect(site.addresses, rank=0)
    assert trainer.resume().steps == 2 and np.array_equal(trainer.get("w"), -2 * ONES)


def test_files_of_two_jobs_are_not_taken_for_one_checkpoint(
    sluice, train, folder, tmp_path, sluice_command
):
    for where, lr in [(folder, 1), (tmp_path / "other", 2)]:
        train(where, 1, lr=lr)[0].kill(0, 1)
    (file,) = (tmp_path / "other").glob("*server1*.ckpt")
    shutil.copy(file, folder)
    result = sluice_command("export", tmp_path / "w.safetensors", "--checkpoint-dir", folder)
    assert result.returncode != 0 and file.name in result.stderr and "job" in result.stderr


def test_a_reader_gets_one_step_after_another_server_finds_damage(
    train, folder, start_site, connect
):
    train(folder, 2)[0].kill(0, 1)
    (file,) = folder.glob("*step2-server1*.ckpt")
    file.write_bytes(file.read_bytes()[:-50])
    site = start_site(2, *job_flags("sync"), folder=folder)
    assert np.array_equal(connect(site.addresses).get("w"), -ONES)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_server_that_stops_saves_again_if_its_newest_file_is_gone(train, folder, mode):
    site, _ = train(folder, 1, mode)
    for file in folder.glob("*.ckpt"):
        file.unlink()
    site.stop()
    assert np.array_equal(train(folder, 0, mode)[1].get("w"), -ONES)
