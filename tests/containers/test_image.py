import json
import re
import secrets

import pytest
from manual import check_script, ring_guide
from waiting import wait_until

SERVERS = "pserver-0:6170,pserver-1:6170"


class Hosts:
    """Containers on a network of their own, with no way out, and with one checkpoint volume."""

    def __init__(self, engine, image, name):
        self._engine, self._image, self._name = engine, image, name
        self._token = secrets.token_hex(16)
        self._started = []
        engine("network", "create", "--internal", name)
        engine("volume", "create", name)

    def start(self, host, *command, options=()):
        """Starts a container that the others reach as `host`, and returns its name."""
        container = f"{self._name}-{host}"
        self._started.append(container)
        place = [f"--name={container}", f"--network={self._name}", f"--network-alias={host}"]
        access = ["--cap-drop=ALL", f"--env=SLUICE_TOKEN={self._token}"]
        self._engine("run", "-d", "--pull=never", *place, *access, *options, self._image, *command)
        return container

    def start_server(self, index, count, *flags):
        flags = [f"--server-index={index}", f"--server-count={count}", *flags]
        command = ["pserver", "--listen=0.0.0.0:6170", "--checkpoint-dir=/checkpoints", *flags]
        options = ["--read-only", f"--volume={self._name}:/checkpoints"]
        container = self.start(f"pserver-{index}", *command, options=options)
        wait_until(lambda: self._engine.is_healthy(container))
        return container

    def remove(self):
        for container in self._started:
            print(f"--- {container}\n{self._engine('logs', container, check=False).stdout}", end="")
            self._engine("kill", container, check=False)
            self._engine("rm", "-f", container, check=False)
        self._engine("volume", "rm", self._name)
        self._engine("network", "rm", self._name)


@pytest.fixture
def hosts(engine, image, name):
    made = Hosts(engine, image, name)
    yield made
    made.remove()


def start_ranks(hosts, *command, options=()):
    return [
        hosts.start(f"rank-{rank}", *command, f"--rank={rank}", "--world=2", options=options)
        for rank in range(2)
    ]


def test_two_servers_and_two_trainers_train_adult(engine, hosts, adult, tmp_path):
    folder, flags = adult
    # Each trainer says where it is before it starts.
    whereabouts = "echo $(readlink /proc/self/ns/net) $(hostname -I)"
    trainer = ["sh", "-c", f'{whereabouts}; exec trainer "$@"', "sh", f"--servers={SERVERS}"]
    servers = [hosts.start_server(index, 2, "--trainers=2") for index in range(2)]
    places = [engine("exec", server, "sh", "-c", whereabouts).stdout for server in servers]
    trainers = start_ranks(
        hosts, *trainer, *flags, "--report=report.json", options=[f"--volume={folder}:/data:ro"]
    )

    for container in trainers + servers:
        assert engine.exit_status(container) == 0, engine.logs(container)
    places += [engine("logs", container).stdout for container in trainers]
    for column in range(2):
        assert len({place.split()[column] for place in places}) == 4, places
    engine("cp", f"{trainers[0]}:/home/sluice/report.json", tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["train_rows"], report["test_rows"]) == (32561, 16281)
    assert report["auc"] >= 0.905


@pytest.mark.parametrize("meeting", [f"--servers={SERVERS}", "--endpoints=rank-0:6200,rank-1:6200"])
def test_ranks_pass_sluice_check(engine, hosts, meeting):
    for index in range(2 if meeting.startswith("--servers") else 0):
        hosts.start_server(index, 2)
    for rank, container in enumerate(start_ranks(hosts, "sluice", "check", meeting)):
        assert engine.exit_status(container) == 0, engine.logs(container)
        assert f"rank {rank} of 2: check passed" in engine.logs(container)


def test_a_server_saves_on_sigterm_and_restores(engine, hosts):
    server = hosts.start_server(0, 1)
    assert engine("exec", server, "id", "-u").stdout.strip() != "0"

    def sluice(*arguments):
        return engine("exec", server, "sluice", *arguments, "--servers=127.0.0.1:6170").stdout

    # The smallest safetensors file: the header's length, the header, and one element.
    header = '{"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    write = rf"printf '\{len(header):o}\0\0\0\0\0\0\0%s7' '{header}' >/dev/shm/x.safetensors"
    engine("exec", server, "sh", "-c", write)
    sluice("put", "x", "/dev/shm/x.safetensors")
    stored = json.loads(sluice("ls", "--json"))
    assert [variable["name"] for variable in stored] == ["x"]

    engine("stop", "-t", "60", server)
    assert engine.exit_status(server) == 0, engine.logs(server)
    engine("start", server)
    wait_until(lambda: engine.is_healthy(server))
    assert json.loads(sluice("ls", "--json")) == stored


def test_sigterm_ends_a_process_that_waits(engine, hosts):
    command = "echo started; exec sluice ls --servers=127.0.0.1:6170 --timeout=10m"
    waiting = hosts.start("client", "sh", "-c", command)
    wait_until(lambda: "started" in engine.logs(waiting))
    # No server runs here, so the image's health check must not pass.
    assert not engine.is_healthy(waiting)
    engine("stop", "-t", "60", waiting)
    assert engine.exit_status(waiting) == 128 + 15


def test_the_guide_to_rings_ends_in_a_running_job(engine, image, name, tmp_path):
    script = ring_guide().replace("docker ", f"{engine.program} ")
    script = re.sub(r"(RANK=\d) sluice", rf"\1 {image}", script)
    script = re.sub(r"\b(alpha|beta|ring)\b", rf"{name}-\1", script)
    try:
        check_script(script.replace("network create", "network create --internal"), tmp_path)
    finally:
        engine("rm", "--force", f"{name}-alpha", f"{name}-beta", check=False)
        engine("network", "rm", f"{name}-ring", check=False)
