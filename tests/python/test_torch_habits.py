"""What other people's training code does gives PyTorch's result, or an error with the way out."""

import collections
import copy

import pytest


@pytest.fixture
def start(sluice, torch, client):
    """Makes a language model with a tied head, and its optimizer, on Sluice or on PyTorch."""

    class Model(torch.nn.Module):
        def __init__(self, layers):
            super().__init__()
            self.words = layers.Embedding(6, 4, padding_idx=0, max_norm=None, norm_type=2.0)
            self.head = torch.nn.Linear(4, 6)
            self.head.weight = self.words.weight
            with torch.no_grad():
                self.words.weight.copy_(torch.arange(24.0).sin().view(6, 4))
                self.head.bias.fill_(0.1)

        def forward(self):
            return self.head(self.words(torch.tensor([0, 1, 3])))

    def start(on_sluice):
        model = Model(sluice.torch if on_sluice else torch.nn)
        if on_sluice:
            return model, sluice.torch.Optimizer(model, sluice.Adam(lr=0.1), client=client)
        return model, torch.optim.Adam(model.parameters(), lr=0.1)

    return start


def train(model, optimizer):
    for _ in range(2):
        optimizer.zero_grad()
        (model() - 1).square().mean().backward()
        optimizer.step()


def only_trains(torch, model, optimizer):
    """The head trains the padding row."""


def swaps_weights_and_back(torch, model, optimizer):
    weight = model.words.weight
    backup, weight.data = weight.data, torch.ones(6, 4)
    result = model()
    weight.data = backup
    return result


def sets_storage(torch, model, optimizer):
    with torch.no_grad():
        model.words.weight.set_(torch.arange(24.0).cos().view(6, 4))


def infers_and_saves(torch, model, optimizer):
    with torch.inference_mode():
        model()
    with torch.no_grad():
        model.words.weight.mul_(2)
    return copy.deepcopy(model.state_dict())


def changes_the_padding(torch, model, optimizer):
    model.words.padding_idx = 1


def clears_the_state(torch, model, optimizer):
    optimizer.state.clear()


def replaces_the_state(torch, model, optimizer):
    optimizer.state = collections.defaultdict(dict)


def drops_one_state(torch, model, optimizer):
    del optimizer.state[model.head.bias]


def appends_to_a_group(torch, model, optimizer):
    scale = torch.nn.Parameter(torch.ones(1))
    optimizer.param_groups[0]["params"].append(scale)
    optimizer.zero_grad()
    (model().mean() * scale).backward()
    optimizer.step()
    return scale.detach().clone()


def moves_between_groups(torch, model, optimizer):
    bias = optimizer.param_groups[0]["params"].pop()
    optimizer.add_param_group({"params": [bias], "lr": 0.5})


HABITS = [
    *(only_trains, swaps_weights_and_back, sets_storage, infers_and_saves, changes_the_padding),
    *(clears_the_state, replaces_the_state, drops_one_state),
    *(appends_to_a_group, moves_between_groups),
]


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_gives_pytorchs_result(torch, start, habit):
    results = []
    for on_sluice in (True, False):
        model, optimizer = start(on_sluice)
        train(model, optimizer)
        result = habit(torch, model, optimizer)
        train(model, optimizer)
        results.append((result, model.state_dict()))
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore")
def test_a_tied_model_can_be_compiled(torch, start):
    if not hasattr(torch, "compile"):
        pytest.skip("this PyTorch has no compile")
    (model, optimizer), (twin, twins_optimizer) = start(True), start(False)
    train(torch.compile(model, backend="eager"), optimizer)
    train(twin, twins_optimizer)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_reset_parameters_gives_the_first_rows(sluice, torch, client):
    table, ids = sluice.torch.Embedding(4, 2, name="t"), torch.arange(4)
    optimizer = sluice.torch.Optimizer(table, sluice.SGD(1), client=client)
    first = table(ids)
    first.sum().backward()
    optimizer.step()
    table.reset_parameters()
    assert torch.equal(table(ids), first)
    assert table.weight.nbytes == 32


def test_clipping_takes_pytorchs_arguments(sluice, torch):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.tensor([3.0, -4.0])
    assert sluice.torch.clip_grad_norm_(weight, 1, "inf", True, None) == 4
    weight.grad[0] = torch.inf
    with pytest.raises(RuntimeError, match="non-finite"):
        sluice.torch.clip_grad_norm_(weight, 1, error_if_nonfinite=True)


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_work_names_the_way_out(sluice, torch, start):
    model, optimizer = start(on_sluice=True)
    ids, weight = torch.arange(2), model.words.weight
    make_graph = torch.export.export if hasattr(torch, "export") else torch.jit.trace
    for way_out, call in [
        ("state_dict", lambda: copy.deepcopy(optimizer).step()),
        ("load_state_dict", lambda: setattr(optimizer, "state", {weight: {"step": 1}})),
        ("renorm_", lambda: torch.nn.functional.embedding(ids, weight, max_norm=1)),
        ("to_plain", lambda: make_graph(model.words, (ids,))),
        ("renorm_", lambda: (setattr(model.words, "max_norm", 1), model())),
    ]:
        with pytest.raises(RuntimeError, match=way_out):
            call()
    optimizer.param_groups[0]["params"].pop()
    with pytest.raises(sluice.InvalidArgumentError, match=r"head\.bias.*requires_grad_"):
        optimizer.step()
