"""The files of a folder of teacher logits. Nothing is pickled, and each file appears whole or not at all.

teacher-logits.json             The `Manifest`, which is written once all rows are done.
logits-<first row>.safetensors  The arrays of the `Record`s, joined. `tail` is the log of the mass of all other ids.
                                `samples` has each one's key in two columns, its text's key, and its number of tokens.
index.npy                       int64 [6, samples], sorted by key: those four, the shard, and the first token there.
label.json                      The settings and the progress of `megamm label`, for resuming.
"""

import dataclasses
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from megamm.errors import UserError

VERSION = 1
MANIFEST, INDEX, SHARDS = "teacher-logits.json", "index.npy", "logits-*.safetensors"


@dataclass(frozen=True)
class Manifest:
    teacher: str
    temperature: float
    k: int
    vocabulary: int  # the teacher's, with its padding
    tokenizer: str  # fingerprints
    chat_template: str
    data: list[str]  # digests of the files that were labelled
    version: int = VERSION


class Record(NamedTuple):
    """One sample. It has no token if it was skipped."""

    key: tuple[int, int]
    text: int  # the key of what the chat template made of it
    targets: np.ndarray  # [n]
    ids: np.ndarray  # [n, k]
    logprobs: np.ndarray  # [n, k]
    tail: np.ndarray  # [n]


def shard_name(number: int) -> str:
    return SHARDS.replace("*", f"{number:012}")


def shard_bytes(records: Sequence[Record], vocabulary: int) -> bytes:
    narrow = np.uint16 if vocabulary <= 2**16 else np.uint32
    dtypes = {"targets": narrow, "ids": narrow, "logprobs": np.float32, "tail": np.float32}
    arrays = {name: np.concatenate([getattr(r, name) for r in records]).astype(dtype) for name, dtype in dtypes.items()}
    samples = np.array([(*record.key, record.text, len(record.targets)) for record in records], np.int64)
    return safetensors.numpy.save({"samples": samples, **arrays})


def closing_files(folder: Path, manifest: Manifest) -> Iterator[tuple[str, bytes]]:
    """Yields the files that complete a folder of shards, in the order in which they must be written."""
    tables = [np.zeros((0, 6), np.int64)]  # key (two columns), text, tokens, shard, first token
    for path in sorted(folder.glob(SHARDS)):
        with safetensors.safe_open(path, "numpy") as shard:
            samples = shard.get_tensor("samples")
        number, counts = int(path.stem.rpartition("-")[2]), samples[:, 3]
        tables.append(np.column_stack([samples, np.full_like(counts, number), counts.cumsum() - counts]))
    table, index = np.concatenate(tables), io.BytesIO()
    np.save(index, np.ascontiguousarray(table[table[:, 0].argsort(kind="stable")].T), allow_pickle=False)
    yield INDEX, index.getvalue()
    yield MANIFEST, json.dumps(dataclasses.asdict(manifest), indent=2).encode()


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if fields["version"] != VERSION:
            raise UserError(
                f"{folder} has teacher logits of version {fields['version']}, and this release reads version "
                f"{VERSION}. Upgrade megamm, or label the data again."
            )
        return Manifest(**fields)
    except FileNotFoundError:
        raise UserError(
            f"{folder} has no {MANIFEST}. Run `megamm label` with --top-k to its end: the same command resumes it."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / MANIFEST} is damaged ({error!r}). Restore it.") from None
