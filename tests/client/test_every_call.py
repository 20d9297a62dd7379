"""Every method and every kind of request, with each kind of token.

The lists come from the schemas, and whatever is not named here as open or as reading must be
refused. So a new call is covered from the start.
"""

import ctypes.util
import os
import re
import subprocess
from pathlib import Path

import pytest
from raw_client import (
    CHUNK_BYTES,
    FLUID,
    INT64,
    METHODS,
    OPS,
    SESSION,
    Door,
    Frame,
    Refused,
    floats,
    next_reply,
)
from servers import free_port

WRITER, READER = "secret-of-writer", "secret-of-reader"
WRONG_TOKENS = ["secret-of-nobody", "", WRITER[:-1], WRITER + WRITER, WRITER.upper()]

OPEN_METHODS = {"/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"}
READING_FLUID_METHODS = {
    "GetVariable",
    "GetVariableNoBarrier",
    "PrefetchVariable",
    "GetMonomerVariable",
}
READING_OPS = {
    "get",
    "list",
    "fetch",
    "follow",
    "await_trainers",
    "get_status",
    "scan",
    "find_rows",
}
DENIED = "PERMISSION_DENIED: .*(may only read|read-only token)"


@pytest.fixture
def server(start_pserver, tmp_path):
    (tmp_path / "reader").write_text(READER)
    flags = ["--read-token-file", tmp_path / "reader", "--checkpoint-dir", tmp_path / "saves"]
    flags += ["--trainers", 2, "--mode", "async", "--trace-dir", tmp_path / "traces"]
    started = start_pserver(*flags, env=os.environ | {"SLUICE_TOKEN": WRITER})
    yield started
    assert "secret" not in started.log()


@pytest.fixture
def rank_zero(bin_dir):
    """The address of a trainer that hosts the rendezvous, and waits there for rank 1."""
    address = f"127.0.0.1:{free_port()}"
    command = [bin_dir / "trainer", "--rank", "0", "--world", "2", "--coordinator", address]
    with subprocess.Popen(command, env=os.environ | {"SLUICE_TOKEN": WRITER}) as trainer:
        yield address
        trainer.kill()


