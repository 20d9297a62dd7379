"""Random sequences of ordinary PyTorch calls, made on a Sluice model and on its plain twin.

Every rank and the twin run the same sequence by themselves, and note what they see. The twin takes
the mean of the ranks' losses. To add an action, give Actor a method and a weight in ACTIONS.
"""

import copy
import io
import math
import random
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import sluice.torch

ROWS, WIDTH, PADDING = 24, 4, 3
ACTIONS = {
    "train": 12,
    "backward": 3,
    "step": 2,
    "discard": 2,
    "drop_bad_batch": 1,
    "scale": 2,
    "clip": 3,
    "train_with_scaler": 2,
    "freeze": 3,
    "add_layer": 1,
    "replace_layer": 1,
    "edit": 4,
    "save": 2,
    "load": 2,
    "change_settings": 2,
    "schedule": 1,
    "new_optimizer": 1,
    "copy": 1,
    "average": 1,
    "look": 3,
    "prefetch": 8,
}
RULES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.01}),
    ("Adagrad", {"lr": 0.05, "eps": 0.01}),
    ("Adam", {"lr": 0.02, "eps": 0.01}),
    ("AdamW", {"lr": 0.02, "eps": 0.01, "weight_decay": 0.1}),
]


def randomise(module, seed):
    numbers = torch.Generator().manual_seed(seed)
    state = module.state_dict()
    module.load_state_dict(
        {
            k: torch.randn(v.shape, generator=numbers) / math.sqrt(v.shape[-1])
            for k, v in state.items()
        }
    )
    return module


class Model(nn.Module):
    def __init__(self, layers, plan):
        super().__init__()
        hidden, own = plan.hidden, layers is not nn
        pooling = {"pool_on_servers": plan.pools_on_servers} if own else {}
        self.sparse = (layers.EmbeddingDict if own and plan.together else nn.ModuleDict)(
            {
                "word": layers.Embedding(ROWS, WIDTH, padding_idx=PADDING),
                "bag": layers.EmbeddingBag(
                    ROWS, WIDTH, mode="mean", padding_idx=PADDING, **pooling
                ),
                "known": layers.Embedding.from_pretrained(torch.ones(ROWS, WIDTH), freeze=False),
            }
        )
        self.dense = nn.ModuleDict(
            {
                "up": nn.Linear(WIDTH, hidden),
                "mid": nn.Linear(hidden, hidden),
                "out": nn.Linear(hidden, 2),
            }
        )
        self.dense.register_buffer("shift", torch.zeros(WIDTH))

    def forward(self, ids):
        if hasattr(self.sparse, "prefetch"):
            rows = self.sparse(dict.fromkeys(self.sparse, ids)).values()
        else:
            rows = [table(ids) for table in self.sparse.values()]
        x = sum(some if some.dim() == 2 else some.mean(1) for some in rows) + self.dense.shift
        x = self.dense["up"](x).tanh()
        # Without the division a wide layer learns so fast that rounding errors grow.
        x = self.dense["mid"](x / math.sqrt(x.shape[1])).tanh()
        x = self.dense["out"](x / math.sqrt(x.shape[1])).mean(1)
        return sum((self.dense[name](x[:, None])[:, 0] for name in list(self.dense)[3:]), x)


class Plan:
    def __init__(self, seed, device):
        draw = random.Random(seed)
        self.seed, self.device = seed, device
        self.ranks, self.servers = 1 + seed % 2, 1 + seed // 2 % 2
        # The large layer is past the default bucket size.
        self.hidden = 520 if seed % 5 == 0 else 6
        self.bucket_bytes = 1 << 20 if seed % 5 < 2 else draw.choice([0, 100])
        self.two_optimizers = draw.random() < 0.25
        self.actions = draw.choices(list(ACTIONS), list(ACTIONS.values()), k=35) + ["train", "look"]
        self.together, self.pools_on_servers = draw.random() < 0.6, draw.random() < 0.3


