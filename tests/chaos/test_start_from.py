"""Training on from an earlier model or checkpoint, with new data."""

import gzip
import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from supervisors import Kubelet, Launcher, SingleLaunch
from waiting import PATIENCE

STRATEGIES = ["ps", "hybrid", "allreduce"]
RELEASE_1 = Path(__file__).parent.parent / "release" / "fixtures"


@pytest.fixture(scope="module")
def trainer(bin_dir, tmp_path_factory):
    """Runs one trainer with no servers. Returns its report, or its error if it `fails`."""

    def run(*flags, fails=False):
        report = tmp_path_factory.mktemp("report") / "report.json"
        command = list(map(str, [bin_dir / "trainer", *flags, "--report", report]))
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == int(fails), done.stderr
        return done.stderr if fails else json.loads(report.read_text())

    return run


@pytest.fixture(scope="module")
def yesterday(trainer, flags, tmp_path_factory):
    """A model file and its report. Its users, prices and seed differ from those of `flags`."""
    folder = tmp_path_factory.mktemp("yesterday")
    rows = flags[1].read_text().replace("\nu1", "\nv1").replace(",0.", ",1.")
    (folder / "train").write_text(rows)
    model = folder / "model.safetensors"
    more = ["--save", model, "--seed", 7, "--epochs", 2]
    return model, trainer("--train", folder / "train", *flags[2:], *more)


def test_several_files_train_as_one(trainer, flags, tmp_path):
    header, *rows = flags[1].read_bytes().splitlines(keepends=True)
    first, second = tmp_path / "day 1, early", tmp_path / "day 2.gz"
    first.write_bytes(b"".join([header, *rows[:70]]))
    second.write_bytes(gzip.compress(b"".join([header, *rows[70:]])))
    whole = trainer(*flags, "--epochs", 2)
    parts = trainer("--train", first, "--train", second, *flags[2:], *flags[2:4], "--epochs", 2)
    assert parts["weights_digest"] == whole["weights_digest"]
    assert (parts["train_rows"], parts["test_rows"]) == (181, 120)


@pytest.mark.parametrize(
    "strategy, mode", [*((name, "sync") for name in STRATEGIES), ("ps", "async"), ("ps", "geo")]
)
def test_with_no_step_the_model_is_the_earlier_one(start_job, yesterday, strategy, mode):
    model, report = yesterday
    job = start_job(SingleLaunch, "--start-from", model, "--steps", 0, strategy=strategy, mode=mode)
    assert job.finish()["logloss"] == report["logloss"]
    assert job.model.read_bytes() == model.read_bytes()


def test_hybrid_refuses_layers_that_were_imported_to_the_servers(bin_dir, flags, yesterday):
    script = '"$0" import "$1" && shift && exec "$@" --strategy hybrid'
    rank = ["sh", "-c", script, bin_dir / "sluice", yesterday[0], bin_dir / "trainer", *flags]
    launch = [bin_dir / "sluice", "launch", "--servers", 1, "--trainers", 1, "--", *rank]
    done = subprocess.run(list(map(str, launch)), capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode != 0
    assert "train on with --start-from, or with --strategy ps" in done.stdout + done.stderr


def test_with_sgd_two_runs_of_one_step_equal_one_of_two(trainer, flags, tmp_path):
    # With all rows in a batch, their order changes only the rounding.
    same = [*flags, "--optimizer", "sgd", "--batch", 200]
    first = trainer(*same, "--steps", 1, "--save", tmp_path / "model")
    second = trainer(*same, "--steps", 1, "--start-from", tmp_path / "model")
    assert second["logloss"] == pytest.approx(trainer(*same, "--steps", 2)["logloss"], abs=1e-6)
    assert second["logloss"] != pytest.approx(first["logloss"], abs=1e-4)


def test_every_strategy_takes_the_same_steps_from_it(undisturbed, yesterday):
    more = ("--start-from", yesterday[0], "--lr", "0.01")
    losses = [undisturbed(strategy, *more)["logloss"] for strategy in STRATEGIES]
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-5)
    assert losses[0] < yesterday[1]["logloss"]


