"""Reading back what an offline W&B run would upload."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

# The file is a LevelDB log: blocks of fragments, each with a checksum, a length and its place in its record.
BLOCK, HEADER, ENDS_A_RECORD = 32768, struct.Struct("<IHB"), (1, 4)


def records(folder):
    [file] = folder.glob("wandb/offline-run-*/*.wandb")
    data, position, pending = file.read_bytes(), len(b":W&B") + 3, b""
    while position + HEADER.size <= len(data):
        if (left := BLOCK - position % BLOCK) < HEADER.size:
            position += left
            continue
        _, length, place = HEADER.unpack_from(data, position)
        position += HEADER.size + length
        pending += data[position - length : position]
        if place in ENDS_A_RECORD:
            yield Record.FromString(pending)
            pending = b""


def history(folder):
    """The logged rows, less W&B's own keys."""
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records(folder)
        if record.HasField("history")
    ]
    return [{name: value for name, value in row.items() if not name.startswith("_")} for row in rows]


def axis_of(folder, name):
    """The key that W&B plots the metric `name` against."""
    axes = {r.metric.name or r.metric.glob_name: r.metric.step_metric for r in records(folder) if r.HasField("metric")}
    return axes.get(name, axes.get("*"))
