"""EmbeddingDict gives what its modules would, in one round trip, also with prefetch."""

import copy
import itertools
import pickle
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from waiting import wait_until

ROWS = 40
REQUESTS = r'sluice_request_duration_seconds_count{op="train"}'
BYTES_SENT = r'sluice_sent_bytes_total{op="train"}'
BAGS = {
    "sum": {"mode": "sum"},
    "mean": {"mode": "mean"},
    "max": {"mode": "max"},
    "padded": {"mode": "mean", "padding_idx": 2},
    "weighted": {"mode": "sum", "padding_idx": 1},
    "ended": {"mode": "sum", "include_last_offset": True},
    "square": {"mode": "sum"},
    "single": {"mode": "mean"},
    "empty": {"mode": "mean"},
}


@pytest.fixture
def twins(sluice, torch):
    """Makes an EmbeddingDict of every kind of table, and the same of PyTorch's modules."""

    def make(device="cpu", **pooling):
        def modules(layers, **own):
            bags = {
                name: layers.EmbeddingBag(
                    ROWS, 3 + i % 2, **options, **own if name != "max" else {}
                )
                for i, (name, options) in enumerate(BAGS.items())
            }
            return {"word": layers.Embedding(ROWS, 3, padding_idx=0), **bags}

        torch.manual_seed(0)
        plain = torch.nn.ModuleDict(modules(torch.nn)).to(device)
        tables = sluice.torch.EmbeddingDict(modules(sluice.torch, **pooling)).to(device)
        tables.load_state_dict(plain.state_dict())
        return tables, plain

    return make


def batch_of(torch, seed, device="cpu"):
    numbers = torch.Generator().manual_seed(seed)

    def ids(*shape):
        return torch.randint(9, shape, generator=numbers).to(device)

    def offsets(*values):
        return torch.tensor(values, device=device)

    return {
        "word": (ids(2, 3),),
        "sum": (ids(9), offsets(0, 4, 4, 8)),
        "mean": (ids(7).int(), offsets(0, 0, 5, 7).int()),
        "max": (ids(6), offsets(0, 2)),
        "padded": (ids(20), offsets(0, 1, 2, 3, 9)),
        "weighted": (ids(4, 5), None, torch.rand(4, 5, generator=numbers).to(device)),
        "ended": (ids(8), offsets(0, 3, 8)),
        "square": (ids(3, 4).t(),),
        "single": (ids(5, 1),),
        "empty": (ids(0), offsets(0, 0)),
    }


def called(modules, batch):
    return {name: modules[name](*arguments) for name, arguments in batch.items()}


def loss_of(results):
    return sum((rows + i).sin().sum() for i, rows in enumerate(results.values()))


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("servers", "how"), [(1, "here"), (3, "here"), (3, "prefetch"), (1, "pooled"), (3, "pooled")]
)
def test_every_kind_of_table_learns_as_in_pytorch(
    sluice, torch, serve, twins, device, servers, how
):
    tables, plain = twins(device, pool_on_servers=how == "pooled")
    client = serve(servers, trainers=1)(rank=0)
    own = sluice.torch.Optimizer(tables, sluice.SGD(0.1), client=client)
    theirs = torch.optim.SGD(plain.parameters(), 0.1)
    for seed in range(4):
        results, expected = (
            tables(batch_of(torch, seed, device)),
            called(plain, batch_of(torch, seed, device)),
        )
        if how == "prefetch":
            tables.prefetch(batch_of(torch, seed + 1, device))
        assert list(results) == list(plain)
        torch.testing.assert_close(results, expected)
        step(own, loss_of(results))
        step(theirs, loss_of(expected))
    torch.testing.assert_close(dict(tables.state_dict()), dict(plain.state_dict()))
    batch = batch_of(torch, 9, device)
    for one in (
        copy.deepcopy(tables),
        pickle.loads(pickle.dumps(tables)),
        sluice.torch.to_plain(tables),
    ):
        torch.testing.assert_close(one(batch), called(plain, batch))


