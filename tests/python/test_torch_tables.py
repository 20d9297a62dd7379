"""A table is part of its model."""

import copy
import io
import json
import pickle
import struct
import warnings

import numpy as np
import pytest


@pytest.fixture
def make(sluice, torch):
    """Makes a model with tied weights and buffers, of Sluice's layers or of PyTorch's."""

    class Model(torch.nn.Module):
        def __init__(self, layers=sluice.torch, height=9):
            super().__init__()
            self.words = layers.Embedding(height, 4, padding_idx=0)
            self.bags = layers.EmbeddingBag(height, 4, mode="max", padding_idx=0)
            self.norm = torch.nn.BatchNorm1d(4)
            self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
            self.second.weight = self.first.weight
            self.second.bias.requires_grad_(False)

        def forward(self, ids):
            return self.second(self.first(self.norm(self.words(ids).sum(1) + self.bags(ids))))

    return Model


@pytest.fixture
def ids(torch):
    return torch.tensor([[1, 2], [0, 3], [2, 5], [5, 4]])


def train(model, optimizer, ids, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        (model.train()(ids) - ids[:, :1]).square().mean().backward()
        optimizer.step()
    return model.eval()


def saved(torch, value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_table_without_a_height_is_saved_loaded_and_copied(sluice, torch, make, ids, client):
    ids, unseen = ids * (2**60 // 5), torch.tensor([[77, -5], [0, 2**62]])
    model = make(height=None)
    optimizer = sluice.torch.Optimizer(model, sluice.SGD(1e-19), client=client)
    train(model, optimizer, ids)
    state, both = saved(torch, model.state_dict()), torch.cat([ids, unseen])
    assert state["words.weight.ids"].tolist() == ids.unique().tolist()
    expected = model(both).detach()
    loaded, on_servers = make(height=None), make(height=None)
    loaded.load_state_dict(state)
    on_servers.load_state_dict(state)
    other = sluice.torch.Optimizer(on_servers, sluice.SGD())
    copies = [loaded, on_servers, copy.deepcopy(model), sluice.torch.to_plain(model)]
    train(model, optimizer, unseen.abs() % 9 + 1)
    for one in copies:
        torch.testing.assert_close(one.eval()(both), expected)
    model.load_state_dict(state)
    torch.testing.assert_close(model(both), expected)
    for one in (client, other.client):
        assert one.get("words").rows.tolist() == ids.unique().tolist()
    with pytest.raises(RuntimeError, match="cannot be indexed by id"):
        model.words.weight[1]


def test_an_average_of_a_growing_table(sluice, torch, client):
    table = sluice.torch.Embedding(None, 2, init_scale=1)
    optimizer = sluice.torch.Optimizer(table, sluice.SGD(1), client=client)
    averaged, history, ids = (
        torch.optim.swa_utils.AveragedModel(table),
        [],
        torch.tensor([9, -4, 7]),
    )
    for step in range(3):
        optimizer.zero_grad()
        table(ids[: step + 1]).sum().backward()
        optimizer.step()
        averaged.update_parameters(table)
        history.append(client.lookup("embedding", ids, read_only=True))
    torch.testing.assert_close(averaged(ids), torch.stack(history).mean(0))


def test_a_large_table_is_left_out_loudly(sluice, torch, make, ids, client, request):
    model = make()
    optimizer = sluice.torch.Optimizer(model, sluice.Adam(0.1), client=client)
    expected = train(model, optimizer, ids)(ids)
    before = sluice.torch.set_max_copy_bytes(9 * 4 * 4 - 1)
    request.addfinalizer(lambda: sluice.torch.set_max_copy_bytes(before))
    with pytest.warns(UserWarning, match="leaves .* out.*export_weights"):
        state, moments = copy.deepcopy(model.state_dict()), optimizer.state_dict()
    assert "words.weight" not in state and "first.weight" in state
    with pytest.warns(UserWarning, match="has no table .*release 1"):
        model.load_state_dict(state)
    optimizer.load_state_dict(moments)
    with pytest.raises(RuntimeError, match="set_max_copy_bytes"):
        torch.nn.init.normal_(model.words.weight)
    torch.testing.assert_close(sluice.torch.to_plain(model)(ids), expected)


def test_a_state_dict_that_does_not_fit_is_refused(torch, make):
    with pytest.raises(RuntimeError, match="size mismatch for words.weight"):
        make().load_state_dict(make(torch.nn, height=8).state_dict())


def test_first_weights_set_before_the_optimizer_reach_the_servers(sluice, torch, client):
    table = sluice.torch.Embedding(6, 2)
    torch.nn.init.constant_(table.weight, 3)
    table.weight.data[4] = torch.tensor([5.0, 6.0])
    sluice.torch.Optimizer(table, sluice.SGD(), client=client)
    assert client.lookup("embedding", [0, 4]).tolist() == [[3, 3], [5, 6]]


def test_a_table_can_be_tied_to_an_output_layer(sluice, torch, client, device):
    def tied(layers):
        model = torch.nn.Sequential(layers.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        return model.to(device)

    twin, model, ids = tied(torch.nn), tied(sluice.torch), torch.tensor([[1], [4]], device=device)
    model.load_state_dict(twin.state_dict())
    train(model, sluice.torch.Optimizer(model, sluice.SGD(0.01), client=client), ids[:, 0:1].T)
    train(twin, torch.optim.SGD(twin.parameters(), 0.01), ids[:, 0:1].T)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_only_sluices_optimizer_trains_a_copy(sluice, torch, make, ids):
    model = make()
    train(model, sluice.torch.Optimizer(model, sluice.SGD(0.1)), ids)
    duplicate, twin = copy.deepcopy(model), sluice.torch.to_plain(model)
    with pytest.raises(RuntimeError, match="to_plain"):
        other = copy.deepcopy(model)
        train(other, torch.optim.SGD(other.parameters(), 0.1), ids)
    train(duplicate, sluice.torch.Optimizer(duplicate, sluice.SGD(0.1)), ids)
    train(twin, torch.optim.SGD(twin.parameters(), 0.1), ids)
    torch.testing.assert_close(duplicate.state_dict(), twin.state_dict())


@pytest.mark.parametrize("mode", ["sync", "async", "ssp", "geo"])
def test_edits_and_saves_in_every_mode(sluice, torch, serve, make, ids, mode):
    model, twin = make(), make(torch.nn)
    client = serve(trainers=1, mode=mode)(rank=0)
    optimizers = [
        sluice.torch.Optimizer(model, sluice.SGD(0.05), client=client, bucket_bytes=0),
        torch.optim.SGD(twin.parameters(), 0.05),
    ]
    model.load_state_dict(twin.state_dict())
    for one, optimizer in zip((model, twin), optimizers, strict=True):
        train(one, optimizer, ids)
        for parameter in one.parameters():
            parameter.data.clamp_(-0.3, 0.3)
        train(one, optimizer, ids)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_other_readers_see_the_padding_that_the_model_sees(sluice, torch, client):
    models = torch.nn.ModuleDict(
        {
            "new": sluice.torch.Embedding(4, 2, padding_idx=1, evict_after_idle_steps=1),
            "known": sluice.torch.Embedding.from_pretrained(torch.ones(4, 2), False, padding_idx=1),
        }
    )
    optimizer = sluice.torch.Optimizer(models, sluice.SGD(0.1, weight_decay=0.5), client=client)
    ids = torch.arange(4)
    sum(table(ids) for table in models.values()).sum().backward()
    optimizer.step()
    for name, padding in [("new", 0), ("known", 1)]:
        reader = sluice.torch.Embedding(4, 2, padding_idx=1, name=name, client=client)
        assert client.lookup(name, ids, read_only=True)[1].tolist() == [padding] * 2
        assert torch.equal(reader(ids), models[name](ids))
        assert torch.equal(sluice.torch.to_plain(reader)(ids), models[name](ids))


@pytest.mark.parametrize("height", [9, None])
def test_publishing_leaves_tables_out_unless_asked(sluice, torch, make, ids, client, height):
    model, target = make(height=height), make(height=height)
    train(model, sluice.torch.Optimizer(model, sluice.SGD(0.1), client=client), ids)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for weights in (model, model.state_dict()):
            sluice.torch.publish(client, "policy", weights)
            assert not [name for name in client.follow("policy") if "words" in name]
        sluice.torch.Follower(client, "policy", target).wait()
    with pytest.raises(RuntimeError, match="does not fit"):
        sluice.torch.Follower(client, "policy", target, tables=True).wait()
    sluice.torch.publish(client, "policy", model, tables=True)
    sluice.torch.Follower(client, "policy", target).wait()
    with pytest.raises(RuntimeError, match="no server yet"):
        target(ids)
    sluice.torch.Follower(client, "policy", target, tables=True).wait()
    torch.testing.assert_close(target.eval()(ids), model(ids))


@pytest.mark.parametrize("height", [9, None])
def test_a_plain_model_can_be_traced_and_exported(sluice, torch, make, ids, height):
    model = make(height=height)
    train(model, sluice.torch.Optimizer(model, sluice.SGD(0.1)), ids)
    plain, other = sluice.torch.to_plain(model), ids.flip(0) + 3
    programs = [torch.jit.trace(plain, ids)] if not hasattr(torch, "export") else []
    for program in programs or [torch.export.export(plain, (ids,)).module()]:
        torch.testing.assert_close(program(other), model(other))


def read_safetensors(torch, path):

    raw = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", raw)[0]
    return {
        name: torch.from_numpy(
            np.frombuffer(
                raw[end:][slice(*entry["data_offsets"])], {"F32": "f4", "I64": "i8"}[entry["dtype"]]
            )
            .reshape(entry["shape"])
            .copy()
        )
        for name, entry in json.loads(raw[8:end]).items()
    }


@pytest.mark.parametrize("source", ["--servers", "--checkpoint-dir"])
def test_export_gives_a_file_that_the_plain_model_loads(
    sluice, torch, make, ids, start_pserver, sluice_command, tmp_path, source
):
    folder, out = tmp_path / "saved", tmp_path / "model.safetensors"
    address = start_pserver("--trainers", 1, "--checkpoint-dir", folder).address
    model = make()
    wrapped = torch.compile(model, backend="eager") if hasattr(torch, "compile") else model
    with sluice.Client(address, rank=0) as client:
        train(wrapped, sluice.torch.Optimizer(wrapped, sluice.Adam(0.1), client=client), ids)
        client.checkpoint()
        where = [source, address if source == "--servers" else folder]
        assert sluice_command("export", out, *where).returncode == 0
        names = {name.removeprefix("_orig_mod.") for name in read_safetensors(torch, out)}
        assert {"words", "words.ids"} < names and "norm.running_mean" not in names
        result = sluice_command("export", out, "--torch", *where)
        assert result.returncode == 0, result.stderr
        plain = make(torch.nn)
        plain.load_state_dict(read_safetensors(torch, out), strict=True)
        torch.testing.assert_close(plain.state_dict(), model.state_dict(), rtol=0, atol=0)
    with sluice.Server(trainers=1) as server, sluice.Client(server.address, rank=0) as client:
        client.import_weights(out)
        imported = make()
        sluice.torch.Optimizer(imported, sluice.SGD(), client=client)
        torch.testing.assert_close(imported.eval()(ids), plain.eval()(ids))


def negate_through_data(torch, model):
    model.frozen.data.neg_()


def swap_rows_through_data(torch, model):
    model.large.data[[0, 1]] = model.large[[1, 0]]


def assign_data(torch, model):
    model.frozen.data = torch.rand(7)


def replace_large_buffer(torch, model):
    model.large = model.large + 1


def grow_small_buffer(torch, model):
    model.small = torch.rand(9)


def add_buffer(torch, model):
    model.register_buffer("late", torch.rand(2))


def test_export_keeps_a_complex_parameter(sluice, torch, start_pserver, sluice_command, tmp_path):
    address, out = start_pserver("--trainers", 1).address, tmp_path / "model.safetensors"
    model = torch.nn.Linear(3, 2, dtype=torch.complex64)
    with sluice.Client(address, rank=0) as client:
        optimizer = sluice.torch.Optimizer(model, sluice.SGD(0.1), client=client)
        model(torch.ones(3, dtype=torch.complex64)).abs().sum().backward()
        optimizer.step()
        for words in ("export", out, "--torch"), ("put", "copy", out):
            assert sluice_command(*words, "--servers", address).returncode == 0
        assert torch.equal(client.get("copy/weight", device="cpu"), model.weight)


@pytest.fixture
def exports(sluice, torch, start_pserver, sluice_command, tmp_path):
    """Gives a model with weights that nothing trains, a step of it, and what export has of it."""
    address, out = start_pserver("--trainers", 1).address, tmp_path / "model.safetensors"

    def exported():
        result = sluice_command("export", out, "--torch", "--servers", address)
        assert result.returncode == 0, result.stderr
        return read_safetensors(torch, out)

    def start(frozen_rows):
        model = torch.nn.Linear(2, 1)
        model.frozen = torch.nn.Parameter(torch.rand(frozen_rows, 256), requires_grad=False)
        for name, shape in {"small": (3,), "large": (99, 256), "last": (2,)}.items():
            model.register_buffer(name, torch.rand(shape))
        return model, sluice.torch.Optimizer(model, sluice.SGD(0.1), client=client), exported

    with sluice.Client(address, rank=0) as client:
        yield start


@pytest.mark.parametrize(
    "edit",
    [
        negate_through_data,
        swap_rows_through_data,
        assign_data,
        replace_large_buffer,
        grow_small_buffer,
        add_buffer,
    ],
)
def test_export_follows_edits_of_what_is_not_trained(torch, exports, edit):
    model, optimizer, exported = exports(frozen_rows=64)
    for _ in range(2):
        train(model, optimizer, torch.ones(1, 2), 1)
        edit(torch, model)
        train(model, optimizer, torch.ones(1, 2), 1)
        torch.testing.assert_close(exported(), dict(model.state_dict()), rtol=0, atol=0)


def test_large_frozen_weights_warn_of_an_edit_that_was_found_late(torch, exports, monkeypatch):
    monkeypatch.setattr("sluice.torch._watch.TIME_BETWEEN_SEARCHES", 1e9)
    model, optimizer, exported = exports(frozen_rows=1 << 15)
    train(model, optimizer, torch.ones(1, 2), 2)
    negate_through_data(torch, model)
    train(model, optimizer, torch.ones(1, 2), 1)
    with pytest.warns(UserWarning, match=r"frozen was edited through \.data.*no_grad"):
        optimizer.finish()
    assert torch.equal(exported()["frozen"], model.frozen)


def test_an_edit_just_before_exit_is_exported(torch, run, start_pserver, sluice_command, tmp_path):
    address, out = start_pserver("--trainers", 1).address, tmp_path / "m.safetensors"
    script = f"""
import torch, sluice.torch
sluice.torch._watch.TIME_BETWEEN_SEARCHES = 1e9
model = torch.nn.Linear(2, 1)
model.register_buffer("large", torch.zeros(1 << 23))
optimizer = sluice.torch.Optimizer(model, sluice.SGD(), client=sluice.Client("{address}", rank=0))
optimizer.step()
model.large.data[5] = 1
optimizer.step()
"""
    assert "large was edited through .data" in run("-c", script)
    assert sluice_command("export", out, "--torch", "--servers", address).returncode == 0
    assert read_safetensors(torch, out)["large"].nonzero().tolist() == [[5]]


def test_a_module_that_release_1_pickled_opens(sluice, torch, client):
    old = sluice.torch.Embedding.__new__(sluice.torch.Embedding)
    torch.nn.Module.__init__(old)
    old.register_buffer("_follows_model", torch.empty(0), persistent=False)
    fields = {"num_embeddings": 2, "embedding_dim": 1, "padding_idx": None, "name": "t"}
    vars(old).update(fields, _table_options={}, _initial=torch.ones(2, 1), _frozen=False)
    table = pickle.loads(pickle.dumps(old))
    train(
        table, sluice.torch.Optimizer(table, sluice.SGD(0.5), client=client), torch.tensor([[0]]), 1
    )
    assert client.get("t").tolist() == [[0], [1]]
