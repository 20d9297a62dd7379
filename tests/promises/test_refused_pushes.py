"""A refused push changes nothing on any server, and the same client can push again."""

import numpy as np
import pytest
from jobs import MODES, job_flags, ones_for
from site_of_servers import MIB, rows_of_shard

NAMES = [f"w{i}" for i in range(6)]
# Each shard of a table of width 4 then has room for 4 rows.
FOUR_ROWS_A_SHARD = 256 * 44 * 4


def declare(sluice, client, width=4, **table):
    for name in NAMES:
        client.declare(name, np.zeros(2, np.float32), sluice.SGD(lr=1))
    client.declare_table("t", width, sluice.SGD(lr=1), init_scale=0, **table)
    return {name: np.ones(2, np.float32) for name in NAMES}


def weights(client):
    return {float(value[0]) for value in client.start_get(NAMES).wait().values()}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("full", [0, 1])
def test_a_push_that_one_server_has_no_row_for(sluice, start_site, connect, mode, full):
    site = start_site(2, *job_flags(mode))
    client = connect(site.addresses, rank=0)
    dense = declare(sluice, client, max_bytes=FOUR_ROWS_A_SHARD)
    *fitting, extra = rows_of_shard(full, 5)
    client.push(dense | {"t": ones_for(sluice, fitting)})
    with pytest.raises(sluice.Error, match="the table is full") as refusal:
        client.push(dense | {"t": ones_for(sluice, [extra, *fitting])})
    assert "taken" not in str(refusal.value)
    reader = connect(site.addresses)
    assert weights(reader) == {-1}
    client.push(dense | {"t": ones_for(sluice, fitting)})
    assert weights(reader) == {-2}
    assert np.unique(reader.get("t").values).tolist() == [-2]


@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize("full", [0, 1])
def test_a_push_that_one_server_has_no_memory_for(sluice, start_site, connect, mode, full):
    site = start_site(2, *job_flags(mode), "--max-memory", "32MiB", "--no-shared-memory")
    client = connect(site.addresses, rank=0)
    dense = declare(sluice, client, width=64)
    connect([site.addresses[full]]).put("ballast", np.zeros(20 * MIB, np.uint8))
    taken = 0
    with pytest.raises(sluice.Error, match="--max-memory") as refusal:
        for taken in range(100):
            rows = range(taken * 8000, (taken + 1) * 8000)
            client.push(dense | {"t": ones_for(sluice, rows, 64)})
    assert "taken" not in str(refusal.value)
    reader = connect(site.addresses)
    assert taken > 0 and weights(reader) == {-taken}
    assert [info.shape[0] for info in reader.list() if info.name == "t"] == [taken * 8000]
    client.push(dense | {"t": ones_for(sluice, range(100), 64)})
    assert weights(reader) == {-taken - 1}
    assert max(site.memory()) <= 32 * MIB


def test_a_geo_exchange_that_is_refused_is_sent_again(sluice, start_site, connect):
    site = start_site(2, *job_flags("geo"), "--max-memory", "32MiB", "--no-shared-memory")
    client, tool = connect(site.addresses, rank=0), connect(site.addresses[:1])
    tool.put("ballast", np.zeros(20 * MIB, np.uint8))
    gradient = {"w": np.ones(4 * MIB, np.float32)}
    client.declare("w", np.zeros_like(gradient["w"]), sluice.SGD(lr=1))
    client.push(gradient)
    with pytest.raises(sluice.Error, match="--max-memory"):
        client.push(gradient)
    tool.delete("ballast")
    client.push(gradient)
    client.finish()
    assert np.unique(client.get("w")).tolist() == [-2]


@pytest.mark.parametrize("servers", [1, 2])
def test_two_pushes_that_fit_only_apart_do_not_end_the_job(
    sluice, start_site, connect, folder, servers
):
    site = start_site(servers, *job_flags("sync", 2), folder=folder)
    first, second = (connect(site.addresses, rank=rank) for rank in range(2))
    for client in (first, second):
        declare(sluice, client, max_bytes=FOUR_ROWS_A_SHARD)
    rows = rows_of_shard(1, 6)
    waiting = first.start_push({"t": ones_for(sluice, rows[:3])})
    while not all(status["trainers"][0]["steps"] for status in site.status()):
        assert not waiting.done(), waiting.wait()
    with pytest.raises(sluice.Error, match="the table is full"):
        second.push({"t": ones_for(sluice, rows[3:])})
    with pytest.raises(sluice.Error, match="the table is full"):
        second.lookup("t", np.array(rows[3:]))
    second.push({"t": ones_for(sluice, rows[:4])})
    waiting.wait()
    first.checkpoint()
    assert second.lookup("t", np.array(rows[:4]))[:, 0].tolist() == [-1, -1, -1, -0.5]


@pytest.mark.parametrize("mode", MODES[:2])
def test_only_a_push_beyond_its_room_takes_a_second_round_trip(sluice, start_site, connect, mode):
    site = start_site(2, *job_flags(mode), "--metrics-listen", "127.0.0.1:0")
    client = connect(site.addresses, rank=0)
    dense = declare(sluice, client, width=64)
    for step in range(20):
        client.push(dense | {"t": ones_for(sluice, range(step * 99, step * 150 + 9), 64)})
    assert site.requests(0, "confirm") == 0
    large = dense | {"t": ones_for(sluice, range(40000), 64)}
    client.push(large)
    held = site.requests(0, "confirm")
    assert held > 0
    for _ in range(3):
        client.push(large)
    assert site.requests(0, "confirm") <= 2
    assert weights(client) == {-24}


@pytest.mark.parametrize("mode", MODES)
def test_a_push_whose_read_is_refused_is_not_taken(sluice, start_site, connect, mode):
    client = connect(start_site(2, *job_flags(mode)).addresses, rank=0)
    dense = declare(sluice, client)
    with pytest.raises(sluice.InvalidArgumentError, match="it is a table"):
        client.push_pull(dense, ["t"])
    with pytest.raises(sluice.InvalidArgumentError, match='"w0"'):
        client.push_pull(dense, ["w0"], out={"w0": np.zeros(3, np.float32)})
    client.push(dense)
    assert weights(client) == {-1}
