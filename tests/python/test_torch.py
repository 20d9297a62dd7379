"""Tensors, and sluice.torch. Plain PyTorch is the judge."""

import copy
import re
import time

import pytest


def test_two_trainers_match_one_pytorch_process(run, device):
    output = run("tests/python/twin_training.py", device, launch="--servers 2 --trainers 2")
    print(output)
    results = re.findall(r"gap (\S+) moved (\S+)", output)
    assert len(results) == 2
    assert all(float(gap) < 1e-5 and float(moved) > 1e-3 for gap, moved in results)


def test_tensors_come_back(sluice, torch, client, device):
    grid = torch.arange(24, device=device).reshape(4, 6)
    scalar = torch.tensor(2.0, device=device, requires_grad=True)
    for sent in (
        grid.bfloat16(),
        grid.half().T,
        grid[1:, ::2],
        grid[2],
        grid > 7,
        grid[:0],
        scalar,
    ):
        client.put("x", sent)
        got = client.get("x", device=device)
        assert (got.dtype, got.device) == (sent.dtype, sent.device) and torch.equal(got, sent)
        assert torch.equal(client.get("x", out=torch.zeros_like(sent)), sent)
    lent = sluice._variables.Transfer().tensor(grid)
    assert torch.from_dlpack(lent.to_dlpack()).data_ptr() == grid.data_ptr()


@pytest.mark.gpu
def test_calls_follow_the_current_stream(torch, client, cuda):
    tensor = torch.zeros(1 << 22, device=cuda)
    # Loading a kernel waits for the whole device, which would hide a missing wait.
    tensor.fill_(0)
    torch.cuda._sleep(1)
    client.put("x", tensor)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        tensor.fill_(3)
        client.put("x", tensor)
        assert (client.get("x") == 3).all()
        torch.cuda._sleep(500_000_000)
        tensor.fill_(5)
        client.get("x", out=tensor)
        assert (tensor == 3).all()


def descend(model, optimizer, inputs, before_step=lambda model: None):
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    before_step(model)
    optimizer.step()


@pytest.fixture
def twins(torch):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    return model, copy.deepcopy(model), torch.randn(16, 4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adagrad", {"eps": 1e-2}),
        ("Adam", {"betas": (0.5, 0.9), "eps": 1e-3}),
        ("AdamW", {"weight_decay": 0.3}),
    ],
)
def test_rules_and_schedulers_match_pytorch(sluice, torch, twins, name, settings):
    model, twin, inputs = twins
    ours = sluice.torch.Optimizer(model, getattr(sluice, name)(0.05, **settings), bucket_bytes=0)
    theirs = getattr(torch.optim, name)(twin.parameters(), 0.05, **settings)
    for net, optimizer in ((model, ours), (twin, theirs)):
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        for _ in range(5):
            descend(net, optimizer, inputs)
            schedule.step()
    ours.finish()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_gradients_leave_during_backward(sluice, torch, serve, twins):
    model, twin, inputs = twins
    client = serve(trainers=1, mode="async")(rank=0)
    optimizer = sluice.torch.Optimizer(model, sluice.SGD(1), client=client, bucket_bytes=0)
    model(inputs).sum().backward()
    expected = twin[0].weight - model[0].weight.grad
    torch.testing.assert_close(client.pull(["0.weight"], device="cpu")["0.weight"], expected)
    optimizer.step()
    torch.testing.assert_close(model[0].weight.data, expected)


def clip(net):
    import torch

    torch.nn.utils.clip_grad_norm_(net.parameters(), 0.01)


def accumulate(net):
    net(next(net.parameters()).detach()).sum().backward()


def halve_unseen(net):
    next(net.parameters()).grad.data.mul_(0.5)


def discard(net):
    net.zero_grad()


CHANGES = pytest.mark.parametrize("change", [clip, accumulate, halve_unseen, discard])


@CHANGES
@pytest.mark.parametrize("mode, overlap", [("sync", True), ("async", False)])
def test_gradients_can_change_after_backward(sluice, torch, serve, twins, change, mode, overlap):
    model, twin, inputs = twins
    client = serve(trainers=1, mode=mode)(rank=0)
    ours = sluice.torch.Optimizer(
        model, sluice.SGD(0.5), client=client, overlap=overlap, bucket_bytes=0
    )
    descend(model, ours, inputs, change)
    descend(twin, torch.optim.SGD(twin.parameters(), 0.5), inputs, change)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@CHANGES
