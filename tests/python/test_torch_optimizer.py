"""What the optimizer does beyond the sequences of test_differential.py."""

import copy
import logging
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest


def in_threads(work, *clients):
    with ThreadPoolExecutor() as pool:
        return [pool.submit(work, client) for client in clients]


def descend(model, optimizer, inputs):
    optimizer.zero_grad()
    model(inputs).abs().square().mean().backward()
    optimizer.step()


def test_dense_layers_can_stay_under_ddp(run, torch, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    output = run(
        "tests/python/local_dense_training.py",
        tmp_path / "group",
        launch="--servers 2 --trainers 2",
    )
    gaps = re.findall(r"gap (\S+)", output)
    assert len(gaps) == 2 and max(map(float, gaps)) < 1e-5
    assert output.count("sluice.torch.clip_grad_norm_ takes them in") == 2


def test_lightning_resumes_from_its_own_file_on_new_servers(sluice, torch, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Clicks(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.users, self.items = sluice.torch.Embedding(None, 4), sluice.torch.Embedding(9, 4)
            self.top, self.losses = torch.nn.Linear(4, 1), []

        def training_step(self, ids):
            guess = self.top(self.users(ids * 10**15) + self.items(ids % 9))[:, 0]
            self.losses.append((loss := (guess - ids % 2).square().mean()).item())
            return loss

        def configure_optimizers(self):
            optimizer = sluice.torch.Optimizer(self, sluice.Adam(0.05))
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=16)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def fit(epochs, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, gradient_clip_val=0.5, **quiet
        )
        model = Clicks()
        trainer.fit(model, torch.utils.data.DataLoader(torch.arange(32), batch_size=8), **options)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return model.losses

    expected = fit(4)
    losses = fit(2) + fit(4, ckpt_path=tmp_path / "2.ckpt")
    assert len(expected) == 16 and losses == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "Adam", "AdamW"])
def test_optimizer_state_goes_to_and_from_pytorchs(sluice, torch, client, kind):
    settings = {"momentum": 0.9} if kind == "SGD" else {}
    twin = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 2))
    model = torch.nn.Sequential(sluice.torch.Embedding(3, 2), torch.nn.Linear(2, 2))
    theirs = getattr(torch.optim, kind)(twin.parameters(), 0.1, **settings)
    ours = sluice.torch.Optimizer(model, getattr(sluice, kind)(0.5), client=client)
    descend(twin, theirs, torch.arange(3))
    model.load_state_dict(twin.state_dict())
    ours.load_state_dict(theirs.state_dict())
    for net, optimizer in ((model, ours), (twin, theirs)):
        descend(net, optimizer, torch.arange(3))
    theirs = getattr(torch.optim, kind)(twin.parameters(), 0.1, **settings)
    theirs.load_state_dict(ours.state_dict())
    for net, optimizer in ((model, ours), (twin, theirs)):
        descend(net, optimizer, torch.arange(3))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_state_dict_of_release_1_sets_rates_and_keeps_the_state(sluice, torch, client):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = sluice.torch.Optimizer(model, sluice.SGD(1, momentum=0.5), client=client)
    for _ in range(2):
        before = model.weight.item()
        model.weight.grad = torch.ones(1, 1)
        optimizer.step()
        optimizer.load_state_dict({"state": {}, "param_groups": [{"lr": 2, "params": [0]}]})
    assert before - model.weight.item() == pytest.approx(3)


def test_a_setting_that_the_rule_lacks_is_refused(sluice, torch, client):
    optimizer = sluice.torch.Optimizer(torch.nn.Linear(1, 1), sluice.Adam(), client=client)
    optimizer.param_groups[0]["amsgrad"] = True
    with pytest.raises(ValueError, match="has no amsgrad"):
        optimizer.step()


def test_complex_parameters_train(sluice, torch, client):
    model = torch.nn.Linear(2, 2, dtype=torch.complex64)
    twin, inputs = copy.deepcopy(model), torch.randn(4, 2, dtype=torch.complex64)
    ours = sluice.torch.Optimizer(
        model, sluice.SGD(0.1, momentum=0.5), client=client, bucket_bytes=0
    )
    for net, optimizer in ((model, ours), (twin, torch.optim.SGD(twin.parameters(), 0.1, 0.5))):
        for _ in range(3):
            descend(net, optimizer, inputs)
            optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_an_edit_of_bfloat16_weights_keeps_the_other_masters(sluice, torch, client):
    model = torch.nn.Linear(2, 1, bias=False).bfloat16()
    torch.nn.init.ones_(model.weight)
    optimizer = sluice.torch.Optimizer(model, sluice.SGD(2**-12), client=client)
    for _ in range(2):
        model.weight.data[0, 0] = 4
        optimizer.zero_grad()
        model.weight.sum().backward()
        optimizer.step()
    assert client.get("weight").tolist() == [[4 - 2**-11, 1 - 2**-11]]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_every_rank_starts_from_rank_0s_model(sluice, torch, serve, mode):
    connect = serve(trainers=2, mode=mode)

    def start(client):
        model = torch.nn.Sequential(sluice.torch.Embedding(3, 2), torch.nn.Linear(2, 2))
        model.register_buffer("small", torch.zeros(2, dtype=torch.int64), persistent=False)
        model.register_buffer("large", torch.zeros(1 << 16, dtype=torch.bfloat16))
        model[1].bias.requires_grad_(False)
        tensors = [*model.parameters(), *model.buffers()]
        for tensor in tensors:
            tensor.data.fill_(5 + client.rank)
        sluice.torch.Optimizer(model, sluice.SGD(), client=client)
        return {value for tensor in tensors for value in tensor.detach().float().unique().tolist()}

    assert [one.result() for one in in_threads(start, connect(rank=1), connect(rank=0))] == [
        {5}
    ] * 2


