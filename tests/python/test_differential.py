"""SLUICE_TWIN_SEEDS=FIRST:END runs other sequences than the first 200."""

import os

import pytest

SEEDS = range(*map(int, os.environ.get("SLUICE_TWIN_SEEDS", "0:200").split(":")))

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*lr_scheduler.step"),
    pytest.mark.filterwarnings("ignore:a table's gradient adds up"),
    pytest.mark.filterwarnings("ignore:gradients were changed after backward"),
    pytest.mark.filterwarnings("ignore:PyTorch's clip_grad_norm_ leaves"),
]


def check(seed, device, serve):
    import differential

    plan = differential.Plan(seed, device)
    differential.compare(plan, serve(plan.servers, trainers=plan.ranks, step_timeout=60))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_sequence_of_calls_gives_pytorchs_result(torch, serve, seed):
    check(seed, "cpu", serve)


@pytest.mark.gpu
def test_random_sequences_on_a_gpu(cuda, serve):
    for seed in SEEDS[:60]:
        check(seed, cuda, serve)
