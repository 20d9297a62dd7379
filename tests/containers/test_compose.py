import json
import os
import re
import secrets
import shlex
import shutil
import subprocess

import pytest
from container_engine import ROOT
from waiting import PATIENCE, wait_until

# Lets the ring's file run where there is no GPU.
WITHOUT_GPUS = """
services:
  rank-0: {deploy: !reset null}
  rank-1: {deploy: !reset null}
"""


def with_fixed_addresses():
    """Podman 4.3's name server often stops answering when a container starts or ends."""
    servers = {f"pserver-{i}": f"10.77.0.{100 + i}" for i in range(3)}
    # gRPC's own resolver would still ask it for each name's IPv6 address.
    fixed = {"extra_hosts": servers, "environment": {"GRPC_DNS_RESOLVER": "native"}}
    services = {name: dict(fixed) for name in (*servers, "trainer-0", "trainer-1")}
    for name, address in servers.items():
        services[name]["networks"] = {"default": {"ipv4_address": address}}
    network = {"ipam": {"config": [{"subnet": "10.77.0.0/24"}]}}
    return json.dumps({"services": services, "networks": {"default": network}})


@pytest.fixture(scope="module")
def compose_command(engine, tmp_path_factory):
    """Docker's own Compose. With Podman, it talks to a service that this fixture starts."""
    if not engine.is_podman:
        yield ["docker", "compose"]
        return
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose, version 2 or later, is not on PATH")
    socket = tmp_path_factory.mktemp("podman") / "socket"
    with subprocess.Popen(
        ["podman", "system", "service", "-t", "0", f"unix://{socket}"]
    ) as service:
        wait_until(socket.exists)
        yield ["docker-compose", f"--host=unix://{socket}"]
        service.terminate()


@pytest.fixture
def up(engine, image, compose_command, name, tmp_path):
    """Runs a Compose file until every service has exited 0, and returns their output.

    `meanwhile` gets a function that runs Compose commands. The Compose command `then` runs at the
    end, with its output in the file `result`.
    """
    (tmp_path / "closed.yaml").write_text("networks: {default: {internal: true}}")

    def run(*files, meanwhile=None, then=(), **settings):
        settings |= {"SLUICE_IMAGE": image, "SLUICE_TOKEN": secrets.token_hex(16)}
        variables = os.environ | settings
        files = [f"--file={file}" for file in (*files, tmp_path / "closed.yaml")]
        compose = [*compose_command, f"--project-name={name}", *files]

        def containers():
            label = f"label=com.docker.compose.project={name}"
            return engine("ps", "-aq", "--filter", label).stdout.split()

        def call(*words):
            return subprocess.check_output(
                [*compose, *words], env=variables, stdin=subprocess.DEVNULL, timeout=PATIENCE
            )

        def has_started():
            # Compose waits for health checks, which Podman may not run unasked.
            for container in containers() if engine.is_podman else []:
                engine.is_healthy(container)
            return starting.poll() is not None

        starting = subprocess.Popen([*compose, "up", "--detach", "--no-build"], env=variables)
        try:
            wait_until(has_started)
            assert starting.returncode == 0
            if meanwhile:
                meanwhile(call)
            statuses = {engine.exit_status(container) for container in containers()}
            output = "".join(map(engine.logs, containers()))
            assert statuses == {0}
            if then:
                (tmp_path / "result").write_bytes(call(*then))
            return output
        finally:
            starting.kill()
            print(*map(engine.logs, containers()))
            down = [*compose, "down", "--volumes", "--timeout=1"]
            subprocess.run(down, env=variables, timeout=PATIENCE)

    return run


def test_the_job_trains_adult_and_its_weights_come_out(up, adult, tmp_path):
    folder, flags = adult
    export = "run --rm -T --entrypoint sluice pserver-0 export /dev/stdout"
    output = up(
        ROOT / "docker/compose.yaml",
        then=[*export.split(), "--checkpoint-dir=/checkpoints"],
        SLUICE_DATA=folder,
        TRAINER_FLAGS=shlex.join(flags),
    )
    assert float(re.search(r"adult.test: .* AUC (\S+)", output)[1]) >= 0.905

    model = (tmp_path / "result").read_bytes()
    data_start = 8 + int.from_bytes(model[:8], "little")
    tensors = json.loads(model[8:data_start])
    tensors.pop("__metadata__", None)
    assert data_start + max(entry["data_offsets"][1] for entry in tensors.values()) == len(model)


def test_a_job_with_backups_gains_a_server_and_outlives_another(up, tmp_path):
    def disturb(compose):
        def shown():
            status = compose("exec", "-T", "pserver-0", "sluice", "status", "--json")
            return json.loads(status)[0]

        wait_until(lambda: shown()["step"] > 0)
        compose("exec", "-T", "pserver-0", "sluice", "resize", "--add", "pserver-2:6170")
        assert [server["backups"] for server in shown()["cluster"]["servers"]] == [4, 4, 4]
        compose("kill", "pserver-1")
        compose("rm", "--force", "pserver-1")

    files = ROOT / "docker/compose.yaml", ROOT / "docker/compose.backups.yaml"
    (tmp_path / "fixed.yaml").write_text(with_fixed_addresses())
    output = up(*files, tmp_path / "fixed.yaml", meanwhile=disturb, TRAINER_FLAGS="--steps 4000")
    assert "pserver-1:6170 is down" in output and "AUC" in output
    assert "begin anew" not in output


def test_the_ring_forms_on_cpus(up, tmp_path):
    (tmp_path / "cpu.yaml").write_text(WITHOUT_GPUS)
    files = ROOT / "docker/compose.nccl.yaml", tmp_path / "cpu.yaml"
    assert up(*files, RING_COMMAND="sluice check --device cpu").count("check passed") == 2


def test_each_rank_of_the_ring_reserves_its_own_gpu(compose_command):
    file = ROOT / "docker/compose.nccl.yaml"
    command = [*compose_command, f"--file={file}", "config", "--format=json"]
    model = json.loads(subprocess.check_output(command, env=os.environ | {"SLUICE_TOKEN": "t"}))
    ranks = model["services"].values()
    devices = [rank["deploy"]["resources"]["reservations"]["devices"][0] for rank in ranks]
    assert [device["device_ids"] for device in devices] == [["0"], ["1"]]
    assert {int(rank["shm_size"]) for rank in ranks} == {2**30}