class Actor:
    """What a script does. The subclasses say how each side does the few things that differ."""

    def __init__(self, plan, ranks, seed):
        self.plan, self.ranks, self.draw = plan, ranks, random.Random(plan.seed)
        self.model = randomise(Model(self.layers, plan), seed).to(plan.device)
        self.model.dense["up"].bias.requires_grad_(False)
        self.seen, self.saved, self.copies = [], None, []
        self.averaged, self.scheduler, self.shape = None, None, 0
        self.next_seed = self.draw.getrandbits(32)
        self.new_optimizer()

    def run(self):
        for number, name in enumerate(self.plan.actions):
            self.number = number
            getattr(self, name)()
        for earlier in self.copies:
            self.note_output(earlier)
        return self.seen

    def note(self, what, value):
        self.seen.append((f"action {self.number}, {what}", value.detach().to("cpu", copy=True)))

    def note_output(self, model):
        with torch.no_grad():
            self.note("output", model(torch.arange(ROWS, device=self.plan.device).reshape(-1, 2)))

    def parameter(self):
        return self.draw.choice(list(self.model.parameters()))

    def batch(self, seed, rank):
        numbers = torch.Generator().manual_seed(seed + rank)
        return torch.randint(ROWS, (3, 2), generator=numbers).to(self.plan.device)

    def prefetch(self):
        """Any actions may come before the next loss needs these rows. Often a step does."""
        if hasattr(tables := self.model.sparse, "prefetch"):
            tables.prefetch(dict.fromkeys(tables, self.batch(self.next_seed, self.ranks[0])))
        if self.draw.random() < 0.5:
            self.step()

    def loss(self, factors=(1, 1)):
        seed, self.next_seed, losses = self.next_seed, self.draw.getrandbits(32), []
        for rank in self.ranks:
            ids = self.batch(seed, rank)
            self.reached(ids)
            losses.append((self.model(ids) - ids[:, 0] % 3 + 1).square().mean() * factors[rank])
        return sum(losses) / len(losses)

    def backward(self, *factors):
        if (loss := self.loss(*factors)).requires_grad:
            loss.backward()

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()

    def discard(self):
        to_none = self.draw.random() < 0.7
        for owner in self.draw.choice([self.optimizers, [self.model]]):
            owner.zero_grad(set_to_none=to_none)
        self.discarded()

    def train(self):
        self.discard()
        self.backward()
        self.step()

    def drop_bad_batch(self):
        self.backward((math.nan, 1))
        self.discard()

    def scale(self):
        how = self.draw.randrange(3)
        for parameter in self.model.parameters():
            if parameter.grad is not None and how == 0:
                parameter.grad = parameter.grad * 0.5
            elif parameter.grad is not None:
                (parameter.grad if how == 1 else parameter.grad.data).mul_(0.5)

    def clip(self):
        self.backward()
        order, by_value = self.draw.choice([2, 2, 1, math.inf]), self.draw.random() < 0.2
        if all(parameter.grad is None for parameter in self.model.parameters()):
            return
        if by_value and self.plan.ranks == 1:
            nn.utils.clip_grad_value_(self.model.parameters(), 0.05)
        else:
            norm = self.clip_by_norm(self.model.parameters(), 0.3, order)
            self.note("norm", norm.log1p() / 10)
        self.step()

    def train_with_scaler(self):
        factors = self.draw.choice([(1, 1), (1, 1), (math.inf, 1), (1, math.inf)])
        unscales = self.draw.random() < 0.5
        if not hasattr(torch.amp, "GradScaler") or self.plan.two_optimizers:
            return
        scaler = torch.amp.GradScaler(self.plan.device, init_scale=1024)
        self.discard()
        if (loss := self.loss(factors)).requires_grad:
            scaler.scale(loss).backward()
            if unscales:
                scaler.unscale_(self.optimizers[0])
            scaler.step(self.optimizers[0])
        self.discard()

    def freeze(self):
        chosen = self.draw.choice([self.parameter(), self.model.sparse, self.model.dense["mid"]])
        chosen.requires_grad_(self.draw.random() < 0.6)

    def add_layer(self):
        name, seed = f"added{self.number}", self.draw.getrandbits(32)
        is_table = self.draw.random() < 0.5
        layer = self.layers.Embedding(ROWS, WIDTH) if is_table else nn.Linear(1, 1)
        randomise(layer, seed).to(self.plan.device)
        (self.model.sparse if is_table else self.model.dense)[name] = layer
        optimizer = self.optimizers[0 if is_table else -1]
        if self.draw.random() < 0.5 and self.scheduler is None:
            self.add_group(optimizer, {"params": layer.parameters(), "lr": 0.03})
        else:
            self.adopt(optimizer, layer)
        self.reshaped()

    def replace_layer(self):
        layer = nn.Linear(self.plan.hidden, self.draw.choice([2, 3]))
        self.model.dense["out"] = randomise(layer, self.draw.getrandbits(32)).to(self.plan.device)
        self.adopt(self.optimizers[-1], layer)
        self.reshaped()

    def reshaped(self):
        self.saved = self.averaged = None

    def edit(self):
        parameter, how = self.parameter(), self.draw.randrange(6)
        with torch.no_grad():
            if how == 0:
                parameter.clamp_(-0.2, 0.2)
            elif how == 1:
                parameter.data.mul_(0.5)
            elif how == 2:
                nn.init.constant_(parameter, 0.01)
            elif how == 3:
                parameter[-1] += 0.1
            elif how == 4:
                parameter.data = parameter.data.flip(0)
            else:
                self.model.state_dict()["sparse.word.weight"][PADDING] = 0.25

    def save(self):
        file = io.BytesIO()
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        torch.save([self.model.state_dict(), states], file)
        self.saved = file.getvalue()

    def load(self):
        with_optimizers = self.draw.random() < 0.6
        if self.saved is None:
            return
        weights, states = torch.load(io.BytesIO(self.saved))
        self.model.load_state_dict(weights)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            if with_optimizers:
                self.scheduler = None
                optimizer.load_state_dict(state)

    def change_settings(self):
        group = self.draw.choice(self.draw.choice(self.optimizers).param_groups)
        group["lr"] = self.draw.choice([0, 0.01, 0.04])
        if self.kind != "Adagrad":
            group["weight_decay"] = self.draw.choice([0, 0.05])
        if self.kind.startswith("Adam"):
            group["betas"] = (self.draw.choice([0.5, 0.9]), 0.95)
        if self.kind != "SGD":
            group["eps"] = 0.02
        elif group["momentum"]:
            group["momentum"], group["nesterov"] = 0.5, self.draw.random() < 0.5

    def schedule(self):
        optimizer, schedulers = self.optimizers[0], torch.optim.lr_scheduler
        cycles = self.kind.startswith("Adam") or bool(optimizer.param_groups[0].get("momentum"))
        self.scheduler = self.draw.choice(
            [
                lambda: schedulers.OneCycleLR(
                    optimizer, 0.05, total_steps=80, cycle_momentum=cycles
                ),
                lambda: schedulers.CyclicLR(
                    optimizer, 0.01, 0.05, 3, cycle_momentum=cycles and self.kind == "SGD"
                ),
                lambda: schedulers.StepLR(optimizer, 2, 0.5),
                lambda: schedulers.CosineAnnealingLR(optimizer, 50),
            ]
        )()

    def new_optimizer(self):
        self.kind, settings = self.draw.choice(RULES)
        parts = [self.model.sparse, self.model.dense] if self.plan.two_optimizers else [self.model]
        for part in parts:
            # Then each has something to train.
            list(part.parameters())[0].requires_grad_(True)
        self.optimizers = [self.make_optimizer(part, settings) for part in parts]
        self.scheduler = self.saved = None

    def copy(self):
        how = self.draw.randrange(3)
        if how == 0:
            self.copies.append(copy.deepcopy(self.model))
        elif how == 1:
            self.copies.append(self.to_plain(self.model))
        else:
            file = io.BytesIO()
            torch.save(self.model, file)
            self.copies.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))

    def average(self):
        self.averaged = self.averaged or torch.optim.swa_utils.AveragedModel(self.model)
        self.averaged.update_parameters(self.model)
        self.note_output(self.averaged)

    def look(self):
        for key, value in self.model.state_dict().items():
            self.note(key, value)
        self.note_output(self.model)


