"""A client of the plain service that uses only stubs generated from proto/send_recv.proto."""

import importlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

grpc = pytest.importorskip("grpc")
protoc = pytest.importorskip("grpc_tools.protoc")

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT = 120
DTYPES = ["bool", "int16", "int32", "int64", "float16", "float32", "float64"]
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]

with tempfile.TemporaryDirectory() as generated:
    outputs = [f"--python_out={generated}", f"--grpc_python_out={generated}"]
    assert protoc.main(["protoc", f"-I{ROOT / 'proto'}", *outputs, "send_recv.proto"]) == 0
    sys.path.append(generated)
    pb = importlib.import_module("send_recv_pb2")
    stubs = importlib.import_module("send_recv_pb2_grpc")
    sys.path.remove(generated)


def named(name, **fields):
    return pb.VariableMessage(varname=name, **fields)


def dense(name, values, dtype="float32", lod=(), **fields):
    array = np.asarray(values, dtype)
    return named(
        name,
        data_type=DTYPES.index(dtype),
        dims=array.shape,
        lod_level=len(lod),
        lod=[pb.VariableMessage.LodData(lod_data=level) for level in lod],
        serialized=array.tobytes(),
        **fields,
    )


def sparse(name, rows, height, values, **fields):
    row_bytes = np.asarray(rows, "int64").tobytes()
    return dense(name, values, type=pb.SELECTED_ROWS, rows=row_bytes, slr_height=height, **fields)


def array_of(message):
    return np.frombuffer(message.serialized, DTYPES[message.data_type]).reshape(message.dims)


def rows_of(message):
    return np.frombuffer(message.rows, "int64").tolist()


class Client:
    def __init__(self, address):
        self.address = address
        self.channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self.stub = stubs.SendRecvServiceStub(self.channel)

    def start(self, method, message, timeout=TIMEOUT, **options):
        call = getattr(self.stub, method)
        return call.future(message, timeout=timeout, wait_for_ready=True, **options)

    def call(self, method, message, **options):
        return self.start(method, message, **options).result()

    def send(self, message):
        self.call("SendVariable", message)

    def get(self, name, **fields):
        return self.call("GetVariable", named(name, **fields))

    def peek(self, name):
        request = named(f"{name}@WITHOUT_BARRIER@RECV", out_varname=name)
        return array_of(self.call("GetVariableNoBarrier", request))

    def refuses(self, method, message, code, *words, **options):
        with pytest.raises(grpc.RpcError) as error:
            self.call(method, message, **options)
        assert error.value.code().name == code, error.value.details()
        for word in words:
            assert word in error.value.details()


class Pserver(Client):
    """A client of a running `pserver`."""

    def __init__(self, started):
        super().__init__(started.address)
        self.process, self._stop = started.process, started.stop

    def stop(self):
        self.channel.close()
        return self._stop()
