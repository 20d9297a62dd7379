"""The client and the embedded server, with NumPy."""

import gc
import json
import pickle
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"]
)
def test_every_dtype_comes_back(client, dtype):
    sent = (GRID % 5).astype(dtype)
    client.put("x", sent)
    assert client.get("x").dtype == dtype
    assert_array_equal(client.get("x"), sent)


@pytest.mark.parametrize(
    "sent",
    [
        GRID.T,
        GRID[::-1, 1::2],
        GRID.astype(">f4"),
        np.broadcast_to(GRID[0], (3, 6)),
        np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1),
        np.frombuffer(GRID.tobytes(), np.float32),
        np.float64(2.5),
        np.zeros((0, 3), np.int32),
        [[1, 2], [3, 4]],
    ],
    ids=[
        "transposed",
        "strided",
        "swapped",
        "broadcast",
        "unaligned",
        "read_only",
        "scalar",
        "empty",
        "list",
    ],
)
def test_every_layout_comes_back(client, sent):
    client.put("x", sent)
    assert client.get("x").shape == np.shape(sent)
    assert_array_equal(client.get("x"), sent)


def test_arrays_cross_without_a_copy(sluice):
    array = GRID.copy()
    lent = sluice._variables.Transfer().tensor(array)
    assert np.shares_memory(lent.to_numpy(), array)


def test_a_split_variable_lands_in_out(client):
    sent = np.random.default_rng(0).random((2048, 1024), dtype=np.float32)
    out = np.zeros_like(sent)
    assert [client.put("x", sent), client.put("x", sent)] == [1, 2]
    assert client.get("x", out=out) is out
    assert_array_equal(out, sent)


def test_a_strided_out_is_filled_and_its_gaps_are_kept(client):
    wide = np.full((4, 12), -1, np.float32)
    client.put("x", GRID)
    client.get("x", out=wide[:, ::2])
    assert_array_equal(wide[:, ::2], GRID)
    assert (wide[:, 1::2] == -1).all()


def test_a_call_keeps_its_array_alive_and_then_lets_go(client):
    array = np.ones(1 << 20)
    reference = weakref.ref(array)
    pending = client.start_put({"x": array})
    del array
    pending.wait()
    assert client.get("x").sum() == 1 << 20
    deadline = time.monotonic() + 60
    while reference() is not None and time.monotonic() < deadline:
        client.list()
    assert reference() is None


def test_a_result_outlives_client_and_server(sluice):
    with sluice.Server() as server, sluice.Client(server.address) as client:
        client.put("x", np.arange(100_000))
        result = client.get("x")
    del client, server
    gc.collect()
    assert_array_equal(result, np.arange(100_000))


def test_a_pending_call_keeps_its_client_open(sluice):
    with sluice.Server() as server:
        pending = sluice.Client(server.address).start_get(["x"], min_version=1)
        sluice.Client(server.address).put("x", GRID)
        assert_array_equal(pending.wait()["x"], GRID)


def test_other_kinds_come_back(sluice, client):
    nccl_id = sluice.NcclId(range(128))
    sent = {
        "s/lod": sluice.LoDTensor(GRID, [[0, 1, 4]]),
        "s/rows": sluice.SelectedRows([7, 2, 7, 0], GRID, height=9),
        "s/id": nccl_id,
    }
    assert client.start_put(sent).wait() == dict.fromkeys(sent, 1)
    got = client.start_get(sent).wait()
    assert got["s/lod"].lod == [[0, 1, 4]] and got["s/id"] == nccl_id
    assert (list(got["s/rows"].rows), got["s/rows"].height) == ([7, 2, 7, 0], 9)
    assert_array_equal(got["s/rows"].values, GRID)
    assert client.list("s")[1] == sluice.VariableInfo(
        "s/lod", "lod_tensor", "float32", (4, 6), 1, False
    )
    client.delete("s/id")
    assert len(client.list()) == 2
    client.drop_scope("s")
    assert client.list() == []


def test_a_wait_lets_other_threads_run(client):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.get, "late", min_version=2)
        client.put("late", GRID)
        client.put("late", GRID + 1)
        assert_array_equal(waiting.result(), GRID + 1)


def test_failures_are_exceptions_with_codes(sluice, client):
    with pytest.raises(sluice.NotFoundError, match="missing"):
        client.get("missing")
    with pytest.raises(TimeoutError, match="missing") as raised:
        client.get("missing", min_version=1, timeout=0.01)
    assert pickle.loads(pickle.dumps(raised.value)).code == "DEADLINE_EXCEEDED"
    pending = client.start_get(["missing"], min_version=1)
    assert not pending.done()
    pending.cancel()
    with pytest.raises(sluice.Error) as raised:
        pending.wait()
    assert raised.value.code == "CANCELLED"
    client.close()
    with pytest.raises(sluice.Error, match="closed"):
        client.list()


def test_bad_arguments_are_named(sluice, client):
    client.put("x", GRID)
    for message, call in {
        "datetime64": lambda: client.put("x", GRID.astype(int).astype("datetime64[s]")),
        "object": lambda: client.put("x", None),
        "empty part": lambda: client.put("a//b", GRID),
        "row 9": lambda: client.put("x", sluice.SelectedRows([9], GRID[:1], height=3)),
        "integers": lambda: client.lookup("t", [1.5]),
        "to fill": lambda: client.get("x", out=np.zeros(3)),
        "writable": lambda: client.get("x", out=np.broadcast_to(GRID, GRID.shape)),
        "timeout": lambda: client.get("x", timeout=-1),
        "does not read": lambda: client.start_get(["x"], out={"y": GRID}),
        "choose from sync": lambda: sluice.Server(mode="fast"),
        "SLUICE_SERVERS": lambda: sluice.Client(),
    }.items():
        with pytest.raises(sluice.InvalidArgumentError, match=message):
            call()
    with pytest.raises(TypeError, match="timeout cannot be 'soon'"):
        client.get("x", timeout="soon")
    with pytest.raises(TypeError, match="several names"):
        client.pull("x")
    assert_array_equal(client.get("x"), GRID)


