"""Jobs of `trainer` whose servers have backups."""

import re
import signal
import subprocess

import pytest
from supervisors import Kubelet, Launcher, SingleLaunch


def wait_for_backups(job):
    command = [job.bin_dir / "sluice", "status", "--servers", job.addresses()]
    command += ["--token-file", job.token_file]

    def is_protected():
        shown = subprocess.run(command, capture_output=True, text=True).stdout
        return " 0 shards with no backup, 0 moves" in shown and "down" not in shown

    job.until(is_protected, pause=0.05)


@pytest.mark.parametrize("strategy", ["ps", "hybrid"])
def test_the_launcher_replaces_killed_servers_and_no_trainer_starts_again(
    start_job, undisturbed, strategy
):
    flags = "--backups", 1, "--partitions", 4
    job = start_job(SingleLaunch, strategy=strategy, every=None, server_flags=flags)
    job.until_logged("epoch 1/")
    for victim in ("server 0", "server 1"):
        wait_for_backups(job)
        logged = len(job.log())
        assert job.signal(victim, signal.SIGKILL)
        job.until_logged("takes over", after=logged)
    assert job.finish()["weights_digest"] == undisturbed(strategy)["weights_digest"]
    assert len(re.findall("its backups take over", job.log())) == 2
    assert job.resumed_steps() == []


@pytest.mark.parametrize("victims", ["trainer 1", "server 0,trainer 0", "server 0,server 1"])
def test_a_cluster_recovers_from_what_backups_do_not_cover(
    start_job, undisturbed, tmp_path, victims
):
    flags = "--cluster", tmp_path / "checkpoints/cluster", "--backups", 1, "--partitions", 4
    job = start_job(Kubelet, server_flags=flags)
    job.until_logged("epoch 3/")
    for victim in victims.split(","):
        assert job.signal(victim, signal.SIGKILL)
    assert job.finish()["weights_digest"] == undisturbed()["weights_digest"]


def test_the_launcher_restarts_a_job_that_has_a_server_of_the_users(
    start_job, undisturbed, start_pserver, sluice_command
):
    job = start_job(Launcher, server_flags=("--backups", 1, "--partitions", 4))
    flags = "--cluster", job.until_logged(r"the servers have --cluster (\S+)")[1], "--backups", 1
    token = "--token-file", job.token_file
    job.until_logged("epoch 1/")
    added = start_pserver(*flags, "--trainers", 2, *job.checkpoint_flags, *token)
    assert sluice_command("resize", "--add", added.address, *token).returncode == 0
    assert job.signal("trainer 0", signal.SIGKILL)
    assert job.finish()["weights_digest"] == undisturbed()["weights_digest"]
    assert len(job.resumed_steps()) > 0
