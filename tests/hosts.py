"""Two hosts made of namespaces, with a link between them and to nothing else."""

import contextlib
import os
import subprocess

import pytest
from waiting import PATIENCE

ADDRESSES = {"alpha": "10.78.0.1", "beta": "10.78.0.2"}


class Program:
    """A process on a Host. Killing it kills all that it has started."""

    def __init__(self, command, log, environment):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)

    def output(self):
        return self._log.read_text(errors="replace")

    def finish(self):
        """Waits for it to exit with status 0, and returns its output."""
        assert self.process.wait(PATIENCE) == 0, self.output()
        return self.output()

    def kill(self):
        self.process.kill()
        self.process.wait()


class Host:
    """Its own name resolves to 127.0.1.1, as on Debian, and the other's to that one's address."""

    def __init__(self, name, folder, stack, beside=None):
        self._folder, self._stack, self._started = folder / name, stack, 0
        self._folder.mkdir()
        unshare = [*beside.enter, "unshare"] if beside else ["unshare", "--map-root-user"]
        holder = stack.enter_context(
            subprocess.Popen(
                [*unshare, "--net", "--mount", "--uts", "sh", "-c", "echo ready; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        if holder.stdout.readline() != b"ready\n":
            pytest.skip("needs user, network, mount and UTS namespaces")
        self.pid = holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--user", "--net", "--mount", "--uts"]
        self.enter += ["--preserve-credentials", f"--wd={self._folder}"]
        for host, address in {"localhost": "127.0.0.1", **ADDRESSES, name: "127.0.1.1"}.items():
            self.learn_name(host, address)
        (self._folder / "nsswitch.conf").write_text("hosts: files dns\n")
        for file in ("hosts", "nsswitch.conf"):
            self.set_up(f"mount --bind '{self._folder / file}' /etc/{file}")
        self.set_up(f"hostname {name} && ip link set lo up")

    def learn_name(self, name, address):
        """A name that it has not learnt fails as it does when the name server is away."""
        with (self._folder / "hosts").open("a") as hosts:
            hosts.write(f"{address} {name}\n")

    def set_up(self, script):
        if subprocess.run([*self.enter, "sh", "-c", script]).returncode != 0:
            pytest.skip(f"cannot set up a host: {script}")

    def start(self, *command, **variables):
        """Starts a Program, which is killed when the test ends."""
        self._started += 1
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SLUICE_TOKEN")}
        program = Program(
            [*self.enter, "unshare", "--pid", "--kill-child", *map(str, command)],
            self._folder / f"{self._started}.log",
            inherited | {name: str(value) for name, value in variables.items()},
        )
        self._stack.callback(lambda: print(program.output()))
        self._stack.callback(program.kill)
        return program


@contextlib.contextmanager
def two_hosts(folder):
    """Gives the Hosts alpha and beta."""
    with contextlib.ExitStack() as stack:
        alpha = Host("alpha", folder, stack)
        beta = Host("beta", folder, stack, beside=alpha)
        alpha.set_up(f"ip link add name wire type veth peer name wire netns {beta.pid}")
        for host, address in zip((alpha, beta), ADDRESSES.values(), strict=True):
            host.set_up(f"ip address add {address}/24 dev wire && ip link set wire up")
        yield alpha, beta
