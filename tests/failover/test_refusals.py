"""Who may not join or use a cluster. These need no Python module."""

import subprocess

import pytest
from raw_client import Door, Refused
from servers import free_port
from servers_of_cluster import TOKEN
from waiting import PATIENCE, wait_until


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--backups 1", "--backups needs --cluster"),
        ("--advertise a:1", "--advertise needs --cluster"),
        ("--cluster map --backups 2", "0 or 1"),
        ("--cluster map --backups 1 --server-index 0 --server-count 1", "at least 2 servers"),
        ("--cluster map --partitions 257", "--partitions must be between"),
        ("--cluster map --failover-timeout 1ms", "at least 100ms"),
        ("--cluster map --etcd-ca ca.pem", "--etcd-ca"),
        ("--cluster http://127.0.0.1:1", "neither a folder nor etcd://"),
        ("--cluster etcd:/127.0.0.1:1/job", "neither a folder nor etcd://"),
        ("--cluster etcd://", "lacks a prefix"),
        ("--cluster file/map", "file/map"),
        ("--cluster map --serve --checkpoint-dir .", "only reads"),
    ],
)
def test_flags_that_make_no_cluster_are_refused(bin_dir, tmp_path, flags, cause):
    (tmp_path / "file").touch()
    command = [bin_dir / "pserver", "--listen", "127.0.0.1:0", *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode != 0 and cause in done.stderr, done.stderr


def test_a_server_with_other_flags_does_not_join(new_cluster):
    cluster = new_cluster()
    cluster.begin(1, "--trainers", 2)
    stranger = cluster.start_server("--trainers", 3)
    assert stranger.wait() != 0
    assert "--trainers 2" in stranger.log() and "the same flags" in stranger.log()
    assert len(cluster.map()["servers"]) == 1


def test_a_wrong_list_is_named_and_does_not_keep_the_cluster_from_forming(
    new_cluster, start_pserver, tmp_path
):
    (token_file := tmp_path / "token").write_text(TOKEN)
    cluster = new_cluster("--backups", 1)
    both, typo = ",".join(cluster.begin(2)), f"127.0.0.1:{free_port()}"

    def listing(servers, timeout):
        return cluster.run("ls", "--servers", servers, "--timeout", timeout)

    assert "a client lists, at least 2" in listing(cluster.addresses[0], "3s")[1]
    assert f"answers at {typo}" in listing(f"{both},{typo}", "3s")[1]
    assert listing(both, PATIENCE) == (0, "")
    stranger = start_pserver("--cluster", tmp_path / "another", "--token-file", token_file)
    assert "different clusters" in listing(f"{stranger.address},{both}", "3s")[1]


def test_the_map_of_a_job_that_crashed_is_named(new_cluster):
    cluster = new_cluster()
    (old,) = cluster.begin(1)
    assert cluster.run("ls", "--servers", old)[0] == 0
    cluster.close()
    server = cluster.start_server()
    wait_until(lambda: f"servers do not answer, such as {old}" in server.log())


def test_clients_that_cannot_follow_the_map_are_refused_by_name(new_cluster):
    (address,) = new_cluster().begin(1)
    door = Door(address, TOKEN)
    with pytest.raises(Refused, match=r"UNIMPLEMENTED.*in a cluster.*release 1"):
        door.greet()
    with pytest.raises(Refused, match=r"UNIMPLEMENTED.*in a cluster.*Fluid"):
        door.fluid("GetVariable", varname="w")


def test_a_read_only_token_can_neither_resize_nor_feed_a_backup(new_cluster, tmp_path):
    (tmp_path / "reader").write_text("token-of-a-reader")
    cluster = new_cluster("--read-token-file", tmp_path / "reader")
    (address,) = cluster.begin(1)
    door, able = (
        Door(address, "token-of-a-reader"),
        {"version": "test", "capabilities": ["clusters"]},
    )
    with pytest.raises(Refused, match="PERMISSION_DENIED"):
        door.greet(watches=True, **able).ask(resize={"server": 1, "remove": True})
    with pytest.raises(Refused, match="PERMISSION_DENIED"):
        door.greet(feed={"copy": 1}, **able)
