"""Rows and parameters can be set, deleted, scanned and dropped while a job runs."""

import contextlib
import json

import numpy as np
import pytest
from jobs import MODES, job_flags, ones_for, repeatedly, rows_for, scanned
from site_of_servers import MIB, rows_of_shard

every_mode = pytest.mark.parametrize("mode", MODES)
SPLIT = (64, 32)


@pytest.fixture
def start_job(sluice, start_site, connect):
    """Returns the site, its only trainer, and a client with no rank."""

    def start(mode="sync", *flags, servers=2, optimizer=None, **table):
        site = start_site(servers, *job_flags(mode), *flags)
        trainer = connect(site.addresses, rank=0)
        optimizer = optimizer or sluice.SGD(lr=1)
        trainer.declare_table("t", 4, optimizer, init_scale=0, **table)
        trainer.declare("w", np.zeros(SPLIT, np.float32), optimizer)
        trainer.declare("b", np.zeros(2, np.float32), optimizer)
        return site, trainer, connect(site.addresses)

    return start


@every_mode
@pytest.mark.parametrize("servers", [1, 3])
def test_rows_are_set_found_scanned_and_deleted(sluice, start_job, mode, servers):
    _, trainer, editor = start_job(mode, servers=servers)
    ids = [-(2**63), -1, *range(50), 2**63 - 1]
    editor.set_rows("t", ids, rows_for(ids))
    assert np.array_equal(trainer.lookup("t", ids), rows_for(ids))
    trainer.push({"t": ones_for(sluice, [3, 4])})
    editor.delete_rows("t", [4, 4, -1, 999])
    assert editor.has_rows("t", [[3, 4], [999, 3]]).tolist() == [[True, False], [False, True]]
    left = [id for id in ids if id not in (4, -1)]
    found, rows = scanned(editor, "t")
    assert found == left
    assert np.array_equal(rows, rows_for(left) - (np.array(left) == 3)[:, None])


@every_mode
@pytest.mark.parametrize("edit", ["set", "delete"])
def test_an_edited_row_has_fresh_optimizer_state(sluice, start_job, mode, edit):
    _, trainer, _ = start_job(mode, optimizer=sluice.Adagrad(lr=1))
    trainer.push({"t": ones_for(sluice, [1, 2])})
    if edit == "set":
        trainer.set_rows("t", [1], np.zeros((1, 4)))
    else:
        trainer.delete_rows("t", [1])
    trainer.push({"t": ones_for(sluice, [1, 2])})
    assert trainer.lookup("t", [1, 2])[:, 0] == pytest.approx([-1, -1 - 0.5**0.5])


@every_mode
def test_a_parameter_is_set_and_keeps_its_optimizer_state(sluice, start_job, mode):
    _, trainer, editor = start_job(mode, optimizer=sluice.SGD(lr=1, momentum=0.5))
    trainer.push({"w": np.ones(SPLIT, np.float32)})
    value = np.arange(64 * 32).reshape(SPLIT)
    editor.set_parameter("w", value)
    assert np.array_equal(editor.get("w"), value)
    trainer.push({"w": np.ones(SPLIT, np.float32)})
    assert np.array_equal(editor.get("w"), value - 1.5)


def test_a_geo_trainers_own_edit_comes_after_its_unsent_steps(sluice, start_site, connect):
    site = start_site(2, "--trainers", 1, "--mode", "geo", "--geo-steps", 100)
    trainer = connect(site.addresses, rank=0)
    trainer.declare_table("t", 4, sluice.SGD(lr=1), init_scale=0)
    trainer.push({"t": ones_for(sluice, [1, 2, 3])})
    trainer.set_rows("t", [1], np.full((1, 4), 7))
    trainer.delete_rows("t", [2])
    assert trainer.lookup("t", [1, 3])[:, 0].tolist() == [7, -1]
    trainer.finish()
    ids, rows = scanned(trainer, "t")
    assert (ids, rows[:, 0].tolist()) == ([1, 3], [7, -1])


