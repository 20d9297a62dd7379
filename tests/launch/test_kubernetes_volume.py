"""Runs the manifests' commands on a folder that root owns, as a new shared volume is."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

yaml = pytest.importorskip("yaml")

MANIFESTS = Path(__file__).parents[2] / "docker/kubernetes"
IMAGE_USER = 10001


def pod_of(file, kind):
    documents = yaml.safe_load_all((MANIFESTS / file).read_text())
    (found,) = [document for document in documents if document["kind"] == kind]
    return found["spec"]["template"]["spec"]


def run_container(pod, container, volume):
    (mount,) = container["volumeMounts"]
    (source,) = [entry for entry in pod["volumes"] if entry["name"] == mount["name"]]
    assert source["persistentVolumeClaim"]["claimName"] == "sluice-checkpoints"
    command = [word.replace(mount["mountPath"], volume) for word in container["command"]]
    user = pod["securityContext"].get("runAsUser", IMAGE_USER)
    return subprocess.run(
        command, user=user, group=user, extra_groups=[], cwd="/", capture_output=True, text=True
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as the image's user")
def test_a_volume_that_ignores_fs_group_is_named_and_the_advice_works():
    server = pod_of("pservers.yaml", "StatefulSet")
    (check,) = server["initContainers"]
    owner = pod_of("volume-owner.yaml", "Job")
    with tempfile.TemporaryDirectory(dir="/tmp") as volume:
        os.chmod(volume, 0o755)
        refused = run_container(server, check, volume)
        assert refused.returncode != 0 and "volume-owner.yaml" in refused.stderr
        run_container(owner, owner["containers"][0], volume).check_returncode()
        run_container(server, check, volume).check_returncode()
        assert not os.listdir(volume)
