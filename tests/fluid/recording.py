"""The calls between two Fluid 1.8.5 trainers and one of Paddle's own servers, with that server's
converted config. test_real_paddle.py makes the recording."""

import shutil
from pathlib import Path

from plain_client import pb

RECORDING = Path(__file__).with_name("recorded")


def save_recording(folder, config_folder, calls):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(config_folder, folder)
    lines = [f"{method}\t{request.hex()}\t{reply.hex()}\n" for method, request, reply in calls]
    (folder / "calls.tsv").write_text("".join(lines))


def load_calls(folder):
    """Each call's method, the request's own bytes, and Paddle's reply."""
    for line in (folder / "calls.tsv").read_text().splitlines():
        method, request, reply = line.split("\t")
        yield method, bytes.fromhex(request), pb.VariableMessage.FromString(bytes.fromhex(reply))