def test_a_synchronous_edit_falls_between_the_same_two_steps_on_every_server(
    sluice, start_site, connect
):
    site = start_site(3, *job_flags("sync", 2))
    trainers = [connect(site.addresses, rank=rank) for rank in range(2)]
    editor, ids = connect(site.addresses), list(range(60))
    for trainer in trainers:
        trainer.declare_table("t", 4, sluice.SGD(lr=1), init_scale=0)
        trainer.declare("w", np.zeros(SPLIT, np.float32), sluice.SGD(lr=1))
    gradients = {"t": ones_for(sluice, ids), "w": np.ones(SPLIT, np.float32)}

    def step():
        for push in [trainer.start_push(gradients) for trainer in trainers]:
            push.wait()

    with repeatedly(step):
        for _ in range(40):
            editor.set_rows("t", ids, np.zeros((60, 4)))
            assert len(np.unique(editor.lookup("t", ids))) == 1
            editor.set_parameter("w", np.zeros(SPLIT))
            assert len(np.unique(editor.get("w"))) == 1
    assert site.status()[0]["step"] > 1


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_scan_of_a_changing_table_gives_each_lasting_row_once_and_whole(
    sluice, start_site, connect, mode
):
    site = start_site(2, *job_flags(mode))
    trainer, editor = connect(site.addresses, rank=0), connect(site.addresses)
    trainer.declare_table("t", 1024, sluice.SGD(lr=1), init_scale=0)
    lasting, numbers = np.arange(0, 20_000, 2), np.random.default_rng(0)
    editor.set_rows("t", lasting, np.zeros((len(lasting), 1024)))

    def change():
        trainer.push({"t": ones_for(sluice, numbers.integers(0, 20_000, 300), 1024)})
        trainer.delete_rows("t", numbers.integers(0, 10_000, 2000) * 2 + 1)

    with repeatedly(change):
        for _ in range(3):
            batches = list(editor.scan_rows("t"))
            assert len(batches) > 2 and max(batch.values.nbytes for batch in batches) <= 12 * MIB
            assert all((batch.values == batch.values[:, :1]).all() for batch in batches)
            ids = np.concatenate([batch.rows for batch in batches])
            assert len(set(ids)) == len(ids) and np.array_equal(np.sort(ids[ids % 2 == 0]), lasting)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_refused_edit_changes_nothing_on_any_server(sluice, start_job, mode):
    _, trainer, editor = start_job(mode, height=1 << 30, max_bytes=256 * 44 * 4)
    here, there = rows_of_shard(0, 5), rows_of_shard(1, 1)
    bad = np.ones((2, 4))
    bad[0, 3] = np.inf
    refusals = {
        "is full": ([*here, *there], np.ones((6, 4))),
        "NaN or infinity": ([here[0], *there], bad),
        f"row {here[1]} is assigned twice": ([here[1], here[1], *there], np.ones((3, 4))),
        "outside height": ([-5, *here[:2], *there], np.ones((4, 4))),
        "width 4|, 4]": ([here[0], *there], np.ones((2, 5))),
        "one row each": ([1, 2], np.ones((3, 4))),
    }
    for cause, (ids, values) in refusals.items():
        with pytest.raises(sluice.Error, match=cause) as refusal:
            editor.set_rows("t", ids, values)
        assert '"t"' in str(refusal.value).replace("'", '"')
        assert scanned(editor, "t")[0] == []
    value = np.ones(SPLIT)
    value[-1, -1] = np.nan
    with pytest.raises(sluice.InvalidArgumentError, match="NaN"):
        editor.set_parameter("w", value)
    assert not editor.get("w").any()
    trainer.push({"t": ones_for(sluice, there)})


def test_an_edit_that_one_server_has_no_memory_for(sluice, start_site, connect):
    site = start_site(2, *job_flags("sync"), "--max-memory", "32MiB", "--no-shared-memory")
    client = connect(site.addresses)
    client.declare_table("t", 64, sluice.SGD())
    connect(site.addresses[1:]).put("ballast", np.zeros(20 * MIB, np.uint8))
    with pytest.raises(sluice.Error, match="--max-memory") as refusal:
        for taken in range(100):
            client.set_rows("t", range(taken * 8000, (taken + 1) * 8000), np.ones((8000, 64)))
    assert taken > 0 and "may have applied" not in str(refusal.value)
    assert scanned(client, "t")[0] == list(range(taken * 8000))
    with pytest.raises(sluice.Error, match="--max-memory"):
        client.set_optimizer(sluice.Adam(lr=5))
    connect(site.addresses, rank=0).push({"t": ones_for(sluice, range(100), 64)})
    assert np.unique(client.lookup("t", range(100))) == pytest.approx([0.99])


