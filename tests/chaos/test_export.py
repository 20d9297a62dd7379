"""`sluice checkpoint` and `sluice export`."""

import json
import signal

import numpy as np
import pytest
from supervisors import SingleLaunch


def read_safetensors(path):
    """Each tensor's dtype, shape and bytes."""
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    return {
        name: (entry["dtype"], entry["shape"], raw[start:][slice(*entry["data_offsets"])])
        for name, entry in json.loads(raw[8:start]).items()
    }


@pytest.fixture
def export(sluice_command, tmp_path):
    def run(*flags):
        done = sluice_command("export", tmp_path / "out.safetensors", *flags)
        assert done.returncode == 0, done.stderr
        return read_safetensors(tmp_path / "out.safetensors")

    return run


@pytest.mark.parametrize("strategy", ["ps", "hybrid", "allreduce"])
def test_export_gives_the_weights_that_the_trainer_saved(start_job, export, strategy):
    job = start_job(SingleLaunch, "--epochs", "2", strategy=strategy)
    job.until(job.model.exists)
    saved = read_safetensors(job.model)
    del saved["schema"], saved["settings"]
    if strategy != "allreduce":
        assert export("--servers", job.addresses(), "--token-file", job.token_file) == saved
    job.finish()
    assert export("--checkpoint-dir", job.checkpoints) == saved


@pytest.mark.slow
def test_a_checkpoint_on_request_outlives_a_crash(start_job, sluice_command, undisturbed):
    job = start_job(SingleLaunch, "--epochs", "100000", every=0)
    job.until_logged("epoch 1/")
    flags = ["--servers", job.addresses(), "--token-file", job.token_file, "--json"]
    done = sluice_command("checkpoint", *flags)
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout)
    assert first["step"] == second["step"] >= 12 and first["bytes"] > 0
    job.signal("server 0", signal.SIGKILL)
    assert job.wait() == 128 + signal.SIGKILL

    more = ("--steps", str(first["step"] + 3))
    job = start_job(SingleLaunch, *more)
    assert job.finish()["weights_digest"] == undisturbed("ps", *more)["weights_digest"]
    assert job.resumed_steps() == [first["step"]]


def test_a_store_saves_and_exports(start_pserver, sluice_command, export, tmp_path):
    server = start_pserver("--checkpoint-dir", tmp_path / "saved")
    values = np.arange(6, dtype=np.int16).reshape(2, 3)
    np.save(tmp_path / "w.npy", values)
    sluice_command("put", "a/w", tmp_path / "w.npy", "--servers", server.address)
    assert "saved" in sluice_command("checkpoint", "--servers", server.address).stdout
    expected = {"a/w": ("I16", [2, 3], values.tobytes())}
    assert export("--checkpoint-dir", tmp_path / "saved") == expected
    assert export("--servers", server.address) == expected


def test_what_cannot_work_is_refused_by_name(start_pserver, sluice_command, tmp_path):
    address, out = start_pserver().address, tmp_path / "out.safetensors"
    for arguments, words in [
        (["checkpoint", "--servers", address], "--checkpoint-dir"),
        (["export", out], "give one"),
        (["export", out, "--servers", address, "--checkpoint-dir", tmp_path], "give one"),
        (["export", out, "--servers", address], "no variables"),
        (["export", out, "--checkpoint-dir", tmp_path], str(tmp_path)),
        (["export", out, "--checkpoint-dir", tmp_path / "absent"], "absent"),
        (["export", tmp_path / "out.npy", "--servers", address], ".safetensors"),
    ]:
        done = sluice_command(*arguments)
        assert done.returncode == 1 and words in done.stderr, arguments
    assert not list(tmp_path.iterdir())
