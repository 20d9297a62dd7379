"""Collectives between ranks that are threads, which also shows that calls release the GIL."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal


@pytest.fixture
def ranks(sluice):
    def run_ranks(world, body):
        def one(rank):
            job = sluice.Job(rank=rank, world=world, servers=[server.address])
            with sluice.Communicator(job, timeout=60) as ring:
                return body(ring)

        with sluice.Server() as server, ThreadPoolExecutor(world) as pool:
            return list(pool.map(one, range(world)))

    return run_ranks


def test_a_dtype_that_is_only_stored_is_moved_but_not_reduced(sluice, ranks):
    def body(ring):
        mine = np.full((1, 2), ring.rank + 1j)
        with pytest.raises(sluice.InvalidArgumentError, match=r"complex128 .* not reduced"):
            ring.all_reduce(mine)
        with pytest.raises(sluice.InvalidArgumentError, match="not reduced"):
            ring.all_reduce_sparse(sluice.SelectedRows([5], mine), merge=True)
        return ring.all_gather(mine)[:, 0].tolist(), ring.broadcast(mine, root=1)[0, 0]

    assert ranks(2, body) == [([1j, 1 + 1j], 1 + 1j)] * 2


def test_collectives_on_numpy_arrays(sluice, ranks):
    grid = np.arange(12.0).reshape(4, 3)

    def body(ring):
        mine = grid * (ring.rank + 1)
        assert_array_equal(ring.all_gather(mine.T), np.concatenate([grid.T, 2 * grid.T]))
        assert_array_equal(ring.all_gather(ring.rank), [0, 1])
        assert_array_equal(ring.reduce_scatter(mine, "max"), np.split(2 * grid, 2)[ring.rank])
        assert_array_equal(ring.broadcast(mine.copy(), root=1), 2 * grid)
        merged = ring.all_reduce_sparse(sluice.SelectedRows([5, ring.rank], mine[:2]), merge=True)
        assert_array_equal(merged.rows, [0, 1, 5])
        assert_array_equal(merged.values, [grid[1], 2 * grid[1], 3 * grid[0]])
        ring.all_reduce(mine.T, "mean")
        assert_array_equal(mine, 1.5 * grid)
        ring.barrier()
        return ring.backend

    assert ranks(2, body) == ["gloo", "gloo"]


def test_a_failed_ring_is_reformed(sluice, ranks):
    def body(ring):
        if ring.rank == 1:
            ring.abort("a test")
        with pytest.raises(sluice.Error, match="rank 1 aborted: a test"):
            ring.all_reduce(np.ones(2))
        assert ring.lost_ranks() == []
        with ring.reform() as again:
            return again.all_reduce(np.array([again.rank + 1])).item()

    assert ranks(2, body) == [3, 3]


RING = """
import sys, torch, sluice
device = sys.argv[1]
sluice.prepare_process_to_share_gpu()
with sluice.Communicator(device=device, share_gpu=True) as ring:
    stream = torch.cuda.Stream() if device == "cuda" else None
    grid = torch.arange(12, device=device).reshape(4, 3).bfloat16()
    if stream:
        torch.cuda.synchronize()
        torch.cuda.set_stream(stream)
        torch.cuda._sleep(200_000_000)
    mine = grid * (ring.rank + 1)
    assert torch.equal(ring.all_gather(mine), torch.cat([grid, 2 * grid]))
    assert torch.equal(ring.reduce_scatter(mine), (3 * grid).chunk(2)[ring.rank])
    assert torch.equal(ring.broadcast(mine.clone(), root=1), 2 * grid)
    rows = ring.all_reduce_sparse(sluice.SelectedRows([5], mine[:1].float()), merge=True)
    assert torch.equal(rows.values, 3 * grid[:1].float())
    ring.all_reduce(mine.T)
    assert torch.equal(mine, 3 * grid)
    ring.synchronize()
    print("checked", ring.backend)
"""


def test_launched_ranks_reduce_tensors(run, device):
    output = run("-c", RING, device, launch="--servers 0 --trainers 2")
    assert output.count("checked " + ("nccl" if device == "cuda" else "gloo")) == 2