def outcome(call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except Refused as refusal:
        return str(refusal)
    return "OK"


def is_denied(call, *arguments, **keywords):
    return re.match(DENIED, outcome(call, *arguments, **keywords)) is not None


def host_id():
    """What a client on this host says to be offered shared memory."""
    hash_bytes = ctypes.CDLL(ctypes.util.find_library("xxhash")).XXH3_64bits
    hash_bytes.restype = ctypes.c_uint64
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    text = f"{boot}{os.readlink('/proc/self/ns/pid')}{os.geteuid()}".encode()
    return str(hash_bytes(text, ctypes.c_size_t(len(text))))


def check_that_strangers_are_refused(address):
    guarded = set(METHODS) - OPEN_METHODS
    assert {SESSION, FLUID + "SendVariable"} < guarded
    owner = Door(address, WRITER).greet()
    hello = Frame(hello={"client": owner.client, "epoch": 2, "chunk_bytes": CHUNK_BYTES})
    for token in [None, *WRONG_TOKENS]:
        door = Door(address, token)
        reason = "needs a token" if token is None else "not this server's"
        results = {method: outcome(door.call, method) for method in guarded}
        for op in OPS:
            frames = [hello.SerializeToString(), Frame(request={op: {}}).SerializeToString()]
            results[op] = outcome(next_reply, door.start(SESSION, iter(frames)))
        results["bulk lane"] = outcome(door.greet, client=owner.client, bulk=True)
        for call, result in results.items():
            assert result.startswith("UNAUTHENTICATED") and reason in result, (call, token)
            assert "secret" not in result
    owner.put_and_get()


def test_a_server_refuses_every_call_without_its_token(server):
    check_that_strangers_are_refused(server.address)


def test_rank_zeros_rendezvous_refuses_every_call_without_the_jobs_token(rank_zero):
    check_that_strangers_are_refused(rank_zero)
    # It has no token for readers.
    assert outcome(Door(rank_zero, READER).greet).startswith("UNAUTHENTICATED")


def test_health_checks_need_no_token(server):
    for method in OPEN_METHODS:
        assert Door(server.address).call(method) == b"\x08\x01"


def test_a_reader_may_make_only_the_requests_that_read(server):
    assert set(OPS) > READING_OPS
    reader, writer = (Door(server.address, token).greet() for token in (READER, WRITER))
    for op in OPS:
        request = {op: {}, "timeout_ms": 1}
        assert is_denied(reader.ask, **request) == (op not in READING_OPS), op
        assert not is_denied(writer.ask, **request), op


def test_a_reader_may_call_only_fluids_methods_that_read(server):
    reader, writer = (Door(server.address, token) for token in (READER, WRITER))
    writer.greet().put_and_get("w")
    for method in (path.removeprefix(FLUID) for path in METHODS if path.startswith(FLUID)):
        denied = is_denied(reader.fluid, method, varname="w")
        assert denied == (method not in READING_FLUID_METHODS), method
        assert not is_denied(writer.fluid, method, varname="w"), method
    with pytest.raises(Refused, match=DENIED):
        reader.fluid("GetVariable", varname="FETCH_BARRIER@RECV")


def test_a_readers_lookups_create_no_rows_and_it_cannot_train(server):
    reader, writer = (Door(server.address, token).greet() for token in (READER, WRITER))
    writer.ask(
        declare={"name": "emb", "table": {"width": 2, "admit_after": 1}, "optimizer": {"lr": 1}}
    )
    ids = {"values": [{"name": "emb", "dtype": INT64, "dims": [1]}], "data": bytes(8)}
    assert len(reader.ask(train={"read_only": True}, **ids).data) == 8
    reader.door.fluid("PrefetchVariable", data_type=INT64, dims=[1], serialized=bytes(8))
    for train in ({}, {"read_only": True, "end_step": True}, {"read_only": True, "gradients": 1}):
        with pytest.raises(Refused, match=DENIED):
            reader.ask(train=train, **ids)
    with pytest.raises(Refused, match="PERMISSION_DENIED: .*cannot join as a trainer"):
        reader.door.greet(rank=0)
    assert writer.ask(list={}).response.placements[0].shape.dims == [0, 2]


def test_a_readers_upload_is_refused_before_its_bytes_come(server):
    reader = Door(server.address, READER).greet()
    with pytest.raises(Refused, match=DENIED):
        reader.ask(put={}, values=[floats("w", 1 << 24)], message=1)
    assert reader.status().memory_bytes == 0


def test_a_reader_with_a_writers_id_gets_nothing_of_its_session(server):
    trainer = Door(server.address, WRITER).greet(rank=0)
    trainer.put_and_get()
    door = Door(server.address, READER)
    for client in (trainer.client, trainer.client | 1 << 63):
        with pytest.raises(Refused, match="no such link"):
            door.greet(client=client, bulk=True)
    for epoch, client in enumerate((trainer.client, trainer.client | 1 << 63), start=2):
        reader = door.greet(client=client, epoch=epoch, unfinished=[1])
        # Call 1 of the trainer was a put, whose answer the server still holds.
        with pytest.raises(Refused, match=DENIED):
            reader.ask(put={})
        reader.send(goodbye=True)
        assert outcome(reader.receive) != "OK"
        trainer.put_and_get()
    assert Door(server.address, WRITER).greet(client=trainer.client, epoch=2).welcome.known


def test_shared_memory_is_offered_only_with_a_token_and_only_to_the_servers_user(server):
    for token in (READER, WRITER):
        lane = Door(server.address, token).greet()
        bulk = {"client": lane.client, "bulk": True, "host": host_id()}
        for stranger in (None, WRONG_TOKENS[0]):
            assert outcome(Door(server.address, stranger).greet, **bulk).startswith("UNAUTH")
        assert not lane.door.greet(**bulk | {"host": "other"}).welcome.HasField("segment")
        offered = lane.door.greet(**bulk)
        segment = offered.welcome.segment
        assert os.stat(f"/proc/{segment.pid}/fd/{segment.fd}").st_mode & 0o777 == 0o600


def test_a_request_cannot_name_a_file_outside_the_checkpoint_folder(start_pserver, tmp_path):
    """Fluid's one such request is in tests/fluid."""
    name = "run1-step0-server0of1.ckpt"
    (tmp_path / name).write_text("looks damaged, so a server that read it would rename it")
    server = start_pserver("--trainers", 1, "--checkpoint-dir", tmp_path / "saves")
    trainer = Door(server.address).greet(rank=0, server_count=1)
    for path in (f"../{name}", str(tmp_path / name), f"{name}/../../{name}", f"{name}\0"):
        with pytest.raises(
            Refused, match="INVALID_ARGUMENT: .*not the name of a checkpoint's file"
        ):
            trainer.ask(resume={"phase": "FOLLOW", "run": 2, "files": [path]})
    assert (tmp_path / name).exists()
