"""Gives a language model's tokenizer the tokens of media, and its chat template a way to place them."""

from collections.abc import Mapping
from typing import Any

import transformers as tf

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def add_media_tokens(tokenizer: Any, *tokens: str) -> list[int]:
    """Returns their ids. The tokenizer also gets a padding token, without which a processor takes no batch."""
    tokenizer.add_tokens(
        [tf.AddedToken(token, normalized=False, special=True) for token in tokens], special_tokens=True
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return [tokenizer.convert_tokens_to_ids(token) for token in tokens]


def chat_template(tokenizer: Any, placeholders: Mapping[str, str], plain_start: str = "") -> str:
    """Returns the tokenizer's template, or a plain one, after a part that turns each message's content into text.

    `placeholders` says what stands for each kind of media. A line break follows it.
    """
    own = tokenizer.chat_template
    if isinstance(own, dict):
        own = own.get("default")
    media = "".join(f"{text + '\n'!r} if part.type == {kind!r} else " for kind, text in placeholders.items())
    return (
        "{%- set joined = namespace(messages=[], text='') -%}"
        "{%- for message in messages -%}"
        "{%- set joined.text = message.content if message.content is string else '' -%}"
        "{%- for part in ([] if message.content is string else message.content or []) -%}"
        "{%- set joined.text = joined.text + (" + media + "part.text) -%}"
        "{%- endfor -%}"
        "{%- set joined.messages = joined.messages + [dict(message, content=joined.text)] -%}"
        "{%- endfor -%}"
        "{%- set messages = joined.messages -%}"
    ) + (own or plain_start + _PLAIN_TEMPLATE)
