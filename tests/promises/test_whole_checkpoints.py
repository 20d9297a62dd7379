"""After any kill, everything in a checkpoint reads as a version that once was whole."""

import fcntl
import itertools
import os
import subprocess
import threading

import numpy as np
import pytest
from jobs import repeatedly
from servers import build_preload
from site_of_servers import MIB
from waiting import wait_until

JOBS = {"store": [], "sync": ["--trainers", 1], "async": ["--trainers", 1, "--mode", "async"]}


def filled(value, rows=64):
    return np.full((rows, 64), value, np.float32)


def only_value(array):
    (value,) = np.unique(array)
    return value


def write(client, value):
    client.put("split", filled(value))
    client.publish("model", {"large": filled(value), "small": filled(value, 1)})


def read(client):
    model = client.follow("model")
    return only_value(client.get("split")), only_value(np.vstack(list(model.values())))


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.ckpt*")}


def train(sluice, client, steps):
    client.declare("w", np.zeros(4, np.float32), sluice.SGD(lr=1))
    for _ in range(client.resume().steps, steps):
        client.push({"w": np.ones(4, np.float32)})


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("killed", [(0,), (1,), (1, 2)], ids=str)
def test_a_variable_whose_part_is_lost_reads_as_at_the_checkpoint(
    start_site, connect, folder, job, killed
):
    site = start_site(3, *JOBS[job], folder=folder)
    client = connect(site.addresses)
    write(client, 1)
    client.checkpoint()
    for value in (2, 3):
        write(client, value)
    site.crash(*killed)
    reader = connect(site.addresses)
    assert read(reader) == (1, 1)
    # The next checkpoint is whole too, by itself and on another number of servers.
    if job != "sync":
        reader.checkpoint()
        site.kill(0, 1, 2)
        assert read(connect(start_site(2, *JOBS[job], folder=folder).addresses)) == (1, 1)


@pytest.mark.parametrize("killed", [0, 1])
def test_a_variable_that_was_small_or_absent_at_the_checkpoint_is_so_again(
    sluice, start_site, connect, folder, killed
):
    site = start_site(2, folder=folder)
    client = connect(site.addresses)
    client.put("grows", filled(1, 1))
    client.put("deleted", filled(1))
    client.checkpoint()
    client.put("grows", filled(2))
    client.put("new", filled(2))
    client.delete("deleted")
    site.crash(killed)
    client = connect(site.addresses)
    assert np.array_equal(client.get("grows"), filled(1, 1))
    with pytest.raises(sluice.NotFoundError):
        client.get("new")
    if "deleted" in [info.name for info in client.list()]:
        assert only_value(client.get("deleted")) == 1
    client.put("new", filled(3))
    assert only_value(client.get("new")) == 3


def test_the_version_that_is_fallen_back_to_outlasts_checkpoints_and_reviews(
    start_site, connect, folder
):
    site = start_site(3, "--metrics-listen", "127.0.0.1:0", folder=folder)
    with connect(site.addresses) as client:
        write(client, 1)
        client.checkpoint()
        write(client, 2)
    site.crash(1)
    client = connect(site.addresses)
    for reviews in (1, 2):
        wait_until(lambda reviews=reviews: site.requests(1, "review") >= 3 * reviews)
        client.checkpoint()
    assert read(client) == (1, 1)


@pytest.mark.parametrize("lost", range(3))
@pytest.mark.parametrize("offset", [1, 2])
def test_a_server_that_saved_a_version_which_is_lost_still_finds_a_whole_one(
    start_site, connect, folder, lost, offset
):
    site, later = start_site(3, folder=folder), (lost + offset) % 3

    def save_only(*indexes):
        for index in indexes:
            assert site.servers[index].stop() == 0
            site.start(index)

    def write_anew(value):
        with connect(site.addresses) as client:
            write(client, value)

    write_anew(1)
    save_only(0, 1, 2)
    write_anew(2)
    site.crash(lost)
    save_only(later)
    write_anew(3)
    save_only(*{0, 1, 2} - {later})
    write_anew(4)
    site.crash(later)
    assert read(connect(site.addresses)) == (1, 1)


