r"""Compares with the servers of Paddle 1.8.5, which needs Python 3.7:

micromamba create -y -p ~/paddle -c conda-forge python=3.7 pip
~/paddle/bin/pip install --no-deps paddlepaddle==1.8.5
~/paddle/bin/pip install 'numpy<1.20' protobuf==3.20.3 'scipy<=1.3.1' nltk==3.4.5 gast==0.3.3 \
  opencv-python-headless==4.1.2.30 'urllib3<2' requests six decorator astor pillow funcsigs \
  prettytable objgraph graphviz pyyaml rarfile
SLUICE_PADDLE_PYTHON=~/paddle/bin/python python3 -m pytest -s tests/fluid/test_real_paddle.py

With SLUICE_RECORD=1 too, it makes the recording of test_replay.py again.
"""

import os
import re
import statistics
import subprocess
from pathlib import Path

import numpy as np
import pytest
from plain_client import Client, array_of, rows_of
from real_paddle import PYTHON, Job, Recorder
from recording import RECORDING, save_recording

pytestmark = pytest.mark.skipif(PYTHON is None, reason="SLUICE_PADDLE_PYTHON is not set")


def sluice_servers(job, pserver):
    """Two servers with the flags that the converter prints, and the parameters of each."""
    servers, names = [], []
    for index in range(2):
        converted = job.convert(index, "--steps", "100")
        assert converted.returncode == 0, converted.stderr
        flags = converted.stdout.splitlines()[-1].split()[1:]
        servers.append(pserver(*flags, "--checkpoint-dir", job.folder))
        config = (job.folder / f"server{index}" / "config.toml").read_text()
        names.append(re.findall(r'^name = "([^@"]*)"\nfile', config, re.MULTILINE))
    return servers, names


def train(job, addresses, names):
    with job.trained(addresses) as reports:
        weights = {name: Client(addresses[i]).peek(name) for i in range(2) for name in names[i]}
    return reports, weights


def train_on_both(job, pserver):
    """If the job saves to `saved`, what it saved from Sluice's servers ends up in `ours`."""
    servers, names = sluice_servers(job, pserver)
    ours = train(job, [server.address for server in servers], names)
    assert [server.process.wait(60) for server in servers] == [0, 0]
    if (job.folder / "saved").exists():
        (job.folder / "saved").rename(job.folder / "ours")
    return ours, train(job, job.paddle_servers(), names)


def read_saved(folder, server, sluice_command):
    """By path, each file's header and floats. A table gives its ids and their rows, sorted."""
    saved = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        if path.parent.name == "__lookup_table__":
            assert sluice_command("put", "t", path, "--servers", server.address).returncode == 0
            table = server.get("t")
            content = sorted(rows_of(table)), array_of(table)[np.argsort(rows_of(table))]
        else:
            data = path.read_bytes()
            end = 20 + int.from_bytes(data[16:20], "little")
            content = data[:end], np.frombuffer(data[end:], "float32")
        saved[str(path.relative_to(folder))] = content
    return saved


def assert_same(ours, theirs):
    assert {"fc_0.w_0.block0", "fc_0.w_0.block1"} <= set(ours[1])
    worst = max(np.abs(ours[1][name] - theirs[1][name]).max() for name in ours[1])
    print(f"largest difference in a weight: {worst:.2g}")
    assert worst <= 1e-5
    for rank in range(2):
        assert ours[0][rank]["losses"] == pytest.approx(theirs[0][rank]["losses"], abs=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer sgd --decay",
        "--optimizer lazy_adam --mode sync",
        # Without the shared rows, Paddle departs from its own formulas; see docs/fluid.md.
        "--optimizer adam --shared-rows",
        "--optimizer momentum --shared-rows",
        "--optimizer adam --embedding dense",
        "--optimizer momentum --embedding dense",
        "--optimizer adagrad",
        "--optimizer sgd_l2",
        # Paddle's FTRL takes no sparse gradient.
        "--optimizer ftrl --embedding dense",
        "--optimizer sgd --embedding table",
    ],
)
def test_two_trainers_end_with_and_save_what_paddles_servers_give(
    pserver, sluice_command, tmp_path, flags
):
    with Job(tmp_path, *flags.split(), "--save", tmp_path / "saved") as job:
        assert_same(*train_on_both(job, pserver))
    store = pserver()
    ours, theirs = (read_saved(tmp_path / one, store, sluice_command) for one in ("ours", "saved"))
    assert ours.keys() == theirs.keys() and {"emb", "__lookup_table__/emb_1"} & ours.keys()
    for name, (header, values) in ours.items():
        assert header == theirs[name][0], name
        np.testing.assert_allclose(values, theirs[name][1], rtol=0, atol=1e-5, err_msg=name)


