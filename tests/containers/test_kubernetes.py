"""Applies the manifests to a real control plane on loopback, which has no nodes to run pods."""

import contextlib
import json
import secrets
import shutil
import subprocess

import pytest
from container_engine import ROOT
from servers import free_port
from waiting import PATIENCE, wait_until

TOOLS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")


def write_kubeconfig(folder, port):
    """Makes an administrator's token, and the file with which clients present it."""
    token = secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))


@pytest.fixture
def kubectl(tmp_path):
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        pytest.skip(f"not on PATH: {', '.join(missing)}")
    api_port, *etcd_ports = (free_port() for _ in range(3))
    clients, peers = (f"http://127.0.0.1:{port}" for port in etcd_ports)
    write_kubeconfig(tmp_path, api_port)
    subprocess.run(["openssl", "genrsa", "-out", tmp_path / "key"], check=True)

    def run(*arguments):
        command = ["kubectl", "--kubeconfig=kubeconfig", "--cache-dir=cache", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
        )

    with contextlib.ExitStack() as stack:

        def start(command):
            log = stack.enter_context((tmp_path / f"{command.split()[0]}.log").open("w"))
            process = subprocess.Popen(command.split(), cwd=tmp_path, stderr=log)
            stack.callback(stack.enter_context(process).kill)

        start(
            f"etcd --listen-client-urls={clients} --advertise-client-urls={clients}"
            f" --listen-peer-urls={peers} --initial-advertise-peer-urls={peers}"
            f" --initial-cluster=default={peers}"
        )
        start(
            f"kube-apiserver --etcd-servers={clients} --cert-dir=. --token-auth-file=tokens"
            f" --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={api_port}"
            " --endpoint-reconciler-type=none --service-account-issuer=test"
            " --service-account-key-file=key --service-account-signing-key-file=key"
        )
        wait_until(lambda: run("get", "--raw=/readyz").returncode == 0)
        start(
            "kube-controller-manager --kubeconfig=kubeconfig --secure-port=0 --leader-elect=false"
            " --controllers=job,statefulset,serviceaccount"
        )
        yield run


@pytest.mark.parametrize("folder", ["kubernetes", "kubernetes-backups"])
def test_the_manifests_give_four_pods_under_the_restricted_policy(kubectl, folder, tmp_path):
    shutil.copytree(ROOT / "docker", tmp_path, dirs_exist_ok=True)
    (tmp_path / "kubernetes/token").write_text(secrets.token_hex(32))
    policy = "pod-security.kubernetes.io/enforce=restricted"
    kubectl("label", "namespace", "default", policy).check_returncode()

    applied = kubectl("apply", "--validate=strict", "--warnings-as-errors", "-k", folder)
    assert applied.returncode == 0, applied.stderr

    def pods(*options):
        return json.loads(kubectl("get", "pods", "-o", "json", *options).stdout)["items"]

    wait_until(lambda: len(pods()) == 4)
    service = json.loads(kubectl("get", "service", "pserver", "-o", "json").stdout)["spec"]
    selector = ",".join(f"{key}={value}" for key, value in service["selector"].items())
    servers = [pod["spec"] for pod in pods("-l", selector)]
    addresses = ",".join(f"{pod['hostname']}.{pod['subdomain']}:6170" for pod in servers)
    trainers = pods("-l", "job-name=trainer")
    assert len(servers) == len(trainers) == 2
    assert len(pods("-l", "job-name=trainer,batch.kubernetes.io/job-completion-index=0")) == 1
    for pod in trainers:
        variables = {v["name"]: v.get("value") for v in pod["spec"]["containers"][0]["env"]}
        assert variables["SLUICE_SERVERS"] == addresses
        assert "JOB_COMPLETION_INDEX" in variables
