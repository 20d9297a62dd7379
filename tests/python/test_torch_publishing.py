import copy
import threading
import time

import pytest
from servers import free_port


@pytest.fixture
def make(torch, device):
    def new_model(seed=0, dtype=torch.float32):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(
            torch.nn.Embedding(300, 64),
            torch.nn.BatchNorm1d(64),
            torch.nn.Linear(64, 300),
            torch.nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last),
        )
        model[2].weight = model[0].weight
        return model.to(device, dtype)

    return new_model


@pytest.fixture
def store(serve):
    return serve()(split_bytes=4096)


@pytest.fixture
def step(torch):
    def change(model, share=0.01):
        for weight in model.parameters():
            weight.data += torch.rand_like(weight, dtype=torch.float32) < share

    return change


@pytest.fixture
def same(torch):
    def check(a, b):
        a, b = (one.state_dict() if isinstance(one, torch.nn.Module) else one for one in (a, b))
        torch.testing.assert_close(dict(a), dict(b), rtol=0, atol=0, equal_nan=True)

    return check


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_follower_is_patched_in_place(sluice, torch, make, store, step, same, dtype):
    source, target = make(0, getattr(torch, dtype)), make(1, getattr(torch, dtype))
    publisher = sluice.torch.Publisher(store, "m", source)
    follower = sluice.torch.Follower(store, "m", target)
    memory = [weight.data_ptr() for weight in target.parameters()]
    for version, share in enumerate([0, 0.01, 0, 0.9, 0.2], 1):
        step(source, share)
        source[0].weight.data[version, :3] = torch.tensor([float("nan"), -0.0, float("inf")])
        before = copy.deepcopy(target)
        assert publisher.publish() == follower.fetch() == version
        same(target, before)
        assert follower.apply() == follower.version == version
        same(target, source)
        assert target[0].weight[version, 1].signbit()
    assert memory == [weight.data_ptr() for weight in target.parameters()]
    with pytest.raises(sluice.InvalidArgumentError, match="call fetch first"):
        follower.apply()


def test_what_the_follower_has_changed_is_overwritten(
    sluice, torch, make, store, step, same, device
):
    source, target = make(0), make(1)
    publisher = sluice.torch.Publisher(store, "m", source)
    follower = sluice.torch.Follower(store, "m", target)
    for polls in (False, False, True, True):
        step(source)
        publisher.publish()
        target[1](torch.randn(5, 64, device=device))
        target[0].weight.data[200, 5] += 1
        before, deadline = copy.deepcopy(target), time.monotonic() + 60
        while polls and not follower.poll():
            same(target, before)
            assert time.monotonic() < deadline
        if not polls:
            follower.wait()
        same(target, source)


def test_a_tensor_can_be_converted_on_either_side(sluice, torch, make, store, step, same):
    source, half, full = make(0), make(1, torch.bfloat16), make(2)
    publisher = sluice.torch.Publisher(store, "m", source, dtype=torch.bfloat16)
    followers = [sluice.torch.Follower(store, "m", target) for target in (half, full)]
    for version in (1, 2, 3):
        step(source)
        assert publisher.publish() == followers[0].wait() == followers[1].wait() == version
        same(half, copy.deepcopy(source).bfloat16())
        same(full, copy.deepcopy(half).float())


def test_a_function_gets_pairs_and_a_mapping_gets_slices(
    sluice, torch, make, store, step, same, device
):
    source, handed = make(), []
    fused = torch.zeros(300, 40, device=device)
    slices = {
        "0.weight": sluice.Slice(fused[:, :20], (0, 0), (300, 64)),
        "2.weight": sluice.Slice(fused[:, 20:], (0, 44), (300, 64)),
    }
    publisher = sluice.torch.Publisher(store, "m", source)
    followers = [
        sluice.torch.Follower(store, "m", handed.append, device=device),
        sluice.torch.Follower(store, "m", handed.append, names={"2.bias": slice(7, 99)}),
        sluice.torch.Follower(store, "m", slices),
    ]
    for version in (1, 2, 3):
        step(source)
        publisher.publish()
        assert [follower.wait() for follower in followers] == [version] * 3
        same(dict(handed[-2]), source)
        same(dict(handed[-1]), {"2.bias": source[2].bias[7:99].cpu()})
        assert torch.equal(
            fused, torch.cat([source[0].weight[:, :20], source[0].weight[:, 44:]], 1)
        )


def test_names_leave_the_rest_of_a_model_alone(sluice, make, store, same):
    source, target, expected = make(0), make(1), make(1)
    sluice.torch.publish(store, "m", source)
    sluice.torch.Follower(store, "m", target, names=["2.bias"]).wait()
    expected[2].bias = source[2].bias
    same(target, expected)
    with pytest.raises(sluice.InvalidArgumentError, match="the model has no 2.bais"):
        sluice.torch.Follower(store, "m", target, names=["2.bais"])


