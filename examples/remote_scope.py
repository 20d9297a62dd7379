"""Sends variables of each kind to a scope on a server, and reads them back.

python examples/remote_scope.py [HOST:PORT]
"""

import sys

import numpy as np

import sluice


def exchange(address: str) -> None:
    with sluice.Client(address) as client:
        client.put("scale", np.float32(0.5))
        client.start_put(
            {
                "run7/weights": np.arange(6, dtype=np.float32).reshape(2, 3),
                "run7/words": sluice.LoDTensor(np.array([4, 8, 15, 16, 23]), lod=[[0, 2, 5]]),
                "run7/touched": sluice.SelectedRows([3, 90], np.ones((2, 4)), height=100),
            }
        ).wait()

        for info in client.list("run7"):
            print(info.name, info.kind, info.dtype, info.shape)
        # run7 has no "scale" of its own, so the read falls back to the scope above.
        print("sum:", (client.get("run7/weights") * client.get("run7/scale")).sum())
        client.drop_scope("run7")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        exchange(sys.argv[1])
    else:
        with sluice.Server() as server:
            exchange(server.address)
