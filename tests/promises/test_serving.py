"""`pserver --serve` answers reads from a folder's newest checkpoint."""

import concurrent.futures
import contextlib

import numpy as np
import pytest
from jobs import MODES, job_flags, ones_for, scanned
from waiting import wait_until

IDS = range(300)
ONES = np.ones((64, 32), np.float32)


@pytest.fixture
def start_training(sluice, start_site, connect, folder):
    """Returns the site, its trainer, and a function that takes a step and saves it."""

    def start(mode="sync", *flags):
        site = start_site(2, *job_flags(mode), "--drain-timeout", "0.3s", *flags, folder=folder)
        trainer = connect(site.addresses, rank=0)
        trainer.declare("w", 0 * ONES, sluice.SGD(lr=1))
        trainer.declare_table("t", 4, sluice.SGD(lr=1), init_scale=0)

        def step():
            trainer.put("stored", ONES * site.status()[0]["step"])
            trainer.push({"w": ONES, "t": ones_for(sluice, IDS)})
            trainer.checkpoint()

        return site, trainer, step

    return start


def contents(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.iterdir()]}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("servers, placed", [(1, False), (2, True), (3, False)])
def test_it_answers_reads_and_never_writes(
    sluice, start_training, start_site, connect, folder, mode, servers, placed
):
    site, _, step = start_training(mode)
    step()
    site.stop()
    before = contents(folder)
    serving = start_site(servers, "--serve", folder=folder, placed=placed)
    reader = connect(serving.addresses)
    assert reader.lookup("t", [5, 999])[:, 0].tolist() == [-1, 0]
    assert scanned(reader, "t")[0] == list(IDS)
    assert np.array_equal(reader.pull(["w"])["w"], -ONES) and np.array_equal(reader.get("w"), -ONES)
    for write in [
        lambda: reader.put("x", ONES),
        lambda: reader.delete_rows("t", IDS),
        lambda: reader.declare_table("u", 4, sluice.SGD()),
        reader.checkpoint,
    ]:
        with pytest.raises(sluice.Error, match="--serve"):
            write()
    serving.stop()
    assert contents(folder) == before


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("servers", [1, 2, 3])
def test_it_moves_to_each_newer_checkpoint_without_a_failed_read(
    start_training, start_site, connect, folder, mode, servers
):
    _, trainer, step = start_training(mode, "--checkpoint-keep", 1)
    step()
    reader = connect(start_site(servers, "--serve", folder=folder).addresses)
    seen = []

    def read_until_the_last():
        rows = reader.lookup("t", IDS)
        assert mode != "sync" or len(np.unique(rows)) == 1
        assert len(np.unique(reader.get("stored"))) == 1
        seen.append(-rows.max())
        return seen[-1] == 6

    with concurrent.futures.ThreadPoolExecutor() as pool:
        reading = pool.submit(wait_until, read_until_the_last)
        for steps in range(2, 7):
            step()
            wait_until(lambda steps=steps: steps in seen or reading.done())
        reading.result()
    assert seen == sorted(seen)
    trainer.delete_rows("t", [7])
    trainer.checkpoint()
    wait_until(lambda: not reader.has_rows("t", [7])[0])


def test_it_waits_for_a_first_checkpoint(start_training, start_site, connect, folder):
    with pytest.raises(AssertionError, match="No such file"):
        start_site(1, "--serve", folder=folder)
    folder.mkdir()
    serving = start_site(1, "--serve", folder=folder)
    start_training()[2]()
    reader = connect(serving.addresses)
    wait_until(reader.list)
    assert reader.lookup("t", [5]).tolist() == [[-1] * 4]


@pytest.mark.parametrize("servers", [1, 2])
def test_a_damaged_newer_checkpoint_is_left_alone(
    start_training, start_site, connect, folder, servers
):
    _, _, step = start_training()
    step()
    serving = start_site(servers, "--serve", folder=folder)
    reader = connect(serving.addresses)
    assert reader.lookup("t", [5])[0, 0] == -1
    with (
        serving.frozen(0),
        serving.frozen(servers - 1) if servers > 1 else contextlib.nullcontext(),
    ):
        step()
        (file,) = folder.glob("*step2-server1*.ckpt")
        with file.open("r+b") as opened:
            opened.seek(200)
            opened.write(b"harm")
    wait_until(
        lambda: all("is damaged" in (one["checkpoints"]["error"] or "") for one in serving.status())
    )
    assert np.unique(reader.lookup("t", IDS)).tolist() == [-1] and file.exists()
    assert np.array_equal(reader.get("w"), -ONES)
    step()
    wait_until(lambda: reader.lookup("t", [5])[0, 0] == -3)


@pytest.mark.parametrize("mode", MODES)
def test_with_trainers_it_outlives_the_job(
    sluice, start_training, connect, folder, sluice_command, mode
):
    site, trainer, _ = start_training(mode, "--serve")
    trainer.push({"t": ones_for(sluice, IDS)})
    trainer.finish()
    trainer.close()
    wait_until(lambda: all("the job has ended" in server.log() for server in site.servers))
    reader = connect(site.addresses)
    assert reader.lookup("t", [5])[0, 0] == -1
    wait_until(lambda: "[300, 4]" in sluice_command("inspect", folder).stdout)
    reader.delete_rows("t", [5])
    site.stop()
    assert "[299, 4]" in sluice_command("inspect", folder).stdout


@pytest.mark.parametrize("servers", [1, 2])
def test_a_checkpoint_that_does_not_fit_costs_no_read(
    sluice, start_site, start_pserver, connect, folder, servers
):
    site = start_site(1, *job_flags("sync"), "--checkpoint-keep", 1, folder=folder)
    trainer = connect(site.addresses, rank=0)
    # With Adam's state, the first checkpoint would not fit either.
    trainer.declare_table("t", 256, sluice.Adam(lr=1), init_scale=0)

    def grow(rows):
        trainer.push({"t": ones_for(sluice, range(rows * servers), 256)})
        trainer.checkpoint()

    grow(20_000)
    flags = ["--serve", "--checkpoint-dir", folder, "--server-count", servers, "--no-shared-memory"]
    serving = [
        start_pserver(*flags, "--server-index", index, "--max-memory", "1GiB" if index else "40MiB")
        for index in range(servers)
    ]
    reader = connect([server.address for server in serving])
    assert reader.lookup("t", IDS).max() == pytest.approx(-1)
    grow(45_000)
    wait_until(lambda: "raise --max-memory" in serving[0].log())
    wait_until(lambda: all("restored step 2" in server.log() for server in serving[1:]))
    for _ in range(3):
        assert np.unique(reader.lookup("t", IDS).round(3)).tolist() == [-2, -1][-servers:]
