"""Runs the real W&B and SwanLab clients offline, and reads back the files that they would upload."""

import json
import os
import struct
import sys
import tempfile

import pretrain_vlm

_BLOCK, _HEADER = 32768, 7


def main_offline(argv, *, home, **hooks):
    os.environ.update(
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        SWANLAB_MODE="offline",
        SWANLAB_PROBE_HARDWARE="false",
        SWANLAB_PROBE_MONITOR="false",
        SWANLAB_PROBE_REQUIREMENTS="false",
        SWANLAB_PROBE_GIT="false",
        **dict.fromkeys(("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(home)),
    )
    # W&B makes its folder for tables on import. Forks of one server share it, and the first to end removes it.
    if private := sys.modules.get("wandb.sdk.data_types._private"):
        private.MEDIA_TMP.name = tempfile.mkdtemp(dir=home)
    pretrain_vlm.main(argv, **hooks)


def _records(path, kind):
    """Both clients write protocol buffers in LevelDB's log format, after a header of their own."""
    content, place, parts = path.read_bytes(), _HEADER, b""
    while place + _HEADER <= len(content):
        if (room := _BLOCK - place % _BLOCK) < _HEADER:
            place += room
            continue
        _, size, position = struct.unpack_from("<IHB", content, place)
        parts += content[place + _HEADER : place + _HEADER + size]
        place += _HEADER + size
        if position in (1, 4):  # whole, or the last of its parts
            yield kind.FromString(parts)
            parts = b""


def wandb_runs(folder):
    """For each process, in order: its run record, its lines, and its exit code."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.rglob("offline-run-*/*.wandb")):
        records = list(_records(path, Record))
        lines = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            for record in records
            if record.HasField("history")
        ]
        run = next(record.run for record in records if record.HasField("run"))
        yield run, lines, next(record.exit.exit_code for record in records if record.HasField("exit"))


def swanlab_runs(folder):
    """For each process, in order: its start record, its values by key and step, and its last record."""
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record

    for path in sorted(folder.rglob("*.swanlab")):
        records = list(_records(path, Record))
        scalars = [record.scalar for record in records if record.HasField("scalar")]
        start, finish = (next(getattr(x, kind) for x in records if x.HasField(kind)) for kind in ("start", "finish"))
        yield start, {(scalar.key, scalar.step): scalar.value.number for scalar in scalars}, finish
