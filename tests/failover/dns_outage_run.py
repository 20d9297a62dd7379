"""A server is killed while no name resolves, as when the DNS server was on its host.

Usage: as chaos_run.py, without the seed.
"""

import contextlib
import subprocess
import sys
from pathlib import Path

from servers import make_certificates
from servers_of_cluster import TOKEN, Cluster
from waiting import wait_until
from workloads import SyncJob

import sluice


def main(bin_dir, folder):
    names = ["ps0.test", "ps1.test", "ps2.test"]
    hosts = folder / "hosts"
    hosts.write_text("".join(f"127.0.0.{i + 2} {name}\n" for i, name in enumerate(names)))
    subprocess.run(f"ip link set lo up && mount --bind {hosts} /etc/hosts", shell=True, check=True)
    make_certificates(folder / "job", hosts=names)
    pem = folder / "job.pem"
    flags = "--backups", 1, "--trainers", 2, "--tls-cert", pem, "--tls-key", folder / "job.key"
    cluster = Cluster(
        bin_dir, folder, *flags, hosts=lambda: (names.pop(), []), client_flags=("--tls-ca", pem)
    )
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: print(cluster.logs()))
        stack.callback(cluster.close)
        credentials = sluice.Credentials(token=TOKEN, ca_file=pem)
        job = SyncJob(sluice, cluster.begin(3), credentials=credentials).start()
        cluster.wait_until_settled()
        hosts.write_text("")
        cluster.servers[0].kill()
        job.advance(10)
        wait_until(lambda: "every shard has" in cluster.servers[1].log().partition("is down")[2])
        job.check()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
