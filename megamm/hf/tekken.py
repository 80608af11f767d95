"""Gives a model whose tokenizer is Mistral's tekken.json the usual tokenizer and chat template.

Where mistral-common is installed, transformers loads that file with it. That tokenizer does not say which characters a
token stands for, and its chat template is code. transformers can also convert the file, and mistral-common then writes
its template in Jinja.
"""

import base64
import inspect
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import ProcessorMixin

from megamm.errors import UserError

_FILE = "tekken.json"


def with_converted_tokenizer(loaded: Any, folder: Path) -> Any:
    """`loaded` is the processor or the tokenizer that transformers has made of the folder."""
    is_processor, hears = isinstance(loaded, ProcessorMixin), hasattr(loaded, "feature_extractor")
    tokenizer = loaded.tokenizer if is_processor else loaded
    if getattr(tokenizer, "backend", None) != "mistral_common":
        if hears and (folder / _FILE).exists():
            raise UserError("its processor needs a package for sounds. Run: pip install 'mistral-common[audio]'")
        return loaded
    from transformers.integrations.mistral import convert_tekken_tokenizer

    converted = convert_tekken_tokenizer(str(folder / _FILE))
    if not is_processor:
        return converted
    if "text" not in inspect.signature(loaded).parameters:
        raise UserError(
            "its processor takes a sound and no text. Such a model writes a token for each frame of the sound, and a "
            "row does not say when each word is spoken. Use another model."
        )
    if hears:
        return SoundProcessor(loaded, converted)
    loaded.tokenizer = converted
    return loaded


class SoundProcessor:
    """Takes rendered text with sounds, in place of a processor that takes sounds only in a conversation."""

    def __init__(self, stock: Any, tokenizer: Any) -> None:
        self._stock, self.tokenizer, self.chat_template = stock, tokenizer, tokenizer.chat_template
        self.feature_extractor, self.audio_token = stock.feature_extractor, stock.audio_token
        self.valid_processor_kwargs = stock.valid_processor_kwargs

    def __call__(
        self, text: Sequence[str], audio: Sequence[np.ndarray] = (), add_special_tokens: bool = True, **others: Any
    ) -> dict[str, torch.Tensor]:
        """Takes a batch of one text. `others` can only repeat the model's rate and ask for tensors."""
        (ids,) = self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        places = [place for place, token in enumerate(ids) if token == self._stock.audio_token_id]
        if len(places) != len(audio):
            raise ValueError(f"the text has {len(places)} {self.audio_token} tokens for {len(audio)} sounds")
        sounds = list(map(self._process, audio))
        for place, sound in reversed(list(zip(places, sounds, strict=True))):
            ids[place : place + 1] = sound["input_ids"][0, 2:-1].tolist()  # from between <s>[INST] and [/INST]
        inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
        return inputs | ({"input_features": torch.cat([x["input_features"] for x in sounds])} if sounds else {})

    def _process(self, samples: np.ndarray) -> Any:
        import soundfile

        soundfile.write(file := io.BytesIO(), samples, self.feature_extractor.sampling_rate, "FLOAT", format="WAV")
        part = {"type": "audio", "base64": f"data:audio/wav;base64,{base64.b64encode(file.getvalue()).decode()}"}
        return self._stock.apply_chat_template([{"role": "user", "content": [part]}])

    def apply_chat_template(self, messages: Sequence[dict[str, Any]], **options: Any) -> str:
        """Only renders. mistral-common's template knows a sound by OpenAI's name, and any other by transformers'."""
        if "input_audio" in self.chat_template:
            messages = [{**message, "content": _as_openai(message["content"])} for message in messages]
        return self.tokenizer.apply_chat_template(messages, chat_template=self.chat_template, tokenize=False, **options)

    def save_pretrained(self, folder: Path) -> None:
        self._stock.save_pretrained(folder)
        (folder / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")

    def to_dict(self) -> dict[str, Any]:
        return self._stock.to_dict()


def _as_openai(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [{"type": "input_audio"} if part["type"] == "audio" else part for part in content]
