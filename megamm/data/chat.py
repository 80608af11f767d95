"""Renders a conversation with the model's chat template and finds what the model must generate.

Replies are located by rendering variants of the conversation and comparing, never by searching for role
names, which a user's text may contain too.
"""

import os
from collections.abc import Sequence
from typing import Any

import jinja2

from megamm.data.sample import Turn
from megamm.errors import BadSample, UserError

_MARK = "\ue000"  # a private-use character: a reply that no template treats specially


class ChatTemplate:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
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

    def render(self, turns: Sequence[Turn]) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the character range of each reply: from the generation prompt through the end token."""
        text = self._render(turns)
        replies = [index for index, turn in enumerate(turns) if turn.role == "assistant" and index > 0]
        return text, [self._reply_range(text, turns, index) for index in replies]

    def _reply_range(self, text: str, turns: Sequence[Turn], index: int) -> tuple[int, int]:
        marked = self._render([*turns[:index], Turn("assistant", (_MARK,)), *turns[index + 1 :]])
        content_start = len(os.path.commonprefix([text, marked]))
        after = os.path.commonprefix([text[content_start:][::-1], marked[content_start:][::-1]])
        stop = len(text) - len(after)
        if self.end_token and text[stop:].lstrip().startswith(self.end_token):
            stop = text.index(self.end_token, stop) + len(self.end_token)

        prompt = self._render(turns[:index], add_generation_prompt=True)
        # A template that rewrites earlier turns makes the prompt no prefix of the whole.
        return len(prompt) if text.startswith(prompt) else content_start, stop

    def _render(self, turns: Sequence[Turn], add_generation_prompt: bool = False) -> str:
        messages = [
            {
                "role": turn.role,
                "content": [
                    {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind}
                    for part in turn.parts
                ],
            }
            for turn in turns
        ]
        try:
            return self._processor.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)
        except (jinja2.TemplateError, TypeError) as error:
            raise BadSample(f"is rejected by the chat template ({error}).") from None