@pytest.mark.parametrize("mode", ["async", "ssp", "geo"])
def test_prefetch_and_pooling_work_in_the_other_modes(sluice, torch, serve, twins, mode):
    tables, plain = twins(pool_on_servers=True)
    own = sluice.torch.Optimizer(
        tables, sluice.SGD(0.1), client=serve(trainers=1, mode=mode)(rank=0)
    )
    theirs = torch.optim.SGD(plain.parameters(), 0.1)
    for seed in range(3):
        results = tables(batch_of(torch, seed))
        tables.prefetch(batch_of(torch, seed + 1))
        step(own, loss_of(results))
        step(theirs, loss_of(called(plain, batch_of(torch, seed))))
    torch.testing.assert_close(dict(tables.state_dict()), dict(plain.state_dict()))


@pytest.mark.parametrize("pooled", [False, True])
def test_a_result_that_the_loss_does_not_use_leaves_its_table_alone(
    sluice, torch, client, twins, pooled
):
    tables, plain = twins(pool_on_servers=pooled)
    optimizer = sluice.torch.Optimizer(tables, sluice.AdamW(0.1, weight_decay=0.5), client=client)
    tables["mean"].requires_grad_(False)
    results = tables(batch_of(torch, 0))
    assert not results["mean"].requires_grad
    # Writing to one result must not spoil what autograd has saved of another.
    loss = results["sum"].square().sum()
    step(optimizer, loss + results["square"].relu_().sum() + results["word"].mul_(2).sum())
    moved = {name for name in plain if not torch.equal(tables[name].weight, plain[name].weight)}
    assert moved == {"sum", "square", "word"}


def test_weights_that_learn_get_their_gradient(sluice, torch, client, twins):
    tables, plain = twins(pool_on_servers=True)
    _optimizer = sluice.torch.Optimizer(tables, sluice.SGD(), client=client)
    gradients = []
    for look_up in (tables, lambda batch: called(plain, batch)):
        arguments = batch_of(torch, 0)["weighted"]
        arguments[2].requires_grad_()
        loss_of(look_up({"weighted": arguments})).backward()
        gradients.append(arguments[2].grad)
    torch.testing.assert_close(*gradients)


def test_a_pooled_gradient_can_be_clipped_and_added_to(sluice, torch, client, twins, device):
    tables, plain = twins(device, pool_on_servers=True)
    own = sluice.torch.Optimizer(tables, sluice.SGD(1), client=client)
    theirs = torch.optim.SGD(plain.parameters(), 1)
    for model, optimizer, look_up in (
        (tables, own, tables),
        (plain, theirs, lambda b: called(plain, b)),
    ):
        for batches in (1, 2):
            optimizer.zero_grad()
            for seed in range(batches):
                loss_of(look_up(batch_of(torch, seed, device))).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    torch.testing.assert_close(dict(tables.state_dict()), dict(plain.state_dict()))


def metric(server, pattern):
    with urllib.request.urlopen(f"http://127.0.0.1:{server.metrics_port}/metrics") as page:
        return sum(map(float, re.findall(rf"^{pattern} (\S+)$", page.read().decode(), re.M)))


@pytest.fixture
def counted(sluice):
    """A server with metrics, and its trainer."""
    with (
        sluice.Server(trainers=1, metrics_listen="127.0.0.1:0") as server,
        sluice.Client(server.address, rank=0) as client,
    ):
        yield server, client


def test_all_tables_take_one_request(sluice, torch, twins, counted):
    server, client = counted
    tables, _ = twins(pool_on_servers=True)
    _optimizer = sluice.torch.Optimizer(tables, sluice.SGD(), client=client)
    before = metric(server, REQUESTS)
    tables(batch_of(torch, 0))
    assert metric(server, REQUESTS) == before + 1


def test_a_very_large_lookup_travels_in_halves(sluice, torch, counted, monkeypatch):
    monkeypatch.setattr(sluice.torch._fetch, "_HALVED_FROM", 8)
    server, client = counted
    tables = sluice.torch.EmbeddingDict({name: sluice.torch.Embedding(None, 2) for name in "abc"})
    _optimizer = sluice.torch.Optimizer(tables, sluice.SGD(), client=client)
    before, ids = metric(server, REQUESTS), torch.arange(3)
    rows = tables(dict.fromkeys(tables, ids))
    assert metric(server, REQUESTS) == before + 2
    for name in tables:
        assert client.has_rows(name, ids).all()
        assert torch.equal(rows[name], client.lookup(name, ids, read_only=True))


