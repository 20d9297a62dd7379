"""Stopping, resuming and recovering, for each strategy and mode."""

import os
import signal
import subprocess

import pytest
from supervisors import Kubelet, Launcher, SingleLaunch

pytestmark = pytest.mark.slow

STRATEGIES = ["ps", "hybrid", "allreduce"]
ENDLESS = ("--epochs", "100000")


def assert_like(report, expected):
    for key in ("steps", "weights_digest", "auc"):
        assert report[key] == expected[key], key


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sigterm_saves_and_the_same_command_goes_on(start_job, undisturbed, strategy):
    # In allreduce the servers are only where the ranks meet, and must not take the folder.
    job = start_job(Launcher, *ENDLESS, strategy=strategy, servers=2, every=0)
    job.until_logged("epoch 2/")
    job.signal("launch", signal.SIGTERM)
    assert job.wait() == 128 + signal.SIGTERM

    # How far it came is known only now, from the refusal to take fewer steps.
    probe = start_job(SingleLaunch, "--steps", "1", strategy=strategy, every=0)
    taken = int(probe.until_logged(r"has taken (\d+) steps already")[1])
    assert probe.wait() != 0 and taken >= 24

    more = ("--steps", str(taken + 5))
    job = start_job(SingleLaunch, *more, strategy=strategy, every=0)
    assert_like(job.finish(), undisturbed(strategy, *more))
    assert job.resumed_steps() == [taken]


@pytest.mark.parametrize(
    "strategy, before, after", [("ps", 2, 3), ("ps", 3, 1), ("hybrid", 1, 2), ("allreduce", 0, 0)]
)
def test_a_finished_job_goes_on_with_more_epochs_on_other_servers(
    start_job, undisturbed, strategy, before, after
):
    start_job(SingleLaunch, "--epochs", "3", strategy=strategy, servers=before).finish()
    job = start_job(SingleLaunch, strategy=strategy, servers=after)
    assert_like(job.finish(), undisturbed(strategy))
    assert job.resumed_steps() == [36]


@pytest.mark.parametrize(
    "supervisor, strategy, victim, number",
    [
        (Kubelet, "ps", "server 1", signal.SIGTERM),
        (Kubelet, "ps", "trainer 1", signal.SIGTERM),
        (Kubelet, "hybrid", "server 0", signal.SIGKILL),
        (Kubelet, "hybrid", "trainer 0", signal.SIGKILL),
        (Kubelet, "allreduce", "trainer 0", signal.SIGKILL),
        (Launcher, "allreduce", "trainer 1", signal.SIGKILL),
    ],
)
def test_losing_one_process_changes_no_bit(
    start_job, undisturbed, supervisor, strategy, victim, number
):
    job = start_job(supervisor, strategy=strategy)
    job.until_logged("epoch 3/")
    job.signal(victim, number)
    assert_like(job.finish(), undisturbed(strategy))


@pytest.mark.parametrize("strategy", ["hybrid", "allreduce"])
def test_a_signal_to_one_rank_stops_all_at_one_step(start_job, strategy):
    job = start_job(SingleLaunch, *ENDLESS, strategy=strategy, every=0)
    job.until_logged("epoch 1/")
    job.signal("trainer 1", signal.SIGTERM)
    assert job.wait() == 128 + signal.SIGTERM
    step = job.until_logged(r"stopped after step (\d+)")[1]
    again = start_job(SingleLaunch, "--steps", step, strategy=strategy)
    assert again.finish()["steps"] == int(step)
    assert again.resumed_steps() == [int(step)]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_rank_0_is_killed_while_it_scores(start_job, undisturbed, strategy):
    job = start_job(Kubelet, strategy=strategy, every=0)
    job.until(job.model.exists)
    job.signal("trainer 0", signal.SIGKILL)
    assert_like(job.finish(), undisturbed(strategy))
    assert job.resumed_steps() == [120]


