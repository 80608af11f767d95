"""A turn while its row is being read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from megamm.data.sample import MaskedText, Media, Turn
from megamm.errors import BadSample


class MediaTiming(NamedTuple):
    """The fields of `Media` that say which of a video or a sound is taken."""

    fps: float | None = None
    start: float | None = None
    end: float | None = None

    def applied(self, media: Media) -> Media:
        given: dict[str, Any] = {name: value for name, value in self._asdict().items() if value is not None}
        media = replace(media, **given) if given else media
        if media.end is not None and media.end <= (media.start or 0):
            raise BadSample(
                f"has a `{media.kind}_end` of {media.end:g} s, which is not after its start at {media.start or 0:g} s. "
                "Fix one of them."
            )
        return media


class Placeholder(NamedTuple):
    """Stands for the next item of the row's list of that kind."""

    kind: str
    timing: MediaTiming = MediaTiming()
    number: int | None = None  # another item of that list, where a part gives its `index`


@dataclass
class PartialTurn:
    """A turn whose media are not all in place yet."""

    role: str  # a `Turn`'s, or "call" for a message that holds only tool calls
    parts: list[str | Media | Placeholder] = field(default_factory=list)
    trained: bool = True
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    extras: dict[str, str] = field(default_factory=dict)

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]

    def finished(self) -> Turn:
        parts: list[Any] = self.parts or [""]
        if self.tool_calls:  # Templates set calls off from text, even from empty text.
            parts = [part for part in self.parts if part != ""]
        texts = [text for text in self.texts if text]
        is_all_masked = bool(texts) and all(isinstance(text, MaskedText) for text in texts)
        trained = self.trained and bool(not is_all_masked or self.tool_calls or self.reasoning)
        if not trained or self.role not in ("assistant", "document"):
            parts = [str(part) if isinstance(part, MaskedText) else part for part in parts]
        reasoning = {"reasoning_content": "".join(self.reasoning)} if self.reasoning else {}
        return Turn(self.role, tuple(parts), trained, tuple(self.tool_calls), tuple((reasoning | self.extras).items()))


def merge_replies(turns: Sequence[PartialTurn], only_calls: bool) -> list[PartialTurn]:
    """Joins adjacent replies into one turn, as ms-swift does, or the model would learn to stop after the first."""
    groups: list[list[PartialTurn]] = []
    for before, turn in itertools.pairwise([PartialTurn("system"), *turns]):
        follows_reply = before.role in ("assistant", "call")
        # A call ends its turn, so only further calls join it.
        continues_text = turn.role == "assistant" and not before.tool_calls and not only_calls
        if follows_reply and (turn.role == "call" or continues_text):
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [_merged(group) if group[0].role in ("assistant", "call") else group[0] for group in groups]


def _merged(group: list[PartialTurn]) -> PartialTurn:
    # Calls and reasoning are written by the template, so they can be left out of the loss only with their whole turn.
    trained = any(turn.trained for turn in group) and all(turn.trained for turn in group if turn.tool_calls)
    if trained and any(turn.reasoning and not turn.trained for turn in group):
        raise BadSample("has reasoning without loss in a reply with loss. Write it in the text, within <think> tags.")
    merged = PartialTurn("assistant", trained=trained)
    for turn in group:
        merged.parts += [MaskedText(x) if isinstance(x, str) and not turn.trained else x for x in turn.parts]
        merged.tool_calls += turn.tool_calls
        merged.reasoning += turn.reasoning
        if turn.role == "assistant" or turn is group[0]:
            merged.extras = turn.extras | merged.extras
    return merged
