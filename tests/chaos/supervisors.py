"""Two ways to keep a job of `trainer` and `pserver` processes alive."""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import signal
import subprocess
import time
from pathlib import Path

from servers import free_port
from waiting import PATIENCE


@dataclasses.dataclass
class Plan:
    # The trainer's flags, but for the strategy and the files that it writes.
    flags: list
    strategy: str = "ps"
    mode: str = "sync"
    # By default two, or none for allreduce.
    servers: int | None = None
    trainers: int = 2
    # Steps between checkpoints. None takes none at all.
    every: int | None = 4
    # The Kubelet passes these to the servers, and a Launcher to `sluice launch`.
    server_flags: tuple = ()

    def __post_init__(self):
        if self.servers is None:
            self.servers = 0 if self.strategy == "allreduce" else 2

    @property
    def names(self):
        servers = [f"server {index}" for index in range(self.servers)]
        return servers + [f"trainer {rank}" for rank in range(self.trainers)]


class Job:
    """A running job. Rank 0 writes its predictions to a pipe, so it cannot end before `finish`."""

    def __init__(self, bin_dir, folder, checkpoints, plan):
        self.bin_dir, self.folder, self.checkpoints, self.plan = bin_dir, folder, checkpoints, plan
        self.model = folder / "model.safetensors"
        self.token_file = folder / "token"
        self.token_file.write_text(secrets.token_hex(16))
        self.processes = {}
        self.released = False
        os.mkfifo(folder / "predictions")
        self.trainer_command = [
            *(bin_dir / "trainer", *plan.flags, "--strategy", plan.strategy, "--save", self.model),
            *("--report", folder / "report.json", "--predictions", folder / "predictions"),
        ]
        self.checkpoint_flags = ["--checkpoint-dir", checkpoints, "--checkpoint-every", plan.every]
        if plan.every is None:
            self.checkpoint_flags = []
        self.start()

    def spawn(self, name, command):
        with (self.folder / "log").open("a") as log:
            self.processes[name] = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def resumed_steps(self):
        return [int(step) for step in re.findall(r"resuming after step (\d+)", self.log())]

    def until(self, condition, pause=0.002):
        """Supervises the job until `condition` gives a true result, and returns that."""
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert time.monotonic() < deadline, "the job hangs"
            self.supervise()
            time.sleep(pause)
        return result

    def until_logged(self, pattern, after=0):
        def look():
            ended = self.ended()
            found = re.search(pattern, self.log()[after:])
            assert found or not ended, f"the job ended without {pattern!r}"
            return found

        return self.until(look)

    def run_for(self, seconds):
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() >= end, pause=0.001)

    def signal(self, name, number):
        """Returns whether that process was running."""
        with contextlib.suppress(ProcessLookupError):
            if pid := self.pid(name):
                os.kill(pid, number)
                return True
        return False

    def finish(self, statuses=(0,)):
        """Lets the job end, and returns its report."""
        pipe = os.open(self.folder / "predictions", os.O_RDWR)
        self.released = True
        try:
            assert self.wait() in statuses
        finally:
            os.close(pipe)
        return json.loads((self.folder / "report.json").read_text())

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()


class Launcher(Job):
    """`sluice launch --max-restarts`, which starts every process again."""

    restarts = 5

    def start(self):
        plan = self.plan
        flags = ["--servers", plan.servers, "--trainers", plan.trainers, "--mode", plan.mode]
        flags += ["--max-restarts", self.restarts, "--token-file", self.token_file]
        flags += plan.server_flags
        command = [self.bin_dir / "sluice", "launch", *flags, *self.checkpoint_flags]
        self.spawn("launch", [*command, "--", *self.trainer_command])

    def supervise(self):
        pass

    def ended(self):
        return self.processes["launch"].poll() is not None

    def wait(self):
        return self.processes["launch"].wait(PATIENCE)

    def addresses(self):
        found = re.findall(r"server \d is process \d+ at (\S+)", self.log())
        return ",".join(found[-self.plan.servers :])

    def pid(self, name):
        launcher = self.processes["launch"].pid
        if name == "launch":
            return launcher
        role, number = name.split()
        marks = {"server": f"\0--server-index\0{number}\0", "trainer": f"\0SLUICE_RANK={number}\0"}
        for pid in (pid for supervisor in children_of(launcher) for pid in children_of(supervisor)):
            if marks[role] in "\0" + read_proc(pid, "cmdline" if role == "server" else "environ"):
                return pid
        return None


class SingleLaunch(Launcher):
    restarts = 0


class Kubelet(Job):
    """Starts only the process that a signal has ended, at its old address.

    Any other failure fails the test, so the rest must recover without a restart. As in a
    StatefulSet, the servers run for as long as any trainer does.
    """

    def start(self):
        plan = self.plan
        self.stopping = set()
        self.endpoints = {name: f"127.0.0.1:{free_port()}" for name in plan.names}
        for name in plan.names:
            self.spawn(name, self.command(name))

    def addresses(self, role="server"):
        return ",".join(at for name, at in self.endpoints.items() if name.startswith(role))

    def command(self, name):
        plan, (role, number) = self.plan, name.split()
        if role == "server":
            flags = ["--listen", self.endpoints[name], "--mode", plan.mode, *self.checkpoint_flags]
            flags += ["--server-index", number, "--server-count", plan.servers, *plan.server_flags]
            command = [self.bin_dir / "pserver", "--trainers", plan.trainers, *flags]
        else:
            place = ["--servers", self.addresses()]
            if plan.strategy == "allreduce":
                place = ["--endpoints", self.addresses("trainer")]
            command = [*self.trainer_command, "--rank", number, "--world", plan.trainers, *place]
            command += self.checkpoint_flags if plan.strategy != "ps" else []
        return [*command, "--token-file", self.token_file]

    def supervise(self):
        for name, process in list(self.processes.items()):
            status = process.poll()
            if status is None or (status == 0 and name.startswith("trainer")):
                continue
            expected = status < 0 or status > 128 or (status == 0 and self.may_exit(name))
            assert expected, f"{name} exited with {status}"
            self.stopping.discard(name)
            self.spawn(name, self.command(name))

    def may_exit(self, server):
        return self.released or server in self.stopping

    def signal(self, name, number):
        if number == signal.SIGTERM:
            self.stopping.add(name)
        return super().signal(name, number)

    def ended(self):
        trainers = (self.processes[f"trainer {rank}"] for rank in range(self.plan.trainers))
        return all(trainer.poll() == 0 for trainer in trainers)

    def wait(self):
        self.until(self.ended)
        return 0

    def pid(self, name):
        process = self.processes[name]
        return process.pid if process.poll() is None else None


def read_proc(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def state_and_parent(pid):
    fields = read_proc(pid, "stat").rpartition(")")[2].split()
    return (fields[0], int(fields[1])) if fields else ("X", 0)


def children_of(parent):
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [pid for pid in pids if state_and_parent(pid)[1] == parent]