def test_after_a_prefetch_only_changed_rows_travel(sluice, torch, counted, device):
    server, client = counted
    width = 256
    tables = sluice.torch.EmbeddingDict({"t": sluice.torch.Embedding(None, width)})
    optimizer = sluice.torch.Optimizer(tables, sluice.SGD(1), client=client)
    now, coming = torch.arange(0, 1000, device=device), torch.arange(900, 1900, device=device)
    loss = tables({"t": now})["t"].sum()
    before = metric(server, BYTES_SENT)
    tables.prefetch({"t": coming})
    wait_until(lambda: metric(server, BYTES_SENT) >= before + 1000 * 4 * width)
    before = metric(server, BYTES_SENT)
    step(optimizer, loss)
    client.set_rows("t", [1500], torch.ones(1, width))
    client.delete_rows("t", [900])
    rows = tables({"t": coming.clone()})["t"]
    assert 100 * 4 * width <= metric(server, BYTES_SENT) - before < 110 * 4 * width
    assert torch.equal(rows, client.lookup("t", coming, read_only=True))


def test_rows_that_a_step_changes_come_with_it_and_are_then_only_confirmed(
    sluice, torch, counted, device
):
    server, client = counted
    tables = sluice.torch.EmbeddingDict({"t": sluice.torch.Embedding(None, 8)})
    optimizer = sluice.torch.Optimizer(tables, sluice.SGD(1), client=client)
    coming = torch.arange(5, 15, device=device)
    loss = tables({"t": torch.arange(10, device=device)})["t"].sum()
    tables.prefetch({"t": coming})
    step(optimizer, loss)
    expected = client.lookup("t", coming, read_only=True)
    before = [metric(server, name) for name in (BYTES_SENT, REQUESTS)]
    assert torch.equal(tables({"t": coming})["t"], expected)
    assert [metric(server, name) for name in (BYTES_SENT, REQUESTS)] == [before[0], before[1] + 1]
    assert client.get("t").rows.tolist() == [*range(15)]


def test_a_row_that_gets_its_prefetched_value_back_is_not_stale(sluice, torch, client, device):
    tables = sluice.torch.EmbeddingDict({"t": sluice.torch.Embedding(9, 2, init_scale=0)})
    optimizer = sluice.torch.Optimizer(tables, sluice.SGD(1), client=client)
    batch = {"t": torch.arange(9, device=device)}
    loss = tables(batch)["t"].sum()
    tables.prefetch(batch)
    step(optimizer, loss)
    assert client.lookup("t", [3]).tolist() == [[-1, -1]]
    client.set_rows("t", [3], torch.zeros(1, 2))
    assert tables(batch)["t"][:, 0].tolist() == [-1, -1, -1, 0, -1, -1, -1, -1, -1]


@pytest.mark.parametrize("height", [0, 1, 50_000])
@pytest.mark.parametrize("lengths", [[0], [1], [3000], [0, 7, 0, 5, 0], [40_000, 1, 90_000]])
def test_ids_are_numbered_list_by_list(sluice, torch, client, device, height, lengths):
    torch.manual_seed(0)
    ids = (max(height, 1) ** torch.rand(sum(lengths)) - 1).long().clamp(0, max(height - 1, 0))
    if not height:
        ids = torch.randint(-999, 999, ids.shape) * ((1 << 53) + 1)
    found = sluice.torch._numbering.number(ids.to(device), lengths, height, client)
    distinct = [found.ids_of(index) for index in range(len(lengths))]
    assert [one.sort().values.tolist() for one in distinct] == [
        one.unique().tolist() for one in ids.split(lengths)
    ]
    assert found.counts == [len(one) for one in distinct]
    places = found.places.cpu()
    assert torch.equal(torch.cat(distinct)[places], ids)
    assert torch.equal(found.order.cpu(), places.sort(stable=True).indices)
    assert found.starts.diff().tolist() == places.bincount().tolist() and found.starts[0] == 0