@pytest.mark.parametrize("mode", ["async", "ssp", "geo"])
def test_a_gradient_that_has_applied_cannot_change(sluice, torch, serve, twins, change, mode):
    model, _, inputs = twins
    client = serve(trainers=1, mode=mode)(rank=0)
    optimizer = sluice.torch.Optimizer(model, sluice.SGD(0.5), client=client, bucket_bytes=0)
    with pytest.raises(RuntimeError, match="overlap=False"):
        descend(model, optimizer, inputs, change)
    descend(model, optimizer, inputs)
    with pytest.raises(RuntimeError, match="overlap=False"):
        descend(model, optimizer, inputs, lambda _: optimizer.zero_grad())


@pytest.fixture
def scaler(torch, monkeypatch):
    """An old PyTorch's has kernels only for CUDA, so those get stand-ins."""
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler("cpu")

    class OnOneDevice:
        def __init__(self, tensor):
            self._per_device_tensors = {tensor.device: tensor}
            self.get = self._per_device_tensors.get

    def check_and_unscale(gradients, found, inverse):
        for gradient in gradients:
            found += not gradient.mul_(inverse).isfinite().all()

    module = torch.cuda.amp.grad_scaler
    monkeypatch.setattr(module, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(module, "_MultiDeviceReplicator", OnOneDevice)
    monkeypatch.setattr(torch, "_amp_foreach_non_finite_check_and_unscale_", check_and_unscale)
    monkeypatch.setattr(torch, "_amp_update_scale_", lambda *_: None)
    scaler = module.GradScaler()
    scaler._lazy_init_scale_growth_tracker("cpu")
    scaler.scale = lambda loss: loss * scaler.get_scale()
    return scaler


def test_a_gradient_scaler_is_undone_and_overflows_are_skipped(
    sluice, torch, client, twins, scaler
):
    model, twin, inputs = twins

    def step(optimizer, factor):
        optimizer.zero_grad()
        scaler.scale(model(inputs).square().mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    optimizer = sluice.torch.Optimizer(model, sluice.SGD(0.5), client=client, overlap=False)
    step(optimizer, float("inf"))
    step(optimizer, 1)
    descend(twin, torch.optim.SGD(twin.parameters(), 0.5), inputs)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    step(sluice.torch.Optimizer(model, sluice.SGD(0.5), bucket_bytes=0), 1)
    descend(twin, torch.optim.SGD(twin.parameters(), 0.5), inputs)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_step_with_nan_changes_nothing(sluice, torch, client, twins):
    model, twin, inputs = twins
    optimizer = sluice.torch.Optimizer(model, sluice.SGD(0.5), client=client, bucket_bytes=0)
    poison = model[0].weight.register_hook(lambda gradient: gradient * float("nan"))
    with pytest.raises(sluice.InvalidArgumentError, match="0.weight.*NaN"):
        descend(model, optimizer, inputs)
    poison.remove()
    descend(model, optimizer, inputs)
    descend(twin, torch.optim.SGD(twin.parameters(), 0.5), inputs)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_bfloat16_weights_have_float32_masters(sluice, torch, client, device):
    model = torch.nn.Linear(1, 1, bias=False).to(device, torch.bfloat16)
    torch.nn.init.ones_(model.weight)
    optimizer = sluice.torch.Optimizer(model, sluice.SGD(2**-12), client=client, bucket_bytes=0)
    for _ in range(16):
        optimizer.zero_grad()
        model.weight.sum().backward()
        optimizer.step()
    assert model.weight.item() == 1 - 2**-8


def test_each_name_can_have_its_rule_and_sparse_gradients_work(sluice, torch, client):
    model = torch.nn.ModuleDict({name: torch.nn.Embedding(5, 2, sparse=True) for name in "ab"})
    before = copy.deepcopy(model)
    rules = {"a.weight": sluice.SGD(1), "b.weight": sluice.SGD(2)}
    optimizer = sluice.torch.Optimizer(model, rules.get, client=client)
    sum(table(torch.tensor([3, 3, 0])).sum() for table in model.values()).backward()
    optimizer.step()
    counts = torch.tensor([[1.0], [0], [0], [2], [0]])
    torch.testing.assert_close(model.a.weight, before.a.weight - counts)
    torch.testing.assert_close(model.b.weight, before.b.weight - 2 * counts)


@pytest.mark.parametrize("mode", ["sum", "mean", "max", None])
def test_embeddings_match_pytorch(sluice, torch, client, device, mode):
    rows = torch.randn(9, 3, generator=torch.Generator().manual_seed(1)).to(device)
    # The second bag is empty, and 4 is padding.
    inputs = [torch.tensor([1, 8, 4, 1, 2, 2]), torch.tensor([0, 3, 3]), torch.arange(6.0)]
    inputs = [tensor.to(device) for tensor in inputs[: {"sum": 3, None: 1}.get(mode, 2)]]
    kind, options = ("EmbeddingBag", {"mode": mode}) if mode else ("Embedding", {})
    ours = getattr(sluice.torch, kind).from_pretrained(rows, False, padding_idx=4, **options)
    theirs = getattr(torch.nn, kind).from_pretrained(rows, False, padding_idx=4, **options)
    optimizer = sluice.torch.Optimizer(ours, sluice.SGD(0.1), client=client)
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))
    for module, stepper in ((ours, optimizer), (theirs, torch.optim.SGD(theirs.parameters(), 0.1))):
        module(*inputs).square().sum().backward()
        stepper.step()
    torch.testing.assert_close(client.get("embedding", device=device), theirs.weight.data)


