"""What was exported can be imported, onto any number of servers, and trained on."""

import json

import numpy as np
import pytest
from jobs import MODES, job_flags, ones_for, read_safetensors, rows_for, scanned, write_safetensors

IDS = list(range(-20, 400, 3))
DENSE = np.arange(64 * 32, dtype=np.float32).reshape(64, 32)
WEIGHTS = {"m/t": rows_for(IDS), "m/t.ids": np.array(IDS), "m/w": DENSE, "n": np.arange(3)}


@pytest.fixture
def weights(tmp_path):
    return write_safetensors(tmp_path / "weights.safetensors", WEIGHTS)


def train_one_step(sluice, trainer):
    trainer.declare_table("m/t", 4, sluice.Adagrad(lr=2), init_scale=0)
    trainer.declare("m/w", np.zeros_like(DENSE), sluice.SGD(lr=1))
    trainer.push({"m/t": ones_for(sluice, IDS), "m/w": np.ones_like(DENSE)})
    ids, rows = scanned(trainer, "m/t")
    assert ids == IDS and np.array_equal(rows, rows_for(IDS) - 2)
    assert np.array_equal(trainer.get("m/w"), DENSE - 1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("servers, split_bytes", [(1, 4096), (3, 4096), (2, 1 << 30)])
def test_a_job_trains_on_from_an_import(
    sluice, start_site, connect, weights, mode, servers, split_bytes
):
    site = start_site(servers, *job_flags(mode))
    imported = connect(site.addresses, split_bytes=split_bytes).import_weights(weights)
    assert [(info.name, info.trainable) for info in imported] == [
        ("m/t", True),
        ("m/w", True),
        ("n", False),
    ]
    train_one_step(
        sluice, connect(site.addresses, rank=0, split_bytes=(1 << 30) + 4096 - split_bytes)
    )


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_an_import_outlives_a_kill_before_the_job_starts(
    sluice, start_site, connect, weights, folder, mode
):
    site = start_site(2, *job_flags(mode), folder=folder)
    connect(site.addresses).import_weights(weights)
    site.crash(1)
    train_one_step(sluice, connect(site.addresses, rank=0))


@pytest.mark.parametrize("local_state", [False, True])
def test_an_import_replaces_the_values_of_a_running_job(
    sluice, start_site, connect, weights, folder, local_state
):
    site = start_site(2, *job_flags("sync"), folder=folder)
    trainer = connect(site.addresses, rank=0, local_state=local_state)
    trainer.declare_table("m/t", 4, sluice.SGD(lr=1), init_scale=0)
    trainer.declare("m/w", np.zeros_like(DENSE), sluice.SGD(lr=1))
    trainer.push({"m/t": ones_for(sluice, [IDS[0], 9999])})
    connect(site.addresses).import_weights(weights)
    assert trainer.lookup("m/t", [IDS[0], 9999])[:, 0].tolist() == [rows_for(IDS)[0, 0], -1]
    assert np.array_equal(trainer.pull(["m/w"])["m/w"], DENSE)


def test_every_kind_of_variable_comes_back_as_the_same_file(
    sluice, start_site, connect, weights, sluice_command, tmp_path
):
    first, second = start_site(2), start_site(3)
    client = connect(first.addresses)
    client.import_weights(weights)
    client.put("sequences", sluice.LoDTensor(np.ones((3, 2), np.float32), [[0, 1, 2], [0, 1, 3]]))
    client.put("halves", sluice.SelectedRows(np.array([4, 4]), np.ones((2, 2), np.float16)))
    client.put("mask", np.array([0, -np.inf], np.float32))
    client.put("scalar", np.float32(3))
    client.put("empty", np.zeros((0, 4), np.float32))
    client.publish("policy", {"w": DENSE})
    client.export_weights(tmp_path / "a.safetensors")
    for command, name in [("import", "a"), ("import", "a"), ("export", "b")]:
        result = sluice_command(
            command, tmp_path / f"{name}.safetensors", "--servers", ",".join(second.addresses)
        )
        assert result.returncode == 0, result.stderr
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()
    assert connect(second.addresses).get("sequences").lod == [[0, 1, 2], [0, 1, 3]]


def test_a_table_of_many_batches_is_exported_in_the_order_of_its_ids(start_site, connect, tmp_path):
    ids = np.random.default_rng(0).permutation(40_000) * 7
    source = write_safetensors(tmp_path / "in.safetensors", {"t": rows_for(ids, 256), "t.ids": ids})
    client = connect(start_site(2).addresses)
    client.import_weights(source)
    client.export_weights(tmp_path / "out.safetensors")
    exported = read_safetensors(tmp_path / "out.safetensors")
    assert np.array_equal(exported["t.ids"], np.sort(ids))
    assert np.array_equal(exported["t"], rows_for(np.sort(ids), 256))


def test_names_choose_variables_and_scopes(
    sluice, start_site, connect, weights, folder, sluice_command, tmp_path
):
    client, out = connect(start_site(2, folder=folder).addresses), tmp_path / "out.safetensors"
    with pytest.raises(sluice.NotFoundError, match='"m/x"'):
        client.import_weights(weights, ["n", "m/x"])
    assert client.list() == []
    assert [info.name for info in client.import_weights(weights, ["m/"])] == ["m/t", "m/w"]
    client.export_weights(out, ["m/t"])
    assert set(read_safetensors(out)) == {"m/t", "m/t.ids"}
    assert (
        sluice_command("export", out, "--checkpoint-dir", folder, "--names", "m/w").returncode == 0
    )
    assert set(read_safetensors(out)) == {"m/w"}
    assert '"n"' in sluice_command("export", out, "--checkpoint-dir", folder, "--names", "n").stderr


@pytest.mark.parametrize(
    "cause, changes",
    [
        ("id 1 is there twice", {"m/t.ids": np.array([1, *IDS[1:]])}),
        (f"row of id {IDS[0]} holds NaN", {"m/t": rows_for(IDS) * np.float32("nan")}),
        (r"must be int64 \[140\]", {"m/t.ids": np.array(IDS, np.int32)}),
        (r"must be int64 \[140\]", {"m/t.ids": np.array(IDS[1:])}),
        ("a table of width 3 on the servers", {"z": rows_for([1]), "z.ids": np.array([1])}),
        ('"z//"', {"z//": DENSE}),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(
    sluice, start_site, connect, tmp_path, cause, changes
):
    client = connect(start_site(2, *job_flags("sync")).addresses)
    client.declare_table("z", 3, sluice.SGD())
    path = write_safetensors(tmp_path / "bad.safetensors", {"a": DENSE} | WEIGHTS | changes)
    with pytest.raises(sluice.InvalidArgumentError, match=cause):
        client.import_weights(path)
    assert [info.name for info in client.list()] == ["z"]


def test_an_imported_parameter_keeps_its_shape_and_needs_a_declaration(
    sluice, start_site, connect, weights
):
    trainer = connect(start_site(2, *job_flags("sync")).addresses, rank=0)
    trainer.import_weights(weights)
    for cause, call in [
        ("shape cannot change", lambda: trainer.declare_table("m/t", 5, sluice.SGD())),
        ("shape cannot change", lambda: trainer.declare("m/w", DENSE.T, sluice.SGD())),
        ("outside height 500", lambda: trainer.declare_table("m/t", 4, sluice.SGD(), height=500)),
        ("declare it first", lambda: trainer.lookup("m/t", [1])),
    ]:
        with pytest.raises(sluice.Error, match=cause):
            call()
    train_one_step(sluice, trainer)


@pytest.mark.parametrize("servers", [1, 3])
def test_the_config_file_imports_until_there_is_a_checkpoint(
    sluice, start_site, connect, weights, folder, servers
):
    config = weights.parent / "pserver.toml"
    config.write_text(f'[[imports]]\nfile = "{weights.name}"\nnames = ["m"]\n')
    site = start_site(servers, *job_flags("sync"), "--config", config, folder=folder)
    trainer = connect(site.addresses, rank=0)
    assert [info.name for info in trainer.list()] == ["m/t", "m/w"]
    train_one_step(sluice, trainer)
    trainer.delete_rows("m/t", IDS[:1])
    trainer.checkpoint()
    weights.unlink()
    site.crash(*range(servers))
    assert scanned(connect(site.addresses, rank=0), "m/t")[0] == IDS[1:]


def test_inspect_describes_a_checkpoint(
    sluice, start_site, connect, weights, folder, sluice_command
):
    trainer = connect(start_site(2, *job_flags("sync"), folder=folder).addresses, rank=0)
    trainer.import_weights(weights)
    train_one_step(sluice, trainer)
    trainer.checkpoint()
    whole = json.loads(sluice_command("inspect", folder, "--json").stdout)
    assert (whole["step"], whole["servers"], [file["format"] for file in whole["files"]]) == (
        1,
        2,
        [2, 2],
    )
    assert whole["trainers"] == [{"rank": 0, "steps": 1, "finished": False}]
    assert {one["name"]: one["dims"] for one in whole["variables"]} == {
        "m/t": [140, 4],
        "m/w": [64, 32],
        "n": [3],
    }
    text = sluice_command("inspect", folder / whole["files"][1]["name"]).stdout
    assert "checkpoint of step 1 on 2 servers" in text and "adagrad" in text.lower()
    assert "no complete checkpoint" in sluice_command("inspect", weights.parent).stderr


@pytest.mark.parametrize("servers", [1, 3])
def test_what_changes_between_a_checkpoint_and_the_first_trainer_stays(
    start_site, connect, weights, folder, servers
):
    site = start_site(servers, *job_flags("sync"), folder=folder)
    client = connect(site.addresses)
    client.import_weights(weights)
    client.delete_rows("m/t", IDS[10:])
    client.put("n", np.arange(5))
    trainer = connect(site.addresses, rank=0)
    assert scanned(trainer, "m/t")[0] == IDS[:10] and len(trainer.get("n")) == 5
    trainer.checkpoint()
    site.crash(0)
    assert scanned(connect(site.addresses, rank=0), "m/t")[0] == IDS[:10]


@pytest.mark.parametrize("cause", ["outside height", "--max-memory"])
def test_a_declaration_that_one_server_refuses_changes_none(
    sluice, start_site, connect, tmp_path, cause
):
    ids = np.arange(32_000)
    path = write_safetensors(tmp_path / "t.safetensors", {"t": rows_for(ids, 64), "t.ids": ids})
    site = start_site(2, *job_flags("sync"), "--max-memory", "32MiB", "--no-shared-memory")
    client = connect(site.addresses)
    client.import_weights(path)
    connect(site.addresses[1:]).put("ballast", np.zeros(20 << 20, np.uint8))
    with pytest.raises(sluice.Error, match=cause):
        if cause == "outside height":
            client.declare_table("t", 64, sluice.SGD(lr=2), height=len(ids) - 1)
        client.declare_table("t", 64, sluice.Adam(lr=2))
    trainer = connect(site.addresses, rank=0)
    trainer.declare_table("t", 64, sluice.SGD(lr=1), height=len(ids))
    trainer.push({"t": ones_for(sluice, ids[:50], 64)})
    assert np.array_equal(trainer.lookup("t", ids[:50]), rows_for(ids[:50], 64) - 1)


def test_a_server_that_is_too_full_for_a_copy_is_exported(start_site, connect, tmp_path):
    ids = np.arange(30_000)
    path = write_safetensors(tmp_path / "t.safetensors", {"t": rows_for(ids, 64), "t.ids": ids})
    client = connect(start_site(1, "--max-memory", "32MiB", "--no-shared-memory").addresses)
    client.import_weights(path)
    client.put("ballast", np.zeros(17 << 20, np.uint8))
    client.export_weights(tmp_path / "out.safetensors", ["t"])
    assert np.array_equal(read_safetensors(tmp_path / "out.safetensors")["t"], rows_for(ids, 64))
