"""Small jobs on a Site, and ways to look at their tables."""

import concurrent.futures
import contextlib
import json
import struct
import threading

import numpy as np

MODES = ["sync", "async", "ssp", "geo"]


def job_flags(mode, trainers=1):
    return ["--trainers", trainers, "--mode", mode, *(["--geo-steps", 1] if mode == "geo" else [])]


def ones_for(sluice, rows, width=4):
    return sluice.SelectedRows(np.array(rows), np.ones((len(rows), width), np.float32))


def rows_for(ids, width=4):
    """Values that tell each id's row from every other."""
    return np.add.outer(np.asarray(ids) % 100_003, np.arange(width) / 8).astype(np.float32)


def scanned(client, table):
    """The ids in order, and their rows."""
    batches = list(client.scan_rows(table))
    if not batches:
        return [], np.zeros((0, 0), np.float32)
    ids = np.concatenate([batch.rows for batch in batches])
    order = np.argsort(ids)
    return ids[order].tolist(), np.concatenate([batch.values for batch in batches])[order]


CODES = {"float32": "F32", "float16": "F16", "int64": "I64", "int32": "I32", "uint8": "U8"}


def write_safetensors(path, tensors):
    header, data = {}, b""
    for name, array in tensors.items():
        span = [len(data), len(data) + array.nbytes]
        header[name] = {
            "dtype": CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": span,
        }
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def read_safetensors(path):
    raw = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", raw)[0]
    dtypes = {code: name for name, code in CODES.items()}
    return {
        name: np.frombuffer(
            raw[end:][slice(*entry["data_offsets"])], dtypes[entry["dtype"]]
        ).reshape(entry["shape"])
        for name, entry in json.loads(raw[8:end]).items()
    }


@contextlib.contextmanager
def repeatedly(*actions):
    """Runs each action over and over, on a thread of its own."""
    done = threading.Event()

    def repeat(action):
        while not done.is_set():
            action()

    with concurrent.futures.ThreadPoolExecutor(len(actions)) as pool:
        running = [pool.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            done.set()
        for one in running:
            one.result()
