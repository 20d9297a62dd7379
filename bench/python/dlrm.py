"""Times a DLRM-shaped step with its 26 tables in different places, and checks what each learns.

python bench/python/dlrm.py DEVICE BATCH BAG CASE... [--bin build/bin] [--rounds N]

The ids are log-uniform. On a GPU a table has a million rows of 64 floats, and on a CPU 100,000 rows
of 16. The cases take turns, and each of Sluice's has one pserver of its own.

device     torch.nn.EmbeddingBag, on DEVICE
host       The same in host memory
fbgemm     FBGEMM's fused CPU tables, which need fbgemm-gpu-cpu
separate   26 of sluice.torch.EmbeddingBag
dict       Those in an EmbeddingDict
prefetch   The same, with prefetch
pooled     The same as dict, with pool_on_servers

Sluice's cases use shared memory, or TCP if their name ends in _tcp.
"""

import argparse
import contextlib
import importlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import sluice.torch

TABLES, BATCHES, RATE = 26, 8, 0.01
STEPS_IN_A_TURN = 8
PHASES = ("forward", "backward", "step")


class Sizes:
    def __init__(self, device: str, batch: int, bag: int) -> None:
        self.device, self.batch, self.bag = device, batch, bag
        on_gpu = device == "cuda"
        self.rows, self.width, self.hidden = (1_000_000, 64, 1024) if on_gpu else (100_000, 16, 64)