def test_embeddings_take_pytorchs_arguments_and_the_models_dtype(sluice, torch, client):
    rows, ids = torch.arange(6.0).reshape(3, 2), torch.tensor([2, 0])
    frozen = sluice.torch.Embedding.from_pretrained(rows)
    model = torch.nn.ModuleList([frozen, sluice.torch.Embedding(3, 2, sparse=True)]).bfloat16()
    optimizer = sluice.torch.Optimizer(model, sluice.SGD(1), client=client)
    output = sum(table(ids) for table in model)
    assert output.dtype == model.state_dict()["1.weight"].dtype == torch.bfloat16
    output.sum().backward()
    optimizer.step()
    assert torch.equal(frozen(ids), rows[ids].bfloat16()) and (model[1](ids) < -0.9).all()
    with pytest.raises(TypeError, match="max_norm is not supported"):
        sluice.torch.Embedding(3, 2, max_norm=1)
    with pytest.raises(ValueError, match="padding_idx 3"):
        sluice.torch.Embedding(3, 2, 3)


def test_a_second_optimizer_replaces_the_first_and_keeps_the_rows(sluice, torch, twins):
    model = torch.nn.Sequential(sluice.torch.Embedding(3, 4, init_scale=0), twins[0])
    ids = torch.tensor([1])
    first = sluice.torch.Optimizer(model, sluice.SGD(0.1), bucket_bytes=0)
    descend(model, first, ids)
    trained = model[0](ids).detach()
    second = sluice.torch.Optimizer(model, sluice.SGD(0.1), bucket_bytes=0)
    assert trained.any() and torch.equal(model[0](ids), trained)
    twin = copy.deepcopy(twins[0])
    descend(model, second, ids)
    descend(twin, torch.optim.SGD(twin.parameters(), 0.1), trained)
    torch.testing.assert_close(twins[0].state_dict(), twin.state_dict())
    with pytest.raises(RuntimeError, match="replaced"):
        first.step()
    other = torch.nn.Sequential(torch.nn.Identity(), twin)
    with pytest.raises(sluice.InvalidArgumentError, match="another model"):
        sluice.torch.Optimizer(other, sluice.SGD(0.1), client=second.client)


def test_only_training_creates_rows(sluice, torch, client):
    table = sluice.torch.Embedding(None, 4, name="users")
    with pytest.raises(RuntimeError, match="no server yet"):
        table(torch.tensor([1]))
    sluice.torch.Optimizer(table, sluice.SGD(), client=client)
    trained = table(torch.tensor([1, 2**60])).mul_(2)
    table.eval()(torch.tensor([3]))
    reader = sluice.torch.Embedding(None, 4, name="users", client=client)
    assert torch.equal(reader(torch.tensor([1, 2**60, 4]))[:2] * 2, trained)
    assert client.get("users").rows.tolist() == [1, 2**60]


def test_a_follower_loads_whole_versions(sluice, torch, client, device):
    def make(width=3):
        return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(width)).to(device)

    source, target = make(), make()
    follower = sluice.torch.Follower(client, "policy", target)
    assert not follower.poll()
    assert sluice.torch.publish(client, "policy", source) == follower.wait() == 1
    source(torch.randn(5, 2, device=device))
    sluice.torch.publish(client, "policy", source.state_dict())
    deadline = time.monotonic() + 60
    while not follower.poll():
        assert time.monotonic() < deadline
    assert follower.version == 2
    sluice.torch.publish(client, "policy", make(width=4))
    with pytest.raises(RuntimeError, match="does not fit"):
        follower.wait()
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
