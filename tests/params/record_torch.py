"""Prints torch_steps.txt: the weights that torch.optim reaches in optimizer_test.cc's runs.

python tests/params/record_torch.py > tests/params/torch_steps.txt
"""

from typing import Any

import torch

ROWS, WIDTH, STEPS = 4, 9, 100
RECORDED_STEPS = (10, 100)
# Each sparse gradient lists this many rows, often one of them twice.
LISTED = 3

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "sgd": ("SGD", {"lr": 0.05}),
    "sgd_decay": ("SGD", {"lr": 0.05, "weight_decay": 0.1}),
    "momentum": ("SGD", {"lr": 0.01, "momentum": 0.9}),
    "nesterov": ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    "adagrad": ("Adagrad", {"lr": 0.1}),
    "adagrad_started": ("Adagrad", {"lr": 0.1, "eps": 0.01, "initial_accumulator_value": 0.5}),
    "adam": ("Adam", {"lr": 0.01}),
    "adam_decay": ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    "adamw": ("AdamW", {"lr": 0.01, "weight_decay": 0.1}),
    "fluid_adam": ("SparseAdam", {"lr": 0.01, "eps": 0.01}),
}
TAKES_SPARSE = ("sgd", "adagrad", "adagrad_started", "fluid_adam")


def mix(x: int) -> int:
    """Mix of core/hash.h."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def noise(rows: int, seed: int) -> torch.Tensor:
    """Noise of helpers.h."""
    values = [(mix((seed << 32) + i + 1) >> 40) / 2**23 - 1 for i in range(rows * WIDTH)]
    return torch.tensor(values).reshape(rows, WIDTH)


def step_lazily(optimizer: Any, weights: torch.Tensor, listed: list[int]) -> None:
    """A dense step that is then undone for the rows that are not listed."""
    absent = [row for row in range(ROWS) if row not in listed]
    before = {key: value.clone() for key, value in optimizer.state[weights].items()}
    before["weights"] = weights.clone()
    optimizer.step()
    for key, value in {"weights": weights, **optimizer.state[weights]}.items():
        if value.dim() == 2:
            value[absent] = before[key][absent] if key in before else 0


def record(name: str, sparse: bool) -> None:
    kind, settings = CASES[name]
    weights = noise(ROWS, 0)
    optimizer = getattr(torch.optim, kind)([weights], **settings)
    for step in range(1, STEPS + 1):
        if step == STEPS // 2:
            optimizer.param_groups[0]["lr"] /= 2
        listed = [mix(step * LISTED + i) % ROWS for i in range(LISTED)]
        if not sparse:
            listed = list(range(ROWS))
        gradient = torch.sparse_coo_tensor([listed], noise(len(listed), step), weights.shape)
        if kind == "SparseAdam" or (sparse and name in TAKES_SPARSE):
            weights.grad = gradient
            optimizer.step()
        else:
            weights.grad = gradient.to_dense()
            step_lazily(optimizer, weights, listed)
        if step in RECORDED_STEPS:
            values = (f"{value:.9g}" for value in weights.flatten().tolist())
            print(f"{name}/{'sparse' if sparse else 'dense'}/{step}", *values)


if __name__ == "__main__":
    print("torch", torch.__version__)
    for case in CASES:
        record(case, sparse=False)
        record(case, sparse=True)
