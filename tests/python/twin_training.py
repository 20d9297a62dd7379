"""Trains one model through Sluice on this rank's share of each batch, and its twin in plain
PyTorch on whole batches. Prints how far apart they end. Usage: twin_training.py DEVICE"""

import sys

import torch
from torch import nn

import sluice.torch

ROWS, WIDTH, STEPS = 50, 8, 20


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.word = layers.Embedding(ROWS, WIDTH)
        self.bag = layers.EmbeddingBag(ROWS, WIDTH, mode="mean")
        self.top = nn.Sequential(nn.Linear(2 * WIDTH, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, ids):
        pair = self.word(ids[:, 0]) - self.word(ids[:, 1])
        guess = self.top(torch.cat([pair, self.bag(ids)], 1)).squeeze(1)
        return (guess - ids[:, 0] % 3).square().mean()


def main(device):
    job = sluice.find_job()
    torch.manual_seed(job.rank)
    model = Model(sluice.torch).to(device)
    optimizer = sluice.torch.Optimizer(model, sluice.SGD(0.1), bucket_bytes=0)

    def weights():
        ids = torch.arange(ROWS, device=device)
        tables = {f"{n}.weight": optimizer.client.lookup(n, ids) for n in ("word", "bag")}
        return {**tables, **{name: value.clone() for name, value in model.state_dict().items()}}

    first, twin = weights(), Model(nn).to(device)
    twin.load_state_dict(first)
    twin_optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    torch.manual_seed(7)
    for _ in range(STEPS):
        batch = torch.randint(ROWS, (32, 4)).to(device)
        share = batch.split([20, 12])[job.rank]
        optimizer.zero_grad()
        model(share).backward()
        optimizer.step(samples=len(share))
        twin_optimizer.zero_grad()
        twin(batch).backward()
        twin_optimizer.step()

    optimizer.finish()
    last = weights()
    gap = max((last[name] - value).abs().max() for name, value in twin.state_dict().items())
    moved = min((last[name] - first[name]).abs().max() for name in first)
    print(f"gap {gap:.3e} moved {moved:.3e}")


if __name__ == "__main__":
    main(sys.argv[1])
