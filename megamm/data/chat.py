"""Renders a sample with the model's chat template and finds what the model must generate.

Replies are located by rendering variants of the conversation and comparing, never by searching for role
names, which a user's text may contain too.
"""

import bisect
import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from megamm.data.sample import Media, Sample, Turn
from megamm.errors import BadSample, UserError

_MARK = "\ue000"  # a private-use character: a reply that no template treats specially
_THINKING = re.compile(r"</?think>")

Range = tuple[int, int]


class Rendered(NamedTuple):
    text: str
    supervised: list[Range]  # of characters
    notice: str = ""  # what the template left out


class ChatTemplate:
    def __init__(self, processor: Any, closing: str = "") -> None:
        """`closing` is the token that a reply stops at, if the template writes it only to open the next turn."""
        self._processor, self.closing = processor, ""
        self._plain_roles: set[str] = set()  # whose content the template takes only as one string
        self._media_text = functools.cache(self._find_media_text)
        if not processor.chat_template:  # a base language model, which takes only documents
            self.end_token, self._opening = processor.tokenizer.eos_token or "", ""
            return
        for role in ("assistant", "system", "tool"):
            self._find_content_form(role)
        try:
            probe = self._render([Turn("user", ("?",)), Turn("assistant", (_MARK,))])
        except BadSample as error:
            raise UserError(f"a plain conversation {error} Pass another with --chat-template.") from None
        if _MARK not in probe:
            raise UserError("the chat template leaves out the replies. Pass another with --chat-template.")
        tail = probe.rpartition(_MARK)[2].lstrip()
        added = [token for token in processor.tokenizer.get_added_vocab() if tail.startswith(token)]
        # The token that ends a turn. LLaVA-1.5's template has none.
        self.end_token = max(added, key=len, default="")
        if not self.end_token and closing in processor.tokenizer.get_added_vocab():
            self.end_token = self.closing = closing
        bos = processor.tokenizer.bos_token
        self._opening = bos if bos and probe.startswith(bos) else ""

    def _find_content_form(self, role: str) -> None:
        """A list that is written as it is shows as Python's repr, in which the mark is escaped."""
        question, marked = Turn("user", ("?",)), Turn(role, (_MARK,))
        for plain in (False, True):
            self._plain_roles |= {role} if plain else set()
            with contextlib.suppress(BadSample):
                if _MARK in self._render([marked, question] if role == "system" else [question, marked]):
                    return
        self._plain_roles.remove(role)

    def _as_taken(self, messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """From messages whose content is a list of parts."""
        return [
            {**message, "content": "".join(part["text"] for part in message["content"])}
            if message["role"] in self._plain_roles and all("text" in part for part in message["content"])
            else message
            for message in messages
        ]

    def process(self, messages: Sequence[dict[str, Any]]) -> Any:
        """What the processor itself makes of a conversation that ends with a reply."""
        options = (
            {"chat_template": self._processor.chat_template.removesuffix("\n") + self.closing} if self.closing else {}
        )
        return self._processor.apply_chat_template(
            self._as_taken(messages), tokenize=True, return_dict=True, return_tensors="pt", **options
        )

    def render(self, sample: Sample) -> Rendered:
        """A reply runs from the generation prompt through the end token."""
        turns = sample.turns
        if turns[0].role == "document":
            return self._render_document(turns[0])
        if not self._processor.chat_template:
            raise BadSample("is a conversation, and the model has no chat template. Pass one with --chat-template.")
        text = self._render(turns, sample.tools)
        replies = [index for index, turn in enumerate(turns) if turn.role == "assistant" and turn.trained and index]
        return Rendered(text, [self._reply_range(text, sample, index) for index in replies], self._notice(text, sample))

    def prompt(self, sample: Sample) -> tuple[str, str]:
        """The text that asks for the next reply, and the white space that the template puts before a reply."""
        prompt = self._render(sample.turns, sample.tools, add_generation_prompt=True)
        answered = self._render([*sample.turns, Turn("assistant", (_MARK,))], sample.tools)
        between = answered.rpartition(_MARK)[0].removeprefix(prompt)
        return prompt, between if between.isspace() else ""

    def _render_document(self, turn: Turn) -> Rendered:
        """No roles and no frame: only media is written the way the template writes it."""
        text, ranges = self._opening, []
        for part in (*turn.parts, self._processor.tokenizer.eos_token or ""):
            if isinstance(part, str):
                ranges.append((len(text), len(text) + len(part)))
            text += part if isinstance(part, str) else self._media_text(part.kind)
        has_text = any(part.strip() for part in turn.parts if isinstance(part, str))
        return Rendered(text, ranges if has_text and turn.trained else [])

    def _find_media_text(self, kind: str) -> str:
        plain, shown = (self._render([Turn("user", (*media, _MARK))]) for media in ((), (Media(kind, b""),)))
        return shown[slice(*_difference(shown, plain))]

    def _reply_range(self, text: str, sample: Sample, index: int) -> Range:
        turns = sample.turns
        marked = self._render([*turns[:index], Turn("assistant", (_MARK,)), *turns[index + 1 :]], sample.tools)
        content_start, stop = _difference(text, marked)
        if self.end_token and text[stop:].lstrip().startswith(self.end_token):
            stop = text.index(self.end_token, stop) + len(self.end_token)

        prompt = self._render(turns[:index], sample.tools, add_generation_prompt=True)
        # A template that rewrites earlier turns makes the prompt no prefix of the whole.
        start = len(prompt) if text.startswith(prompt) else content_start
        if any(call["function"]["name"] not in text[start:stop] for call in turns[index].tool_calls):
            raise BadSample("has a tool call, and the chat template cannot write one. Pass one with --chat-template.")
        return start, stop

    def _notice(self, text: str, sample: Sample) -> str:
        for turn in sample.turns:
            for part in (*turn.parts, dict(turn.extras).get("reasoning_content", "")):
                if isinstance(part, str) and any(piece.strip() not in text for piece in _THINKING.split(part)):
                    thought = part not in turn.parts or "</think>" in part
                    what = "the reasoning (<think>) of a reply" if thought else f"text of a {turn.role} message"
                    return f"the chat template drops {what}, so the model never sees it"
        if sample.tools and text == self._render(sample.turns):
            return "the chat template drops the `tools`, so the model never sees them"
        return ""

    def _render(self, turns: Sequence[Turn], tools: Sequence[Any] = (), add_generation_prompt: bool = False) -> str:
        closed = turns[-1].role == "assistant" and turns[-1].trained and not add_generation_prompt
        try:
            text = self._processor.apply_chat_template(
                self._as_taken([_message(turn) for turn in turns]),
                tools=list(tools) or None,
                add_generation_prompt=add_generation_prompt,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadSample(f"is rejected by the chat template ({error}).") from None
        return text + self.closing if closed else text


def _message(turn: Turn) -> dict[str, Any]:
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind} for part in turn.parts]
    calls = {"tool_calls": list(turn.tool_calls)} if turn.tool_calls else {}
    return {"role": turn.role, "content": content, **calls, **dict(turn.extras)}


def _difference(text: str, other: str) -> Range:
    """The part of `text` between what both start with and what both end with."""
    start = _shared_start(text, other)
    return start, len(text) - _shared_start(text[start:][::-1], other[start:][::-1])


def _shared_start(text: str, other: str) -> int:
    return bisect.bisect(range(1, len(text) + 1), False, key=lambda length: not other.startswith(text[:length]))