def test_a_late_rank_starts_from_the_frozen_weights_that_rank_0_began_with(sluice, torch, serve):
    connect = serve(trainers=2)

    def work(client):
        model = torch.nn.Linear(1, 1)
        torch.nn.init.constant_(model.bias, 8 + client.rank).requires_grad_(False)
        # Time for rank 0 to get as far as it can alone.
        time.sleep(0.5 * client.rank)
        optimizer = sluice.torch.Optimizer(model, sluice.SGD(), client=client)
        model.bias.mul_(0.5)
        model.added = torch.nn.Linear(1, 1)
        optimizer.step()
        return model.bias.item()

    assert [one.result() for one in in_threads(work, connect(rank=0), connect(rank=1))] == [4, 4]


def test_an_edit_on_another_rank_alone_is_an_error(sluice, torch, serve):
    connect = serve(trainers=2)

    def work(client):
        model = torch.nn.Linear(1, 1)
        optimizer = sluice.torch.Optimizer(model, sluice.SGD(), client=client)
        model.bias.data += client.rank
        optimizer.step()

    first, second = in_threads(work, connect(rank=0), connect(rank=1))
    assert first.exception() is None and "make it on every rank" in str(second.exception())


def test_pytorchs_clipping_on_one_of_several_ranks_warns(sluice, torch, serve):
    connect = serve(trainers=2)

    def work(client):
        model = torch.nn.Linear(1, 1)
        optimizer = sluice.torch.Optimizer(model, sluice.SGD(), client=client)
        model(torch.ones(1)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    with pytest.warns(UserWarning, match="sluice.torch.clip_grad_norm_ clips the mean"):
        for one in in_threads(work, connect(rank=0), connect(rank=1)):
            one.result()


GAN = """
import sys, torch, sluice.torch
torch.manual_seed(0)
models = [torch.nn.Linear(600, 600) for _ in range(2)]
optimizers = [sluice.torch.Optimizer(model, sluice.SGD(0.01, momentum=0.5)) for model in models]
first = [optimizer.resume().steps for optimizer in optimizers]
for step in range(first[0], int(sys.argv[1])):
    for optimizer in [optimizers[1], *reversed(optimizers)]:
        optimizer.zero_grad()
        models[1](models[0](torch.randn(2, 600))).square().mean().backward()
        optimizer.step()
print(first, "sums", [float(model.weight.detach().double().sum()) for model in models])
# A backward that no step follows must not keep the job from ending.
torch.nn.functional.mse_loss(models[0](torch.ones(600)), torch.ones(600)).backward()
"""


def test_two_models_with_the_same_names_train_and_resume_under_a_launcher(run, torch, tmp_path):
    expected = run("-c", GAN, 4).split("sums")[1].splitlines()[0]
    launch = f"--checkpoint-dir {tmp_path}"
    run("-c", GAN, 2, launch=launch)
    assert f"[2, 4] sums{expected}" in run("-c", GAN, 4, launch=launch)


def test_a_script_may_end_between_backward_and_step(run, torch):
    script = "import torch, sluice.torch as st, sluice; m = torch.nn.Linear(600, 600); "
    script += "o = st.Optimizer(m, sluice.SGD()); m(torch.ones(600)).sum().backward(); print('end')"
    assert "end" in run("-c", script, launch="--trainers 2")


def test_log_lines_go_to_logging(sluice, run, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "sluice"), sluice.Server(checkpoint_dir=tmp_path) as server:
        sluice.Client(server.address).put("x", np.zeros(1))
    assert [record.name for record in caplog.records if "saved" in record.message] == ["sluice"]
    assert (
        run("-c", f"import sluice; sluice.Server(checkpoint_dir={str(tmp_path)!r}).close()") == ""
    )


class OtherLibrarysArray:
    """As CuPy's: it crosses by DLPack, and refuses to become a NumPy array."""

    def __init__(self, tensor):
        self.tensor, self.fill = tensor, tensor.fill_

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __array__(self, *arguments, **options):
        raise TypeError("no implicit conversion")


def test_arrays_of_other_libraries_cross_by_dlpack(sluice, torch, client, device):
    values, ids = torch.rand(3, 2, device=device), torch.tensor([4, 1, 7], device=device)
    client.put("x", OtherLibrarysArray(values))
    assert torch.equal(client.get("x", device=device), values)
    client.declare_table("t", 2, sluice.SGD())
    client.set_rows("t", OtherLibrarysArray(ids), OtherLibrarysArray(values))
    assert client.lookup("t", OtherLibrarysArray(ids)).tolist() == values.tolist()
    if device == "cuda":
        out = torch.zeros_like(values)
        client.get("x", out=OtherLibrarysArray(out))
        assert torch.equal(out, values)
