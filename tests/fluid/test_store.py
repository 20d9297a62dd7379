"""The plain service on a server without --trainers, through generated stubs."""

import json
import subprocess

import numpy as np
import pytest
from plain_client import DTYPES, TIMEOUT, array_of, dense, grpc, named, pb, sparse
from real_paddle import SERVICE


def test_all_three_kinds_come_back_as_they_were_sent(pserver):
    server = pserver()
    messages = [dense(f"a/{dtype}", np.arange(6).reshape(3, 2), dtype) for dtype in DTYPES]
    messages += [
        dense("lod", np.arange(3), lod=[[0, 2], [0, 1, 3]]),
        dense("scalar", 2.5),
        dense("empty", np.zeros((0, 4))),
        dense("large", np.arange(3 << 20)),
        sparse("rows", [7, 0, 7], 9, np.arange(6).reshape(3, 2)),
        sparse("no rows", [], 9, np.zeros((0, 2))),
        dense("w@GRAD", [1]),
        named("NCCLID", type=pb.NCCL_ID, serialized=bytes(i % 3 for i in range(128))),
    ]
    for message in messages:
        server.send(message)
    # Fluid follows an NCCL id with this.
    server.send(named("BATCH_BARRIER@RECV"))
    for message in messages:
        assert server.get(message.varname) == message


def test_a_reply_takes_the_output_name_and_lookups_reach_parent_scopes(pserver):
    server = pserver()
    server.send(dense("job/w", [1, 2]))
    assert server.get("job/run/w", out_varname="mine") == dense("mine", [1, 2])
    assert server.peek("job/w").tolist() == [1, 2]
    server.refuses("GetVariable", named("w"), "NOT_FOUND", '"w"')


def test_a_bad_message_is_refused_and_the_variable_stays(pserver):
    server = pserver()
    server.send(dense("w", [1, 2]))
    short = named("w", data_type=5, dims=[3], serialized=bytes(8))
    server.refuses("SendVariable", short, "INVALID_ARGUMENT", '"w"', "needs 12 bytes")
    server.refuses("SendVariable", named("w"), "INVALID_ARGUMENT", "no variable")
    server.refuses("SendVariable", dense("a//w", [1]), "INVALID_ARGUMENT", "a//w")
    server.refuses("SendVariable", sparse("w", [9], 9, [[1]]), "OUT_OF_RANGE", "row 9")
    int8 = named("w", data_type=21, dims=[1], serialized=b"x")
    server.refuses("SendVariable", int8, "FAILED_PRECONDITION", "int8")
    with pytest.raises(grpc.RpcError, match="cut short"):
        server.channel.unary_unary(SERVICE + "SendVariable")(b"\x0a\x05w", timeout=TIMEOUT)
    assert server.get("w") == dense("w", [1, 2])


def test_the_memory_limit_holds(pserver):
    server = pserver("--max-memory", "1MiB")
    server.refuses("SendVariable", dense("w", np.zeros(1 << 19)), "RESOURCE_EXHAUSTED", '"w"')


def test_what_the_plain_service_cannot_carry_is_refused_with_the_reason(pserver, bin_dir, tmp_path):
    servers = [pserver(), pserver()]

    def put(name, array, *to):
        np.save(tmp_path / "v.npy", array)
        addresses = ",".join(server.address for server in to)
        command = [bin_dir / "sluice", "put", name, tmp_path / "v.npy", "--servers", addresses]
        subprocess.run(command, check=True, timeout=TIMEOUT)

    put("bytes", np.zeros(3, "uint8"), servers[0])
    servers[0].refuses("GetVariable", named("bytes"), "FAILED_PRECONDITION", "uint8")
    put("split", np.zeros((2048, 1024), "float32"), *servers)
    errors = [server.start("GetVariable", named("split")).exception() for server in servers]
    home = [error.code().name for error in errors].index("FAILED_PRECONDITION")
    assert "split into 2 parts" in errors[home].details()
    servers[home].refuses("SendVariable", dense("split", [1]), "FAILED_PRECONDITION", "split into")


def test_prefetch_gives_rows_in_the_order_asked(pserver):
    server = pserver()
    server.send(dense("table", np.repeat(np.arange(10), 10).reshape(10, 10)))

    def ids(values, dtype="int64"):
        return dense("ids", values, dtype, table_name="table", out_varname="out")

    reply = server.call("PrefetchVariable", ids([[8], [0], [2], [4], [6]]))
    assert reply == dense("out", np.repeat([8, 0, 2, 4, 6], 10).reshape(5, 10))
    server.refuses("PrefetchVariable", ids([10]), "OUT_OF_RANGE", '"table"', "row 10", "height 10")
    server.refuses("PrefetchVariable", ids([1], "int32"), "INVALID_ARGUMENT", "int64")


def test_monomer_calls_wait_for_the_variable_and_count_readers(pserver, bin_dir):
    server = pserver()
    readers = [server.start("GetMonomerVariable", named("var1")) for _ in range(2)]
    server.refuses("GetMonomerBarrier", named("var1"), "DEADLINE_EXCEEDED", timeout=0.2)
    value = sparse("var1", [0, 1, 2], 20000, np.full((3, 1024), 32.7))
    server.send(value)
    for reader in readers:
        assert reader.result() == value
        server.call("GetMonomerBarrier", named("var1"))
    listed = subprocess.check_output(
        [bin_dir / "sluice", "ls", "--json", "--servers", server.address]
    )
    assert {one["name"]: one["version"] for one in json.loads(listed)}["var1@READERS"] == 2


def test_the_profile_field_writes_a_trace_only_where_allowed(pserver, tmp_path):
    for server in pserver(), pserver("--trace-dir", tmp_path / "traces"):
        server.send(dense("before", [1]))
        server.send(dense("during", [1], profile=1))
        assert array_of(server.get("during", profile=1)).tolist() == [1]
        server.send(dense("after", [1], profile=2))
        assert server.stop() == 0
    (trace,) = tmp_path.rglob("*.json")
    events = json.loads(trace.read_text())["traceEvents"]
    assert [one["name"] for one in events if one["ph"] == "X"] == ["SendVariable", "GetVariable"]


def test_a_read_token_cannot_write_or_signal(pserver, tmp_path):
    (tmp_path / "write").write_text("secret-one")
    (tmp_path / "read").write_text("secret-two")
    server = pserver("--token-file", tmp_path / "write", "--read-token-file", tmp_path / "read")
    writer, reader = ([("authorization", f"Bearer secret-{n}")] for n in ("one", "two"))
    server.refuses("SendVariable", dense("w", [1]), "UNAUTHENTICATED")
    server.call("SendVariable", dense("w", [1]), metadata=writer)
    assert server.call("GetVariable", named("w"), metadata=reader) == dense("w", [1])
    server.refuses("SendVariable", dense("w", [2]), "PERMISSION_DENIED", metadata=reader)
    server.refuses("GetVariable", named("FETCH_BARRIER@RECV"), "PERMISSION_DENIED", metadata=reader)
