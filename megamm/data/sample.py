"""The one type that every data format becomes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from megamm.storage import RemotePath, redact

KINDS = ("image", "video", "audio")


@dataclass(frozen=True)
class Url:
    address: str
    downloads: Path

    def __str__(self) -> str:
        return redact(self.address)


@dataclass(frozen=True)
class LmdbKey:
    database: Path
    key: str

    def __str__(self) -> str:
        return f"{self.key} of {self.database}"


@dataclass(frozen=True)
class Media:
    """A reference to an image, a video or a sound. Nothing is read until its header or its content is needed."""

    kind: str
    source: "Path | RemotePath | Url | LmdbKey | bytes | Image.Image | tuple[Media, ...]"  # tuple: a video's frames
    fps: float | None = None  # of frames that are given one by one, or the rate at which a file is sampled
    alone: bool = True  # false beside others of its kind, where the model then treats it differently
    start: float | None = None  # in seconds, of the clip that is taken from a video or a sound
    end: float | None = None

    @property
    def is_clip(self) -> bool:
        return self.start is not None or self.end is not None

    @property
    def reference(self) -> str | None:
        """Returns the path or the URL, if it has one. That may be signed, so it is not for messages."""
        if isinstance(self.source, Url):
            return self.source.address
        return str(self.source) if isinstance(self.source, Path | RemotePath) else None

    def __str__(self) -> str:
        if isinstance(self.source, Path | RemotePath | Url | LmdbKey):
            return f"{self.kind} {self.source}"
        return f"an inline {self.kind}"


class MaskedText(str):
    """Text of a reply or a document that the model reads, but that carries no loss."""

    __slots__ = ()


@dataclass(frozen=True)
class Turn:
    role: str  # system, user, assistant or tool; or document, for text that no chat template frames
    parts: tuple[str | Media, ...]  # in any role; media never carries loss
    trained: bool = True  # only replies and documents ever are
    tool_calls: tuple[Mapping[str, Any], ...] = ()  # as chat templates take them, with arguments as objects
    extras: tuple[tuple[str, str], ...] = ()  # other fields that templates read, such as reasoning_content


@dataclass(frozen=True)
class Box:
    coordinates: tuple[float, ...]  # x1, y1, x2, y2, or a point's x and y, on the image as it is stored
    image: int = 0  # among the sample's images


@dataclass(frozen=True)
class Objects:
    """What the <ref-object> and <bbox> tags in a sample's text stand for, in order."""

    names: tuple[str, ...] = ()
    boxes: tuple[Box, ...] = ()
    in_pixels: bool = True  # or else from 0 to 1


@dataclass(frozen=True)
class TokenIds:
    """A document that was tokenised beforehand."""

    content: bytes
    dtype: str

    def __len__(self) -> int:
        return len(self.content) // np.dtype(self.dtype).itemsize

    def array(self) -> np.ndarray:
        return np.frombuffer(self.content, self.dtype).astype(np.int64)


@dataclass(frozen=True)
class Sample:
    turns: tuple[Turn, ...]
    tools: tuple[Mapping[str, Any], ...] = ()
    label: Any = None  # a class, as the row gives it
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # for the chat template, such as enable_thinking
    objects: Objects | None = None
    unread: tuple[str, ...] = field(default=(), compare=False)  # the row's fields that nothing read
    lacking: tuple[str, ...] = field(default=(), compare=False)  # the columns of --data-columns that it is without
    tokens: TokenIds | None = None  # in place of the text of a document, whose one turn is then empty
    other_answers: tuple[str, ...] = field(default=(), compare=False)  # that are as right as its last reply

    @property
    def is_document(self) -> bool:
        return self.turns[0].role == "document"

    @property
    def media(self) -> list[Media]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Media)]
