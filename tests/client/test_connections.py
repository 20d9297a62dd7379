"""A server outlives trouble with descriptors and logs, and keeps watch on every connection."""

import contextlib
import resource
import select
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest
from raw_client import Door
from servers import make_certificates
from waiting import PATIENCE, wait_until

grpc = pytest.importorskip("grpc")


def limit_files(soft, hard):
    return ["prlimit", f"--nofile={soft}:{hard}"]


def test_a_server_out_of_descriptors_still_saves_and_accepts_again(start_pserver, tmp_path):
    flags = ["--checkpoint-dir", tmp_path, "--server-count", 1]
    server = start_pserver(*flags, prefix=limit_files(128, 128))
    client = Door(server.address).greet()
    with contextlib.ExitStack() as sockets:
        for _ in range(150):
            sockets.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        wait_until(lambda: "open files" in server.log())
        client.put_and_get()
        save = client.ask(checkpoint={}).response.save
        client.ask(checkpoint={"phase": "AWAIT", "save": save})
    door = Door(server.address)
    door.channel = own_channel(server.address)
    door.greet().put_and_get()


def own_channel(address):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address, options)


@pytest.mark.slow
def test_two_thousand_clients_are_served_under_the_usual_limit_on_files(start_pserver):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    server = start_pserver("--heartbeat-timeout", PATIENCE, prefix=limit_files(1024, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        for _ in range(2000):
            channel = stack.enter_context(own_channel(server.address))
            check = channel.unary_unary("/grpc.health.v1.Health/Check")
            assert check(b"", timeout=10) == b"\x08\x01"
        assert len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())) > 2000
        Door(server.address).greet().put_and_get()


def test_a_closed_log_pipe_does_not_end_the_server(bin_dir):
    command = [bin_dir / "pserver", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as server:
        try:
            assert b"listening on" in server.stderr.readline()
            server.stderr.close()
            server.terminate()  # It logs that it stops.
            assert server.wait(PATIENCE) == 0
        finally:
            server.kill()


class Relay:
    """Passes one connection on to a port until it is told to `forget`, and notes what comes."""

    def __init__(self, port):
        self.forget, self.dropped = threading.Event(), threading.Event()
        self.messages_from_server = 0
        self._door = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._door.getsockname()[1]}"
        threading.Thread(target=self._run, args=(port,), daemon=True).start()

    def _run(self, port):
        with self._door, self._door.accept()[0] as near, contextlib.suppress(OSError):
            far = socket.create_connection(("127.0.0.1", port))
            with far:
                while ready := select.select([near, far], [], [], PATIENCE)[0]:
                    if not (data := ready[0].recv(1 << 16)):
                        break
                    self.messages_from_server += ready[0] is far
                    if not self.forget.is_set():
                        (far if ready[0] is near else near).sendall(data)
        self.dropped.set()


def test_an_idle_bulk_lane_has_a_heartbeat_and_its_loss_ends_the_link(start_pserver):
    server = start_pserver("--heartbeat-timeout", 2)
    control, relay = Door(server.address).greet(), Relay(server.port)
    bulk = Door(relay.address).greet(client=control.client, bulk=True)
    bulk.send(mapped=False)

    def beat_until(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            control.send(heartbeat=True)
            time.sleep(0.1)

    seen = relay.messages_from_server
    beat_until(lambda: relay.messages_from_server >= seen + 4)
    control.put_and_get()
    relay.forget.set()
    beat_until(relay.dropped.is_set)
    other = Door(server.address).greet()
    wait_until(lambda: other.status().clients == 1)


def test_a_rotated_certificate_is_served_without_a_restart(
    start_pserver, sluice_command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    make_certificates("server", "next")
    mismatched = ["--listen", "127.0.0.1:0", "--tls-cert", "server.pem", "--tls-key", "next.key"]
    server = start_pserver("--tls-cert", "server.pem", "--tls-key", "server.key")

    def reaches(trusted, timeout):
        flags = ["--servers", server.address, "--tls-ca", trusted, "--timeout", timeout]
        return sluice_command("ls", *flags).returncode == 0

    program = server.process.args[0]
    refusal = subprocess.run([program, *mismatched], capture_output=True, timeout=PATIENCE)
    assert refusal.returncode == 1 and b"does not fit its certificate" in refusal.stderr
    assert reaches("server.pem", 20)
    for suffix in ("key", "pem"):
        shutil.copy(f"next.{suffix}", f"server.{suffix}")
    assert reaches("next.pem", 20)


def test_a_loopback_server_binds_nothing_else(start_pserver):
    server = start_pserver(listen="localhost:0")
    Door(f"localhost:{server.port}").greet().put_and_get()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", server.port))
