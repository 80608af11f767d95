"""A sample's text under the model's chat template, with the characters that are supervised."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from megamm.data.encoding.chat.differences import Range
from megamm.data.encoding.chat.ending import Ending
from megamm.data.encoding.chat.masks import pieces, without
from megamm.data.encoding.chat.renderer import MARK, MARKED_REPLY, QUESTION, Renderer
from megamm.data.encoding.chat.replies import Reply, ReplyFinder
from megamm.data.sample import MaskedText, Sample, Turn
from megamm.errors import BadSample


class Rendered(NamedTuple):
    text: str
    supervised: list[Range]
    notice: str = ""  # what the template left out


class ChatTemplate:
    def __init__(self, processor: Any, closing: str = "", empty_system: bool = False) -> None:
        """`closing` and `empty_system` are a `Family`'s."""
        self._processor, tokenizer = processor, processor.tokenizer
        self.end_token: str = tokenizer.eos_token or ""  # what a model that is trained with this template stops at
        self._opening = ""
        if not processor.chat_template:  # a base language model, which takes only documents
            return
        self._render = Renderer(processor, empty_system)
        self._ending = Ending(self._render, tokenizer, closing)
        self._find_replies = ReplyFinder(self._render, self._ending)
        self.end_token = self._ending.token
        if tokenizer.bos_token and self._render.turns(QUESTION, MARKED_REPLY).startswith(tokenizer.bos_token):
            self._opening = tokenizer.bos_token

    def process(self, messages: Sequence[dict[str, Any]]) -> Any:
        """Returns what the processor itself makes of a conversation that ends with a reply, with all its end tokens."""
        ended = []
        for message in messages:
            lacks_end = self._ending.lacks_last if message is messages[-1] else self._ending.lacks_between
            if message["role"] == "assistant" and lacks_end:
                *parts, last = message["content"]
                ended.append({**message, "content": [*parts, {**last, "text": last["text"] + self.end_token}]})
            else:
                ended.append(message)
        return self._processor.apply_chat_template(
            self._render.as_taken(ended), tokenize=True, return_dict=True, return_tensors="pt"
        )

    def render(self, sample: Sample) -> Rendered:
        if sample.is_document:
            return self._render_document(sample.turns[0])
        self._require_template()
        text = self._render(sample)
        notice = "; ".join(self._notices(text, sample))
        return Rendered(*_ended(text, self._find_replies(text, sample)), notice)

    def prompt(self, sample: Sample) -> tuple[str, str]:
        """Returns the text that asks for the next reply, and the white space that the template puts before a reply."""
        self._require_template()
        prompt = self._render(sample, add_generation_prompt=True)
        answered = self._render(replace(sample, turns=(*sample.turns, MARKED_REPLY)))
        between = answered.rpartition(MARK)[0].removeprefix(prompt)
        return prompt, between if between.isspace() else ""

    def media_text(self, kind: str) -> str:
        """Returns the placeholder of a media item, with the frame that the template puts around it."""
        return self._render.media_text(kind)

    def _require_template(self) -> None:
        if not self._processor.chat_template:
            raise BadSample("is a conversation, and the model has no chat template. Pass one with --chat-template.")

    def _render_document(self, turn: Turn) -> Rendered:
        """Renders a document, which has no roles and no frame. Only its media is written as the template writes it."""
        written = [part if isinstance(part, str) else self.media_text(part.kind) for part in turn.parts]
        text = "".join([self._opening, *written, self._processor.tokenizer.eos_token or ""])
        masked, place = [], len(self._opening)
        for part in written:
            if isinstance(part, MaskedText):
                masked.append((place, place + len(part)))
            place += len(part)
        has_text = any(part.strip() for part in turn.parts if type(part) is str)
        return Rendered(
            text, without(text, (len(self._opening), len(text)), masked) if has_text and turn.trained else []
        )

    def _notices(self, text: str, sample: Sample) -> Iterator[str]:
        if what := _first_dropped(text, sample.turns):
            yield f"the chat template drops {what}, so the model never sees it"
        if sample.tools and text == self._render(replace(sample, tools=())):
            yield "the chat template drops the `tools`, so the model never sees them"
        if unread := [name for name in sample.template_kwargs if not self._render.reads(name)]:
            yield f"the chat template does not read `{min(unread)}` of the `chat_template_kwargs`, so it has no effect"


def _first_dropped(text: str, turns: Sequence[Turn]) -> str:
    place = 0
    for turn in turns:
        for number, part in enumerate((dict(turn.extras).get("reasoning_content", ""), *turn.parts)):
            if not isinstance(part, str):
                continue
            for piece in pieces(part):
                if piece in ("<think>", "</think>"):
                    continue
                # From the last piece on, as a search from the start for each would be slow in a long conversation.
                if (found := text.find(piece, place)) >= 0:
                    place = found
                elif piece not in text:
                    is_thought = number == 0 or "</think>" in str(part)
                    return "the reasoning (<think>) of a reply" if is_thought else f"text of a {turn.role} message"
    return ""


def _ended(text: str, replies: Sequence[Reply]) -> tuple[str, list[Range]]:
    """Returns the text with the end tokens that its replies lack, and what is supervised in that."""
    segments, supervised, done, added = [], [], 0, 0
    for reply in replies:
        *spans, (start, stop) = reply.moved(added).supervised
        supervised += [*spans, (start, stop + len(reply.missing))]
        if reply.missing:
            segments += [text[done : reply.stop], reply.missing]
            done, added = reply.stop, added + len(reply.missing)
    return "".join([*segments, text[done:]]), supervised
