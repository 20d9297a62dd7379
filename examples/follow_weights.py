"""Rank 0 trains and publishes its weights. The other ranks load each version that they catch.

sluice launch --trainers 3 -- python examples/follow_weights.py
"""

import torch

import sluice.torch

VERSIONS = 5


def error(model: torch.nn.Module) -> torch.Tensor:
    """The task is to add up four numbers."""
    inputs = torch.randn(256, 4)
    return (model(inputs).squeeze(1) - inputs.sum(1)).square().mean()


def learn(client: sluice.Client, model: torch.nn.Module) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(VERSIONS):
        for _ in range(10):
            optimizer.zero_grad()
            error(model).backward()
            optimizer.step()
        sluice.torch.publish(client, "policy", model)


def follow(client: sluice.Client, model: torch.nn.Module) -> None:
    follower = sluice.torch.Follower(client, "policy", model)
    while follower.version < VERSIONS:
        print(f"version {follower.wait()}: error {error(model):.6f}")


if __name__ == "__main__":
    job = sluice.find_job()
    # These clients push no gradients, so they take no rank.
    with sluice.Client(job.servers) as client:
        (learn if job.rank == 0 else follow)(client, torch.nn.Linear(4, 1))
