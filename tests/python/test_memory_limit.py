"""A pserver stays within --max-memory and its allowance, and readers never fail a writer."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from waiting import PATIENCE, wait_until

np = pytest.importorskip("numpy")
grpc = pytest.importorskip("grpc")

MIB = 1 << 20
ALLOWANCE_MIB = 128
WRITER, READER = "w" * 32, "r" * 32
FLUID = "/sendrecv.SendRecvService/"


class Limited:
    """A server with a limit in MiB, a token for writers and one for readers."""

    def __init__(self, sluice, server, limit, stack):
        self.sluice, self.server, self.limit, self.stack = sluice, server, limit, stack

    def connect(self, token=WRITER, **options):
        credentials = self.sluice.Credentials(token=token)
        client = self.sluice.Client(self.server.address, credentials=credentials, **options)
        return self.stack.enter_context(client)

    def channel(self):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        return self.stack.enter_context(grpc.insecure_channel(self.server.address, options))

    def fluid(self, method, message, token):
        call = self.channel().unary_unary(FLUID + method)
        return call(message, timeout=PATIENCE, metadata=[("authorization", f"Bearer {token}")])

    def check_peak(self):
        status = Path(f"/proc/{self.server.process.pid}/status").read_text()
        peak = int(status.split("VmHWM:")[1].split()[0]) // 1024
        print(f"peak of {peak} MiB under a limit of {self.limit} MiB")
        assert peak <= self.limit + ALLOWANCE_MIB


@pytest.fixture
def limited(sluice, start_pserver, tmp_path):
    (tmp_path / "writer").write_text(WRITER)
    (tmp_path / "reader").write_text(READER)
    tokens = ["--token-file", tmp_path / "writer", "--read-token-file", tmp_path / "reader"]
    with contextlib.ExitStack() as stack:

        def start(limit, *flags):
            server = start_pserver("--max-memory", f"{limit}MiB", *tokens, *flags)
            return Limited(sluice, server, limit, stack)

        yield start


@pytest.fixture
def freeze(package_dir):
    """Runs Python code that ends by stopping its own process, and returns once it has."""
    started = []

    def run(code):
        script = f"import os, signal, time\n{code}\nos.kill(os.getpid(), signal.SIGSTOP)"
        variables = os.environ | {"PYTHONPATH": str(package_dir), "SLUICE_TOKEN": READER}
        started.append(subprocess.Popen([sys.executable, "-c", script], env=variables))
        assert os.WIFSTOPPED(os.waitpid(started[-1].pid, os.WUNTRACED)[1])
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()


def field(number, content):
    size, length = len(content), b""
    while size >= 128:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


def test_freed_buffers_of_many_sizes_do_not_add_up(limited):
    site = limited(128)
    client, data = site.connect(shared_memory=False), np.ones(120 * MIB, "u1")
    for size in (120, 100, 85, 70, 55):
        client.put("v", data[: size * MIB])
        client.delete("v")
    site.check_peak()


def test_the_heap_of_deleted_small_variables_is_given_back(limited):
    site = limited(192)
    client, small = site.connect(shared_memory=False), np.ones(60_000, "u1")
    for batch in range(28):
        values = {f"small/{batch}/{i}": small for i in range(100)}
        client.start_put(values | {f"stays{batch}": small}).wait()
    client.drop_scope("small")
    client.put("large", np.ones(170 * MIB, "u1"))
    site.check_peak()


@pytest.mark.parametrize(
    "method",
    [
        "/grpc.health.v1.Health/Check",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ],
)
def test_a_large_request_without_a_token_is_not_held(limited, method):
    site = limited(16)
    call = site.channel().stream_stream(method)
    with pytest.raises(grpc.RpcError):
        list(call(iter([field(1, bytes(200 * MIB))]), timeout=PATIENCE))
    site.check_peak()
    site.connect().put("w", np.ones(3))


@pytest.mark.parametrize(
    ("token", "method", "reason"),
    [
        (READER, "SendVariable", "may only read"),
        (READER, "GetVariable", ""),
        (WRITER, "SendVariable", "raise --max-memory"),
    ],
    ids=["denied", "reader", "writer"],
)
def test_a_fluid_message_beyond_the_limit_is_not_held(limited, token, method, reason):
    site = limited(16)
    with pytest.raises(grpc.RpcError) as refusal:
        site.fluid(method, field(1, b"w") + field(8, bytes(200 * MIB)), token)
    assert reason in refusal.value.details()
    site.check_peak()


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_compressed_message_is_unpacked_only_within_the_limit(limited, compression):
    site = limited(64)

    def call(method, message, *metadata):
        send = site.channel().unary_unary(method)
        return send(message, timeout=PATIENCE, metadata=metadata, compression=compression)

    def put(size):
        values = (np.arange(size) % 7).astype("f4") if size < MIB else np.zeros(size, "f4")
        dims = field(4, field(1, bytes(size))[1:-size])
        message = field(1, b"w") + b"\x18\x05" + dims + field(8, values.tobytes())
        call(FLUID + "SendVariable", message, ("authorization", f"Bearer {WRITER}"))
        return values

    values = put(100_000)
    assert (site.connect().get("w") == values).all()
    with pytest.raises(grpc.RpcError, match="to unpack a compressed message.*--max-memory"):
        put(64 * MIB)
    with pytest.raises(grpc.RpcError, match="unpacks to over 1"):
        call("/grpc.health.v1.Health/Check", field(1, bytes(256 * MIB)))
    site.check_peak()


def test_waiting_reads_are_bounded_and_give_way_to_a_writer(sluice, limited):
    site = limited(64)
    reader, names = site.connect(READER), [f"{i}" + "x" * 8000 for i in range(500)]
    waits = [reader.start_get(names, min_version=1, timeout=PATIENCE) for _ in range(50)]
    reader.list()
    site.check_peak()
    wait_until(waits[-1].done)
    with pytest.raises(sluice.Error, match="names, dims and LoD.*--max-memory"):
        waits[-1].wait()
    site.connect().put("w", np.ones(60 * MIB, "u1"))
    site.check_peak()


def test_a_get_cannot_multiply_a_large_lod(sluice, limited):
    site = limited(64)
    client = site.connect()
    client.put("w", sluice.LoDTensor(np.ones(100_000, "u1"), [list(range(100_001))]))
    with pytest.raises(sluice.Error, match="--max-memory"):
        site.connect(READER).start_get([f"s{i}/w" for i in range(300)]).wait()
    site.check_peak()


def test_the_shards_of_many_small_tables_count(sluice, limited):
    site = limited(64, "--trainers", 1, "--mode", "async")
    client, ids = site.connect(rank=0), np.arange(600)
    with pytest.raises(sluice.Error, match="--max-memory"):
        for i in range(4096):
            client.declare_table(f"t{i}", 1, sluice.SGD())
            client.lookup(f"t{i}", ids)
    site.check_peak()


def test_idle_readers_give_up_their_shared_memory_and_read_on(limited):
    site = limited(64)
    writer, value = site.connect(), np.arange(MIB, dtype="f")
    writer.put("m", value)
    readers = [site.connect(READER, connections=2) for _ in range(8)]
    for reader in readers * 2:
        reader.get("m")
    writer.put("large", np.ones(24 * MIB, "u1"))
    assert all(np.array_equal(reader.get("m"), value) for reader in readers)


def test_frozen_readers_give_up_old_versions_and_read_on(limited, freeze):
    site = limited(80, "--no-shared-memory")
    writer = site.connect()
    code = (
        f"import sluice; client = sluice.Client('{site.server.address}')\n"
        "reads = [client.start_get(['w']) for _ in range(8)]; reads[0].wait()\n"
        "os.kill(os.getpid(), signal.SIGSTOP)\n"
        "raise SystemExit(any(len(set(read.wait()['w'][::4096])) != 1 for read in reads))"
    )
    frozen = []
    for version in range(4):
        writer.put("w", np.full(32 * MIB, version, "u1"))
        frozen.append(freeze(code))
    writer.put("w", np.full(32 * MIB, 4, "u1"))
    for process in frozen:
        process.send_signal(signal.SIGCONT)
        assert process.wait(PATIENCE) == 0
    site.check_peak()


def test_answers_that_a_client_does_not_read_are_bounded(limited):
    site = limited(16)
    site.connect().put("w", np.ones(200_000, "u1"))

    def frames():
        yield field(1, b"\x08\x01\x10\x01\x38\x80\x80\x40")  # Hello, with chunks of 1 MiB.
        for call in range(128, 2128):
            number = bytes([8, call & 127 | 128, call >> 7])
            yield field(3, number + field(6, field(1, b"w")))
        yield field(3, b"\x08\x01" + field(5, b"") + field(4, field(1, b"end") + b"\x20\x00"))

    session = site.channel().stream_stream("/sluice.v1.ParameterServer/Session")
    unread = session(frames(), metadata=[("authorization", f"Bearer {WRITER}")])
    site.connect().get("end", min_version=1)
    site.check_peak()
    unread.cancel()


def test_more_idle_clients_than_fit_do_not_fail_a_writer(limited):
    site, done = limited(16, "--heartbeat-timeout", PATIENCE), threading.Event()

    def frames(client):
        yield field(1, bytes([8, client & 127 | 128, client >> 7]) + b"\x10\x01\x38\x40")  # Hello
        done.wait(PATIENCE)

    site.stack.callback(done.set)
    lanes = []
    for client in range(128, 928):
        session = site.channel().stream_stream("/sluice.v1.ParameterServer/Session")
        lanes.append(session(frames(client), metadata=[("authorization", f"Bearer {WRITER}")]))
        with contextlib.suppress(grpc.RpcError):
            next(lanes[-1])
    site.connect(timeout=20).put("w", np.ones(12 * MIB, "u1"))
    site.check_peak()


def test_a_step_takes_back_the_weights_and_rows_that_frozen_readers_hold(sluice, limited, freeze):
    site = limited(112, "--no-shared-memory", "--trainers", 1)
    trainer, gradient = site.connect(rank=0), np.ones(8 * MIB, "f")
    trainer.declare("w", np.zeros(8 * MIB, "f"), sluice.SGD(lr=1))
    trainer.declare_table("t", 1024, sluice.SGD())
    connect = f"import sluice; client = sluice.Client('{site.server.address}')\n"
    gets = "reads = [client.start_get(['w']) for _ in range(8)]; reads[0].wait()"
    for _ in range(3):
        freeze(connect + gets)
        trainer.push({"w": gradient})
    rows = "[client.lookup('t', range(6000), read_only=True) for _ in range(99)]"
    lookups = f"import threading; threading.Thread(target=lambda: {rows}).start(); time.sleep(0.2)"
    freeze(connect + lookups)
    trainer.push({"w": gradient})
    assert np.array_equal(trainer.get("w"), -4 * gradient)
    site.check_peak()