@pytest.mark.parametrize(
    "mode, supervisor, victim",
    [("async", Kubelet, "server 1"), ("ssp", Kubelet, "trainer 1"), ("geo", Launcher, "trainer 0")],
)
def test_the_other_modes_recover_and_still_learn(start_job, mode, supervisor, victim):
    job = start_job(supervisor, "--lr", "0.02", mode=mode)
    job.until_logged("epoch 3/")
    job.signal(victim, signal.SIGKILL)
    report = job.finish()
    assert report["steps"] == 120 and report["auc"] > 0.85


@pytest.mark.parametrize("mode", ["async", "ssp", "geo"])
def test_the_other_modes_neither_skip_nor_repeat_a_batch(start_job, undisturbed, mode):
    # With one trainer, one server and no optimizer state, nothing is left to chance.
    more, plan = ("--optimizer", "sgd", "--epochs", "5"), {"mode": mode, "trainers": 1}
    job = start_job(Kubelet, *more, servers=1, **plan)
    job.until_logged("epoch 2/")
    job.signal("server 0", signal.SIGKILL)
    job.until_logged("epoch 4/")
    job.signal("trainer 0", signal.SIGKILL)
    assert_like(job.finish(), undisturbed("ps", *more, **plan))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_saves_that_fail_cost_neither_the_training_nor_the_model(start_job, undisturbed, strategy):
    job = start_job(SingleLaunch, strategy=strategy)
    job.until_logged("epoch 1/")
    job.checkpoints.rename(job.folder / "moved")
    job.checkpoints.touch()
    # The job may have saved its last step before the folder went.
    assert_like(job.finish(statuses=(0, 1)), undisturbed(strategy))


def test_without_checkpoints_a_lost_server_is_a_named_error(start_job):
    job = start_job(Kubelet, *ENDLESS, every=None)
    job.until_logged("epoch 1/")
    job.signal("server 0", signal.SIGKILL)
    with pytest.raises(AssertionError, match=r"trainer \d exited with 1"):
        job.finish()
    assert "--checkpoint-dir" in job.log()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_other_settings_are_refused_by_name(start_job, flags, tmp_path, strategy):
    first = start_job(SingleLaunch, "--epochs", "1", strategy=strategy).finish()
    other = tmp_path / "other.csv"
    other.write_text(flags[1].read_text().replace("\nu1", "\nv1"))
    changes = [(["--batch", "9"], 2, "--batch (8 and 9)"), ([], 3, "--world (2 and 3)")]
    if strategy == "ps":
        changes += [(["--train", other], 2, "training data"), (["--seed", "1"], 2, "--seed")]
    for more, trainers, words in changes:
        job = start_job(SingleLaunch, *more, strategy=strategy, trainers=trainers)
        assert job.wait() == 1
        assert words in job.log()
    again = start_job(SingleLaunch, "--epochs", "1", strategy=strategy)
    assert_like(again.finish(), first)
    assert again.resumed_steps() == [12]


@pytest.fixture(scope="module")
def cuda(bin_dir, flags):
    more = ["--device", "cuda", "--share-gpu"]
    command = [bin_dir / "trainer", *flags, *more, "--steps", "0"]
    refused = "--device cuda:" in subprocess.run(command, capture_output=True, text=True).stderr
    if refused and not os.environ.get("SLUICE_REQUIRE_GPU"):
        pytest.skip("no GPU")
    return more


def assert_close(report, expected):
    """A GPU adds row gradients in no fixed order."""
    assert report["logloss"] == pytest.approx(expected["logloss"], abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_gpu_job_resumes_with_more_replicas(start_job, undisturbed, cuda, strategy):
    start_job(SingleLaunch, *cuda, "--epochs", "7", strategy=strategy).finish()
    job = start_job(SingleLaunch, *cuda, "--replicas", "2", strategy=strategy)
    assert_close(job.finish(), undisturbed(strategy))
    assert job.resumed_steps() == [84]


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_gpu_job_takes_back_a_killed_rank(start_job, undisturbed, cuda, strategy):
    job = start_job(Kubelet, *cuda, strategy=strategy)
    job.until_logged("epoch 3/")
    job.signal("trainer 1", signal.SIGKILL)
    assert_close(job.finish(), undisturbed(strategy))
