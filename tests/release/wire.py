"""Records the frames between a client and a server, and plays the client's side again.

A recording is a list of (lane, sender, bytes), where a lane is one Session stream.
"""

import base64
import copy
import gzip
import itertools
import json
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from builds import HERE, output_of
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "sluice.v1.ParameterServer"
SERVER_FLAGS = ["--trainers", "1", "--checkpoint-dir"]
TIMEOUT = 60


def frame_class(schemas):
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(schemas).file:
        pool.Add(file)
    descriptor = pool.FindMessageTypeByName("sluice.v1.Frame")
    if hasattr(message_factory, "GetMessageClass"):
        return message_factory.GetMessageClass(descriptor)
    return message_factory.MessageFactory(pool).GetPrototype(descriptor)


def connect(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def open_lane(channel, frames):
    return channel.stream_stream(f"/{SERVICE}/Session")(frames, timeout=TIMEOUT)


def record(build, address):
    """Runs wire_client.py with `build`'s package, through a proxy for the server at `address`."""
    recording, lanes = [], itertools.count()

    def noted(lane, sender, frames):
        for frame in frames:
            recording.append((lane, sender, frame))
            yield frame

    def session(frames, _):
        lane = next(lanes)
        yield from noted(lane, "server", open_lane(channel, noted(lane, "client", frames)))

    methods = {"Session": grpc.stream_stream_rpc_method_handler(session)}
    handler = grpc.method_handlers_generic_handler(SERVICE, methods)
    with connect(address) as channel, ThreadPoolExecutor(8) as threads:
        proxy = grpc.server(threads, [handler])
        port = proxy.add_insecure_port("127.0.0.1:0")
        proxy.start()
        try:
            script = HERE / "wire_client.py"
            output_of(sys.executable, script, f"127.0.0.1:{port}", env=build.python_environment())
        finally:
            proxy.stop(0).wait()
    return recording


def save(recording, path):
    rows = [(lane, sender, base64.b64encode(data).decode()) for lane, sender, data in recording]
    path.write_bytes(gzip.compress(json.dumps(rows).encode(), mtime=0))


def load(path):
    rows = json.loads(gzip.decompress(path.read_bytes()))
    return [(lane, sender, base64.b64decode(data)) for lane, sender, data in rows]


class Answers:
    """What a server has said, whatever the order of its frames over the lanes."""

    def __init__(self):
        self.welcomes, self._responses, self._chunks = [], {}, {}

    def add(self, frame):
        frame.DiscardUnknownFields()
        if frame.HasField("welcome"):
            self.welcomes.append(frame.welcome)
        elif frame.HasField("response"):
            self._responses[frame.response.call] = frame
        elif frame.chunk_of:
            self._chunks[frame.chunk_of, frame.chunk_index] = frame.data

    def has_as_many_as(self, other):
        return (
            len(self.welcomes) >= len(other.welcomes)
            and self._responses.keys() >= other._responses.keys()
            and len(self._chunks) >= len(other._chunks)
        )

    def refusals(self):
        return {f.response.call for f in self._responses.values() if f.response.code}

    def by_call(self):
        """Each call's response, without the wording of errors, and its whole payload.

        Clients only compare the numbers of commits, so those count from the server's first.
        """
        answers = {}
        first = min(
            (f.response.commit for f in self._responses.values() if f.response.commit), default=1
        )
        for call, kept in self._responses.items():
            frame = copy.deepcopy(kept)
            frame.response.ClearField("error")
            if frame.response.commit:
                frame.response.commit -= first - 1
            chunks = [data for key, data in sorted(self._chunks.items()) if key[0] == frame.message]
            answers[call] = (frame.response, frame.data + b"".join(chunks))
        return answers


def replay(recording, frame_type, address):
    """Sends each of the client's frames once the answers that preceded it have come.

    Returns the recorded Answers and the new ones.
    """
    recorded, answers = Answers(), Answers()
    outboxes, inbox = {}, queue.SimpleQueue()

    def receive(stream):
        try:
            for data in stream:
                inbox.put(frame_type.FromString(data))
        except grpc.RpcError as error:
            inbox.put(error)

    def catch_up():
        while not answers.has_as_many_as(recorded):
            if isinstance(item := inbox.get(timeout=TIMEOUT), Exception):
                raise item
            answers.add(item)
            refused = item.response.call in answers.refusals() - recorded.refusals()
            assert not (refused and item.response.call in recorded.by_call()), item.response

    with connect(address) as channel:
        try:
            for lane, sender, data in recording:
                frame = frame_type.FromString(data)
                if sender == "server":
                    recorded.add(frame)
                    continue
                catch_up()
                if lane not in outboxes:
                    outboxes[lane] = queue.SimpleQueue()
                    stream = open_lane(channel, iter(outboxes[lane].get, None))
                    threading.Thread(target=receive, args=[stream], daemon=True).start()
                # A later lane repeats the random numbers of the server's first Welcome.
                if frame.hello.instance:
                    frame.hello.instance = answers.welcomes[0].instance
                    frame.hello.checkpoint_folder = answers.welcomes[0].checkpoint_folder
                    data = frame.SerializeToString()
                outboxes[lane].put(data)
            catch_up()
        finally:
            for outbox in outboxes.values():
                outbox.put(None)
    return recorded, answers
