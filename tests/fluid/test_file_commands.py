"""sluice put, get, ls and inspect, with NumPy as the judge of .npy."""

import json
import struct
import subprocess

import numpy as np
import pytest
from plain_client import DTYPES, TIMEOUT, dense, sparse


@pytest.fixture
def server(pserver):
    return pserver()


@pytest.fixture
def sluice(server, bin_dir, tmp_path):
    def run(*words, fails_with=None):
        flags = ["--json"] if words[0] == "inspect" else ["--json", "--servers", server.address]
        command = [bin_dir / "sluice", *words, *flags]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT
        )
        assert done.returncode == (0 if fails_with is None else 1), done.stderr
        assert (fails_with or "") in done.stderr
        return None if fails_with else json.loads(done.stdout)

    return run


def test_npy_files_come_back_as_numpy_would_write_them(sluice, tmp_path):
    cube = np.arange(24).reshape(2, 3, 4)
    arrays = [cube.astype(dtype) for dtype in [*DTYPES, "int8", "uint8"]]
    arrays += [cube.astype(dtype) for dtype in ("uint16", ">u4", "uint64")]
    arrays += [np.asfortranarray(cube * (1 + 2j), dtype) for dtype in ("<c8", ">c8", ">c16")]
    arrays += [np.asfortranarray(cube.astype(">f4")), np.array(1.5), np.zeros((0, 3), ">i2")]
    for array in arrays:
        np.save(tmp_path / "in.npy", array)
        np.save(tmp_path / "expected.npy", array.astype(array.dtype.name, order="C"))
        sluice("put", "a/w", "in.npy")
        sluice("get", "a/w", "out.npy")
        assert (tmp_path / "out.npy").read_bytes() == (tmp_path / "expected.npy").read_bytes()
    (listed,) = sluice("ls", "a")
    assert (listed["name"], listed["dims"], listed["version"]) == ("a/w", [0, 3], len(arrays))


def test_a_safetensors_file_becomes_a_scope_and_back(sluice, tmp_path):
    header = {
        "fc.bias": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]},
        "fc.weight": {"dtype": "F32", "shape": [1, 2], "data_offsets": [2, 10]},
    }
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    (tmp_path / "m.safetensors").write_bytes(
        struct.pack("<Q", len(text)) + text + b"\x80\x3f" + struct.pack("<2f", 1, 2)
    )
    assert sluice("inspect", "m.safetensors") == [
        {"name": "fc.bias", "kind": "lod_tensor", "dtype": "bfloat16", "dims": [1]},
        {"name": "fc.weight", "kind": "lod_tensor", "dtype": "float32", "dims": [1, 2]},
    ]
    sluice("put", "model", "m.safetensors")
    sluice("put", "one", "m.safetensors", "--tensor", "fc.weight")
    assert [one["name"] for one in sluice("ls")] == ["model/fc.bias", "model/fc.weight", "one"]
    sluice("get", "model", "out.safetensors")
    assert sluice("inspect", "out.safetensors") == sluice("inspect", "m.safetensors")
    assert (
        (tmp_path / "out.safetensors").read_bytes().endswith(struct.pack("<2f", 1, 2) + b"\x80\x3f")
    )
    sluice("get", "model", "out.npy", fails_with="one array")
    sluice("put", "x", "m.safetensors", "--tensor", "absent", fails_with='no tensor "absent"')


def test_paddles_combined_file_comes_back_byte_for_byte(sluice, data_dir, tmp_path):
    path = data_dir / "paddle" / "conv_bn.pdiparams"
    if not path.exists():
        pytest.skip(f"{path} is missing")
    sluice("put", "numbered", path)
    sluice("put", "named", path, "--names", "bn.b,bn.w0,bn.w1,bn.w2,conv.w")
    for scope in "numbered", "named/":
        sluice("get", scope, "out.pdiparams")
        assert (tmp_path / "out.pdiparams").read_bytes() == path.read_bytes()
    sluice("get", "named/conv.w", "conv.npy")
    assert np.load(tmp_path / "conv.npy").sum() == pytest.approx(8.722663, abs=1e-4)
    sluice("put", "x", path, "--names", "a,b", fails_with="5 different names")


@pytest.mark.parametrize("service", [[], ["--fluid"]])
def test_lod_and_selected_rows_survive_a_paddle_file(sluice, server, service):
    for message in dense("v", [1, 2, 3], lod=[[0, 1, 3]]), sparse("v", [4, 1], 5, [[1], [2]]):
        server.send(message)
        sluice("get", "v", "v.npy", *service, fails_with="cannot hold")
        sluice("get", "v", "saved", *service)
        sluice("put", "copy", "saved", *service)
        assert server.get("copy", out_varname="v") == message


def test_a_saved_lookup_table_may_hold_ids_beyond_its_capacity(sluice, server, tmp_path):
    ids_and_capacity = struct.pack("<IQ2qq", 0, 2, 900, 1, 3)
    tensor = struct.pack("<II", 0, 6) + bytes.fromhex("080510031001") + struct.pack("<3f", 5, 6, 7)
    (tmp_path / "emb_0").write_bytes(ids_and_capacity + tensor)
    sluice("put", "emb", "emb_0")
    assert server.get("emb") == sparse("emb", [900, 1], 0, [[5], [6]])


def test_a_failed_get_leaves_the_file_alone(sluice, server, tmp_path):
    (tmp_path / "w.npy").write_text("old")
    sluice("get", "w", "w.npy", fails_with='"w"')
    sluice("get", "w", "w.npy", "--fluid", fails_with='"w"')
    sluice("put", "w", "w.npy", fails_with="w.npy")
    assert (tmp_path / "w.npy").read_text() == "old"
    server.send(dense("w", [1, 2], lod=[[0, 2]]))
    sluice("get", "w", "w.npy", "--drop-lod")
    assert np.load(tmp_path / "w.npy").tolist() == [1, 2]