@pytest.mark.parametrize("home", [0, 1])
def test_a_deletion_keeps_what_a_checkpoint_with_a_lost_version_falls_back_to(
    sluice, start_site, connect, folder, home
):
    site, names = start_site(2, folder=folder), "abcdef"

    def change(*values):
        with connect(site.addresses) as client:
            for name, value in itertools.product(names, values):
                client.delete(name) if value is None else client.put(name, filled(value))
            if values == (1,):
                client.checkpoint()

    change(1)
    change(2)
    site.crash(1 - home)
    assert site.servers[home].stop() == 0
    site.start(home)
    change(3, None)
    site.crash(home)
    client = connect(site.addresses)
    undone = [info.name for info in client.list()]
    assert undone and {only_value(client.get(name)) for name in undone} == {1}


@pytest.mark.parametrize("stopped", [0, 1])
@pytest.mark.parametrize("name", ["a", "b", "c", "d"])
def test_a_server_that_stops_before_a_runs_first_step_loses_no_put(
    sluice, start_site, connect, folder, stopped, name
):
    flags = ["--trainers", 1, "--drain-timeout", "0.1s"]
    site = start_site(2, *flags, folder=folder)
    with connect(site.addresses, rank=0) as client:
        train(sluice, client, 2)
    site.stop()
    site = start_site(2, *flags, folder=folder)
    with connect(site.addresses, rank=0) as client:
        client.put(name, filled(7, 1))
    assert site.servers[stopped].stop() == 0
    site.start(stopped)
    assert only_value(connect(site.addresses, rank=0).get(name)) == 7


def test_a_follower_goes_on_from_the_version_that_it_fell_back_to(start_site, connect, folder):
    for killed in (0, 1):
        site = start_site(2, folder=folder / str(killed))
        writer, weights = connect(site.addresses), filled(0)
        for version in (1, 2, 3):
            weights[version * 17] = version
            writer.publish("model", {"w": weights})
            if version == 1:
                writer.checkpoint()
        site.crash(killed)
        follower = connect(site.addresses)
        first = follower.follow("model")
        assert first.version == 1
        waiting = follower.start_follow("model", first)
        weights[5] = 4
        connect(site.addresses).publish("model", {"w": weights})
        assert np.array_equal(waiting.wait()["w"], weights)


def test_parts_count_as_changes_on_every_server(start_site, connect, folder):
    site = start_site(2, "--checkpoint-every", 1, folder=folder)
    client = connect(site.addresses)
    client.put("split", filled(0))
    client.checkpoint()
    before = np.array(site.saves())
    client.put("split", filled(1))
    wait_until(lambda: all(site.saves() > before))


def test_checkpoints_beside_a_writer_are_whole(start_site, connect, folder, sluice_command):
    site = start_site(3, folder=folder)
    writer, client = connect(site.addresses), connect(site.addresses)
    acknowledged, done = [0], threading.Event()

    def keep_writing():
        while not done.is_set():
            write(writer, acknowledged[-1] + 1)
            acknowledged.append(acknowledged[-1] + 1)

    write(writer, 0)
    thread = threading.Thread(target=keep_writing)
    thread.start()
    try:
        for _ in range(20):
            floor = acknowledged[-1]
            client.checkpoint()
            export = sluice_command(
                "export", folder / "all.safetensors", "--checkpoint-dir", folder
            )
            assert export.returncode == 0, export.stderr
    finally:
        done.set()
        thread.join()
    site.crash(0, 1, 2)
    assert min(read(connect(site.addresses))) >= floor


def test_earlier_versions_take_no_memory_and_leave_the_files(start_site, connect, folder):
    site = start_site(2, "--no-shared-memory", "--checkpoint-keep", 1, folder=folder)
    client = connect(site.addresses)
    client.put("split", filled(1, 16384))
    client.checkpoint()
    client.put("split", filled(2, 16384))
    assert sum(site.memory()) < 5 * MIB

    def size_of_next_checkpoint():
        client.checkpoint()
        return sum(map(len, files_in(folder).values()))

    wait_until(lambda: size_of_next_checkpoint() < 5 * MIB)


@pytest.mark.parametrize("killed", [0, 1])
def test_a_survivor_does_not_save_over_a_complete_checkpoint(
    sluice, start_site, connect, folder, killed
):
    site = start_site(2, "--trainers", 1, folder=folder)
    client = connect(site.addresses, rank=0)
    train(sluice, client, 5)
    write(client, 1)
    client.checkpoint()
    before = files_in(folder)
    write(client, 2)
    site.crash(killed)
    assert read(connect(site.addresses, rank=0)) == (1, 1)
    assert files_in(folder) == before


