"""Dtypes that are only stored, and tensors that have no plain elements."""

import numpy as np
import pytest

NUMPY_DTYPES = ["uint16", "uint32", "uint64", "complex64", "complex128"]


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_numpy_arrays_survive_servers_and_a_checkpoint(sluice, tmp_path, dtype):
    bits = np.random.default_rng(0).integers(0, 256, (64, 1024), np.uint8)
    values = {
        "split": bits.view(dtype),
        "strided": bits.view(dtype)[::2, 1],
        "one": np.array(3, dtype),
    }
    with sluice.Server(checkpoint_dir=tmp_path) as server, sluice.Client(server.address) as client:
        client.start_put(values).wait()
        client.checkpoint()
    with sluice.Server(checkpoint_dir=tmp_path) as server, sluice.Client(server.address) as client:
        for name, value in values.items():
            for got in client.get(name), client.get(name, out=np.empty_like(value)):
                assert (got.dtype, got.shape, got.tobytes()) == (
                    dtype,
                    value.shape,
                    value.tobytes(),
                )


def test_tensors_are_published_and_followed_bit_for_bit(sluice, torch, serve, device):
    client, have = serve()(split_bytes=4096), None
    names = [*NUMPY_DTYPES, "float8_e4m3fn", "float8_e5m2"]
    dtypes = {name: getattr(torch, name) for name in names if hasattr(torch, name)}
    bits = torch.randint(0, 256, (64, 1024), dtype=torch.uint8, device=device)
    for changed_row in range(2):
        bits[changed_row] += 1
        client.publish("policy", {name: bits.view(dtype) for name, dtype in dtypes.items()})
        have = client.follow("policy", have, device=device)
        for name, dtype in dtypes.items():
            assert have[name].dtype == dtype and torch.equal(have[name].view(torch.uint8), bits)


def test_a_conjugate_view_travels_as_its_values(torch, serve):
    client = serve()()
    client.put("z", torch.tensor([1 + 2j]).conj())
    assert client.get("z").tolist() == [1 - 2j]


def test_they_do_not_train(sluice, serve):
    client = serve(trainers=1)(rank=0)
    client.declare("w", np.zeros(2, np.float32), sluice.SGD())
    with pytest.raises(sluice.InvalidArgumentError, match="uint32"):
        client.push({"w": np.zeros(2, np.uint32)})


def test_a_dtensor_that_one_rank_holds_whole_is_published(sluice, torch, serve, monkeypatch):
    client, whole = serve()(), torch.rand(4, 4)
    if not hasattr(torch.distributed, "device_mesh"):
        pytest.skip("needs a newer PyTorch")
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        tensor = distribute_tensor(whole.clone(), init_device_mesh("cpu", (1,)), [Shard(0)])
        sluice.torch.publish(client, "policy", {"w": tensor})
        assert torch.equal(client.follow("policy", device="cpu")["w"], whole)
        client.put("zeros", torch.zeros(4, 4))
        assert not client.get("zeros", out=tensor).to_local().any()
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_without_plain_elements_is_refused(sluice, torch, serve):
    class Hollow(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), options=None):
            return torch.Tensor._make_wrapper_subclass(cls, (2, 2))

    class Tagged(torch.Tensor):
        pass

    client, ones = serve()(), torch.ones(2, 2)
    client.put("w", ones.as_subclass(Tagged))
    assert client.get("w").tolist() == ones.tolist()
    for cause, tensor in {
        "Hollow": torch.Tensor._make_wrapper_subclass(Hollow, (2, 2)),
        "meta": ones.to("meta"),
        "sparse_csr": ones.to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(ones, 1, 0, torch.qint8),
    }.items():
        with pytest.raises(sluice.InvalidArgumentError, match=cause):
            client.put("w", tensor)
        with pytest.raises(sluice.InvalidArgumentError, match=cause):
            client.get("w", out=tensor)
