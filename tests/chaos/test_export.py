"""`sluice checkpoint` and `sluice export`."""

import importlib
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from supervisors import SingleLaunch
from waiting import PATIENCE

MIB = 1 << 20


def read_safetensors(path):
    """Each tensor's dtype, shape and bytes."""
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    data = raw[start:]
    return {
        name: (entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
        for name, entry in json.loads(raw[8:start]).items()
    }


@pytest.fixture
def export(sluice_command, tmp_path):
    def run(*flags):
        done = sluice_command("export", tmp_path / "out.safetensors", *flags)
        assert done.returncode == 0, done.stderr
        return read_safetensors(tmp_path / "out.safetensors")

    return run


@pytest.fixture(scope="session")
def sluice(bin_dir):
    folder = bin_dir.parent / "python"
    if not list(folder.glob("sluice/_native*.so")):
        pytest.skip("the Python module is not built; configure with -DSLUICE_PYTHON=ON")
    sys.path.insert(0, str(folder))
    return importlib.import_module("sluice")


@pytest.fixture
def start_trainer(sluice, start_pserver, tmp_path):
    """Starts servers that save in `saved`. Returns their only trainer and their addresses."""
    clients = []

    def start(servers=1):
        flags = ["--checkpoint-dir", tmp_path / "saved", "--trainers", 1]
        addresses = ",".join(start_pserver(*flags).address for _ in range(servers))
        clients.append(sluice.Client(addresses, rank=0))
        return clients[-1], addresses

    yield start
    for client in clients:
        client.close()


def train_rows(sluice, client, table, ids, width):
    """Takes a step in which each row has another gradient."""
    gradient = np.sin(np.arange(len(ids) * width, dtype=np.float32)).reshape(-1, width)
    client.push({table: sluice.SelectedRows(ids, gradient)})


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


@pytest.mark.parametrize("servers", [1, 3])
def test_a_folder_gives_the_same_bytes_as_its_servers(
    sluice, start_trainer, export, bin_dir, tmp_path, servers
):
    client, addresses = start_trainer(servers)
    client.declare("dense", np.arange(12, dtype=np.float32).reshape(4, 3), sluice.Adam())
    client.declare_table("empty", 5, sluice.SGD(1))
    # A shard of `wide` is read in several batches, and a row of `widest` is more than a batch.
    tables = {"narrow": (1, 5000), "wide": (2048, 2000), "widest": (20000, 3)}
    drawn = np.random.default_rng(1).integers(-(2**63), 2**63, 5000)
    drawn[:2] = 2**63 - 1, -(2**63)
    for name, (width, rows) in tables.items():
        client.declare_table(name, width, sluice.Adagrad(0.1))
        train_rows(sluice, client, name, drawn[:rows], width)
    client.checkpoint()
    out = tmp_path / "out.safetensors"
    tensors = export("--servers", addresses)
    expected = out.read_bytes()
    assert tensors["narrow.ids"] == ("I64", [5000], np.sort(drawn).tobytes())
    assert tensors["empty"] == ("F32", [0, 5], b"")

    export("--checkpoint-dir", tmp_path / "saved")
    assert out.read_bytes() == expected
    command = [bin_dir / "sluice", "export", "/dev/stdout", "--checkpoint-dir", tmp_path / "saved"]
    for temporary, in_memory in [(tmp_path, False), (tmp_path / "absent", True)]:
        environment = {**os.environ, "TMPDIR": str(temporary)}
        piped = subprocess.run(command, capture_output=True, env=environment, timeout=PATIENCE)
        assert piped.returncode == 0 and piped.stdout == expected
        assert (b"using memory instead" in piped.stderr) == in_memory
    assert sorted(os.listdir(tmp_path)) == ["out.safetensors", "saved"]


@pytest.mark.slow
def test_more_variables_than_one_call_carries(sluice, start_pserver, export, tmp_path):
    server = start_pserver("--checkpoint-dir", tmp_path / "saved")
    values = np.arange((1 << 18) + 1, dtype=np.int32).reshape(-1, 1)
    stored = {f"v{i}": value for i, value in enumerate(values)}
    published = {f"p{i}": -value for i, value in enumerate(values[:1000])}
    with sluice.Client(server.address) as client:
        items = list(stored.items())
        for half in (items[::2], items[1::2]):
            client.start_put(dict(half)).wait()
        client.publish("m", published)
        client.checkpoint()
    variables = stored | {f"m/{name}": value for name, value in published.items()}
    expected = {name: ("I32", [1], value.tobytes()) for name, value in variables.items()}
    assert export("--servers", server.address) == expected
    assert export("--checkpoint-dir", tmp_path / "saved") == expected


def test_a_table_is_exported_in_less_memory_than_it_takes(sluice, start_trainer, bin_dir, tmp_path):
    client, _ = start_trainer()
    width, table_bytes = 256, 128 * MIB
    client.declare_table("t", width, sluice.SGD(1))

    def peak_of_export(rows):
        client.lookup("t", np.arange(rows))
        client.push({})
        client.checkpoint()
        command = [bin_dir / "sluice", "export", "/dev/stdout"]
        command += ["--checkpoint-dir", tmp_path / "saved"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            # The last half of a MiB does not fit in the pipe, so the process is still there.
            process.stdout.read(rows * width * 4 - MIB // 2)
            status = Path(f"/proc/{process.pid}/status").read_text()
            process.stdout.read()
        assert process.returncode == 0
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    small = peak_of_export(1024)
    assert peak_of_export(table_bytes // (width * 4)) - small < table_bytes // 4


@pytest.mark.parametrize("damaged", ["table", "dense"])
def test_damage_to_optimizer_state_sends_export_to_the_checkpoint_before(
    sluice, start_trainer, sluice_command, tmp_path, damaged
):
    client, _ = start_trainer()
    client.declare("dense", np.zeros(4, np.float32), sluice.SGD(1, momentum=0.5))
    client.declare_table("table", 4, sluice.SGD(1, momentum=0.5))
    train_rows(sluice, client, "table", np.arange(1000), 4)
    client.checkpoint()
    out = tmp_path / "out.safetensors"
    arguments = ["export", out, "--checkpoint-dir", tmp_path / "saved"]
    assert sluice_command(*arguments).returncode == 0
    before = out.read_bytes()
    out.unlink()

    # The first gradient of a value becomes its momentum, which is how it is found in the file.
    gradient = np.array([1.5, 2.5, 3.5, 4.5], np.float32)
    row = sluice.SelectedRows([5000], gradient[None])
    client.push({damaged: row if damaged == "table" else gradient})
    client.checkpoint()
    older, newer = sorted((tmp_path / "saved").glob("*.ckpt"))[-2:]
    raw = newer.read_bytes()
    assert raw.count(gradient.tobytes()) == 1
    newer.write_bytes(raw.replace(gradient.tobytes(), bytes(16)))
    done = sluice_command(*arguments)
    assert f"{newer} is damaged" in done.stderr and f"read checkpoint {older.name}" in done.stderr
    assert out.read_bytes() == before and newer.exists()


# The rows take 24,000 bytes in the temporary file, and the output has a header besides.
@pytest.mark.parametrize("room, words", [(10000, "needs room for the tables"), (24000, "write it")])
def test_an_export_without_room_leaves_only_the_old_file(
    sluice, start_trainer, sluice_command, tmp_path, room, words
):
    client, _ = start_trainer()
    client.declare_table("t", 4, sluice.SGD(1))
    train_rows(sluice, client, "t", np.arange(1000), 4)
    client.checkpoint()
    out = tmp_path / "out.safetensors"
    out.write_text("old")

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    arguments = ["export", out, "--checkpoint-dir", tmp_path / "saved"]
    done = sluice_command(*arguments, preexec_fn=limit_files)
    assert done.returncode == 1 and words in done.stderr and "damaged" not in done.stderr
    assert out.read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["out.safetensors", "saved"]
