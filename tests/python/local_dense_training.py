"""Keeps the dense layers under DDP and torch.optim, and only the tables on servers. Prints how far
the model ends from its twin in plain PyTorch. Usage: local_dense_training.py FILE_FOR_THE_GROUP"""

import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn

import sluice.torch


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.tables = nn.ModuleDict(
            {"user": layers.Embedding(20, 4), "tags": layers.EmbeddingBag(20, 4)}
        )
        self.top = nn.Linear(4, 1)

    def forward(self, ids):
        guess = self.top(self.tables["user"](ids[:, 0]) + self.tables["tags"](ids))
        return (guess - ids[:, :1] % 3).square().mean()


def main(path):
    job = sluice.find_job()
    dist.init_process_group("gloo", f"file://{path}", rank=job.rank, world_size=job.world)
    torch.manual_seed(job.rank)
    model, twin = Model(sluice.torch), Model(nn)
    parallel = nn.parallel.DistributedDataParallel(model)
    tables = sluice.torch.Optimizer(model.tables, sluice.SGD(0.1))
    optimizers = [tables, torch.optim.SGD(model.parameters(), 0.1, momentum=0)]
    twin.load_state_dict(model.state_dict())
    twin_optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    torch.manual_seed(7)
    for _ in range(10):
        batch = torch.randint(20, (8, 3))
        parallel(batch.chunk(job.world)[job.rank]).backward()
        sluice.torch.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in reversed(optimizers):
            optimizer.step()
            optimizer.zero_grad()
        twin_optimizer.zero_grad()
        twin(batch).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        twin_optimizer.step()
    own = model.state_dict()
    print(f"gap {max((own[k] - v).abs().max() for k, v in twin.state_dict().items()):.3e}")
    parallel(batch).backward()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    print(caught[0].message)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
