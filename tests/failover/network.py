"""Hosts made of network namespaces, routed through this process's own.

Use it only in a process that has a user and a network namespace to itself.
"""

import contextlib
import subprocess
from pathlib import Path

HUB = "10.79.0.1"


def _run(script, *prefix):
    subprocess.run([*prefix, "sh", "-c", script], check=True)


class Network:
    def __init__(self, stack):
        routes = subprocess.check_output(["ip", "route", "show", "table", "all"])
        assert not routes, "this process is not in a new network namespace"
        self._stack, self._count = stack, 0
        _run(f"ip link set lo up && ip address add {HUB}/32 dev lo")
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")

    def add_host(self):
        """Returns its address, and the words that run a program on it."""
        self._count += 1
        subnet, wire = f"10.79.{self._count}", f"wire{self._count}"
        holder = self._stack.enter_context(
            subprocess.Popen(
                ["unshare", "--net", "sh", "-c", "echo ready; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        assert holder.stdout.readline() == b"ready\n"
        enter = ["nsenter", f"--target={holder.pid}", "--net"]
        _run(
            f"ip link add name {wire} type veth peer name wire netns {holder.pid} && "
            f"ip address add {subnet}.1/24 dev {wire} && ip link set {wire} up"
        )
        _run(
            f"ip link set lo up && ip address add {subnet}.2/24 dev wire && "
            f"ip link set wire up && ip route add default via {subnet}.1",
            *enter,
        )
        return f"{subnet}.2", enter

    @contextlib.contextmanager
    def cut(self, host, from_clients):
        """Silently drops the host's traffic with the other hosts, and perhaps with the hub too."""
        wire = f"wire{host.split('.')[2]}"
        subnet = host.rpartition(".")[0]
        if from_clients:
            # Its packets then go to a hardware address that nobody has, and so do the hub's.
            nobody = "02:00:00:00:00:01"
            own = subprocess.check_output(["ip", "-brief", "link", "show", wire], text=True)
            _run(
                f"ip link set {wire} arp off && ip link set {wire} address 02:00:00:00:00:02 && "
                f"ip neighbour replace {host} lladdr {nobody} dev {wire}"
            )
            undo = f"ip link set {wire} address {own.split()[2]} && ip link set {wire} arp on"
        else:
            rule = f"priority 100 iif {wire} blackhole"
            local = f"priority 99 iif lo to {subnet}.2 lookup main"
            back = f"priority 101 to {subnet}.2 blackhole"
            _run(f"ip rule add {local} && ip rule add {rule} && ip rule add {back}")
            undo = f"ip rule del {back} && ip rule del {rule} && ip rule del {local}"
        try:
            yield
        finally:
            _run(undo)