def test_edits_name_what_is_wrong_with_their_target(sluice, start_job):
    _, _, editor = start_job()
    editor.put("stored", np.zeros(2, np.float32))
    for cause, edit in [
        ('"none"', lambda: editor.delete_rows("none", [])),
        ('"none"', lambda: editor.has_rows("none", [1])),
        ('"none"', lambda: list(editor.scan_rows("none"))),
        ('"none"', lambda: editor.drop("none")),
        ('"none"', lambda: editor.set_optimizer(sluice.SGD(), ["t", "none"])),
        ('"stored"', lambda: editor.drop("stored")),
        ('"stored"', lambda: editor.set_parameter("stored", np.zeros(2))),
        ("not a table", lambda: editor.set_rows("w", range(9), np.ones((9, 32)))),
        ("it is a table", lambda: editor.set_parameter("t", np.zeros(2))),
        (r"must be float32 \[2\]", lambda: editor.set_parameter("b", np.zeros(3))),
    ]:
        with pytest.raises(sluice.Error, match=cause):
            edit()


@every_mode
def test_a_drop_frees_memory_and_the_name(sluice, start_job, mode):
    site, trainer, editor = start_job(mode, "--no-shared-memory")
    editor.set_rows("t", range(500_000), np.ones((500_000, 4)))
    trainer.push({"t": ones_for(sluice, [1]), "w": np.ones(SPLIT, np.float32)})
    before = sum(site.memory())
    for name in "tw":
        editor.drop(name)
    assert sum(site.memory()) < before - 8 * MIB
    assert [info.name for info in editor.list()] == ["b"]
    with pytest.raises(sluice.NotFoundError, match="was dropped"):
        trainer.lookup("t", [1])
    trainer.declare_table("t", 2, sluice.SGD(lr=1), init_scale=0)
    trainer.push({"t": ones_for(sluice, [1], 2)})
    assert editor.lookup("t", [1]).tolist() == [[-1, -1]]


@every_mode
@pytest.mark.parametrize("dropped", ["b", "t"])
def test_a_push_that_meets_a_drop_is_taken_whole_without_it(sluice, start_job, mode, dropped):
    _, trainer, editor = start_job(mode)
    dense = {"w": np.ones(SPLIT, np.float32)}
    gradients = dense | {"b": np.ones(2, np.float32), "t": ones_for(sluice, [1])}
    trainer.push(gradients)
    editor.drop(dropped)
    with pytest.raises(sluice.NotFoundError, match="was dropped") as error:
        trainer.push(gradients)
    taken = "were taken" in str(error.value)
    assert np.unique(editor.get("w")).tolist() == [-1 - taken]
    with pytest.raises(sluice.NotFoundError, match=f'"{dropped}"'):
        trainer.push(gradients)
    trainer.push(dense)
    assert np.unique(editor.get("w")).tolist() == [-2 - taken]


def test_a_reader_learns_the_shape_of_a_table_that_was_replaced(sluice, start_job):
    _, trainer, reader = start_job()
    assert reader.lookup("t", [1]).shape == (1, 4)
    trainer.drop("t")
    trainer.declare_table("t", 8, sluice.SGD())
    with contextlib.suppress(sluice.Error):
        assert reader.lookup("t", [1]).shape == (1, 8)
    assert reader.lookup("t", [1]).shape == (1, 8)


def test_an_editor_that_is_cut_off_does_not_hold_the_job(sluice, start_job, relay, connect):
    site, trainer, _ = start_job("sync", "--heartbeat-timeout", "2s")
    link = relay(site.addresses[1])
    editor = connect([site.addresses[0], link.address], timeout=1)
    editor.set_rows("t", range(20), np.zeros((20, 4)))
    link.stall()
    with pytest.raises(sluice.Error):
        editor.set_rows("t", range(20), np.full((20, 4), 9))
    link.resume()
    trainer.push({"t": ones_for(sluice, range(20))})
    assert np.unique(scanned(trainer, "t")[1]).tolist() == [-1]


