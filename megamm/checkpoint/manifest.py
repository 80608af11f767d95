"""megamm.json: what a checkpoint says about itself.

format_version, files     Each file's size and CRC-32.
iteration, packs          The steps and the packs that have trained.
flags, command            The run's flags, without secrets, and a checksum by which a restart knows them.
tensors, tied, export     The export's layout, and the keys that trained in fp32.
model, added_tokens       What flags added to the stock model.
optimizer                 Its name and steps, the schedule's position, and the parts that are frozen or began late.
rng                       The layout that the tensors `rng_state.<rank>.<generator>` belong to.
data, position            The data, and the place in it, which has a version of its own.
data_commits, origin      The commits of sets on the Hub, and the fingerprint and the commit of the starting weights.
teacher, reference        The flags of a loss other than cross-entropy, and where a reference model's weights are.
care, best                What rollbacks and the choice of the best step remember, each with a version of its own.

That is version 1. Version 2 holds only an adapter or a draft, under PEFT's or z-lab's keys, with its config in `hf/`.
Its `base` says where the frozen weights are.
"""

import json
import zlib
from pathlib import Path
from typing import Any

from megamm import __version__
from megamm.atomic_files import write_atomically
from megamm.errors import UserError
from megamm.storage import AnyPath, Missing

FORMAT_VERSION = 2
DRAFT_CONFIG = "draft_config.json"  # in a checkpoint's description, where config.json is the frozen model's
MANIFEST = "megamm.json"


def is_checkpoint(folder: AnyPath) -> bool:
    return (folder / MANIFEST).exists()


def write_manifest(folder: Path, fields: dict[str, Any]) -> None:
    version = 2 if fields.get("base") else 1  # Only an adapter's checkpoint is beyond the readers of version 1.
    fields = {"format_version": version, "megamm_version": __version__, **fields}
    write_atomically(folder / MANIFEST, json.dumps({**fields, "checksum": _checksum(fields)}, indent=1))


def read_manifest(folder: AnyPath) -> dict[str, Any]:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        version, checksum = fields["format_version"], fields.pop("checksum", None)
        if version > FORMAT_VERSION:
            raise UserError(
                f"{folder} has checkpoint format {version}; this release reads up to {FORMAT_VERSION}. Upgrade megamm."
            )
    except (FileNotFoundError, Missing):
        raise damaged(folder, f"it has no {MANIFEST}, so it is incomplete or megamm did not write it") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(folder, f"{MANIFEST} cannot be read ({error!r})") from None
    if checksum != _checksum(fields):
        raise damaged(folder, f"{MANIFEST} has been changed")
    return fields


def file_checksum(path: AnyPath) -> list[int]:
    """Returns the size and the CRC-32."""
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]


def damaged(folder: AnyPath, reason: str) -> UserError:
    return UserError(f"checkpoint {folder} is damaged: {reason}. Restore it, or load an earlier one with --ckpt-step.")


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
