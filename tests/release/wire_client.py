"""Makes each kind of call on the server at the given address, one at a time, to be recorded."""

import contextlib
import sys

import numpy as np

import sluice

small = np.arange(6, dtype=np.float32).reshape(2, 3)
# It takes several chunks.
large = np.arange(3000, dtype=np.float32).reshape(-1, 3) % 251
ids = np.array([3, -7, 3, 2**40])

options = {"chunk_bytes": 4096, "connections": 1, "shared_memory": False}
with sluice.Client(sys.argv[1], rank=0, **options) as client:
    client.resume()
    for value in (
        small,
        large,
        sluice.LoDTensor(small.astype(np.int16), [[0, 1, 2]]),
        sluice.SelectedRows(np.array([4, 1]), small, 9),
        sluice.NcclId(bytes(range(128))),
    ):
        client.put("run/x", value)
        client.get("run/x")
    client.list("run")
    client.delete("run/x")
    with contextlib.suppress(sluice.NotFoundError):
        client.get("run/x")

    client.publish("model", {"w": large, "b": small})
    first = client.follow("model")
    changed = large.copy()
    changed[5] += 1
    client.publish("model", {"w": changed, "b": small})
    client.follow("model", first)
    client.drop_scope("model")

    client.declare("w", large, sluice.SGD(0.5, momentum=0.5))
    client.declare_table("table", 3, sluice.SGD(0.25), seed=1, admit_after=2)
    for step in range(3):
        rows = sluice.SelectedRows(ids, client.lookup("table", ids) + step)
        client.start_push({"table": rows}, end_step=False).wait()
        client.push_pull({"w": large}, position=b"%d" % step)
        client.set_learning_rate(0.125)
    client.checkpoint()
    client.get("table")
    client.finish()
    client.wait_for_trainers()
