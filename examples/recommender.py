"""Trains a recommender on generated clicks, with its embedding tables on the servers.

python examples/recommender.py
sluice launch --servers 2 --trainers 2 -- python examples/recommender.py
torchrun --nproc_per_node 2 examples/recommender.py
"""

import torch
from torch import Tensor, nn

import sluice.torch

USERS, ITEMS, TASTES, WIDTH = 200, 100, 4, 16


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # With no height, a table takes any 64-bit id.
        self.users = sluice.torch.Embedding(None, WIDTH, init_scale=0.3)
        self.items = sluice.torch.Embedding(ITEMS, WIDTH, init_scale=0.3)
        self.score = nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.score(self.users(users) * self.items(items)).squeeze(1)


def clicks(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each user clicks on the items of one taste."""
    users, items = torch.randint(USERS, (count,)), torch.randint(ITEMS, (count,))
    return users * 1_000_000_007, items, (users % TASTES == items % TASTES).float()


def main() -> None:
    job = sluice.find_job()
    torch.manual_seed(job.rank)
    model = Recommender()
    optimizer = sluice.torch.Optimizer(model, sluice.Adam(lr=0.02))

    # Under --checkpoint-dir, a job that was killed goes on from its last checkpoint.
    for _ in range(optimizer.resume().steps, 100):
        users, items, clicked = clicks(512)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(users, items), clicked).backward()
        optimizer.step()

    users, items, clicked = clicks(4096)
    with torch.no_grad():
        accuracy = ((model(users, items) > 0) == clicked).float().mean()
    print(f"trainer {job.rank} of {job.world}: accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
