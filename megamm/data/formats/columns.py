"""What the user and a container say about a row's columns, beyond their names."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Columns:
    """The values of --data-columns, --prompt and --ignore-columns."""

    mapped: Mapping[str, str] = field(default_factory=dict)  # field -> column
    prompt: str | None = None
    ignored: tuple[str, ...] = ()


class DescribedRow(dict[str, Any]):
    """A row from a container that knows more about its columns than their names."""

    def __init__(
        self,
        values: Mapping[str, Any],
        media: Mapping[str, str] | None = None,
        classes: Mapping[str, Sequence[str]] | None = None,
        added: Collection[str] = (),
    ) -> None:
        super().__init__(values)
        self.media = media or {}  # column -> the kind of media that it holds
        self.classes = classes or {}  # column -> the names that its numbers stand for
        self.added = added  # the container's own columns, which are not reported if they stay unread
