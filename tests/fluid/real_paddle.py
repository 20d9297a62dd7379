"""Runs paddle_job.py under the interpreter that $SLUICE_PADDLE_PYTHON names."""

import contextlib
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from plain_client import CHANNEL_OPTIONS, ROOT, TIMEOUT, grpc
from servers import free_port

PYTHON = os.environ.get("SLUICE_PADDLE_PYTHON")
SERVICE = "/sendrecv.SendRecvService/"


def free_addresses(count):
    return [f"127.0.0.1:{free_port()}" for _ in range(count)]


class Job(contextlib.ExitStack):
    """The processes of a job with two servers. Leaving the `with` block kills them."""

    def __init__(self, folder, *flags, trainers=2):
        super().__init__()
        self.folder = Path(folder)
        self.flags = [*map(str, flags), "--trainers", str(trainers)]
        self.trainers = trainers

    def start(self, role, index, servers, *flags, **streams):
        command = [PYTHON, Path(__file__).with_name("paddle_job.py"), role, "--index", str(index)]
        command += ["--servers", ",".join(servers), *self.flags, *flags]
        environment = {**os.environ, "CPU_NUM": "1", "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(command, env=environment, text=True, **streams)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def paddle_servers(self):
        servers = free_addresses(2)
        for index in range(2):
            self.start("pserver", index, servers)
        return servers

    def convert(self, index, *flags):
        """Writes server<index>/config.toml, and returns the converter's finished process."""
        export = self.start("export", index, free_addresses(2), "--out", self.folder)
        assert export.wait(TIMEOUT) == 0
        programs = [self.folder / f"{name}{index}.pb" for name in ("main", "startup")]
        command = [PYTHON, ROOT / "tools" / "fluid_to_sluice.py", *programs]
        command += [self.folder / f"server{index}", *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)

    @contextlib.contextmanager
    def trained(self, servers):
        """Gives each trainer's report after its last step. The trainers complete afterwards."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        trainers = [self.start("trainer", rank, servers, **pipes) for rank in range(self.trainers)]
        yield [json.loads(next(x for x in one.stdout if x.startswith("{"))) for one in trainers]
        for trainer in trainers:
            trainer.stdin.close()
        assert [trainer.wait(TIMEOUT) for trainer in trainers] == [0] * self.trainers


class Recorder(grpc.GenericRpcHandler):
    """A proxy that keeps (method, request, reply) of each call, in the order of the requests."""

    def __init__(self, target):
        self.calls = []
        self.channel = grpc.insecure_channel(target, CHANNEL_OPTIONS)
        self.server = grpc.server(ThreadPoolExecutor(32), [self], options=CHANNEL_OPTIONS)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def service(self, details):
        def forward(request, _context):
            call = [details.method.removeprefix(SERVICE), request, b""]
            self.calls.append(call)
            forwarded = self.channel.unary_unary(details.method)
            call[2] = forwarded(request, timeout=TIMEOUT, wait_for_ready=True) or b""
            return call[2]

        return grpc.unary_unary_rpc_method_handler(forward)
