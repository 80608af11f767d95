"""Tells a row's format from its fields, and rewrites it as messages."""

from collections.abc import Mapping
from typing import Any

from megamm.data import limits
from megamm.data.formats.locate import Locator, kind_of
from megamm.data.formats.messages import Draft, as_list, is_given, parse_messages, parse_tools, present
from megamm.data.formats.tags import place_media
from megamm.data.json_text import parse_field
from megamm.data.sample import KINDS, Media, Sample, Turn
from megamm.errors import BadSample

_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("query", "response"),
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "response"),
)


def parse_row(row: Any, locator: Locator) -> Sample:
    if isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise BadSample(f"is a {type(row).__name__}, not an object with `messages` or `conversations`.")
    row = present(row)
    if "chosen" in row and "rejected" in row:
        raise BadSample("is a preference pair (`chosen`, `rejected`). Make the chosen reply its last message.")
    if drafts := _conversation(row, locator) or _whole_text(row) or _to_classify(row, locator):
        place_media(drafts, {kind: _listed(row, kind, locator) for kind in KINDS})
    else:
        drafts = _interleaved(row, locator)
    if row.get("label") is False and any(draft.role == "assistant" for draft in drafts):
        raise BadSample("has `label: false`, which marks a reply to avoid. Remove the row.")
    sample = Sample(tuple(map(_finished, drafts)), parse_tools(row.get("tools")), row.get("label"))
    if len(sample.turns) > limits.MESSAGES or len(sample.media) > limits.MEDIA_ITEMS:
        raise BadSample(f"has more than {limits.MESSAGES} messages or {limits.MEDIA_ITEMS} media items. Split it.")
    return sample


def _conversation(row: dict[str, Any], locator: Locator) -> list[Draft]:
    texts = as_list(row.get("texts"))
    pair = next((pair for pair in _PAIRS if pair[0] in row and pair[1] in row), None)
    if messages := row.get("messages") or row.get("conversations"):
        drafts = parse_messages(as_list(parse_field("its messages", messages)), locator)
        if len(drafts) == 1 and drafts[0].role == "assistant" and not drafts[0].tool_calls:
            drafts[0].role = "document"
            return drafts
    elif texts and all(isinstance(text, Mapping) for text in texts):
        drafts = parse_messages(_exchanges([(text.get("user"), text.get("assistant")) for text in texts]), locator)
    elif pair is not None:
        drafts = _from_pair(row, *pair, locator)
    else:
        return []
    if row.get("system") and not any(draft.role == "system" for draft in drafts):
        drafts[:0] = parse_messages([{"role": "system", "content": row["system"]}], locator)
    return drafts


def _from_pair(row: dict[str, Any], asking: str, answering: str, locator: Locator) -> list[Draft]:
    prompt, reply = row[asking], row[answering]
    if _are_messages(prompt):
        context = parse_messages(prompt, locator)
        for draft in context:
            draft.trained = False
        replies = reply if _are_messages(reply) else [{"role": "assistant", "content": reply}]
        return context + parse_messages(replies, locator)
    if asking == "instruction" and isinstance(prompt, str):
        prompt = "\n".join(
            str(text) for text in (prompt, row.get("input", row.get("context"))) if text not in (None, "")
        )
    if isinstance(reply, list) and reply and all(isinstance(option, str) for option in reply):
        reply = reply[0]  # VQA lists every accepted answer
    if type(reply) in (int, float):
        reply = str(reply)
    history = as_list(parse_field("`history`", row.get("history") or []))
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise BadSample("has a `history` that is not a list of [question, answer] pairs. Fix or remove it.")
    return parse_messages(_exchanges([*history, (prompt, reply)]), locator)


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, Mapping) and "role" in item for item in value)


def _exchanges(pairs: list[Any]) -> list[dict[str, Any]]:
    return [
        {"role": role, "content": content}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _whole_text(row: dict[str, Any]) -> list[Draft]:
    texts = as_list(row.get("caption", row.get("text")))
    return [Draft("document", [texts[0]])] if texts and isinstance(texts[0], str) else []


def _to_classify(row: dict[str, Any], locator: Locator) -> list[Draft]:
    """A question without an answer, or media alone."""
    question = next((row[asking] for asking, _ in _PAIRS if asking in row), "")
    if "label" not in row or "texts" in row or not (question or any(_listed(row, kind, locator) for kind in KINDS)):
        return []
    return parse_messages(question if _are_messages(question) else [{"role": "user", "content": question}], locator)


def _interleaved(row: dict[str, Any], locator: Locator) -> list[Draft]:
    texts, images = as_list(row.get("texts")), as_list(row.get("images"))
    if not texts:
        raise BadSample(
            "needs a list under `messages` or `conversations`, a question and its answer, or a `text`. "
            f"It has: {', '.join(row)[:200] or 'nothing'}."
        )
    images = images or [None] * len(texts)
    if len(texts) != len(images) or not all(isinstance(text, str | None) for text in texts):
        raise BadSample(f"has {len(texts)} `texts` and {len(images)} `images`. Give two lists of the same length.")
    parts: list[Any] = []
    for image, text in zip(images, texts, strict=True):
        if image is not None:
            parts.append(locator.media("image", image))
        if text:
            parts.append("\n\n" * (bool(parts) and isinstance(parts[-1], str)) + text)
    return [Draft("document", parts)]


def _listed(row: dict[str, Any], kind: str, locator: Locator) -> list[Media]:
    plural, singular = ([item for item in as_list(row.get(key)) if is_given(item)] for key in (f"{kind}s", kind))
    given = plural or singular
    if kind == "image" and "image_id" in row:
        # Elsewhere an image_id is just a column, such as COCO's.
        is_key = "question" in row and all(isinstance(item, str) for item in given)
        if (is_key or not given) if locator.lmdb else (is_key and not given):
            return [locator.by_id(row["image_id"], row.get("source"))]
    if kind == "video" and len(given) > 1 and all(_is_frame(item) for item in given):
        given = [given]
    return [locator.media(kind, item, row.get("fps")) for item in given]


def _is_frame(item: Any) -> bool:
    return isinstance(item, str) and kind_of(item) == "image" and not item.lower().endswith(".gif")


def _finished(draft: Draft) -> Turn:
    parts: Any = tuple(draft.parts) or (() if draft.tool_calls else ("",))
    return Turn(draft.role, parts, draft.trained, tuple(draft.tool_calls), tuple(draft.extras.items()))
