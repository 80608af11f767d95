"""The one type that every data format becomes."""

from dataclasses import dataclass
from pathlib import Path

from PIL import Image


@dataclass(frozen=True)
class Media:
    """A reference to an image. Nothing is read until its header or its content is needed."""

    kind: str
    source: Path | bytes | Image.Image

    def __str__(self) -> str:
        return f"{self.kind} {self.source}" if isinstance(self.source, Path) else f"an inline {self.kind}"


@dataclass(frozen=True)
class Turn:
    role: str  # system, user or assistant
    parts: tuple[str | Media, ...]


@dataclass(frozen=True)
class Sample:
    turns: tuple[Turn, ...]

    @property
    def media(self) -> list[Media]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Media)]
