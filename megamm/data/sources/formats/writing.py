"""Writes a `Sample` as a row that is read back as the same sample, wherever the file is put."""

import base64
from pathlib import Path
from typing import Any

from megamm.data.encoding.grounding.objects import field_of
from megamm.data.media.access import open_media
from megamm.data.sample import MaskedText, Media, Sample, Turn
from megamm.storage import RemotePath


def row_of(sample: Sample) -> dict[str, Any]:
    row = {"messages": [_message(turn) for turn in sample.turns], "tools": list(sample.tools) or None}
    others = {"label": sample.label, "chat_template_kwargs": dict(sample.template_kwargs) or None}
    others["objects"] = None if sample.objects is None else field_of(sample.objects)
    return {key: value for key, value in {**row, **others}.items() if value is not None}


def data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _message(turn: Turn) -> dict[str, Any]:
    role = "pretrain" if turn.role == "document" else turn.role
    message = {"role": role, "content": [_part(part) for part in turn.parts], **dict(turn.extras)}
    calls = {"tool_calls": list(turn.tool_calls)} if turn.tool_calls else {}
    return {**message, **calls, **({} if turn.trained else {"loss": False})}


def _part(part: str | Media) -> dict[str, Any]:
    if isinstance(part, MaskedText):
        return {"type": "text", "text": str(part), "weight": 0}
    if isinstance(part, str):
        return {"type": "text", "text": part}
    timing = {"fps": part.fps, f"{part.kind}_start": part.start, f"{part.kind}_end": part.end}
    given = {name: value for name, value in timing.items() if value is not None}
    return {"type": part.kind, part.kind: _reference(part), **given}


def _reference(media: Media) -> Any:
    """Returns the item's path or URL. Media that has none, or needs a flag's signed URL, goes into the row."""
    source = media.source
    if isinstance(source, tuple):
        return [_reference(frame) for frame in source]
    if isinstance(source, Path):
        return str(source.absolute())
    if media.reference and not (isinstance(source, RemotePath) and any(source.secrets)):
        return media.reference
    with open_media(media) as file:
        return data_url(file.read(), "application/octet-stream")