class Rank(Actor):
    layers, to_plain = sluice.torch, staticmethod(sluice.torch.to_plain)

    def __init__(self, plan, client):
        self.client = client
        super().__init__(plan, [client.rank], seed=client.rank)

    def make_optimizer(self, part, settings):
        rule = getattr(sluice, self.kind)(**settings)
        return sluice.torch.Optimizer(
            part, rule, client=self.client, bucket_bytes=self.plan.bucket_bytes
        )

    def clip_by_norm(self, *arguments):
        return (nn.utils if self.plan.ranks == 1 else sluice.torch).clip_grad_norm_(*arguments)

    def add_group(self, optimizer, group):
        optimizer.add_param_group(group)

    def adopt(self, optimizer, layer):
        """The optimizer finds it by itself."""

    def reached(self, ids):
        """Only the twin must keep track."""

    def discarded(self):
        """Likewise."""


class Twin(Actor):
    """Its tables have dense gradients, so it undoes each step in the rows that were not reached."""

    layers, to_plain = nn, staticmethod(copy.deepcopy)
    clip_by_norm = staticmethod(nn.utils.clip_grad_norm_)

    def __init__(self, plan):
        self.listed = {}
        super().__init__(plan, range(plan.ranks), seed=0)

    def make_optimizer(self, part, settings):
        twin = self

        class Lazy(getattr(torch.optim, self.kind)):
            def step(self):
                twin.step_lazily(self, super().step)

        # With foreach, which is the default on a GPU, Nesterov's momentum overwrites the gradients.
        return Lazy(part.parameters(), foreach=False, **settings)

    def step_lazily(self, optimizer, step):
        def arrays(weight):
            state = optimizer.state.get(weight, {})
            return {"": weight.data} | {
                k: v for k, v in state.items() if k != "step" and v is not None
            }

        weights = [table.weight for table in self.model.sparse.values()]
        before = [{key: array.clone() for key, array in arrays(w).items()} for w in weights]
        step()
        for weight, old in zip(weights, before, strict=True):
            rest = [row for row in range(ROWS) if row not in self.listed.get(weight, ())]
            for key, array in arrays(weight).items():
                array[rest] = old[key][rest] if key in old else 0

    def reached(self, ids):
        for table in self.model.sparse.values():
            if table.weight.requires_grad:
                rows = set(ids.flatten().tolist()) - {table.padding_idx}
                self.listed.setdefault(table.weight, set()).update(rows)

    def discarded(self):
        self.listed.clear()

    def add_group(self, optimizer, group):
        optimizer.add_param_group(group)
        self.start_state(optimizer)

    def adopt(self, optimizer, layer):
        present = set(self.model.parameters())
        for group in optimizer.param_groups:
            group["params"] = [p for p in group["params"] if p in present]
        for gone in set(optimizer.state) - present:
            del optimizer.state[gone]
        optimizer.param_groups[0]["params"] += layer.parameters()
        self.start_state(optimizer)

    def start_state(self, optimizer):
        """Adagrad does that only when it is made."""
        for group in optimizer.param_groups if self.kind == "Adagrad" else ():
            for p in group["params"]:
                optimizer.state.setdefault(
                    p, {"step": torch.tensor(0.0), "sum": torch.zeros_like(p)}
                )


def compare(plan, connect):
    """`connect` makes a client of new servers for `plan.ranks` trainers."""
    expected = Twin(plan).run()
    clients = [connect(rank=rank, split_bytes=64) for rank in range(plan.ranks)]

    def run(client):
        try:
            return Rank(plan, client).run()
        except Exception:
            # So that the other rank does not wait.
            for other in clients:
                other.close()
            raise

    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(run, client) for client in clients]
    errors = [one.exception() for one in runs if one.exception()]
    for error in sorted(errors, key=lambda error: "closed" in str(error)):
        raise AssertionError(list(enumerate(plan.actions))) from error
    for seen in (one.result() for one in runs):
        for (what, value), (_, wanted) in zip(seen, expected, strict=True):
            gap = float((value - wanted).abs().max())
            assert gap <= 1e-5, f"{what} is off by {gap} in {list(enumerate(plan.actions))}"
