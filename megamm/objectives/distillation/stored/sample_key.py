"""Names a sample by its content, so that neither its place in a file nor the place of its media matters."""

import hashlib
import io
import os
from pathlib import Path
from typing import Any

from PIL import Image

from megamm.data.cache import name_for
from megamm.data.encoding.grounding.objects import field_of
from megamm.data.media.access import open_media
from megamm.data.sample import MaskedText, Media, Sample
from megamm.storage import AnyPath

_PROBES, _PROBE_BYTES = 64, 2**16  # A file of more than these 4 MiB is read in evenly spread pieces.


def sample_key(sample: Sample, train_on_prompt: bool = False) -> tuple[int, int]:
    """Returns 128 bits as two int64. They are part of the stored format: a change here needs a new version."""
    turns = [
        [
            turn.role,
            list(map(_part_identity, turn.parts)),
            turn.trained or turn.role not in ("assistant", "document"),
            turn.tool_calls,
            dict(turn.extras),
        ]
        for turn in sample.turns
    ]
    # Without these options, the key is as it was.
    options: list[Any] = [dict(sample.template_kwargs)] if sample.template_kwargs else []
    if train_on_prompt:
        options.append("--train-on-prompt")
    if sample.objects:
        options.append(["objects", field_of(sample.objects)])
    digest = name_for(turns, sample.tools, *options)
    return _int64(digest[:16]), _int64(digest[16:])


def text_key(text: str) -> int:
    return _int64(name_for(text)[:16])


def _int64(digits: str) -> int:
    return int.from_bytes(bytes.fromhex(digits), signed=True)


def _part_identity(part: str | Media) -> Any:
    if isinstance(part, MaskedText):
        return ["masked", part]
    return part if isinstance(part, str) else _media_identity(part)


def _is_folder(media: Media, source: AnyPath) -> bool:
    if isinstance(source, Path):
        return os.path.isdir(source)  # noqa: PTH112 (pathlib raises on an overlong name)
    return media.kind == "video" and source.is_dir()


def _media_identity(media: Media) -> list[Any]:
    source = media.source
    if isinstance(source, AnyPath) and _is_folder(media, source):
        files: list[AnyPath] = sorted(
            file for file in source.iterdir() if file.is_file() and not file.name.startswith(".")
        )
        source = tuple(Media("image", file) for file in files)
    if isinstance(source, tuple):
        content: Any = [_media_identity(frame) for frame in source]
    elif isinstance(source, Image.Image):
        content = [source.size, hashlib.sha256(source.convert("RGBA").tobytes()).hexdigest()]
    else:
        with open_media(media) as file:
            size, digest = file.seek(0, io.SEEK_END), hashlib.sha256()
            for offset in range(0, size, max(_PROBE_BYTES, -(-size // _PROBES))):
                file.seek(offset)
                digest.update(file.read(_PROBE_BYTES))
        content = [size, digest.hexdigest()]
    clip = [media.start, media.end] if media.is_clip else []
    return [media.kind, media.fps and float(media.fps), content, *clip]