def test_a_read_only_token_can_only_scan_and_ask(sluice, start_site, connect, tmp_path):
    for name in ("write", "read"):
        (tmp_path / name).write_text(f"the-token-to-{name}")
    site = start_site(
        2,
        *job_flags("sync"),
        "--token-file",
        tmp_path / "write",
        "--read-token-file",
        tmp_path / "read",
    )
    owner = connect(
        site.addresses, rank=0, credentials=sluice.Credentials(token="the-token-to-write")
    )
    reader = connect(site.addresses, credentials=sluice.Credentials(token="the-token-to-read"))
    owner.declare_table("t", 4, sluice.SGD())
    owner.declare("b", np.zeros(2, np.float32), sluice.SGD())
    owner.set_rows("t", [1, 2], rows_for([1, 2]))
    reader.export_weights(tmp_path / "w.safetensors")
    for edit in [
        lambda: reader.set_rows("t", [1], np.ones((1, 4))),
        lambda: reader.delete_rows("t", [1, 2]),
        lambda: reader.set_parameter("b", np.ones(2)),
        lambda: reader.set_optimizer(sluice.Adam()),
        lambda: reader.drop("t"),
        lambda: reader.import_weights(tmp_path / "w.safetensors"),
    ]:
        with pytest.raises(sluice.Error, match="read"):
            edit()
    assert reader.has_rows("t", [1, 3]).tolist() == [True, False]
    assert np.array_equal(scanned(reader, "t")[1], rows_for([1, 2]))


def test_every_edit_from_the_command_line(sluice, start_job, sluice_command, tmp_path):
    site, trainer, editor = start_job()

    def run(command, *words, fails=None):
        result = sluice_command(command, "--servers", ",".join(site.addresses), *words)
        assert (result.returncode != 0) == bool(fails), result.stderr
        assert (fails or "") in result.stderr
        return result.stdout

    np.save(tmp_path / "rows.npy", [[0.1, 2, 3, 4], [5, 6, 7, 8], [9, 9, 9, 9]])
    np.save(tmp_path / "ids.npy", [7])
    np.save(tmp_path / "b.npy", [3.0, 4.0])
    run("set-rows", "t", "--values", tmp_path / "rows.npy", 2**64 - 1, 5, 7)
    run("delete-rows", "t", "--ids", tmp_path / "ids.npy")
    assert run("has-rows", "t", "--", -1, 7) == "-1\tyes\n7\tno\n"
    assert json.loads(run("has-rows", "t", 5, 6, "--json")) == [True, False]
    assert sorted(run("scan-rows", "t").splitlines()) == ["-1\t0.1\t2\t3\t4", "5\t5\t6\t7\t8"]
    run("set-parameter", "b", tmp_path / "b.npy")
    run("set-optimizer", "sgd", "lr=0.5", "--names", "b")
    trainer.push({"b": np.ones(2, np.float32)})
    assert editor.get("b").tolist() == [2.5, 3.5]
    (tmp_path / "erase").write_bytes(b"\xef\xbb\xbf5\r\n\r\n 18446744073709551615 \r\n")
    run("delete-rows", "t", "--ids", tmp_path / "erase")
    assert run("scan-rows", "t") == ""
    run("set-optimizer", "sgd", "--names", "", fails="--names is empty")
    run("drop", "t")
    run("scan-rows", "t", fails='"t"')
    run("delete-rows", "t", "1.5", fails='"1.5" is not an id')
    run("delete-rows", "t", fails="give either ids or --ids")
    run("set-optimizer", "adam", "rate=1", fails='unknown key "rate"')
    run("set-optimizer", "adam", "0.1", fails='"0.1" is not a new KEY=VALUE')
    run("set-optimizer", "lion", fails='"adamw"')


def test_an_edit_is_refused_while_the_job_is_about_to_return_to_a_checkpoint(
    sluice, start_site, connect, folder
):
    site = start_site(2, *job_flags("sync"), folder=folder)
    trainer = connect(site.addresses, rank=0)
    trainer.declare_table("t", 4, sluice.SGD())
    trainer.push({"t": ones_for(sluice, range(9))})
    trainer.checkpoint()
    trainer.push({})
    site.crash(1)
    editor = connect(site.addresses)
    with pytest.raises(sluice.Error, match="will return to a checkpoint"):
        editor.delete_rows("t", rows_of_shard(0, 1))
    connect(site.addresses, rank=0)
    editor.delete_rows("t", [3])
    assert not editor.has_rows("t", [3])[0]
