"""Files of many tensors: .npz, sharded safetensors, metadata, and tensors that cannot be read."""

import json
import struct
import zipfile

import numpy as np
import pytest
from jobs import read_safetensors, scanned, write_safetensors

A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([7, 8], np.int64)


@pytest.fixture
def site(start_site, folder):
    return start_site(2, folder=folder)


@pytest.fixture
def client(site, connect):
    return connect(site.addresses)


@pytest.fixture
def run(site, sluice_command, tmp_path):
    def run(*words, status=0):
        local = words[0] == "inspect" or "--checkpoint-dir" in words
        servers = [] if local else ["--servers", ",".join(site.addresses)]
        done = sluice_command(*words, *servers, cwd=tmp_path)
        assert done.returncode == status, done.stderr
        return done

    return run


def header_of(path):
    raw = path.read_bytes()
    return json.loads(raw[8 : 8 + struct.unpack_from("<Q", raw)[0]])


def change_header(path, change):
    raw, header = path.read_bytes(), header_of(path)
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(
        struct.pack("<Q", len(text)) + text + raw[8 + struct.unpack_from("<Q", raw)[0] :]
    )


def stored(client):
    return {info.name: client.get(info.name).tolist() for info in client.list()}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_file_becomes_a_scope(run, client, tmp_path, save):
    zeros = np.zeros(1 << 21)
    save(tmp_path / "m.npz", np.asfortranarray(A), **{"größe": B, "zeros": zeros})
    run("put", "m", "m.npz")
    assert np.array_equal(client.get("m/zeros"), zeros)
    client.delete("m/zeros")
    assert stored(client) == {"m/arr_0": A.tolist(), "m/größe": B.tolist()}


def test_a_table_is_imported_from_an_npz_file(run, client, tmp_path):
    np.savez(tmp_path / "m.npz", **{"t": np.asfortranarray(A), "t.ids": B})
    run("import", "m.npz")
    ids, rows = scanned(client, "t")
    assert ids == B.tolist() and np.array_equal(rows, A)


def test_a_damaged_or_foreign_archive_is_named(run, client, tmp_path):
    np.savez(tmp_path / "m.npz", a=A, b=B)
    whole = (tmp_path / "m.npz").read_bytes()
    (tmp_path / "cut.npz").write_bytes(whole[:-30])
    assert "cut short" in run("put", "m", "cut.npz", status=1).stderr
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        archive.writestr("m/data.pkl", "")
    assert ".pt file" in run("put", "m", "m.pt", status=1).stderr
    (tmp_path / "flipped.npz").write_bytes(whole.replace(A.tobytes(), (A + 1).tobytes()))
    assert '"a": it is damaged: CRC' in run("put", "m", "flipped.npz", status=1).stderr
    assert stored(client) == {"m/b": B.tolist()}


@pytest.mark.parametrize("name", ["m.npz", "m.safetensors"])
def test_one_tensor_that_cannot_be_read_does_not_block_the_rest(run, client, tmp_path, name):
    np.savez(tmp_path / "m.npz", a=A, odd=np.array(["text"]))
    path = write_safetensors(tmp_path / "m.safetensors", {"odd": np.zeros(4, np.uint8), "a": A})
    change_header(path, lambda header: header["odd"].update(dtype="F4", shape=[8]))
    listed = run("inspect", name, "--json")
    assert [one["name"] for one in json.loads(listed.stdout)] == ["a"] and '"odd"' in listed.stderr
    assert "not supported" in run("put", "x", name, "--tensor", "odd", status=1).stderr
    assert "choose the others" in run("import", name, status=1).stderr
    assert stored(client) == {}
    assert '1 left out: tensor "odd"' in run("put", "m", name, status=1).stderr
    run("put", "one", name, "--tensor", "a")
    run("import", name, "--names", "a")
    assert stored(client) == dict.fromkeys(["a", "m/a", "one"], A.tolist())


