"""Speaks to a server frame by frame, with messages built from the schemas in proto/."""

import itertools
import queue
import subprocess
import tempfile
from pathlib import Path

import pytest
from waiting import PATIENCE

grpc = pytest.importorskip("grpc")
descriptor_pb2 = pytest.importorskip("google.protobuf.descriptor_pb2")
message_factory = pytest.importorskip("google.protobuf.message_factory")

ROOT = Path(__file__).resolve().parents[1]
SESSION = "/sluice.v1.ParameterServer/Session"
FLUID = "/sendrecv.SendRecvService/"
FLOAT32, INT64 = 5, 3
CHUNK_BYTES = 4096


def compile_schemas():
    with tempfile.NamedTemporaryFile() as out:
        sources = [str(path) for path in (ROOT / "proto").glob("*.proto")]
        flags = [f"-I{ROOT}", "--include_imports", f"--descriptor_set_out={out.name}"]
        subprocess.run(["protoc", *flags, *sources], check=True)
        return descriptor_pb2.FileDescriptorSet.FromString(out.read()).file


SCHEMAS = compile_schemas()
MESSAGES = message_factory.GetMessages(SCHEMAS)
Frame = MESSAGES["sluice.v1.Frame"]
VariableMessage = MESSAGES["sendrecv.VariableMessage"]
METHODS = [
    f"/{schema.package}.{service.name}/{method.name}"
    for schema in SCHEMAS
    for service in schema.service
    for method in service.method
]
OPS = [op.name for op in MESSAGES["sluice.v1.Request"].DESCRIPTOR.oneofs_by_name["op"].fields]
CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}


class Refused(Exception):
    """Its text is the name of the status code, a colon and the reason."""


def floats(name, *dims, **fields):
    return {"name": name, "dtype": FLOAT32, "dims": dims, **fields}


class Door:
    """One connection to a server, which presents `token` unless that is None."""

    _clients = itertools.count(1)

    def __init__(self, address, token=None):
        options = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
        self.channel = grpc.insecure_channel(address, options)
        self.metadata = [] if token is None else [("authorization", f"Bearer {token}")]

    def start(self, method, messages, timeout=PATIENCE):
        """Starts any method as a stream of bytes each way."""
        call = self.channel.stream_stream(method)
        return call(messages, timeout=timeout, metadata=self.metadata, wait_for_ready=True)

    def call(self, method, message=b"", timeout=PATIENCE):
        return next_reply(self.start(method, iter([message]), timeout))

    def fluid(self, method, timeout=PATIENCE, **fields):
        reply = self.call(FLUID + method, VariableMessage(**fields).SerializeToString(), timeout)
        return VariableMessage.FromString(reply)

    def greet(self, **hello):
        """Opens a lane, as a new client unless `hello` names one."""
        defaults = {"client": next(self._clients), "epoch": 1, "chunk_bytes": CHUNK_BYTES}
        return Lane(self, defaults | hello)


def next_reply(call):
    try:
        return next(call)
    except grpc.RpcError as error:
        raise Refused(f"{error.code().name}: {error.details()}") from None


class Lane:
    def __init__(self, door, hello):
        self.door, self.client = door, hello["client"]
        self._calls = itertools.count(1)
        self._frames = queue.SimpleQueue()
        self._stream = door.start(SESSION, iter(self._frames.get, None))
        self._stream.add_done_callback(lambda _, frames=self._frames: frames.put(None))
        self.send(hello=hello)
        self.welcome = self.receive().welcome

    def send(self, **frame):
        self._frames.put(Frame(**frame).SerializeToString())

    def receive(self):
        return Frame.FromString(next_reply(self._stream))

    def request(self, data=b"", message=0, **request):
        """With `message`, the payload is to follow in chunks."""
        self.send(request={"call": next(self._calls), **request}, data=data, message=message)

    def answer(self):
        """The next frame with a response, which must be no error."""
        while not (frame := self.receive()).HasField("response"):
            pass
        if frame.response.code != 0:
            raise Refused(f"{CODE_NAMES[frame.response.code]}: {frame.response.error}")
        return frame

    def ask(self, **request):
        self.request(**request)
        return self.answer()

    def status(self):
        return self.ask(get_status={}).response.status

    def put_and_get(self, name="probe"):
        """Checks that the server still serves this client."""
        self.ask(put={}, values=[floats(name, 1)], data=b"abcd")
        assert self.ask(get={"names": [name]}).data == b"abcd"