@pytest.mark.parametrize("name", ["a", "b", "c", "d"])
def test_what_one_server_took_after_the_steps_checkpoint_survives_a_stop(
    sluice, start_site, connect, folder, name
):
    site = start_site(2, "--trainers", 1, "--drain-timeout", "0.2s", folder=folder)
    with connect(site.addresses, rank=0) as client:
        train(sluice, client, 2)
        client.checkpoint()
        client.put(name, filled(7, 1))
    before = files_in(folder)
    site.stop()
    assert files_in(folder).items() >= before.items()
    client = connect(start_site(2, "--trainers", 1, folder=folder).addresses, rank=0)
    assert client.resume().steps == 2
    assert only_value(client.get(name)) == 7


def test_the_end_of_a_job_does_not_save_its_last_step_twice(sluice, start_site, connect, folder):
    flags = ["--trainers", 1, "--checkpoint-every", 3]
    site = start_site(2, *flags, folder=folder)
    with connect(site.addresses, rank=0) as client:
        train(sluice, client, 3)
        wait_until(lambda: all(site.saves()))
        before = {path: path.stat().st_ino for path in folder.glob("*.ckpt")}
        client.finish()
        client.wait_for_trainers()
    site.stop()
    assert {path: path.stat().st_ino for path in folder.glob("*.ckpt")} == before


@pytest.mark.parametrize("job", ["sync", "async"])
def test_a_folder_that_lacks_one_servers_files_is_refused_and_left_alone(
    sluice, start_site, connect, folder, bin_dir, job
):
    site = start_site(2, *JOBS[job], folder=folder)
    client = connect(site.addresses, rank=0)
    train(sluice, client, 2)
    client.checkpoint()
    site.kill(0, 1)
    for path in folder.glob("*server1of2.ckpt"):
        path.unlink()
    before = files_in(folder)
    flags = [*JOBS[job], "--checkpoint-dir", folder, "--server-index", 1, "--server-count", 2]
    command = [bin_dir / "pserver", "--listen", "127.0.0.1:0", *map(str, flags)]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=10)
    assert refused.returncode == 1
    assert "server1of2.ckpt" in refused.stderr
    assert files_in(folder) == before


def test_a_first_save_that_was_cut_short_starts_the_job_anew(sluice, start_site, connect, folder):
    site = start_site(2, "--trainers", 1, "--drain-timeout", "0.2s", folder=folder)
    train(sluice, connect(site.addresses, rank=0), 2)
    site.kill(1)
    assert site.servers[0].stop() == 0
    assert list(files_in(folder)) == ["run1-step2-server0of2.ckpt"]
    site = start_site(2, "--trainers", 1, folder=folder)
    assert connect(site.addresses, rank=0).resume().steps == 0
    assert "starts from nothing" in site.servers[0].log()


def test_a_replaced_server_does_not_say_that_steps_are_lost(sluice, start_site, connect, folder):
    site = start_site(2, "--trainers", 1, "--drain-timeout", "0.2s", folder=folder)
    train(sluice, connect(site.addresses, rank=0), 2)
    assert site.servers[1].stop() == 0
    site.start(1)
    assert connect(site.addresses, rank=0).resume().steps == 2
    assert all("from nothing" not in server.log() for server in site.servers)


FAILING_DISK = """
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern "C" ssize_t pread(int fd, void* out, size_t size, off_t offset) {
  static int failures = atoi(getenv("FAILURES"));
  const ssize_t got = ((decltype(pread)*)dlsym(RTLD_NEXT, "pread"))(fd, out, size, offset);
  if (got < 8 || memcmp(out, "SLUICECK", 8) != 0 || failures-- <= 0) return got;
  errno = atoi(getenv("ERROR"));
  return -1;
}
"""


@pytest.fixture(scope="module")
def failing_disk(tmp_path_factory):
    """Returns the environment in which the first reads of checkpoints fail with that errno."""
    library = build_preload(tmp_path_factory.mktemp("disk"), FAILING_DISK)
    return lambda error, times: (
        os.environ | {"LD_PRELOAD": str(library), "ERROR": str(error), "FAILURES": str(times)}
    )


