"""Two FSDP ranks train a small transformer, and publish it while followers come and go.

One follower is a plain model. The other has two ranks, which cut each matrix by its columns.

    python examples/fsdp_policy.py
"""

import hashlib
import multiprocessing
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import sluice
import sluice.torch

WORDS, WIDTH = 100, 32
VISITS, VERSIONS_OF_VISIT = 2, 3


class Transformer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = torch.nn.Embedding(WORDS, WIDTH)
        self.block = torch.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.head = torch.nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.block(self.words(tokens)))
        return logits


def digest(model: torch.nn.Module) -> bytes:
    """Of the whole model in bfloat16. Only this check gathers a sharded one."""
    bits = hashlib.sha256()
    for weight in model.state_dict().values():
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        bits.update(whole.bfloat16().view(torch.int16).numpy().tobytes())
    return bits.digest()


def learn(client: sluice.Client) -> None:
    torch.manual_seed(0)
    model = Transformer()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    publisher = sluice.torch.Publisher(client, "policy", model, dtype=torch.bfloat16)
    torch.manual_seed(dist.get_rank())
    for step in range(1, 10_000):
        tokens = torch.randint(WORDS, (8, 17))
        logits = model(tokens[:, :-1]).flatten(0, 1)
        torch.autograd.backward(torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()))
        optimizer.step()
        optimizer.zero_grad()
        bits = digest(model)
        if dist.get_rank() == 0:
            client.put(f"digests/{step}", torch.tensor(list(bits)))
        assert publisher.publish() == step
        followers_left = torch.tensor(len(client.list("done")))
        dist.broadcast(followers_left, 0)
        if followers_left == 2:
            return


def follow(client: sluice.Client, kind: str) -> None:
    for _ in range(VISITS):
        model = Transformer().bfloat16()
        if kind == "sharded":
            mesh = init_device_mesh("cpu", (2,))
            fully_shard(model, mesh=mesh, shard_placement_fn=lambda weight: Shard(weight.ndim - 1))
        follower = sluice.torch.Follower(client, "policy", model)
        for _ in range(VERSIONS_OF_VISIT):
            version = follower.wait()
            assert digest(model) == bytes(client.get(f"digests/{version}").tolist())
            print(f"the {kind} follower holds version {version}")
    client.put(f"done/{kind}", torch.tensor(True))


def run_rank(
    server: str, meeting: str, rank: int, ranks: int, work: Callable[..., None], *arguments: str
) -> None:
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=ranks)
    with sluice.Client(server) as client:
        work(client, *arguments)
    dist.destroy_process_group()


def main() -> None:
    teams: list[tuple[Any, ...]] = [(2, learn), (1, follow, "plain"), (2, follow, "sharded")]
    with sluice.Server() as server, tempfile.TemporaryDirectory() as folder:
        processes = [
            multiprocessing.get_context("spawn").Process(
                target=run_rank, args=(server.address, f"{folder}/{i}", rank, *team), daemon=True
            )
            for i, team in enumerate(teams)
            for rank in range(team[0])
        ]
        for process in processes:
            process.start()
        for process in reversed(processes):
            process.join()
            if process.exitcode != 0:
                raise SystemExit("a process has failed")
    print("every follower held the learner's bits")


if __name__ == "__main__":
    main()
