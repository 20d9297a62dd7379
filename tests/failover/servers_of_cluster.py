"""The `pserver` processes of one cluster, and its arbiter."""

import json
import os
import signal
import subprocess
import time

from servers import free_port, make_certificates
from waiting import PATIENCE, wait_until

TOKEN = "token-of-a-test"


class Process:
    """Has its output appended to `log`, and can be started again."""

    def __init__(self, command, log):
        self.command, self._log = list(map(str, command)), log
        self.start()

    def start(self):
        environment = os.environ | {"SLUICE_TOKEN": TOKEN}
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=environment)

    def log(self):
        return self._log.read_text(errors="replace")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def wait(self):
        return self.process.wait(PATIENCE)

    def stop(self):
        self.process.terminate()
        return self.wait()


class Etcd(Process):
    """One member, which asks its clients for a certificate."""

    def __init__(self, folder, host="127.0.0.1"):
        name = folder / "etcd"
        make_certificates(name, address=host)
        self.address = f"{host}:{free_port()}"
        self.url = f"etcd://{self.address}/jobs/test"
        pem, key = f"{name}.pem", f"{name}.key"
        self.flags = ["--etcd-ca", pem, "--etcd-cert", pem, "--etcd-key", key]
        peer = f"http://127.0.0.1:{free_port()}"
        settings = {
            "data-dir": folder / "etcd-data",
            "listen-client-urls": f"https://{self.address}",
            "advertise-client-urls": f"https://{self.address}",
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "cert-file": pem,
            "key-file": key,
            "trusted-ca-file": pem,
            "client-cert-auth": "true",
            "heartbeat-interval": 20,
            "election-timeout": 100,
        }
        command = ["etcd", *(f"--{name}={value}" for name, value in settings.items())]
        super().__init__(command, folder / "etcd.log")


class Server(Process):
    def __init__(self, command, folder, host):
        self.address = f"{host}:{free_port()}"
        self._port_file = folder / f"{self.address}.port"
        own = ["--listen", self.address, "--port-file", self._port_file]
        super().__init__([*command, *own], folder / f"{self.address}.log")

    def start(self):
        self._port_file.unlink(missing_ok=True)
        super().start()

    def wait_until_ready(self):
        wait_until(lambda: self._port_file.exists() or self.process.poll() is not None)
        assert self._port_file.exists(), self.log()


class Cluster:
    """`hosts` gives each new server's host and the words that go before its command."""

    def __init__(self, bin_dir, folder, *flags, etcd=None, hosts=None, client_flags=()):
        self._bin_dir, self.folder, self._client_flags = bin_dir, folder, client_flags
        self._hosts = hosts or (lambda: ("127.0.0.1", []))
        self.map_folder = folder / "map"
        arbiter = [etcd.url, *etcd.flags] if etcd else [self.map_folder]
        self._flags = ["--cluster", *arbiter, *flags]
        self.servers = []
        self._started = []

    def start_server(self, *flags):
        host, prefix = self._hosts()
        command = [*prefix, self._bin_dir / "pserver", *self._flags, *flags]
        self._started.append(Server(command, self.folder, host))
        return self._started[-1]

    def begin(self, count, *flags):
        """Starts the first servers, and returns their addresses."""
        self.servers = [self.start_server(*flags) for _ in range(count)]
        for server in self.servers:
            server.wait_until_ready()
        return self.addresses

    @property
    def addresses(self):
        return [server.address for server in self.servers]

    def crash(self, *servers):
        """Kills them all, and then starts them again."""
        for server in servers:
            server.freeze()
        for server in servers:
            server.kill()
        for server in servers:
            server.start()
            server.wait_until_ready()

    def connect(self, sluice, **options):
        credentials = sluice.Credentials(token=TOKEN)
        options = {"timeout": PATIENCE, "split_bytes": 4096, "credentials": credentials} | options
        return sluice.Client(self.addresses, **options)

    def command(self, *arguments):
        """Starts `sluice`, with its output as text."""
        words = [self._bin_dir / "sluice", *arguments, *self._client_flags]
        return subprocess.Popen(
            list(map(str, words)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {"SLUICE_TOKEN": TOKEN},
        )

    def run(self, *arguments):
        """Returns the exit status and the output."""
        with self.command(*arguments) as process:
            output = process.communicate(timeout=PATIENCE)[0]
        return process.returncode, output

    def add(self, *flags):
        server = self.start_server(*flags)
        server.wait_until_ready()
        status, output = self.run("resize", "--add", server.address)
        assert status == 0, output
        self.servers.append(server)
        return server

    def remove(self, server):
        status, output = self.run("resize", "--remove", server.address)
        assert status == 0, output
        assert server.wait() == 0
        self.servers.remove(server)

    def status(self, server=None):
        """What that server says of itself, or None if it does not answer."""
        address = (server or self.servers[0]).address
        status, output = self.run("status", "--json", "--timeout", "1s", "--servers", address)
        return json.loads(output)[0] if status == 0 else None

    def map(self, server=None):
        return (self.status(server) or {}).get("cluster")

    def wait_until_settled(self, servers=None):
        """Until just `servers` are up, and nothing is left to do. Returns the map."""
        servers = servers or self.servers

        def look():
            time.sleep(0.05)
            maps = [self.map(server) for server in servers]
            if None in maps or len({one["epoch"] for one in maps}) > 1:
                return None
            up = {one["address"] for one in maps[0]["servers"] if one["state"] == "up"}
            protects = maps[0]["backups"] > 0 and len(servers) > 1
            busy = maps[0]["moves"] or (protects and maps[0]["shards_without_backup"])
            formed = maps[0]["partitions"] and up == {server.address for server in servers}
            return maps[0] if formed and not busy else None

        return wait_until(look)

    def logs(self):
        return "\n".join(f"--- {server.address}\n{server.log()}" for server in self._started)

    def close(self):
        for server in self._started:
            server.kill()