def test_step_time_with_a_64_mib_model(pserver, tmp_path):
    with Job(tmp_path, "--inputs", 4096, "--hidden", 4096, "--steps", 10) as job:
        ours, theirs = train_on_both(job, pserver)
    assert_same(ours, theirs)
    for label, (reports, _) in (("Sluice", ours), ("Paddle", theirs)):
        print(f"{label}: {statistics.median(reports[0]['seconds'][2:]) * 1000:.0f} ms a step")


@pytest.mark.parametrize("flags", ["--mode async --decay", "--mode half_async", "--mode geo"])
def test_the_other_modes_learn(pserver, tmp_path, flags):
    with Job(tmp_path, *flags.split(), "--steps", 200) as job:
        servers, names = sluice_servers(job, pserver)
        start = servers[0].peek("emb.block0")
        reports, weights = train(job, [server.address for server in servers], names)
        assert [server.process.wait(60) for server in servers] == [0, 0]
    assert not np.array_equal(weights["emb.block0"], start)
    for report in reports:
        assert sum(report["losses"][-5:]) < sum(report["losses"][:5])


def test_the_converter_refuses_an_optimizer_that_sluice_lacks(tmp_path):
    with Job(tmp_path, "--optimizer", "rmsprop") as job:
        converted = job.convert(0)
    assert converted.returncode == 1
    assert "rmsprop is not supported" in converted.stderr
    assert not (tmp_path / "server0" / "config.toml").exists()


def test_sluice_sends_to_and_gets_from_paddles_server(bin_dir, tmp_path):
    with Job(tmp_path, "--mode", "async", trainers=1) as job:
        server = job.paddle_servers()[0]

        def sluice(*words):
            command = [bin_dir / "sluice", *words, "--fluid", "--servers", server]
            return subprocess.run(command, cwd=tmp_path, check=True, timeout=150)

        sluice("get", "fc_0.w_0.block1", "before.npy")
        before = np.load(tmp_path / "before.npy")
        gradient = np.arange(before.size, dtype="float32").reshape(before.shape) / before.size
        np.save(tmp_path / "gradient.npy", gradient)
        sluice("put", "fc_0.w_0@GRAD.block1", "gradient.npy")
        sluice("get", "fc_0.w_0.block1", "after.npy")
    np.testing.assert_allclose(np.load(tmp_path / "after.npy"), before - 0.01 * gradient, atol=1e-7)


@pytest.mark.skipif("SLUICE_RECORD" not in os.environ, reason="rewrites the recording")
def test_record_a_job_for_replay(tmp_path):
    flags = ["--optimizer", "adam", "--decay", "--inputs", 4, "--hidden", 3, "--steps", 5]
    with Job(tmp_path, *flags) as job:
        assert job.convert(0, "--steps", "5").returncode == 0
        servers = job.paddle_servers()
        recorder = Recorder(servers[0])
        with job.trained([recorder.address, servers[1]]):
            pass
        recorder.server.stop(0)
    save_recording(RECORDING, tmp_path / "server0", recorder.calls)