def test_a_model_that_cannot_hold_a_version_says_why(sluice, torch, make, store, step, same):
    source, target = make(0), make(1)
    source[2].weight = torch.nn.Parameter(source[0].weight.detach().clone())
    publisher = sluice.torch.Publisher(store, "m", source)
    follower = sluice.torch.Follower(store, "m", target)
    assert publisher.publish() == follower.wait()
    before = copy.deepcopy(target)
    step(source)
    publisher.publish()
    with pytest.raises(RuntimeError, match=r"0\.weight and 2\.weight are tied here, but differ"):
        follower.wait()
    same(target, before)
    wrapped = {f"module.{name}": value for name, value in target.state_dict().items()}
    for cause, weights in {
        "pass its .module": wrapped,
        "only the version has extra": target.state_dict() | {"extra": torch.ones(1)},
    }.items():
        sluice.torch.publish(store, "m", weights)
        with pytest.raises(RuntimeError, match=cause):
            follower.wait()
    with pytest.raises(RuntimeError, match="extra is expanded"):
        sluice.torch.publish(store, "m", {"extra": torch.ones(3)})
        sluice.torch.Follower(store, "m", {"extra": torch.ones(1).expand(3)}).wait()
    for dtype in (torch.int8, "bfloat16"):
        with pytest.raises(sluice.InvalidArgumentError, match="floating-point torch.dtype"):
            sluice.torch.publish(store, "m", source, dtype=dtype)


def test_a_model_that_was_made_for_inference_follows(sluice, torch, make, store, same):
    with torch.inference_mode():
        targets = make(1), make(1, torch.bfloat16)
    sluice.torch.publish(store, "m", make(0))
    for target in targets:
        sluice.torch.Follower(store, "m", target).wait()
        same(target, make(0, target[0].weight.dtype))


def test_a_model_with_a_loading_hook_still_sees_each_load(sluice, make, store, step, same):
    source, target, loads = make(0), make(1), []
    target[2].register_load_state_dict_post_hook(lambda module, keys: loads.append(keys))
    publisher = sluice.torch.Publisher(store, "m", source)
    follower = sluice.torch.Follower(store, "m", target)
    for version in (1, 2):
        step(source)
        assert publisher.publish() == follower.wait() == len(loads) == version
        same(target, source)


def test_a_follower_pins_a_version_and_a_publisher_goes_on_after_a_rollback(
    sluice, make, store, step, same
):
    source, target, versions = make(0), make(1), {}
    publisher = sluice.torch.Publisher(store, "m", source, keep=3)
    follower = sluice.torch.Follower(store, "m", target)
    for _ in range(3):
        step(source)
        versions[publisher.publish()] = copy.deepcopy(source)
    for version in (2, 3, 1):
        assert follower.wait(version=version) == version
        same(target, versions[version])
    assert store.roll_back("m", 2) == follower.wait() == 4
    same(target, versions[2])
    step(source)
    assert publisher.publish() == follower.wait() == 5
    same(target, source)


def test_another_thread_fetches_while_the_model_is_in_use(sluice, torch, make, store, same):
    source, target = make(0), make(1)
    follower = sluice.torch.Follower(store, "m", target)
    fetching = threading.Thread(target=follower.fetch)
    fetching.start()
    loss = target[2].weight.square().sum()
    sluice.torch.publish(store, "m", source)
    fetching.join()
    follower.apply()
    same(target, source)
    if hasattr(torch.autograd.graph, "increment_version"):
        with pytest.raises(RuntimeError, match="inplace operation"):
            loss.backward()


@pytest.mark.parametrize("compiled", ["source", "target"])
def test_compiled_and_plain_models_fit_each_other(sluice, torch, make, store, step, same, compiled):
    if not hasattr(torch, "compile"):
        pytest.skip("this PyTorch has no compile")
    plain = {"source": make(0), "target": make(1)}
    models = dict(plain)
    layers = [torch.compile(layer, backend="eager") for layer in plain[compiled]]
    models[compiled] = torch.compile(torch.nn.Sequential(*layers), backend="eager")
    publisher = sluice.torch.Publisher(store, "m", models["source"])
    follower = sluice.torch.Follower(store, "m", models["target"])
    for _ in range(2):
        step(plain["source"])
        assert publisher.publish() == follower.wait()
        same(plain["target"], plain["source"])


@pytest.mark.gpu
def test_deltas_follow_the_current_stream(sluice, torch, store, cuda):
    source, target = ({"w": torch.zeros(1 << 20, device=cuda)} for _ in range(2))
    publisher = sluice.torch.Publisher(store, "m", source)
    follower = sluice.torch.Follower(store, "m", target)
    with torch.cuda.stream(torch.cuda.Stream()):
        for version in (1, 2, 3):
            torch.cuda._sleep(200_000_000)
            source["w"][::100] = version
            assert publisher.publish() == follower.fetch()
            torch.cuda._sleep(200_000_000)
            seen = target["w"][0].clone()
            follower.apply()
            assert seen == version - 1 and torch.equal(target["w"], source["w"])


@pytest.fixture
def newer_torch(torch, monkeypatch):
    if not hasattr(torch.distributed, "device_mesh"):
        pytest.skip("needs a newer PyTorch")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_every_kind_of_sharding_is_published_and_followed(sluice, newer_torch, run):
    torchrun = f"-m torch.distributed.run --nproc-per-node 4 --master-port {free_port()}".split()
    with sluice.Server() as a, sluice.Server() as b:
        output = run(*torchrun, "tests/python/sharded_publishing.py", a.address, b.address)
    assert output.count("all is equal") == 4


def test_the_fsdp_example(newer_torch, run):
    assert "every follower held the learner's bits" in run("examples/fsdp_policy.py")
