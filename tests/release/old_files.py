"""Has a build write checkpoints and a model file, and read them back."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from builds import HERE, output_of

# The mode, and the number of servers that write.
CHECKPOINTS = [(mode, n) for mode in ("store", "sync", "async", "ssp", "geo") for n in (1, 3)]


def restoring_counts(servers):
    return [servers, 2]


def run_job(build, action, folder, mode, servers):
    arguments = [action, build.program("pserver"), folder, mode, servers]
    script = HERE / "checkpoint_job.py"
    return json.loads(output_of(sys.executable, script, *arguments, env=build.python_environment()))


def restore(build, folder, mode, servers):
    """What `build` finds in a copy of the checkpoint folder."""
    with tempfile.TemporaryDirectory() as copy:
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        return run_job(build, "restore", copy, mode, servers)


def score(build, folder):
    """The probabilities that the model in `folder` gives the rows beside it."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "predictions"
        files = ["--load", folder / "model.safetensors", "--test", folder / "clicks.csv"]
        output_of(build.program("trainer"), *files, "--predictions", out)
        return list(map(float, out.read_text().split()))


def write_checkpoint(build, folder, mode, servers):
    folder.mkdir(parents=True)
    saved = run_job(build, "write", folder, mode, servers)
    for lock in folder.glob(".*.lock"):
        lock.unlink()
    expected = {"saved": saved}
    for count in restoring_counts(servers):
        expected[f"on {count}"] = restore(build, folder, mode, count)["continued"]
    folder.with_suffix(".json").write_text(json.dumps(expected, indent=1) + "\n")


def write_model(build, folder):
    folder.mkdir(parents=True)
    rows = [f"u{i % 7},i{i % 5},{i * 37 % 100 / 100},{int(i % 5 < 2)}\n" for i in range(40)]
    (folder / "clicks.csv").write_text("user,item,price,clicked\n" + "".join(rows))
    files = ["--train", folder / "clicks.csv", "--save", folder / "model.safetensors"]
    shape = ["--hidden", 4, "--embedding-dim", 2, "--batch", 8, "--epochs", 10]
    output_of(build.program("trainer"), *files, *shape)
    (folder / "predictions.json").write_text(json.dumps(score(build, folder)) + "\n")
