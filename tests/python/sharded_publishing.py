"""Four ranks publish and follow tensors that are cut in every way. Run it under torchrun."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import init_device_mesh as new_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import sluice.torch

dist.init_process_group("gloo")
client = sluice.Client(sys.argv[1:], split_bytes=256, timeout=60)
mesh = new_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
CUTS = [
    (Shard(0), Shard(1)),
    (Shard(1), Shard(1)),
    (Replicate(), Shard(0)),
    (Shard(0), Shard(0)),
    (Replicate(), Replicate()),
]


def check_every_cut():
    torch.manual_seed(0)
    wholes = {f"w{i}": torch.rand(shape) for i, shape in enumerate([(37, 50), (1, 3)] * len(CUTS))}
    source = {
        name: distribute_tensor(whole.clone(), mesh, CUTS[i // 2])
        for i, (name, whole) in enumerate(wholes.items())
    }
    target = {
        name: distribute_tensor(torch.zeros_like(whole), mesh, CUTS[i // 2 - 1])
        for i, (name, whole) in enumerate(wholes.items())
    }
    publisher = sluice.torch.Publisher(client, "cuts", source)
    follower = sluice.torch.Follower(client, "cuts", target)
    for version in range(1, 5):
        for name, whole in wholes.items():
            whole += torch.rand_like(whole) < 0.05
            source[name].copy_(distribute_tensor(whole, mesh, source[name].placements))
        assert publisher.publish() == version
        if version == 3 and dist.get_rank() == 2:
            target["w0"].to_local().zero_()
        if version == 4:
            while not follower.poll():
                pass
        else:
            follower.wait()
        assert follower.version == version
        for name, whole in wholes.items():
            assert torch.equal(target[name].full_tensor(), whole), name
    with pytest.raises(sluice.DeadlineExceededError):
        follower.wait(0.05 if dist.get_rank() else 0.3)
    unsummed = DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])
    with pytest.raises(sluice.InvalidArgumentError, match="w: .*redistribute"):
        sluice.torch.publish(client, "cuts", {"w": unsummed})


def new_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(12, 16), torch.nn.ReLU(), torch.nn.Linear(16, 6))


def with_both_kinds_of_parallelism(model):
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["data"])


def with_the_older_fsdp(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def check_models(shard):
    inputs = torch.ones(4, 12)
    target = shard(new_model(0))
    follower = sluice.torch.Follower(client, shard.__name__, target)
    for seed in (1, 2):
        sluice.torch.publish(client, shard.__name__, shard(new_model(seed)))
        published = dict(client.follow(shard.__name__, device="cpu"))
        torch.testing.assert_close(published, new_model(seed).state_dict(), rtol=0, atol=0)
        assert follower.wait() == seed
        with torch.no_grad():
            torch.testing.assert_close(target(inputs) + 0, new_model(seed)(inputs))


check_every_cut()
check_models(with_both_kinds_of_parallelism)
check_models(with_the_older_fsdp)
print("all is equal")
dist.destroy_process_group()
