"""Tokens and TLS, through the commands."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest

np = pytest.importorskip("numpy")


@pytest.fixture
def commands(bin_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLUICE_TOKEN", raising=False)
    np.save("w.npy", np.arange(1_000_000, dtype=np.float32))

    @contextmanager
    def serving(flags):
        """Gives a function that runs `sluice` against a new server."""
        command = [bin_dir / "pserver", "--listen", "127.0.0.1:0", *flags.split()]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                address = next(line for line in server.stderr if "listening on" in line).split()[-1]
                yield lambda words: subprocess.run(
                    [bin_dir / "sluice", *words.split(), "--servers", address],
                    capture_output=True,
                    text=True,
                    timeout=120,
                )
            finally:
                server.kill()

    return serving


def test_a_token_decides_who_may_read_and_write(commands, tmp_path):
    for name in ("writer", "reader", "stranger"):
        (tmp_path / name).write_text(f"secret-of-{name}\n")
    with commands("--token-file writer --read-token-file reader") as sluice:
        assert "needs a token" in sluice("ls").stderr
        refused = sluice("ls --token-file stranger").stderr
        assert "not this server's" in refused and "secret" not in refused
        assert "may only read" in sluice("put w w.npy --token-file reader").stderr
        assert sluice("put w w.npy --token-file writer").returncode == 0
        assert sluice("get w back.npy --token-file reader").returncode == 0
    assert np.array_equal(np.load("back.npy"), np.load("w.npy"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_mutual_tls_lets_in_only_a_trusted_certificate(commands):
    for name in ("server", "client", "stranger"):
        request = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
            f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 "
            f"-keyout {name}.key -out {name}.pem"
        )
        subprocess.run(request.split(), check=True, capture_output=True)

    def tls(own, trusted):
        return f"--tls-cert {own}.pem --tls-key {own}.key --tls-ca {trusted}.pem"

    with commands(tls("server", "client")) as sluice:
        assert sluice(f"put w w.npy {tls('client', 'server')}").returncode == 0
        assert sluice(f"get w back.npy {tls('client', 'server')}").returncode == 0
        plain, anonymous = "", "--tls-ca server.pem"
        for flags in (plain, anonymous, tls("stranger", "server"), tls("client", "stranger")):
            assert "cannot reach server" in sluice(f"ls --timeout 0.5 {flags}").stderr
    assert np.array_equal(np.load("back.npy"), np.load("w.npy"))
