"""pserver as stock gRPC tools, and a changing name service, meet it."""

import signal
import subprocess

import pytest

grpc = pytest.importorskip("grpc")

SERVICES = [b"sluice.v1.ParameterServer", b"sendrecv.SendRecvService", b"grpc.health.v1.Health"]
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def text_field(number, text):
    return bytes([number << 3 | 2, len(text)]) + text


@pytest.fixture
def served(start_pserver):
    server = start_pserver()
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield server.process, channel


def test_health_is_serving_until_sigterm(served):
    server, channel = served
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    assert check(b"", timeout=60) == SERVING
    assert check(text_field(1, SERVICES[0]), timeout=60) == SERVING
    with pytest.raises(grpc.RpcError) as refusal:
        check(text_field(1, b"other"), timeout=60)
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
    watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=60)
    assert next(watch) == SERVING
    server.send_signal(signal.SIGTERM)
    assert list(watch) == [NOT_SERVING]
    assert server.wait(60) == 0


def test_reflection_lists_and_describes_every_service(served):
    ask = served[1].stream_stream("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    requests = [text_field(7, b"*"), *(text_field(4, service) for service in SERVICES)]
    listing, *schemas = ask(iter(requests), timeout=60)
    assert all(service in listing for service in SERVICES)
    for schema, method in zip(schemas, [b"Session", b"SendVariable", b"Watch"], strict=True):
        assert method in schema


# The name is unknown at first, then points at an address where nothing listens, then at the server.
LATE_NAME = """
set -e
ip link set lo up
mount --bind "$2" /etc/hosts
timeout 60 "$1/pserver" --listen 127.0.0.1:6170 &
trap "kill $!" EXIT
"$1/sluice" status --servers late.test:6170 --timeout 50 &
for address in 127.0.0.2 127.0.0.1; do
  sleep 0.5
  echo "$address late.test" >"$2"
done
wait $!
"""


def test_a_name_is_resolved_again_until_it_leads_to_the_server(bin_dir, tmp_path):
    isolated = ["unshare", "--map-root-user", "--mount", "--net"]
    if subprocess.run([*isolated, "ip", "link"], capture_output=True).returncode != 0:
        pytest.skip("needs mount and network namespaces, and the ip command")
    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.0.1 localhost\n")
    command = [*isolated, "bash", "-c", LATE_NAME, "-", bin_dir, hosts]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert result.returncode == 0, result.stderr
    assert "late.test:6170  store" in result.stdout
