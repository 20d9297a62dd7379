"""Deltas, slices, joint commits and history, on real servers that are killed and fill up."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from site_of_servers import MIB
from waiting import PATIENCE, wait_until

SHAPES = {"big": (301, 256), "cube": (9, 10, 64), "bias": (5,), "scalar": (), "none": (0, 3)}


class Model:
    """Weights of which each step changes a share of the elements."""

    def __init__(self, shapes=SHAPES):
        self.random = np.random.default_rng(0)
        self.weights = {
            name: np.array(self.random.integers(1, 999, shape), np.uint16)
            for name, shape in shapes.items()
        }
        self.bytes = sum(array.nbytes for array in self.weights.values())

    def step(self, share=0.01):
        for array in self.weights.values():
            array += self.random.random(array.shape) < share
        return {name: array.copy() for name, array in self.weights.items()}


def equal(a, b):
    return a.keys() == b.keys() and all(np.array_equal(a[name], b[name]) for name in a)


@contextlib.contextmanager
def traffic(site):
    """Gives a list that gets the payload that the servers received and sent meanwhile."""

    def count():
        status = site.status()
        return np.array(
            [sum(one[key] for one in status) for key in ("received_bytes", "sent_bytes")]
        )

    moved, before = [], count()
    yield moved
    moved += list(count() - before)


@pytest.fixture
def writer_of(sluice):
    """What sluice.torch.Publisher uses, for NumPy arrays."""

    def new_writer(client, keep=None, place=(0, 1)):
        writer = sluice._publishing.VersionWriter(client, "m", keep=keep, deltas=True)
        return lambda values, timeout=None: writer.publish(values, place, timeout)

    return new_writer


@pytest.fixture
def together():
    """Runs functions side by side, and returns their futures."""
    with ThreadPoolExecutor(8) as pool:
        yield lambda *calls: [pool.submit(call) for call in calls]


def own_slices(sluice, weights, writer, writers, axis):
    """Cuts along `axis` whatever has it. Every writer has all of the others."""
    slices = dict(weights)
    for name, array in weights.items():
        if array.ndim > axis:
            parts = np.array_split(array, writers, axis)
            offsets = [0] * array.ndim
            offsets[axis] = sum(part.shape[axis] for part in parts[:writer])
            slices[name] = sluice.Slice(parts[writer], offsets, array.shape)
    return slices


@pytest.mark.parametrize("servers", [1, 3])
@pytest.mark.parametrize("finds_changes", [True, False])
def test_only_changed_elements_travel(start_site, connect, writer_of, servers, finds_changes):
    site, model = start_site(servers), Model()
    client, reader = connect(site.addresses), connect(site.addresses)
    publish = writer_of(client) if finds_changes else lambda values: client.publish("m", values)
    publish(model.weights)
    have = reader.follow("m")
    for skipped in range(3):
        with traffic(site) as moved:
            for _ in range(skipped + 1):
                publish(model.step())
            have = reader.follow("m", have)
        assert equal(have, model.weights)
        assert moved[1] <= 0.025 * (skipped + 1) * model.bytes
        assert not finds_changes or moved[0] <= 0.025 * (skipped + 1) * model.bytes
    with traffic(site) as moved:
        publish(model.step(0.7))
        assert equal(reader.follow("m", have), model.weights)
    assert max(moved) <= model.bytes


def test_a_reader_with_an_unknown_base_gets_a_whole_version(start_site, connect):
    site, model = start_site(2), Model()
    client = connect(site.addresses)
    client.publish("m", model.weights)
    early, foreign = client.follow("m"), connect(site.addresses).follow("m")
    for _ in range(70):
        client.publish("m", model.step())
    assert equal(client.follow("m", early), model.weights)
    assert equal(connect(site.addresses).follow("m", foreign), model.weights)


def test_a_writer_whose_base_is_gone_sends_its_values(start_site, connect, writer_of, sluice):
    site, model = start_site(2), Model()
    client = connect(site.addresses)
    publish = writer_of(client)
    publish(model.weights)
    client.publish("m", Model().step(0.1))
    publish(model.step())
    assert equal(client.follow("m"), model.weights)
    for server in range(2):
        site.crash(server)
        with contextlib.suppress(sluice.AbortedError):
            publish(model.step())
        publish(model.step())
        assert equal(connect(site.addresses).follow("m"), model.weights)


def test_a_delta_that_misses_its_checksum_is_replaced_by_values(start_site, connect, sluice):
    site, model = start_site(2), Model()
    client = connect(site.addresses)
    writer = sluice._publishing.VersionWriter(client, "m", keep=2, deltas=True)
    first = model.step()
    writer.publish(first, (0, 1), None)
    writer._copies["big"][1][7, 7] += 1
    with traffic(site) as moved:
        assert writer.publish(model.step(), (0, 1), None) == 2
    assert moved[0] > model.bytes
    assert equal(client.follow("m"), model.weights)
    assert equal(client.follow("m", version=1), first)


def test_tied_weights_travel_once_and_can_be_untied(start_site, connect, writer_of):
    site, model = start_site(2), Model({"a": (200, 256)})
    client = connect(site.addresses)
    publish, a, other = writer_of(client), model.weights["a"], model.step(0.02)["a"]
    with traffic(site) as moved:
        publish({"a": a, "b": a})
        have = client.follow("m")
    assert moved == [model.bytes, model.bytes]
    assert [info.name for info in client.list("m")] == ["m/a", "m/b"]
    assert not np.shares_memory(have["a"], have["b"])
    for b in (a, other, a, a):
        model.step()
        publish({"a": a, "b": b})
        have = client.follow("m", have)
        assert equal(have, {"a": a, "b": b})
    assert equal(client.follow("m", names=["b"]), {"b": a})


def test_a_reader_takes_some_names_and_slices(start_site, connect, sluice):
    site, model = start_site(3), Model()
    client = connect(site.addresses)
    names = {"big": np.s_[90:-5, 3:200], "cube": np.s_[:, 4:5], "bias": np.s_[9:], "scalar": ()}
    have = None
    for step in range(3):
        client.publish("m", model.step())
        with traffic(site) as moved:
            have = client.follow("m", have, names=names)
        assert equal(have, {name: model.weights[name][index] for name, index in names.items()})
        assert moved[1] <= (0.03 if step else 1) * sum(array.nbytes for array in have.values())
    client.publish("m", model.step())
    moved_on = client.follow("m", have, names={"big": np.s_[89:-6, 3:200]})
    assert equal(moved_on, {"big": model.weights["big"][89:-6, 3:200]})
    with pytest.raises(sluice.NotFoundError, match='version 4 of "m" has no "bigg"'):
        client.follow("m", names=["bigg"])
    with pytest.raises(sluice.InvalidArgumentError, match=r'"bias".*no slice in 2 dimensions'):
        client.follow("m", names={"bias": np.s_[:, :]})
    with pytest.raises(sluice.InvalidArgumentError, match="a slice without a step"):
        client.follow("m", names={"bias": np.s_[::2]})


def test_readers_of_one_slice_share_one_encoding(start_site, connect):
    site, model = start_site(1, "--metrics-listen", "127.0.0.1:0"), Model({"w": (512, 512)})
    client, names = connect(site.addresses), {"w": np.s_[:, :100]}
    client.publish("m", model.weights)
    held = [client.follow("m", names=names) for _ in range(8)]
    client.publish("m", model.step())
    before = site.metric(0, "delta_encodings_total")
    for call in [client.start_follow("m", have, names=names) for have in held]:
        assert np.array_equal(call.wait()["w"], model.weights["w"][:, :100])
    assert site.metric(0, "delta_encodings_total") == before + 1


@pytest.mark.parametrize("axis", [0, 1])
def test_writers_commit_their_slices_together(
    start_site, connect, writer_of, together, sluice, axis
):
    site, model = start_site(2), Model({**SHAPES, "thin": (2, 2)})
    writers = [writer_of(connect(site.addresses), place=(i, 3)) for i in range(3)]
    reader, have = connect(site.addresses), None
    for version in range(1, 5):
        model.step()
        if version == 3:
            model.weights["big"][:100, :80] += 1
        parts = [own_slices(sluice, model.weights, i, 3, axis) for i in range(3)]
        parts[2]["own"] = np.full(2, version)
        with traffic(site) as moved:
            calls = together(*[lambda i=i, parts=parts: writers[i](parts[i]) for i in range(3)])
            assert [call.result() for call in calls] == [version] * 3
        assert moved[0] <= (1.001 if version % 2 else 0.026) * model.bytes
        have = reader.follow("m", have)
        assert equal(have, model.weights | {"own": np.full(2, version)})


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (
            {"offsets": [3], "size": 5},
            r'"w" from 2 writers: the slices \[0:4\] and \[3:8\] overlap',
        ),
        ({"offsets": [4], "size": 3}, "only 7 of the elements"),
        ({"offsets": [4], "size": 4, "dtype": "f8"}, r"float32 \[8\] for writer 0, but float64"),
        ({"offsets": [4], "size": 4, "writers": 3}, r"counts . writers, but another counts"),
    ],
)
def test_slices_that_do_not_fit_are_refused(start_site, connect, together, sluice, second, cause):
    site = start_site(1)
    a, b = connect(site.addresses), connect(site.addresses)
    first = {"w": sluice.Slice(np.zeros(4, "f4"), [0], [8])}
    values = np.zeros(second["size"], second.get("dtype", "f4"))
    other = {"w": sluice.Slice(values, second["offsets"], [8])}
    for call in together(
        lambda: a.publish("m", first, writers=2),
        lambda: b.publish("m", other, writer=1, writers=second.get("writers", 2)),
    ):
        with pytest.raises(sluice.InvalidArgumentError, match=cause):
            call.result()
    with pytest.raises(sluice.InvalidArgumentError, match=r"only \[0:4\] of \[8\]"):
        a.publish("m", first)
    assert a.list() == []


@pytest.mark.parametrize("victim", [0, 1])
def test_no_version_appears_if_a_writer_dies(start_site, connect, relay, together, sluice, victim):
    site, model = start_site(2, "--heartbeat-timeout", "1s"), Model({"w": (2048, 1024)})
    links = [relay(address) for address in site.addresses]
    clients = [connect(site.addresses, shared_memory=False) for _ in range(2)]
    clients[victim] = connect([link.address for link in links], shared_memory=False)

    def publish(writer, timeout=None):
        slices = own_slices(sluice, model.weights, writer, 2, 1)
        return clients[writer].publish("m", slices, writer=writer, writers=2, timeout=timeout)

    for writer in range(2):
        with pytest.raises(sluice.DeadlineExceededError, match=f"{1 - writer} of 2 did not begin"):
            publish(writer, timeout=0.1)
    links[1].stall(after_bytes=1 << 18)
    doomed, survivor = together(lambda: publish(victim, timeout=5), lambda: publish(1 - victim))
    wait_until(links[1].is_stalled)
    for link in links:
        link.close()
    with pytest.raises(sluice.AbortedError, match=f"writer {victim} was lost|lost touch"):
        survivor.result()
    assert clients[1 - victim].list() == []
    wait_until(lambda: sum(site.memory()) < MIB)
    clients[victim].close()
    assert doomed.exception() is not None
    clients[:] = connect(site.addresses), connect(site.addresses)
    assert [call.result() for call in together(lambda: publish(0), lambda: publish(1))] == [1, 1]
    assert equal(clients[0].follow("m"), model.weights)


def test_a_late_writer_does_not_join_the_next_step_of_another(
    start_site, connect, together, sluice
):
    site = start_site(1)
    clients = [connect(site.addresses), connect(site.addresses)]

    def publish(writer, step, timeout=None):
        own = {"w": sluice.Slice(np.full(1, step), [writer], [2])}
        return clients[writer].publish("m", own, writer=writer, writers=2, timeout=timeout)

    for step in (1, 3):
        with pytest.raises(sluice.DeadlineExceededError):
            publish(0, step, timeout=0.05)
        (ahead,) = together(lambda step=step: publish(0, step + 1))
        with pytest.raises(sluice.DeadlineExceededError, match="has given this publish up"):
            publish(1, step)
        assert publish(1, step + 1) == ahead.result()
        assert clients[0].follow("m")["w"].tolist() == [step + 1] * 2


def test_a_history_that_has_filled_the_servers_can_be_cut(start_site, connect, writer_of, sluice):
    site, model = start_site(2, "--max-memory", 8 * MIB), Model({"w": (2048, 1024)})
    client = connect(site.addresses, shared_memory=False)
    publish, versions = writer_of(client, keep=100), {}
    with pytest.raises(sluice.Error, match="--max-memory"):
        for _ in range(99):
            values = model.step(0.2)
            versions[publish(values)] = values
    client.keep_versions("m", 2)
    *_, older, before, newest = versions
    for version in (before, newest):
        assert equal(client.follow("m", version=version), versions[version])
    with pytest.raises(sluice.NotFoundError, match="is gone"):
        client.follow("m", version=older)
    assert client.publish("m", model.step()) == newest + 1


def test_a_writer_goes_on_as_soon_as_a_server_is_back(start_site, connect, writer_of, together):
    site, model = start_site(1), Model()
    publish = writer_of(connect(site.addresses))
    publish(model.weights)
    site.kill(0)
    (waiting,) = together(lambda: publish(model.step()))
    site.start(0)
    assert waiting.result() == 1
    assert equal(connect(site.addresses).follow("m"), model.weights)


def test_a_writer_that_is_refused_tells_the_others_why(start_site, connect, together, sluice):
    site = start_site(2, "--max-memory", 40 * MIB)
    a, b = connect(site.addresses), connect(site.addresses)
    for call in together(
        lambda: a.publish("m", {"small": np.zeros(3)}, writers=2),
        lambda: b.publish("m", {"large": np.zeros((1, 6 * MIB))}, writer=1, writers=2),
    ):
        with pytest.raises(sluice.Error, match="--max-memory"):
            call.result()
    assert a.list() == []


def test_history_costs_its_deltas_in_memory_and_on_disk(start_site, connect, writer_of, folder):
    site, model = start_site(2, folder=folder), Model({"w": (2048, 1024)})
    client = connect(site.addresses, shared_memory=False)
    # Left to itself, a server's first save may catch a version, which the next one must then keep.
    client.checkpoint()
    publish, versions = writer_of(client, keep=8), {}
    for version in range(1, 13):
        versions[version] = model.step()
        publish(versions[version])
    for restarts in range(3):
        client = connect(site.addresses, shared_memory=False)
        for version in (5, 12, 8):
            assert equal(client.follow("m", version=version), versions[version])
        wait_until(lambda: sum(site.memory()) < 1.35 * model.bytes)
        client.put("restarts", np.array(restarts))
        client.checkpoint(full=True)
        newest = sorted(folder.glob("*.ckpt"), key=lambda path: path.stat().st_mtime)[-2:]
        assert sum(path.stat().st_size for path in newest) < 1.2 * model.bytes
        site.crash(0, 1)


def test_a_rollback_is_a_new_version_that_followers_get_as_a_delta(start_site, connect, sluice):
    site, model = start_site(3), Model()
    client = connect(site.addresses)
    good = model.step() | {"gone": np.arange(3), "empty": np.zeros(0)}
    client.publish("m", good, keep=4)
    for _ in range(2):
        client.publish("m", model.step())
    have = client.follow("m")
    with traffic(site) as moved:
        assert client.roll_back("m", 1) == 4
        have = client.follow("m", have)
    assert equal(have, good)
    assert moved[0] == 0 and moved[1] < 0.06 * model.bytes
    assert equal(client.follow("m", have, version=3), model.weights)
    client.publish("m", model.step(), keep=2)
    with pytest.raises(sluice.NotFoundError, match="version 3 .* is gone; .* versions 4 to 5"):
        client.roll_back("m", 3)
    with pytest.raises(sluice.NotFoundError, match="no version 9; its newest is 5"):
        client.roll_back("m", 9)
    with pytest.raises(sluice.DeadlineExceededError, match="nobody published version 9"):
        client.follow("m", version=9, timeout=0.05)
    with pytest.raises(sluice.InvalidArgumentError, match="1 to 1000 versions"):
        client.publish("m", good, keep=1001)
    client.drop_scope("m")
    with pytest.raises(sluice.NotFoundError, match="dropped"):
        client.follow("m", version=4)
    wait_until(lambda: sum(site.memory()) < 16 << 10)


@pytest.mark.parametrize("servers", [1, 2])
def test_other_servers_and_export_read_the_newest_of_a_history(
    start_site, connect, folder, bin_dir, tmp_path, servers
):
    site, model = start_site(servers, folder=folder), Model()
    client = connect(site.addresses)
    for _ in range(3):
        model.step()
        client.publish("m", model.weights | {"tied": model.weights["big"]}, keep=3)
    site.stop()
    expected = model.weights | {"tied": model.weights["big"]}
    assert equal(connect(start_site(3, folder=folder).addresses).follow("m"), expected)
    exported = tmp_path / "m.safetensors"
    subprocess.run(
        [bin_dir / "sluice", "export", "--checkpoint-dir", folder, exported],
        check=True,
        timeout=PATIENCE,
    )
    assert exported.read_bytes().count(model.weights["big"].tobytes()) == 2


def test_a_full_server_takes_deltas_beside_a_frozen_follower(start_site, connect, writer_of, relay):
    site, model = start_site(1, "--max-memory", 48 * MIB), Model({"w": (16 * 1024, 1024)})
    client, link = connect(site.addresses, shared_memory=False), relay(site.addresses[0])
    publish = writer_of(client)
    publish(model.weights)
    follower = connect([link.address], shared_memory=False)
    link.stall(after_bytes=1 << 16)
    frozen = follower.start_follow("m")
    wait_until(link.is_stalled)
    for _ in range(2):
        publish(model.step())
    link.resume()
    assert equal(frozen.wait(), model.weights)
