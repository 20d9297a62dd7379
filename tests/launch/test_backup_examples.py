"""Runs the servers' commands of the examples for backups, with loopback for their network."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from servers import free_port
from waiting import wait_until

yaml = pytest.importorskip("yaml")

DOCKER = Path(__file__).parents[2] / "docker"


def load(file):
    return yaml.safe_load((DOCKER / file).read_text())


def compose_commands():
    base, overlay = load("compose.yaml")["services"], load("compose.backups.yaml")["services"]
    services = [base.get(name, {}) | service for name, service in overlay.items()]
    return [shlex.split(f"{one['entrypoint']} {one['command']}")[3:] for one in services]


def kubernetes_commands():
    """With a folder in place of the user's etcd."""
    (container,) = load("kubernetes-backups/pservers.yaml")["spec"]["template"]["spec"][
        "containers"
    ]
    flags = [flag for flag in container["args"][1:] if "--etcd-" not in flag]
    return [[re.sub("etcd://.*", "/checkpoints/map", flag) for flag in flags]] * 3


@pytest.mark.parametrize("commands", [compose_commands, kubernetes_commands])
def test_two_servers_form_a_cluster_and_the_third_can_be_added(
    commands, start_pserver, sluice_command, tmp_path
):
    addresses = []
    for command in commands():
        addresses.append(f"127.0.0.1:{free_port()}")
        text = " ".join(command).replace("/checkpoints", str(tmp_path))
        text = re.sub(r"--(metrics-)?listen[ =]\S+", "", text)
        start_pserver(*re.sub(r"[^ =]+:6170", addresses[-1], text).split(), listen=addresses[-1])
    assert sluice_command("ls", "--servers", ",".join(addresses[:2])).returncode == 0

    def shown():
        status = sluice_command("status", "--json", "--servers", addresses[0])
        return json.loads(status.stdout)[0]["cluster"]

    wait_until(lambda: shown()["shards_without_backup"] == 0)
    assert [server["role"] for server in shown()["servers"]] == ["member", "member", "spare"]
    assert sluice_command("resize", "--add", addresses[2]).returncode == 0
    assert [server["backups"] for server in shown()["servers"]] == [4, 4, 4]


@pytest.mark.skipif(not shutil.which("kubectl"), reason="needs kubectl")
def test_the_kubernetes_overlay_keeps_what_the_servers_had(tmp_path):
    shutil.copytree(DOCKER, tmp_path / "docker")
    (tmp_path / "docker/kubernetes/token").write_text("token-of-a-test")
    built = subprocess.check_output(
        ["kubectl", "kustomize", tmp_path / "docker/kubernetes-backups"]
    )
    (servers,) = [one for one in yaml.safe_load_all(built) if one["kind"] == "StatefulSet"]
    (container,) = servers["spec"]["template"]["spec"]["containers"]
    assert "--backups=1" in container["args"]
    assert {mount["name"] for mount in container["volumeMounts"]} == {
        "checkpoints",
        "token",
        "etcd",
    }