@pytest.mark.parametrize("error", [5, 116], ids=["EIO", "ESTALE"])
def test_a_passing_error_of_the_disk_condemns_nothing(
    start_site, start_pserver, connect, folder, failing_disk, sluice_command, error
):
    site = start_site(1, folder=folder)
    client = connect(site.addresses)
    for value in (1, 2):
        client.put("w", filled(value))
        client.checkpoint()
    site.kill(0)
    before = files_in(folder)
    export = sluice_command(
        "export", folder / "w.safetensors", "--checkpoint-dir", folder, env=failing_disk(error, 3)
    )
    assert export.returncode == 0 and "run1-save2" in export.stderr, export.stderr
    server = start_pserver("--checkpoint-dir", folder, env=failing_disk(error, 3))
    assert only_value(connect([server.address]).get("w")) == 2
    assert files_in(folder) == before


def test_the_only_checkpoint_keeps_its_name_when_it_is_damaged(
    start_site, connect, folder, bin_dir
):
    site = start_site(1, folder=folder)
    connect(site.addresses).put("w", filled(1))
    site.stop()
    (path,) = folder.glob("*.ckpt")
    os.truncate(path, 100)
    command = [bin_dir / "pserver", "--listen", "127.0.0.1:0", "--checkpoint-dir", folder]
    assert "cut short" in subprocess.run(command, capture_output=True, text=True, timeout=10).stderr
    assert list(files_in(folder)) == [path.name]


@pytest.mark.parametrize("placed", [True, False])
def test_a_second_store_cannot_lock_out_one_that_has_not_written_yet(
    sluice, start_site, connect, folder, placed
):
    first, second = (start_site(1, folder=folder, placed=placed) for _ in range(2))
    with pytest.raises(sluice.Error, match="another server saves to"):
        connect(second.addresses).put("w", filled(2))
    client = connect(first.addresses)
    client.put("w", filled(1))
    client.checkpoint()


def test_trainers_wait_for_the_lock_of_a_dead_server(
    sluice, start_site, connect, folder, sluice_command
):
    folder.mkdir()
    with (folder / ".server0.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        site = start_site(1, "--trainers", 1, folder=folder)
        assert sluice_command("health", site.addresses[0]).returncode != 0
        with pytest.raises(sluice.Error, match=r"\.server0\.lock"):
            connect(site.addresses, rank=0, timeout=0.5)
        unlock = threading.Timer(0.5, fcntl.flock, (lock, fcntl.LOCK_UN))
        unlock.start()
        train(sluice, connect(site.addresses, rank=0), 1)
        unlock.join()
    assert sluice_command("health", site.addresses[0]).returncode == 0


@pytest.mark.parametrize("saves", [True, False])
@pytest.mark.parametrize("stalled", [0, 1])
def test_the_parts_of_a_writer_that_never_commits_are_freed(
    sluice, start_site, connect, relay, folder, saves, stalled
):
    site = start_site(
        2, "--no-shared-memory", "--heartbeat-timeout", "1s", folder=folder if saves else None
    )
    links = [relay(address) for address in site.addresses]
    writer, other = connect(link.address for link in links), connect(site.addresses)
    other.put("kept", filled(1))
    links[stalled].stall()
    put = writer.start_put({"run/step1": filled(2, 16384)})
    wait_until(lambda: site.status()[1 - stalled]["received_bytes"] >= 2 * MIB)
    links[1 - stalled].stall()
    wait_until(lambda: sum(site.memory()) < MIB)
    assert only_value(other.get("kept")) == 1
    # A writer that was only cut off must not commit what has been freed.
    for link in links:
        link.resume()
    with pytest.raises(sluice.AbortedError, match="write it again"):
        put.wait()
    assert [info.name for info in other.list()] == ["kept"]


def test_a_write_waits_for_the_memory_that_a_save_holds(start_site, connect, folder):
    """Two versions fit, and a save that is under way holds a third."""
    site = start_site(1, "--max-memory", 30 * MIB, "--checkpoint-dir", folder)
    writer, saver = (connect(site.addresses, shared_memory=False) for _ in range(2))
    value = np.zeros(3 << 20, np.float32)
    with repeatedly(saver.checkpoint):
        for version in range(1, 61):
            assert writer.put("w", value) == version
