"""Reads a list of messages, in any tool's spelling of roles, content parts and tool calls."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megamm.data.formats.locate import Locator
from megamm.data.json_text import parse_field
from megamm.data.sample import KINDS, Media
from megamm.errors import BadSample

_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "tool_response", "observation", "function"), "tool"),
}
_LOSS_SWITCHES = ("loss", "loss_mask", "loss_weight", "loss_scale", "weight")
_EXTRAS = ("reasoning_content", "name", "tool_call_id")


class Slot(NamedTuple):
    """Stands for the next item of the row's list of that kind."""

    kind: str


@dataclass
class Draft:
    """A turn whose media are not all in place yet."""

    role: str
    parts: list[str | Media | Slot] = field(default_factory=list)
    trained: bool = True
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    extras: dict[str, str] = field(default_factory=dict)


def parse_messages(messages: Sequence[Any], locator: Locator) -> list[Draft]:
    drafts: list[Draft] = []
    for message in messages:
        draft = _parse_message(message, locator)
        if draft.role != "call":
            drafts.append(draft)
        elif drafts and drafts[-1].role == "assistant":  # Templates want a turn's text and calls in one message.
            drafts[-1].tool_calls += draft.tool_calls
            drafts[-1].trained &= draft.trained
        else:
            draft.role = "assistant"
            drafts.append(draft)
    for draft in drafts:
        if draft.tool_calls:  # Templates set calls off from text, even from empty text.
            draft.parts = [part for part in draft.parts if part != ""]
    return drafts


def parse_tools(given: Any) -> tuple[dict[str, Any], ...]:
    tools = [parse_field("a tool", tool) for tool in as_list(parse_field("`tools`", given or []))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadSample("has `tools` that are not objects. Give a list of function definitions.")
    return tuple(tool if "function" in tool else {"type": "function", "function": tool} for tool in tools)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def is_given(media: Any) -> bool:
    return bool(media) if isinstance(media, str | None) else True


def present(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """pandas writes NaN where a row has no value."""
    given = ((key, value) for key, value in fields.items() if not (isinstance(value, float) and math.isnan(value)))
    return {str(key).strip().lower(): value for key, value in given if value is not None}


def _parse_message(message: Any, locator: Locator) -> Draft:
    if not isinstance(message, Mapping):
        raise BadSample('has a message that is not an object. Write {"role": ..., "content": ...}.')
    message = present(message)
    written = message.get("role") or message.get("from")
    role = _ROLES.get(str(written).strip().lower())
    if role is None:
        raise BadSample(f"has a message with role {str(written)[:40]!r}. Use one of: {', '.join(_ROLES)}.")
    content = message.get("content", message.get("value"))
    draft = Draft(role, trained=_is_trained(message, role))
    draft.extras = {name: message[name] for name in _EXTRAS if message.get(name) and isinstance(message[name], str)}
    if role == "call":
        draft.tool_calls = _parse_calls(content)
        return draft
    draft.tool_calls = _parse_calls(message.get("tool_calls") or message.get("function_call") or [])
    if not isinstance(content, str | list | Mapping) and not (content is None and draft.tool_calls):
        raise BadSample(f"has a {role} message whose content is {content!r}. Give a string or a list of parts.")
    for part in as_list(content):
        _add_part(draft, part, locator)
    return draft


def _is_trained(message: Mapping[str, Any], role: str) -> bool:
    name = next((name for name in _LOSS_SWITCHES if name in message), None)
    if name is None:
        return True
    if message[name] not in (0, 1):
        raise BadSample(f"has a message whose `{name}` is {message[name]!r}. Give 0 or 1, or true or false.")
    if message[name] and name in ("loss_mask", "loss_weight") and role not in ("assistant", "call"):
        raise BadSample(f"sets `{name}` on a {role} message, and only replies are trained. Set it to 0.")
    return bool(message[name])


def _parse_calls(given: Any) -> list[dict[str, Any]]:
    calls = []
    for call in as_list(parse_field("a tool call", given)):
        function = call.get("function") or call if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise BadSample('has a tool call without a name. Write {"name": ..., "arguments": {...}}.')
        arguments = parse_field("a tool call's arguments", function.get("arguments") or {})
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _add_part(draft: Draft, given: Any, locator: Locator) -> None:
    if isinstance(given, str):
        draft.parts.append(given)
        return
    part = present(given) if isinstance(given, Mapping) else {}
    written = str(part.get("type") or next((key for key in (*KINDS, "text") if key in part), "")).strip().lower()
    kind = written.removeprefix("input_").removeprefix("output_").removesuffix("_url")
    keys = (written, kind, f"{kind}_url", "value", "path", "url", "bytes", "base64")
    value = next((part[key] for key in keys if key in part), None)
    if kind in KINDS:
        if cut := part.keys() & {"video_start", "video_end", "audio_start", "audio_end"}:
            raise BadSample(f"has `{min(cut)}`, and media is taken whole. Cut the file, and remove that field.")
        fps = part.get("sample_fps", part.get("fps"))
        draft.parts.append(locator.media(kind, value, fps) if is_given(value) else Slot(kind))
    elif kind == "tool_call":
        draft.tool_calls += _parse_calls(value)
    elif kind == "reasoning" and isinstance(value, str):
        draft.extras["reasoning_content"] = value
    elif kind == "text" and isinstance(value, str):
        draft.parts.append(value)
    else:
        raise BadSample(f"has a content part that is neither text nor media: {str(given)[:80]}. Fix or remove it.")