@pytest.mark.parametrize(
    "before, after", list(zip(STRATEGIES, [*STRATEGIES[1:], "ps"], strict=True))
)
def test_a_checkpoint_serves_as_its_model_file_does(start_job, flags, tmp_path, before, after):
    first = start_job(SingleLaunch, "--epochs", 1, "--seed", 3, strategy=before)
    first.finish()
    files = {path: path.read_bytes() for path in first.checkpoints.iterdir()}

    def day_two(start, folder):
        more = ["--start-from", start, "--train", flags[3], "--lr", 0.02, "--epochs", 1]
        job = start_job(SingleLaunch, *more, strategy=after, trainers=3, checkpoints=folder)
        return job.finish()["weights_digest"]

    assert day_two(first.checkpoints, tmp_path / "a") == day_two(first.model, tmp_path / "b")
    assert {path: path.read_bytes() for path in first.checkpoints.iterdir()} == files


@pytest.mark.slow
@pytest.mark.parametrize(
    "supervisor, strategy, victim, every",
    [
        (Kubelet, "ps", "server 1", 0),
        (Kubelet, "ps", "trainer 0", 0),
        (Launcher, "ps", "server 0", 4),
        (Kubelet, "hybrid", "trainer 0", 0),
        (Kubelet, "hybrid", "server 0", 4),
        (Kubelet, "allreduce", "trainer 0", 0),
        (Kubelet, "allreduce", "trainer 1", 4),
    ],
)
def test_a_kill_changes_no_bit(
    start_job, undisturbed, yesterday, supervisor, strategy, victim, every
):
    more = ("--start-from", yesterday[0], "--lr", "0.01")
    job = start_job(supervisor, *more, strategy=strategy, every=every)
    job.until_logged("epoch 2/")
    job.signal(victim, signal.SIGKILL)
    assert job.finish()["weights_digest"] == undisturbed(strategy, *more)["weights_digest"]


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["server 0", "server 1"])
def test_an_async_server_that_is_killed_early_keeps_the_earlier_rows(start_job, yesterday, victim):
    # The rate is too small to matter, so the score shows only whether rows were lost.
    more = ("--start-from", yesterday[0], "--optimizer", "sgd", "--lr", "1e-9")
    job = start_job(Kubelet, *more, mode="async", every=0)
    job.until_logged("epoch 1/")
    job.signal(victim, signal.SIGKILL)
    assert job.finish()["logloss"] == pytest.approx(yesterday[1]["logloss"], abs=1e-6)


@pytest.mark.parametrize("strategy, steps", [("ps", 0), ("ps", 3), ("hybrid", 3), ("allreduce", 3)])
def test_a_job_does_not_resume_from_another_start(start_job, yesterday, strategy, steps):
    more = ["--start-from", yesterday[0], "--steps", steps]
    start_job(SingleLaunch, *more, strategy=strategy).finish()
    job = start_job(SingleLaunch, strategy=strategy)
    assert job.wait() == 1
    assert "differ in the weights of --start-from" in job.log()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_new_rank_is_refused_by_itself_and_told_the_way_out(start_job, mode):
    start_job(SingleLaunch, "--epochs", 1, mode=mode).finish()
    job = start_job(Kubelet, trainers=3, mode=mode)
    assert [job.processes[f"trainer {rank}"].wait(PATIENCE) for rank in range(3)] == [1, 1, 1]
    assert job.log().count("--world (2 and 3)") == job.log().count("--start-from can name") == 3


def test_a_model_of_release_1_is_trained_on(trainer):
    model, clicks = RELEASE_1 / "model/model.safetensors", RELEASE_1 / "model/clicks.csv"
    before = trainer("--load", model, "--test", clicks)
    start = ["--start-from", model, "--train", clicks]
    assert trainer(*start, "--steps", 0)["weights_digest"] == before["weights_digest"]
    assert trainer(*start, "--lr", 0.003)["logloss"] < before["logloss"]


def test_what_cannot_work_is_refused(trainer, flags, yesterday, tmp_path):
    model, train = yesterday[0], flags[:2]
    (tmp_path / "narrow").write_text("user,price,clicked\nu1,0.5,1\n")
    old = shutil.copytree(RELEASE_1 / "checkpoints/sync-1", tmp_path / "old")
    (tmp_path / "empty").mkdir()
    for start, more, words in [
        (model, [], "give --train"),
        (model, [*train, "--hidden", 9], "--hidden 9 does not fit the model, which has 8"),
        (model, [*train, "--embedding-dim", 8], "--embedding-dim 8 does not fit"),
        (model, [*train, "--positive", 0], '--positive "0" does not fit'),
        (model, [*train, "--save", model], "also an input"),
        (model, ["--train", tmp_path / "narrow"], '"item" is missing'),
        (tmp_path / "absent", train, "absent"),
        (tmp_path / "empty", train, "no complete checkpoint"),
        (old, train, "--save FILE"),
    ]:
        assert words in trainer("--start-from", start, *more, fails=True)
