"""Tokens, TLS and odd names, through the commands."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from servers import make_certificates

np = pytest.importorskip("numpy")


@pytest.fixture
def serve(start_pserver, sluice_command, tmp_path, monkeypatch):
    """Starts a server, and returns a function that runs `sluice` against it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLUICE_TOKEN", raising=False)
    np.save("w.npy", np.arange(1_000_000, dtype=np.float32))
    for name in ("writer", "reader", "stranger"):
        Path(name).write_text(f"secret-of-{name}\n")

    def start(flags):
        server = start_pserver(*flags.split())

        def sluice(words, **variables):
            arguments = [*words.split(), "--servers", server.address]
            result = sluice_command(*arguments, env=os.environ | variables)
            assert "secret" not in result.stdout + result.stderr + server.log()
            return result

        return sluice

    return start


def tls(own, trusted):
    return f"--tls-cert {own}.pem --tls-key {own}.key --tls-ca {trusted}.pem"


@pytest.mark.parametrize("service", ["", "--fluid"])
def test_a_token_decides_who_may_read_and_write(serve, service):
    sluice = serve("--token-file writer --read-token-file reader")
    put, get = f"put w w.npy {service}", f"get w back.npy {service}"
    assert "needs a token" in sluice(get).stderr
    assert "not this server's" in sluice(f"{get} --token-file stranger").stderr
    assert "may only read" in sluice(f"{put} --token-file reader").stderr
    assert "printable" in sluice(get, SLUICE_TOKEN="secret\nof two lines").stderr
    assert sluice(put, SLUICE_TOKEN="secret-of-writer").returncode == 0
    assert sluice(get, SLUICE_TOKEN_FILE="reader").returncode == 0
    assert np.array_equal(np.load("back.npy"), np.load("w.npy"))


def test_tls_proves_the_server_and_a_token_the_client(serve):
    make_certificates("server", "stranger")
    sluice = serve("--tls-cert server.pem --tls-key server.key --token-file writer")
    for service in ("", "--fluid"):
        put = f"put w w.npy {service} --tls-ca server.pem"
        assert "needs a token" in sluice(put).stderr
        assert sluice(f"{put} --token-file writer").returncode == 0
    for flags in ("", "--tls-ca stranger.pem"):
        refused = sluice(f"ls --timeout 0.5 --token-file writer {flags}")
        assert "cannot reach server" in refused.stderr


def test_mutual_tls_lets_in_only_a_trusted_certificate(serve):
    make_certificates("server", "client", "stranger")
    sluice = serve(tls("server", "client"))
    assert sluice(f"put w w.npy {tls('client', 'server')}").returncode == 0
    assert sluice(f"get w back.npy --fluid {tls('client', 'server')}").returncode == 0
    assert np.array_equal(np.load("back.npy"), np.load("w.npy"))
    plain, anonymous = "", "--tls-ca server.pem"
    for flags in (plain, anonymous, tls("stranger", "server"), tls("client", "stranger")):
        assert "cannot reach server" in sluice(f"ls --timeout 0.5 {flags}").stderr
    assert sluice(f"get w no.npy --fluid --timeout 0.5 {anonymous}").returncode != 0


def test_set_ups_that_would_let_strangers_in_are_refused(serve, bin_dir):
    make_certificates("server")
    # A server that did start would be alone in a network of its own.
    isolated = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*isolated, "true"]).returncode != 0:
        pytest.skip("needs user and network namespaces")
    outside = "0.0.0.0:6170"
    for command, named in {
        f"pserver --listen {outside}": "--insecure",
        f"pserver --listen {outside} --tls-cert server.pem --tls-key server.key": "--insecure",
        f"pserver --listen {outside} --tls-ca server.pem": "own certificate",
        f"trainer --rank 0 --world 2 --coordinator {outside}": "--insecure",
        "pserver --read-token-file reader": "token for writers",
        "pserver --read-token-file reader --token-file reader": "token for writers",
        "pserver --token-file /dev/null": "empty",
    }.items():
        program, *flags = command.split()
        result = subprocess.run(
            [*isolated, bin_dir / program, *flags], capture_output=True, timeout=120
        )
        assert result.returncode != 0 and named in result.stderr.decode(), command


def test_a_launched_jobs_token_is_in_no_command_line(sluice_command, bin_dir):
    # Fails unless the program gets in, and no child of the launcher has the token in its arguments.
    script = """
        set -e
        test -n "$SLUICE_TOKEN"
        "$0" ls
        SLUICE_TOKEN= "$0" ls 2>&1 | grep "needs a token"
        for pid in $(cat /proc/$PPID/task/*/children); do
          lines+=$(xargs -0 </proc/$pid/cmdline)
        done
        [[ $lines == *pserver* && $lines != *"$SLUICE_TOKEN"* ]]
    """
    result = sluice_command(
        "launch", "--servers", 1, "--trainers", 1, "--", "bash", "-c", script, bin_dir / "sluice"
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_odd_names_stay_text(serve):
    sluice = serve("")
    names = ['"},{"a":"', "back\\slash", "%s%n", "<b>", "名前", "../../w", "$(w)"]
    for name in names:
        assert sluice(f"put {name} w.npy").returncode == 0
    assert sorted(entry["name"] for entry in json.loads(sluice("ls --json").stdout)) == sorted(
        names
    )
    assert len(sluice("ls").stdout.splitlines()) == 1 + len(names)
    for name in ("a\x1b[2J", "a\x7f", "a\x9b2J"):
        error = sluice(f"put {name} w.npy").stderr
        assert "control character" in error and error.rstrip("\n").isprintable()