@pytest.fixture
def index(tmp_path):
    (tmp_path / "model").mkdir()
    write_safetensors(tmp_path / "model/1-of-2.safetensors", {"a": A})
    write_safetensors(tmp_path / "model/2-of-2.safetensors", {"a": A + 1, "b": B})
    path = tmp_path / "model/model.safetensors.index.json"
    shards = {"a": "1-of-2.safetensors", "b": "2-of-2.safetensors"}
    path.write_text(json.dumps({"metadata": {"total_size": 40}, "weight_map": shards}))
    return path


def test_shards_are_read_by_their_index_or_their_folder(run, client, index):
    assert run("inspect", index).stdout == run("inspect", "model/").stdout != ""
    run("put", "m", index)
    run("import", "model")
    assert stored(client) == {"a": A.tolist(), "b": [7, 8], "m/a": A.tolist(), "m/b": [7, 8]}


def test_an_index_that_is_no_json_names_the_line(run, index):
    index.write_text('{\n"weight_map": {},\n}')
    assert "line 3" in run("inspect", index, status=1).stderr


def test_a_folder_without_an_index_is_read_by_its_model_file(run, client, tmp_path):
    write_safetensors(tmp_path / "model.safetensors", {"a": A})
    write_safetensors(tmp_path / "optimizer.safetensors", {"b": B})
    run("put", "m/", tmp_path)
    assert stored(client) == {"m/a": A.tolist()}


@pytest.mark.parametrize(
    "shard, cause",
    [
        ("3-of-2.safetensors", "3-of-2.safetensors"),
        ("1-of-2.safetensors", "lacks it"),
        ("../model/2-of-2.safetensors", "index's folder"),
        (7, "index's folder"),
    ],
)
def test_an_index_that_does_not_fit_its_shards_stores_nothing(run, client, index, shard, cause):
    index.write_text(json.dumps({"weight_map": {"a": "1-of-2.safetensors", "b": shard}}))
    assert cause in run("put", "m", index, status=1).stderr
    assert stored(client) == {}


def test_metadata_stays_with_its_tensors(run, client, tmp_path, folder):
    path, out = (
        write_safetensors(tmp_path / "m.safetensors", {"a": A, "b": B}),
        tmp_path / "out.safetensors",
    )
    metadata = {"format": "pt", "note": "größe"}
    change_header(path, lambda header: header.update(__metadata__=metadata))
    run("put", "m", path)
    run("get", "m", out)
    assert header_of(out).keys() == {"a", "b", "__metadata__"}
    assert header_of(out)["__metadata__"] == metadata and stored(client).keys() == {"m/a", "m/b"}
    run("get", "m", "m.pdiparams")
    assert len(json.loads(run("inspect", "m.pdiparams", "--json").stdout)) == 2

    run("put", "m", write_safetensors(tmp_path / "bare.safetensors", {"a": A, "b": B}))
    run("import", path)
    run("get", "m", out)
    assert read_safetensors(out).keys() == {"a", "b"}
    for source in [], ["--checkpoint-dir", folder]:
        run("export", out, *source)
        assert header_of(out)["__metadata__"] == metadata
        assert header_of(out).keys() == {"a", "b", "m/a", "m/b", "__metadata__"}


def test_an_export_has_no_tensor_for_the_metadata_of_a_scope(run, tmp_path):
    path, out = (
        write_safetensors(tmp_path / "m.safetensors", {"a": A, "b": B}),
        tmp_path / "o.safetensors",
    )
    change_header(path, lambda header: header.update(__metadata__={"format": "pt"}))
    run("put", "m", path)
    run("export", out)
    assert header_of(out).keys() == {"m/a", "m/b", "__metadata__"}
    assert header_of(out)["__metadata__"] == {"format": "pt"}
    run("put", "n", path)
    run("export", out)
    assert header_of(out).keys() == {"m/a", "m/b", "n/a", "n/b"}