class Model(nn.Module):
    """Every case starts from the same dense weights, and from rows of zeros."""

    def __init__(self, sizes: Sizes, tables: nn.Module) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.sizes, self.tables, hidden = sizes, tables, sizes.hidden
        layers = [
            nn.Linear(TABLES * sizes.width, hidden),
            nn.ReLU(),
            nn.Linear(hidden, hidden // 2),
        ]
        self.top = nn.Sequential(*layers, nn.ReLU(), nn.Linear(hidden // 2, 1)).to(sizes.device)

    def prepare(self, ids: Tensor) -> Any:
        """What a data loader would hand over."""
        return list(ids.to(self.sizes.device))

    def pooled(self, batch: Any, coming: Any) -> Tensor:
        pairs = zip(self.tables.children(), batch, strict=True)
        return torch.cat([table(ids).to(self.sizes.device) for table, ids in pairs], 1)

    def forward(self, batch: Any, coming: Any) -> Tensor:
        logits: Tensor = self.top(self.pooled(batch, coming))
        return logits


class HostModel(Model):
    def prepare(self, ids: Tensor) -> Any:
        return list(ids)


class DictModel(Model):
    prefetches = False

    def prepare(self, ids: Tensor) -> Any:
        return {f"t{i}": one for i, one in enumerate(ids.to(self.sizes.device))}

    def pooled(self, batch: Any, coming: Any) -> Tensor:
        tables: Any = self.tables
        results = tables(batch)
        if self.prefetches:
            tables.prefetch(coming)
        return torch.cat(list(results.values()), 1)


class FbgemmModel(Model):
    def __init__(self, sizes: Sizes) -> None:
        ops = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
        table = (sizes.rows, sizes.width, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
        tables = ops.SplitTableBatchedEmbeddingBagsCodegen([table] * TABLES, learning_rate=RATE)
        for weights in tables.split_embedding_weights():
            weights.zero_()
        super().__init__(sizes, tables)

    def prepare(self, ids: Tensor) -> Any:
        return ids.reshape(-1), torch.arange(0, ids.numel() + 1, self.sizes.bag)

    def pooled(self, batch: Any, coming: Any) -> Tensor:
        rows: Tensor = self.tables(*batch)
        return rows


def start_server(program: Path, stack: contextlib.ExitStack) -> str:
    port = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "port"
    flags = ["--listen", "127.0.0.1:0", "--trainers", "1", "--port-file", str(port)]
    server = stack.enter_context(subprocess.Popen([program, *flags], stderr=subprocess.DEVNULL))
    stack.callback(server.kill)
    while not port.exists():
        if server.poll() is not None:
            sys.exit(f"{program} did not start")
        time.sleep(0.01)
    return f"127.0.0.1:{int(port.read_text())}"


def build(case: str, sizes: Sizes, program: Path, stack: contextlib.ExitStack) -> tuple[Model, Any]:
    """The model and its optimizer."""
    kind = case.removesuffix("_tcp")
    if kind in ("device", "host", "fbgemm"):
        model = FbgemmModel(sizes) if kind == "fbgemm" else plain_model(sizes, kind == "host")
        return model, torch.optim.SGD(model.parameters(), RATE)
    options: Any = {"mode": "sum", "init_scale": 0, "pool_on_servers": kind == "pooled"}
    bags = [sluice.torch.EmbeddingBag(sizes.rows, sizes.width, **options) for _ in range(TABLES)]
    if kind == "separate":
        model = Model(sizes, nn.ModuleList(bags))
    else:
        model = DictModel(
            sizes, sluice.torch.EmbeddingDict({f"t{i}": bag for i, bag in enumerate(bags)})
        )
        model.prefetches = kind == "prefetch"
    address = start_server(program, stack)
    client = stack.enter_context(sluice.Client(address, rank=0, shared_memory=kind == case))
    return model, sluice.torch.Optimizer(model, sluice.SGD(RATE), client=client)


def plain_model(sizes: Sizes, on_host: bool) -> Model:
    device = "cpu" if on_host else sizes.device
    rows = (torch.zeros(sizes.rows, sizes.width, device=device) for _ in range(TABLES))
    bags = (nn.EmbeddingBag.from_pretrained(one, False, mode="sum", sparse=True) for one in rows)
    return (HostModel if on_host else Model)(sizes, nn.ModuleList(bags))


class Contender:
    def __init__(self, model: Model, optimizer: Any, ids: list[Tensor], labels: Tensor) -> None:
        self.model, self.optimizer, self.labels = model, optimizer, labels
        self.batches = [model.prepare(some) for some in ids]
        self.times: list[list[float]] = []

    def step(self) -> None:
        batch, coming = (self.batches[(len(self.times) + k) % BATCHES] for k in (0, 1))
        marks = [time.perf_counter()]
        self.optimizer.zero_grad()
        logits = self.model(batch, coming)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, self.labels)
        marks.append(time.perf_counter())
        loss.backward()
        marks.append(time.perf_counter())
        self.optimizer.step()
        loss.item()
        marks.append(time.perf_counter())
        self.times.append([marks[-1] - marks[0], *(b - a for a, b in itertools.pairwise(marks))])

    def milliseconds(self) -> list[float]:
        """The step and its phases, after every batch has come once."""
        return [statistics.median(some) * 1e3 for some in zip(*self.times[BATCHES:], strict=True)]

    @torch.no_grad()
    def learned(self) -> Tensor:
        return self.model.pooled(self.batches[0], self.batches[0]).cpu()


def compare(flags: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    sizes = Sizes(flags.device, flags.batch, flags.bag)
    torch.manual_seed(1)
    ids = [
        (sizes.rows ** torch.rand(TABLES, sizes.batch, sizes.bag) - 1).long()
        for _ in range(BATCHES)
    ]
    labels = torch.rand(sizes.batch, 1).round().to(sizes.device)
    contenders = {
        case: Contender(*build(case, sizes, flags.bin / "pserver", stack), ids, labels)
        for case in flags.cases
    }
    for _, contender in itertools.product(range(1 + flags.rounds), contenders.values()):
        for _ in range(STEPS_IN_A_TURN):
            contender.step()
    first = contenders[flags.cases[0]]
    expected = first.learned()
    for case, contender in contenders.items():
        step, *phases = contender.milliseconds()
        parts = ", ".join(f"{name} {ms:.2f}" for name, ms in zip(PHASES, phases, strict=True))
        ratio = step / first.milliseconds()[0]
        print(f"{case:13} {step:7.2f} ms {ratio:6.2f}x the time of {flags.cases[0]} ({parts})")
        if not (error := (contender.learned() - expected).norm() / expected.norm()) < 0.01:
            sys.exit(f"{case} has learned other rows: they are off by {error:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("device", choices=("cpu", "cuda"))
    parser.add_argument("batch", type=int)
    parser.add_argument("bag", type=int)
    own = [
        kind + way for kind in ("separate", "dict", "prefetch", "pooled") for way in ("", "_tcp")
    ]
    parser.add_argument(
        "cases", nargs="+", metavar="case", choices=["device", "host", "fbgemm", *own]
    )
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--rounds", type=int, default=5)
    with contextlib.ExitStack() as resources:
        compare(parser.parse_args(), resources)