def test_a_prefetch_is_not_taken_for_ids_that_were_overwritten(sluice, torch, client):
    tables = sluice.torch.EmbeddingDict({"t": sluice.torch.Embedding(9, 2)})
    _optimizer = sluice.torch.Optimizer(tables, sluice.SGD(), client=client)
    ids = torch.tensor([1, 99])
    tables.prefetch({"t": ids})
    with pytest.raises(sluice.InvalidArgumentError, match="row 99 is outside height 9"):
        tables({"t": ids})
    ids[1] = 2
    tables.prefetch({"t": ids})
    ids.numpy()[:] = [3, 4]
    assert torch.equal(tables({"t": ids})["t"], client.lookup("t", ids))
    assert client.get("t").rows.tolist() == [3, 4]


@pytest.mark.parametrize("wire_dtype", ["float32", "bfloat16"])
def test_prefetch_changes_no_bit_with_admission_and_eviction(
    sluice, torch, serve, device, wire_dtype
):
    options = {
        "admits": {"admit_after": 3},
        "idles": {"evict_after_idle_steps": 2},
        "fills": {"max_bytes": 256 * 150, "when_full": "evict", "admit_after": 2},
    }

    def batch(rank, number):
        numbers = torch.Generator().manual_seed(100 * rank + number)
        ids = (3000 ** torch.rand(3, 150, 4, generator=numbers)).long().to(device)
        return dict(zip(options, ids, strict=True))

    def train(client, ahead):
        bags = {
            n: sluice.torch.EmbeddingBag(None, 4, init_scale=1, **o) for n, o in options.items()
        }
        tables, seen = sluice.torch.EmbeddingDict(bags), []
        optimizer = sluice.torch.Optimizer(tables, sluice.Adam(0.1), client=client)
        for number in range(12):
            results = tables(batch(client.rank, number))
            if ahead:
                tables.prefetch(batch(client.rank, number + ahead))
            seen += [rows.tolist() for rows in results.values()]
            step(optimizer, loss_of(results))
        optimizer.finish()
        return seen, [(t.rows.tolist(), t.values.tolist()) for t in map(client.get, options)]

    def job(ahead):
        connect = serve(trainers=2, step_timeout=30)
        clients = [connect(rank=rank, wire_dtype=wire_dtype) for rank in range(2)]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(train, clients, [ahead] * 2))

    expected = job(0)
    drawn = {
        id for r in (0, 1) for n in range(12) for id in batch(r, n)["idles"].flatten().tolist()
    }
    assert all(0 < len(ids) < len(drawn) for ids, _ in expected[0][1])
    assert job(1) == expected
    assert job(2) == expected


def test_pooling_on_the_servers_gives_the_same_gradients_on_any_number(
    sluice, torch, serve, device
):
    ids = (
        (5000 ** torch.rand(600, 40, generator=torch.Generator().manual_seed(0))).long().to(device)
    )
    factors, tables = torch.rand(600, 20, device=device), []
    for servers, pooled in ((1, True), (3, True), (2, False)):
        client = serve(servers, trainers=1, threads=4)(rank=0)
        bag = sluice.torch.EmbeddingBag(None, 20, mode="sum", pool_on_servers=pooled, name="t")
        optimizer = sluice.torch.Optimizer(bag, sluice.Adagrad(0.1), client=client)
        for _ in range(2):
            step(optimizer, (bag(ids) * factors).sum())
        torch.testing.assert_close(bag(ids), client.lookup("t", ids).sum(1))
        tables.append(client.get("t", device="cpu").values)
    assert torch.equal(tables[0], tables[1])
    torch.testing.assert_close(tables[0], tables[2])


def test_a_pooled_gradient_with_nan_changes_nothing(sluice, torch, serve, twins):
    for servers in (1, 2):
        tables, plain = twins(pool_on_servers=True)
        optimizer = sluice.torch.Optimizer(
            tables, sluice.SGD(), client=serve(servers, trainers=1)(rank=0)
        )
        results = tables(batch_of(torch, 0))
        with pytest.raises(sluice.InvalidArgumentError, match='"single".*NaN'):
            step(optimizer, loss_of(results) + results["single"].sum() * torch.nan)
        torch.testing.assert_close(dict(tables.state_dict()), dict(plain.state_dict()))


