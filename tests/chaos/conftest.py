import functools
import random
import re
import sys

import pytest
from supervisors import Plan, SingleLaunch


def write_clicks(path, rows, seed):
    draw = random.Random(seed)
    lines = ["user,item,price,clicked"]
    for _ in range(rows):
        user, item, price = draw.randrange(150), draw.randrange(40), draw.random()
        lines.append(f"u{user},i{item},{price:.3f},{int(item % 2 + price * draw.random() > 0.6)}")
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture(scope="session")
def flags(tmp_path_factory):
    """With two trainers, 10 epochs of 12 steps, whose last has an empty batch."""
    folder = tmp_path_factory.mktemp("clicks")
    train, test = write_clicks(folder / "train", 181, 1), write_clicks(folder / "test", 60, 2)
    model = ["--optimizer", "adam", "--hidden", "8", "--embedding-dim", "4"]
    return ["--train", train, "--test", test, "--batch", "8", "--epochs", "10", *model]


@pytest.fixture(scope="session")
def undisturbed(bin_dir, flags, tmp_path_factory):
    """The report of a job that takes no checkpoints, by strategy, further flags and Plan."""

    @functools.cache
    def run(strategy="ps", *more, instead=None, **shape):
        plan = Plan([*(instead or flags), *more], strategy, servers=1, every=None, **shape)
        job = SingleLaunch(bin_dir, tmp_path_factory.mktemp("undisturbed"), None, plan)
        try:
            return job.finish()
        finally:
            job.close()

    return run


@pytest.fixture
def start_job(bin_dir, flags, tmp_path, tmp_path_factory):
    """Starts a job under a supervisor. The jobs of a test share their checkpoint folder."""
    started = []

    def start(supervisor, *more, checkpoints=tmp_path / "checkpoints", instead=None, **shape):
        plan = Plan([*(instead or flags), *more], **shape)
        started.append(supervisor(bin_dir, tmp_path_factory.mktemp("job"), checkpoints, plan))
        return started[-1]

    yield start
    for job in started:
        job.close()
        print(job.log(), file=sys.stderr)
    assert not [job for job in started if re.search(r"ERROR: \w+Sanit|runtime error:", job.log())]
