"""Marks the words in which two texts differ."""

import re
from typing import NamedTuple

from rapidfuzz.distance import Indel

_MOST_CHARACTERS = 20_000  # of a text that are shown
# ASCII's punctuation, and the scripts without spaces, go by the character. A word keeps its marks and joined letters.
_SINGLE = r"\s!-/:-@\[-`{-~\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef"
_TOKEN = re.compile(rf"[^{_SINGLE}]+|.", re.DOTALL)


class Span(NamedTuple):
    text: str
    style: str = ""  # "differs", or "aside" for what no metric reads


def whole(text: str) -> list[Span]:
    before, answer, after = _parts(text)
    return [Span(before, "aside"), Span(answer), *after]


def marked(text: str, other: str) -> list[Span]:
    """Returns the spans of `text`. Those that `other` lacks differ."""
    (before, answer, after), theirs = _parts(text), _TOKEN.findall(_parts(other)[1])
    tokens, spans = _TOKEN.findall(answer), [Span(before, "aside")]
    # Both texts of a pair must be marked by the same alignment.
    is_first = tokens <= theirs
    for edit in Indel.opcodes(*sorted((tokens, theirs))):
        start, end = (edit.src_start, edit.src_end) if is_first else (edit.dest_start, edit.dest_end)
        if start < end:
            spans.append(Span("".join(tokens[start:end]), "" if edit.tag == "equal" else "differs"))
    return spans + after


def shortened(text: str) -> list[Span]:
    rest = len(text) - _MOST_CHARACTERS
    note = [Span(f" \N{HORIZONTAL ELLIPSIS} and {rest:,} more characters", "aside")] if rest > 0 else []
    return [Span(text[:_MOST_CHARACTERS]), *note]


def _parts(text: str) -> tuple[str, str, list[Span]]:
    """Returns any reasoning with the white space before the answer, the answer, and the spans after it."""
    reasoning, end, rest = text.rpartition("</think>")
    before = "".join(span.text for span in shortened(reasoning)) + end + rest[: len(rest) - len(rest.lstrip())]
    (answer, _), *note = shortened(rest.lstrip())
    return before, answer.rstrip(), [Span(answer[len(answer.rstrip()) :]), *note]