class Jagged:
    """The methods of TorchRec's KeyedJaggedTensor that an EmbeddingDict calls."""

    def __init__(self, torch, bags, inverse=None):
        lengths = [len(bag) for some in bags.values() for bag in some]
        values = torch.tensor([id for some in bags.values() for bag in some for id in bag])
        self.keys, self.values = lambda: list(bags), lambda: values
        self.offsets = lambda: torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        self.length_per_key = lambda: [sum(map(len, some)) for some in bags.values()]
        self.stride_per_key = lambda: list(map(len, bags.values()))
        self.weights_or_none = lambda: None
        self.inverse_indices_or_none = lambda: inverse


def test_a_keyed_jagged_tensor_is_a_batch(sluice, torch, client, twins):
    tables, plain = twins()
    _optimizer = sluice.torch.Optimizer(tables, sluice.SGD(), client=client)
    bags = {
        "mean": [[1, 2], [], [3]],
        "other": [[7], [7], [7]],
        "ended": [[], [4, 4, 5], [6]],
        "sum": [[], [], []],
        "max": [[1], [2, 3], []],
        "word": [[5], [6, 7], []],
    }
    expected = {"word": plain["word"](torch.tensor([5, 6, 7]))}
    for name in bags.keys() - {"other", "word"}:
        ids = torch.tensor(sum(bags[name], []), dtype=torch.int64)
        offsets = torch.tensor([0, *itertools.accumulate(map(len, bags[name]))])
        expected[name] = plain[name](ids, offsets if name == "ended" else offsets[:-1])
    tables.prefetch(Jagged(torch, bags))
    for model in (tables, sluice.torch.to_plain(tables)):
        torch.testing.assert_close(model(Jagged(torch, bags)), expected)
    inverse = ["mean"], torch.tensor([[2, 0, 0, 1]])
    results = tables(Jagged(torch, {"mean": bags["mean"]}, inverse))
    torch.testing.assert_close(results["mean"], expected["mean"][[2, 0, 0, 1]])
    with pytest.raises(ValueError, match=r"the batch has the keys \['other'\]"):
        tables(Jagged(torch, {"other": bags["other"]}))


def test_a_bad_batch_is_refused_by_name(sluice, torch, client, twins):
    tables, _ = twins()
    _optimizer = sluice.torch.Optimizer(tables, sluice.SGD(), client=client)
    ids, tensor = torch.arange(4), torch.tensor
    for change, message in [
        ({"summ": ids}, "the batch has 'summ', but the tables are"),
        ({"sum": [1, 2]}, "'sum' must be a tensor of ids"),
        ({"sum": ids}, "'sum' was given neither ids of two dimensions"),
        ({"sum": (ids, tensor([1, 2]))}, "'sum' was given offsets that do not rise from 0"),
        ({"sum": (ids, tensor([0, 3, 2]))}, "'sum' was given offsets that do not rise from 0"),
        ({"sum": (ids, tensor([0, 5]))}, "'sum' was given offsets that .* at most 4"),
        ({"ended": (ids, tensor([0, 5]))}, "'ended' was given offsets that .* at most 4"),
        ({"sum": (ids, tensor([0.0]))}, "'sum' was given offsets of torch.float32"),
        ({"sum": (ids, tensor([0]), torch.ones(3))}, r"'sum' was given weights of shape \[3\]"),
        ({"word": ids.float()}, "ids must be integers"),
        ({"word": ids - 1}, '"word": row -1 is outside height'),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            tables(batch_of(torch, 0) | change)
    with pytest.raises(NotImplementedError, match="'mean' was given weights.*mode 'sum'"):
        tables({"mean": (ids, tensor([0]), torch.ones(4))})
    short = tables({"ended": (ids, tensor([0, 1, 3]))})["ended"]
    torch.testing.assert_close(short, tables["ended"](ids[:3], tensor([0, 1, 3])))


def test_readers_hooks_and_other_modules_can_be_members(sluice, torch, client, twins):
    trained, plain = twins()
    _optimizer = sluice.torch.Optimizer(trained, sluice.SGD(), client=client)
    trained["single"].register_forward_hook(lambda module, arguments, rows: 2 * rows)
    reader = sluice.torch.EmbeddingBag(None, 3, mode="sum", name="sum", client=client)
    members = {"reads": reader, "hooked": trained["single"], "plain": plain["word"], "same": reader}
    tables, ids = sluice.torch.EmbeddingDict(members), torch.tensor([[1, 2], [2, 3]])
    expected = [plain["sum"](ids), 2 * plain["single"](ids), plain["word"](ids), plain["sum"](ids)]
    torch.testing.assert_close(
        list(tables(dict.fromkeys(reversed(members), ids)).values()), expected
    )


def test_backward_for_one_table_leaves_the_others_alone(sluice, torch, client, twins):
    tables, _ = twins()
    _optimizer = sluice.torch.Optimizer(tables, sluice.SGD(), client=client)
    tables["word"].requires_grad_(False)
    loss_of(tables(batch_of(torch, 0))).backward(inputs=[tables["square"].weight])
    assert [name for name in tables if tables[name].weight.grad is not None] == ["square"]


def test_a_hook_on_all_modules_sees_the_members(sluice, torch, client, twins):
    tables, _ = twins()
    _optimizer, seen = sluice.torch.Optimizer(tables, sluice.SGD(), client=client), []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: seen.append(module)
    ):
        tables(batch_of(torch, 0))
    assert seen == [*tables.values(), tables]


