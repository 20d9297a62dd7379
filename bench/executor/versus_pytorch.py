"""Compares the trainer's samples per second with the same model and batch in eager PyTorch.

The trainer parses and hashes a CSV file as it goes. PyTorch gets the same rows as tensors that are
already on the device, never reads its loss, and is credited with the fastest of its settings.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

ROWS = 65536
DIM = 8
BUCKETS = 32


class WideAndDeep(torch.nn.Module):
    """The trainer's model: a row is a wide weight followed by a vector."""

    def __init__(self, ids: int, slots: int, numbers: int, sparse: bool) -> None:
        super().__init__()
        self.table = torch.nn.Embedding(ids, 1 + DIM, sparse=sparse)
        torch.nn.init.uniform_(self.table.weight, -0.01, 0.01)
        self.mlp = torch.nn.Sequential(
            torch.nn.Linear(slots * DIM + numbers, 64),
            torch.nn.ReLU(),
            torch.nn.Linear(64, 32),
            torch.nn.ReLU(),
            torch.nn.Linear(32, 1),
        )

    def forward(self, ids: torch.Tensor, dense: torch.Tensor) -> Any:
        wide, deep = self.table(ids).split([1, DIM], dim=2)
        return self.mlp(torch.cat([deep.flatten(1), dense], dim=1)) + wide.sum(1)


class Table:
    """Generated rows. As in the trainer, each number also has an id for its bucket."""

    def __init__(self, categories: int, values: int, numbers: int) -> None:
        torch.manual_seed(0)
        self.categories = (torch.rand(ROWS, categories) ** 3 * values).long()
        self.dense = torch.rand(ROWS, numbers)
        self.labels = (torch.rand(ROWS, 1) < self.dense[:, :1]).float()
        first_bucket = categories * values
        self.id_count = first_bucket + numbers * BUCKETS
        buckets = (self.dense * BUCKETS).long() + torch.arange(numbers) * BUCKETS + first_bucket
        self.ids = torch.cat([self.categories + torch.arange(categories) * values, buckets], dim=1)

    def write(self, path: Path) -> None:
        rows = zip(self.categories.tolist(), self.dense.tolist(), self.labels.tolist(), strict=True)
        with path.open("w") as file:
            for categories, numbers, label in rows:
                cells = [f"c{c}" for c in categories] + [f"{n:.3f}" for n in numbers]
                file.write(f"{','.join(cells)},{label[0]:.0f}\n")


def time_pytorch(table: Table, batch: int, device: str, sparse: bool, **settings: Any) -> float:
    model = WideAndDeep(table.id_count, table.ids.shape[1], table.dense.shape[1], sparse).to(device)
    groups = [{"params": model.mlp.parameters()}, {"params": model.table.parameters()}]
    optimizer = torch.optim.Adagrad(groups if sparse else model.parameters(), lr=0.03, **settings)
    columns = [t.to(device).split(batch) for t in (table.ids, table.dense, table.labels)]
    batches = list(zip(*columns, strict=True))

    def train(steps: int) -> float:
        start = time.perf_counter()
        for step in range(steps):
            ids, dense, labels = batches[step % len(batches)]
            optimizer.zero_grad()
            logits = model(ids, dense)
            torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        return steps * batch / (time.perf_counter() - start)

    train(30)
    return train(300)


def best_pytorch(table: Table, batch: int, device: str) -> tuple[float, str]:
    candidates: dict[str, dict[str, Any]] = {
        "sparse": {"sparse": True},
        "dense, foreach": {"sparse": False, "foreach": True},
        "dense, fused": {"sparse": False, "fused": True},
    }
    results = []
    for name, settings in candidates.items():
        try:
            results.append((time_pytorch(table, batch, device, **settings), name))
        except RuntimeError as error:
            print(f"  PyTorch cannot run {name}: {str(error)[:80]}")
    return max(results)


def time_trainer(trainer: str, data: Path, batch: int, device: str) -> float:
    report = data.with_suffix(".json")
    command = [trainer, "--train", str(data), "--device", device, "--batch", str(batch)]
    command += ["--steps", "2000", "--report", str(report)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return float(json.loads(report.read_text())["samples_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainer", default="build/bin/trainer")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batches", type=int, nargs="+", default=[128, 1024, 4096])
    parser.add_argument("--categories", type=int, default=8, help="categorical columns")
    parser.add_argument("--values", type=int, default=1000, help="values of each")
    parser.add_argument("--numbers", type=int, default=6, help="numeric columns")
    args = parser.parse_args()

    table = Table(args.categories, args.values, args.numbers)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "rows.csv"
        table.write(data)
        for batch in args.batches:
            ours = time_trainer(args.trainer, data, batch, args.device)
            theirs, setting = best_pytorch(table, batch, args.device)
            print(
                f"batch {batch}: trainer {ours:.0f} samples/s, "
                f"PyTorch {theirs:.0f} ({setting}), {ours / theirs:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