def test_a_token_is_checked(sluice, serve):
    connect = serve(1, credentials=sluice.Credentials(token="sesame"))
    assert connect(credentials=sluice.Credentials(token="sesame")).list() == []
    with pytest.raises(sluice.Error) as raised:
        connect()
    assert raised.value.code == "UNAUTHENTICATED"


def test_a_step_weights_trainers_by_samples(sluice, serve):
    connect = serve(trainers=2)
    first, second = connect(rank=0), connect(rank=1)
    first.declare("w", GRID, sluice.SGD(0.5))
    second.declare("w", GRID * 0, sluice.SGD(0.5))
    first.set_learning_rate(1)
    pending = first.start_push({"w": np.full_like(GRID, 4)}, samples=3)
    assert_array_equal(second.push_pull({"w": np.full_like(GRID, 8)})["w"], GRID - 5)
    pending.wait()
    first.finish()
    second.finish()
    first.wait_for_trainers()
    assert_array_equal(first.pull(["w"])["w"], GRID - 5)


def test_a_table_takes_any_id(sluice, client):
    client.declare_table("t", 3, sluice.SGD(1), seed=4)
    ids = np.array([[2**64 - 1, 5], [5, 2**40]], np.uint64)
    before = client.lookup("t", ids)
    assert before.shape == (2, 2, 3) and before.any()
    assert client.lookup("t", []).shape == (0, 3)
    client.lookup("t", [77], read_only=True)
    client.push({"t": sluice.SelectedRows([5, 5], np.ones((2, 3), np.float32))})
    assert_allclose(client.lookup("t", ids), before - 2 * (ids == 5)[..., None])
    assert list(client.get("t").rows) == [-1, 5, 2**40]


def test_ftrl_gets_its_settings(sluice, client):
    client.declare("w", np.zeros(2, np.float32), sluice.FTRL(0.5, l1=1))
    gradient = np.array([0.5, 4], np.float32)
    assert_allclose(client.push_pull({"w": gradient})["w"], [0, -(4 - 1) / (4 / 0.5)])


def test_following_leaves_older_snapshots_whole(client):
    changed = GRID.copy()
    changed[2] = -1
    client.publish("model", {"a": GRID, "b": GRID * 2})
    first = client.follow("model")
    assert client.publish("model", {"a": changed, "b": GRID * 2}) == 2
    second = client.follow("model", first)
    assert (first.version, second.version, list(second)) == (1, 2, ["a", "b"])
    assert_array_equal(first["a"], GRID)
    assert_array_equal(second["a"], changed)
    assert np.shares_memory(first["b"], second["b"]) and not second["b"].flags.writeable
    client.publish("model", {"a": changed})
    assert list(client.follow("model", second)) == ["a"]


def test_export_tells_published_variables_from_stored_ones(sluice, sluice_command, tmp_path):
    file, stored = tmp_path / "all.safetensors", GRID[:1]
    with sluice.Server() as server, sluice.Client(server.address) as client:
        client.publish("run/model", {"w": GRID})
        client.put("run/w", stored)
        done = sluice_command("export", file, "--servers", server.address, "--json")
    assert done.returncode == 0, done.stderr
    dims = {entry["name"]: tuple(entry["dims"]) for entry in json.loads(done.stdout)}
    assert dims == {"run/model/w": GRID.shape, "run/w": stored.shape}


def test_the_get_command_saves_a_published_version(sluice, sluice_command, tmp_path):
    with sluice.Server() as server, sluice.Client(server.address) as client:
        client.publish("model", {"w": GRID})
        client.publish("model", {"w": GRID + 1})
        get = "get", "model", tmp_path / "w.npy", "--servers", server.address
        assert "--published" in sluice_command(*get).stderr
        assert sluice_command(*get, "--published", "--min-version", 2).returncode == 0
    assert_array_equal(np.load(tmp_path / "w.npy"), GRID + 1)


def test_the_wheel_has_the_librarys_version(sluice):
    project = Path(__file__).parents[2] / "pyproject.toml"
    assert f'version = "{sluice.__version__}"' in project.read_text()


@pytest.mark.parametrize("mode", ["sync", "geo"])
def test_many_tables_are_looked_up_in_the_background_and_with_a_push(sluice, serve, mode):
    client = serve(trainers=1, mode=mode)(rank=0)
    for name, width in (("a", 2), ("b", 3)):
        client.declare_table(name, width, sluice.SGD(1), init_scale=1)
    ids, out = {"a": np.array([[5, 6], [6, 7]]), "b": [9]}, np.zeros((2, 2, 2), np.float32)
    rows = client.start_lookup(ids, out={"a": out}).wait()
    assert rows["a"] is out and rows["b"].shape == (1, 3)
    assert np.array_equal(out, client.lookup("a", ids["a"]))
    gradients = {"b": sluice.SelectedRows([9], np.ones((1, 3), np.float32))}
    for wrong in (np.zeros((4, 2), np.float32), np.zeros((2, 2, 3), np.float32), out.astype(float)):
        with pytest.raises(sluice.InvalidArgumentError, match="a.* (shape|tensor to fill)"):
            client.push_pull(gradients, lookups=ids, out={"a": wrong})
    after = client.push_pull(gradients, lookups=ids)
    assert np.array_equal(after["a"], out) and np.array_equal(after["b"], rows["b"] - 1)