def test_a_forked_child_can_prefetch_from_local_tables(run, torch):
    script = """
import os, signal, torch, sluice.torch
tables = sluice.torch.EmbeddingDict({"t": sluice.torch.Embedding.from_pretrained(torch.ones(2, 2))})
batch = {"t": torch.tensor([1])}
tables.prefetch(batch)
tables(batch)
if os.fork() == 0:
    signal.alarm(20)
    tables.prefetch(batch)
    print("child", tables(batch)["t"].tolist(), flush=True)
    os._exit(0)
os.wait()
"""
    assert "child [[1.0, 1.0]]" in run("-c", script)


def test_a_prefetch_gives_way_to_the_push_on_a_nearly_full_server(sluice, torch, serve):
    client = serve(1, trainers=1, max_memory_bytes=32 << 20)(rank=0, shared_memory=False)
    tables = sluice.torch.EmbeddingDict({"t": sluice.torch.Embedding(None, 64)})
    optimizer = sluice.torch.Optimizer(tables, sluice.SGD(1), client=client)
    for ids in torch.arange(80_000).split(5000):
        client.set_rows("t", ids, torch.zeros(5000, 64))
    batches = [{"t": ids} for ids in torch.arange(36_000).split(12_000)] * 20
    for batch, coming in itertools.pairwise(batches):
        loss = tables(batch)["t"].sum()
        tables.prefetch(coming)
        step(optimizer, loss)
    assert client.lookup("t", [0])[0, 0] == -20


def test_a_prefetch_does_not_wait_for_a_table_to_be_declared(sluice, torch, serve):
    connect = serve(1, trainers=1)
    connect(rank=0).declare_table("known", 4, sluice.SGD())
    reader = connect(timeout=20)
    tables = sluice.torch.EmbeddingDict(
        {
            name: sluice.torch.Embedding(None, 4, name=name, client=reader)
            for name in ("known", "no")
        }
    )
    tables.prefetch({"no": torch.arange(2)})
    tables._prefetched._batches[0].rows()
    assert reader.lookup("known", [1], timeout=5).shape == (1, 4)


def test_a_feature_with_too_many_tensors_is_named(sluice, torch):
    tables = sluice.torch.EmbeddingDict({"word": sluice.torch.Embedding(9, 2)})
    with pytest.raises(TypeError, match="'word' has 2 tensors, but its Embedding takes only ids"):
        tables({"word": (torch.arange(3), torch.arange(2))})
