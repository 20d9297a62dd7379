"""Checkpoints, restarts, and how a script leaves its job."""

import re
import urllib.request

import numpy as np
import pytest

SCRIPT = "tests/python/resumable_training.py"
ONES = np.ones(2, np.float32)


def digests(output):
    return sorted(re.findall(r"rank \d digest \w+", output))


def starts(output):
    return [int(step) for step in re.findall(r"from step (\d+)", output)]


def test_a_killed_pytorch_job_ends_with_the_weights_of_an_undisturbed_one(run, device, tmp_path):
    job = "--servers 2 --trainers 2"
    expected = digests(run(SCRIPT, device, launch=job))
    job += f" --checkpoint-dir {tmp_path} --checkpoint-every 3 --max-restarts 3"
    output = run(SCRIPT, device, "trainer@7", "server@17", launch=job)
    assert len(expected) == 2 and digests(output) == expected, output
    last = starts(output)[-1]
    assert len(starts(output)) == 6 and 0 < last <= 18, output
    assert f"at b'batch {last - 1}'" in output


def test_with_backups_a_pytorch_job_does_not_notice_a_killed_server(run, device):
    job = "--servers 2 --trainers 2"
    expected = digests(run(SCRIPT, device, launch=job))
    output = run(SCRIPT, device, "server@17", launch=f"{job} --backups 1")
    assert "its backups take over" in output
    assert len(expected) == 2 and digests(output) == expected and starts(output) == [0, 0], output


def test_a_script_with_no_launcher_resumes_too(run, torch, tmp_path, monkeypatch):
    expected = digests(run(SCRIPT, "cpu"))
    monkeypatch.setenv("SLUICE_CHECKPOINT_DIR", str(tmp_path))
    monkeypatch.setenv("SLUICE_CHECKPOINT_EVERY", "2")
    run(SCRIPT, "cpu", "trainer@20", status=-9)
    assert list(tmp_path.iterdir())
    assert len(expected) == 1 and digests(run(SCRIPT, "cpu")) == expected


def train(sluice, address, steps):
    client = sluice.Client(address, rank=0)
    client.declare("w", ONES * 0, sluice.SGD(1))
    for step in range(client.resume().steps, steps):
        client.push({"w": ONES}, position=b"\0\xff%d" % step)
    return client


def test_a_restarted_server_aborts_its_trainer_which_then_resumes(sluice, start_pserver, tmp_path):
    flags = "--trainers", 1, "--checkpoint-dir", tmp_path
    server = start_pserver(*flags)
    with train(sluice, server.address, 3) as client:
        client.checkpoint()
        client.push({"w": ONES})
        server.process.kill()
        server.process.wait()
        start_pserver(*flags, listen=server.address)
        with pytest.raises(sluice.AbortedError):
            client.push({"w": ONES})
    with train(sluice, server.address, 0) as client:
        assert client.resume() == sluice.Progress(3, b"\0\xff2")
        assert client.push_pull({"w": ONES})["w"].tolist() == [-4, -4]


def test_without_checkpoints_a_restart_is_data_loss(sluice, start_pserver):
    server = start_pserver("--trainers", 1)
    with train(sluice, server.address, 1) as client:
        with pytest.raises(sluice.Error, match="checkpoint"):
            client.checkpoint()
        server.process.kill()
        server.process.wait()
        start_pserver("--trainers", 1, listen=server.address)
        with pytest.raises(sluice.DataLossError):
            client.push({"w": ONES})


def test_an_embedded_store_keeps_its_variables_and_serves_metrics(sluice, tmp_path):
    options = {"checkpoint_dir": tmp_path, "checkpoint_keep": 1, "server_count": 1}
    with sluice.Server(**options) as server, sluice.Client(server.address) as client:
        assert server.metrics_port is None
        client.put("x", ONES)
    with sluice.Server(**options, metrics_listen="127.0.0.1:0") as server:
        assert sluice.Client(server.address).get("x").tolist() == [1, 1]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b"sluice_" in direct.open(f"http://127.0.0.1:{server.metrics_port}/metrics").read()


EXITS = """
import sys, torch, sluice.torch
model = torch.nn.Linear(1, 1)
sluice.torch.Optimizer(model, sluice.SGD())
sluice.torch.Optimizer(model, sluice.SGD()).step()
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize("status", [0, 3])
def test_only_a_script_that_exits_with_0_has_finished(sluice, torch, run, monkeypatch, status):
    with sluice.Server(trainers=1, mode="async") as server:
        monkeypatch.setenv("SLUICE_SERVERS", server.address)
        assert run("-c", EXITS, status, status=status) == ""
        with sluice.Client(server.address) as client:
            if status == 0:
                client.wait_for_trainers()
            else:
                with pytest.raises(sluice.DeadlineExceededError):
                    client.wait_for_trainers(timeout=0.1)
