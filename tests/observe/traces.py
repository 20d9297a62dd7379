"""Reads the file that `sluice trace` writes."""

import json
from collections import defaultdict
from decimal import Decimal


def read_trace(path):
    """{process without its host: {track: [span]}}, each span with its `end`."""
    events = json.loads(path.read_text(), parse_float=Decimal)["traceEvents"]
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    trace = {name.split(" (")[0]: defaultdict(list) for (p, t), name in names.items() if p == t}
    for span in (event for event in events if event["ph"] == "X"):
        process = names[span["pid"], span["pid"]].split(" (")[0]
        track = names[span["pid"], span["tid"]]
        trace[process][track].append({**span, "end": span["ts"] + span["dur"]})
    return trace


def named(process, track, name):
    lines = [spans for line, spans in process.items() if line.split(" (")[0] == track]
    return [span for spans in lines for span in spans if span["name"] == name]
