"""A reader gets a whole step under its own number, within its timeout, and holds up nobody."""

import concurrent.futures
import threading

import numpy as np
import pytest
from jobs import repeatedly
from site_of_servers import MIB
from waiting import wait_until

IDS = np.arange(64)


def declare(sluice, client):
    client.declare("w", np.zeros((64, 64), np.float32), sluice.SGD(lr=1))
    client.declare_table("t", 4, sluice.SGD(lr=1), init_scale=0)
    rows = sluice.SelectedRows(IDS, np.ones((64, 4), np.float32))
    return {"w": np.ones((64, 64), np.float32), "t": rows}


READS = {
    "lookup": lambda client, **options: client.lookup("t", IDS, read_only=True, **options),
    "pull": lambda client, **options: client.pull(["w"], **options)["w"],
    "get": lambda client, **options: client.get("w", **options),
}


@pytest.mark.parametrize("read", READS)
def test_a_reader_waits_for_a_server_that_is_a_step_behind(
    sluice, start_site, connect, relay, read
):
    site = start_site(2, "--trainers", 1)
    slow = relay(site.addresses[1])
    trainer, reader = connect([site.addresses[0], slow.address], rank=0), connect(site.addresses)
    gradients = declare(sluice, trainer)
    slow.stall()
    push = trainer.start_push(gradients)
    wait_until(lambda: site.status()[0]["step"] == 1)
    with pytest.raises(sluice.DeadlineExceededError, match="different steps.*trainer 0"):
        READS[read](reader, timeout=1.5)
    threading.Timer(0.5, slow.resume).start()
    assert np.unique(READS[read](reader)).tolist() == [-1]
    push.wait()


def test_a_reader_is_told_when_the_servers_will_never_agree(sluice, start_site, connect, relay):
    site = start_site(2, "--trainers", 1, "--heartbeat-timeout", "1s")
    slow = relay(site.addresses[1])
    trainer = connect([site.addresses[0], slow.address], rank=0)
    gradients = declare(sluice, trainer)
    slow.stall()
    push = trainer.start_push(gradients)
    wait_until(lambda: site.status()[0]["step"] == 1)
    with pytest.raises(sluice.DataLossError, match="trainer 0"):
        READS["lookup"](connect(site.addresses))
    push.cancel()


@pytest.mark.parametrize("read", READS)
def test_a_reader_that_is_farther_from_one_server_than_a_step_gets_whole_steps(
    sluice, start_site, connect, relay, read
):
    site = start_site(2, "--trainers", 1)
    far = relay(site.addresses[1])
    trainer, reader = connect(site.addresses, rank=0), connect([site.addresses[0], far.address])
    gradients = declare(sluice, trainer)
    far.delay = 0.02
    with repeatedly(lambda: trainer.push(gradients)):
        for _ in range(3):
            assert len(np.unique(READS[read](reader))) == 1


def test_a_lookup_ends_at_its_clients_timeout_or_when_the_job_recovers(
    sluice, start_site, connect, folder
):
    site = start_site(2, "--trainers", 1, "--drain-timeout", "0.2s", folder=folder)
    trainer = connect(site.addresses, rank=0)
    trainer.push(declare(sluice, trainer))
    hasty, patient = connect(site.addresses, timeout=2), connect(site.addresses)
    for reader in (hasty, patient):
        READS["lookup"](reader)
    assert site.servers[1].stop() == 0
    site.start(1)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(READS["lookup"], patient, timeout=20)
        with pytest.raises(sluice.DeadlineExceededError):
            pool.submit(READS["lookup"], hasty).result(10)
        connect(site.addresses, rank=0)
        assert np.unique(waiting.result()).tolist() == [-1]


def test_a_first_lookup_names_the_server_that_it_waited_for(sluice, start_site, connect):
    site = start_site(1, "--trainers", 1)
    declare(sluice, connect(site.addresses, rank=0))
    reader = connect(site.addresses)
    with site.frozen(0), pytest.raises(sluice.DeadlineExceededError, match=site.addresses[0]):
        READS["lookup"](reader, timeout=0.05)


def test_overlapping_lookups_do_not_starve_steps(sluice, start_site, connect):
    site = start_site(1, "--trainers", 1, "--threads", 4, "--heartbeat-timeout", "2s")
    trainer, reader = connect(site.addresses, rank=0), connect(site.addresses)
    gradients, many = declare(sluice, trainer), np.arange(100_000)
    with repeatedly(*[lambda: reader.lookup("t", many, read_only=True)] * 6):
        for _ in range(5):
            trainer.push(gradients, timeout=30)
    assert np.unique(READS["lookup"](reader)).tolist() == [-5]


def test_an_asynchronous_value_carries_its_own_version(sluice, start_site, connect):
    site = start_site(1, "--trainers", 1, "--mode", "async")
    trainer, reader = connect(site.addresses, rank=0), connect(site.addresses)
    gradient = np.ones(1 << 19, np.float32)
    trainer.declare("w", np.zeros_like(gradient), sluice.SGD(lr=1))
    with repeatedly(lambda: trainer.push({"w": gradient})):
        for _ in range(100):
            get = reader.start_get(["w"])
            steps = -get.wait()["w"][0]
            assert get._call.version("w") == steps + 1


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_trainer_with_another_order_is_refused_though_it_connected_first(
    sluice, start_site, connect, mode
):
    site = start_site(2, "--trainers", 2, "--mode", mode, "--step-timeout", "3s", placed=False)
    first, second = connect(site.addresses, rank=0), connect(site.addresses[::-1], rank=1)
    first.declare("w", np.zeros(2, np.float32), sluice.SGD())
    with pytest.raises(sluice.Error, match="same order"):
        second.declare("w", np.zeros(2, np.float32), sluice.SGD())


def test_a_writer_with_another_order_is_refused_by_a_server_that_has_no_data_yet(
    sluice, start_site, connect
):
    site = start_site(2, placed=False)
    first, second = connect(site.addresses), connect(site.addresses[::-1])
    first.put("w", np.zeros(2))
    first.list()
    with pytest.raises(sluice.Error, match="same order"):
        second.put("w", np.ones(2))


@pytest.mark.parametrize("read", ["slice", "rows", "many rows"])
def test_a_read_waits_while_the_server_makes_room_for_a_write(
    sluice, start_site, connect, relay, read
):
    flags = ["--max-memory", "64MiB", "--no-shared-memory", "--trainers", 1, "--mode", "async"]
    site = start_site(1, *flags)
    writer, reader, link = connect(site.addresses), connect(site.addresses), relay(*site.addresses)
    value = np.arange(64, dtype="f").reshape(8, 8)
    writer.publish("model", {"w": value})
    writer.put("large", np.ones(32 * MIB, "u1"))
    trainer = connect([link.address], rank=0)
    trainer.declare_table("t", 1, sluice.SGD())
    ids = np.arange(100_000 if read == "many rows" else 4)
    rows = trainer.lookup("t", ids)
    # The server gives this answer some time to leave before it refuses a write.
    link.stall(after_bytes=1 << 16)
    trainer.start_get(["large"])
    wait_until(link.is_stalled)
    for _ in range(3):
        write = writer.start_put({"more": np.ones(40 * MIB, "u1")})
        while not write.done():
            if read == "slice":
                cut = reader.follow("model", names={"w": np.s_[2:, 3:]})
                assert np.array_equal(cut["w"], value[2:, 3:])
            else:
                assert np.array_equal(reader.lookup("t", ids, read_only=True), rows)
        with pytest.raises(sluice.Error, match="--max-memory"):
            write.wait()
    link.resume()
