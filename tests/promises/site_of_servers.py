"""Real servers that can be killed, frozen and started again, and links to them that can break."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
from pathlib import Path

from servers import read_metric
from waiting import PATIENCE

MIB = 1 << 20


def shard_of(row):
    """As ShardOf in core/hash.h."""
    mask = (1 << 64) - 1
    row = ((row ^ (row >> 30)) * 0xBF58476D1CE4E5B9) & mask
    row = ((row ^ (row >> 27)) * 0x94D049BB133111EB) & mask
    return (row ^ (row >> 31)) >> 56


def rows_of_shard(shard, count):
    """The lowest ids of that shard, which is on server `shard` modulo the servers."""
    rows = (row for row in range(1 << 30) if shard_of(row) == shard)
    return [next(rows) for _ in range(count)]


class Site:
    """`count` pservers that share `folder`, if there is one, and keep their ports."""

    def __init__(self, start_pserver, bin_dir, count, flags, folder=None, placed=True):
        self._start, self._sluice = start_pserver, bin_dir / "sluice"
        self._flags = [*flags, *(["--checkpoint-dir", folder] if folder else [])]
        self._placed = placed
        self.servers, self.addresses = [None] * count, ["127.0.0.1:0"] * count
        self._own_flags = [()] * count
        for index in range(count):
            self.start(index)

    def add(self, address, *own_flags):
        self.servers.append(None)
        self.addresses.append(address)
        self._own_flags.append(own_flags)
        self.start(len(self.servers) - 1)

    def forget_last(self):
        """It must be about to exit."""
        assert self.servers.pop().process.wait(PATIENCE) == 0
        del self.addresses[-1], self._own_flags[-1]

    def resize(self, *flags):
        command = [self._sluice, "resize", *flags, "--servers", self.addresses[0]]
        subprocess.run(command, check=True, timeout=PATIENCE)

    def start(self, index):
        place = ["--server-index", index, "--server-count", len(self.servers)] * self._placed
        flags = *self._flags, *place, *self._own_flags[index]
        self.servers[index] = self._start(*flags, listen=self.addresses[index])
        self.addresses[index] = self.servers[index].address

    def kill(self, *indexes):
        for index in indexes:
            self.servers[index].process.kill()
        for index in indexes:
            self.servers[index].process.wait()

    def stop(self):
        """Sends SIGTERM to one after another."""
        for server in self.servers:
            assert server.stop() == 0, server.log()

    def crash(self, *indexes):
        self.kill(*indexes)
        for index in indexes:
            self.start(index)

    @contextlib.contextmanager
    def frozen(self, index):
        self.servers[index].process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.servers[index].process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.servers[index].process.send_signal(signal.SIGCONT)

    def status(self):
        command = [self._sluice, "status", "--json", "--servers", ",".join(self.addresses)]
        return json.loads(subprocess.run(command, capture_output=True, timeout=PATIENCE).stdout)

    def memory(self):
        return [status["memory_bytes"] for status in self.status()]

    def peak_resident_bytes(self, index):
        text = Path(f"/proc/{self.servers[index].process.pid}/status").read_text()
        return int(text.split("VmHWM:")[1].split()[0]) << 10

    def requests(self, index, op):
        """How many of that kind the server has answered."""
        return self.metric(index, f'request_duration_seconds_count{{op="{op}"}}')

    def metric(self, index, name):
        return read_metric(self.servers[index].log(), name)

    def saves(self):
        return [status["checkpoints"]["written"] for status in self.status()]


class Relay:
    """Passes connections from a free loopback port on to `address`."""

    def __init__(self, address):
        self._target = ("127.0.0.1", int(address.rpartition(":")[2]))
        self._door = socket.create_server(("127.0.0.1", 0))
        self._sockets, self._lock = [], threading.Lock()
        self._flowing, self._stall_after = threading.Event(), None
        self._flowing.set()
        self.address = f"127.0.0.1:{self._door.getsockname()[1]}"
        self.delay = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def stall(self, after_bytes=0):
        """Passes nothing more, either way, once that many further bytes have passed."""
        self._stall_after = after_bytes
        if after_bytes == 0:
            self._flowing.clear()

    def is_stalled(self):
        return not self._flowing.is_set()

    def resume(self):
        self._stall_after = None
        self._flowing.set()

    def cut(self):
        with self._lock:
            sockets, self._sockets = self._sockets, []
        for one in sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def close(self):
        with contextlib.suppress(OSError):
            self._door.shutdown(socket.SHUT_RDWR)
        self._door.close()
        self.cut()
        self.resume()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._door.accept()[0]
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            for one in (near, far):
                one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._sockets += [near, far]
            back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
            back.start()
            self._pump(near, far)
            back.join()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if (left := self._stall_after) is not None:
                    self._stall_after = left - len(data)
                    if left < len(data):
                        self._flowing.clear()
                self._flowing.wait()
                if self.delay:
                    threading.Event().wait(self.delay)
                sink.sendall(data)
        for one in (source, sink):
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
