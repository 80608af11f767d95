"""Made-up rows for --mock-data: random words and pictures, in rows that are sized for one model and one length."""

import io
import random
import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from megamm.errors import BadSample, UserError

_SIZES = (
    *((64, 64), (112, 84), (160, 224), (224, 224), (320, 240), (336, 448), (500, 375), (427, 640)),
    *((640, 480), (512, 512), (800, 600), (960, 320), (768, 1024), (1280, 720)),
)
_WORDS = 1000
_MEDIAN_TOKENS = 512  # of a row's text, unless that is more than an eighth of a pack
_SPARE_TOKENS = 4  # A turn's first word may take a token more than the others, or merge with what is before it.


@dataclass(frozen=True)
class Frame:
    """A kind of row: its picture, if it has one, and how many more words than the least it has room for."""

    jpeg: bytes | None
    room: int


@dataclass(frozen=True)
class MockShape:
    """What all of a run's mock rows are made of."""

    words: tuple[str, ...]
    median_words: float
    frames: tuple[Frame, ...]
    is_chat: bool

    def __str__(self) -> str:
        sizes = sum(frame.jpeg is not None for frame in self.frames)
        return f"random words and images of {sizes} size(s)" if sizes else "random words"


@dataclass(frozen=True)
class MockRows(Sequence[dict[str, Any]]):
    """Each row follows from its number and `seed` alone."""

    shape: MockShape
    seed: str
    rows: int

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: Any) -> Any:
        if not 0 <= index < self.rows:
            raise IndexError(index)
        shape, chance = self.shape, random.Random(name := f"{self.seed} {index}")
        has_image = chance.random() < 3 / 4
        frame = chance.choice([one for one in shape.frames if bool(one.jpeg) == has_image] or shape.frames)
        more = min(frame.room, int(shape.median_words * chance.lognormvariate(0, 1)))
        words = chance.choices(shape.words, k=2 + more)
        return _row(words, frame.jpeg and _with_comment(frame.jpeg, name), shape.is_chat)


def fitted_shape(
    tokenizer: Any, length_of: Callable[[dict[str, Any]], int], seq_length: int, seed: int, is_chat: bool, sees: bool
) -> MockShape:
    """Tries the shortest row of each kind, of which `length_of` gives the tokens, and keeps the kinds that fit."""
    words, word_tokens = _cheapest_words(tokenizer)
    chance, lengths, refusal = random.Random(seed), {}, None
    for jpeg in (None, *(_picture(chance, size) for size in _SIZES if sees)):
        try:
            lengths[jpeg] = length_of(_row([words[0]] * 2, jpeg, is_chat)) + _SPARE_TOKENS
        except BadSample as error:  # Some models take no text alone, and some no very small image.
            refusal = error
    needed = [length for jpeg, length in lengths.items() if jpeg or not sees]
    if not needed:
        raise UserError(f"--mock-data cannot make a row for this model: it {refusal}")
    if min(needed) > seq_length:
        remedy = "Raise it, or have the processor make smaller images" if sees else "Raise it"
        raise UserError(f"--mock-data needs a --seq-length of {min(needed)} or more for this model. {remedy}.")
    frames = [Frame(jpeg, (seq_length - n) // word_tokens) for jpeg, n in lengths.items() if n <= seq_length]
    return MockShape(words, min(_MEDIAN_TOKENS, seq_length / 8) / word_tokens, tuple(frames), is_chat)


def _row(words: Sequence[str], jpeg: bytes | None, is_chat: bool) -> dict[str, Any]:
    if not is_chat:
        return {"text": " ".join(words)}
    asked = 1 + len(words) // 8
    turns = {"user": words[:asked], "assistant": words[asked:]}
    messages = [{"role": role, "content": " ".join(said)} for role, said in turns.items()]
    return {"messages": messages, "images": [{"bytes": jpeg}] if jpeg else []}


def _cheapest_words(tokenizer: Any) -> tuple[tuple[str, ...], int]:
    """Returns words of the vocabulary that all take the same number of tokens, and that number."""
    vocabulary, special = tokenizer.get_vocab(), set(tokenizer.all_special_ids)
    found = (re.fullmatch("[\u2581\u0120]?([a-z]+)", token) for token in sorted(vocabulary, key=vocabulary.get))
    candidates = list(dict.fromkeys([*string.ascii_lowercase, *(match[1] for match in found if match)]))[: 2 * _WORDS]
    alone, twice = (
        tokenizer([" ".join([word] * times) for word in candidates], add_special_tokens=False)["input_ids"]
        for times in (1, 2)
    )
    costs = {
        word: len(two) - len(one)
        for word, one, two in zip(candidates, alone, twice, strict=True)
        if one and special.isdisjoint(two) and abs(len(two) - 2 * len(one)) <= 1 and len(two) > len(one)
    }
    if not costs:
        raise UserError("--mock-data finds no word in Latin letters that this tokenizer writes. Give real data.")
    least = min(costs.values())
    return tuple(word for word, cost in costs.items() if cost == least)[:_WORDS], least


def _picture(chance: random.Random, size: tuple[int, int]) -> bytes:
    """Returns a JPEG of blurred noise, which has about as many bytes to decode as a photograph."""
    width, height = size[0] // 6, size[1] // 6
    noise = Image.frombytes("RGB", (width, height), chance.randbytes(3 * width * height))
    noise.resize(size, Image.Resampling.BILINEAR).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def _with_comment(jpeg: bytes, comment: str) -> bytes:
    """Makes the file unlike any other row's. The tower's cache would otherwise spare work that real data needs."""
    return b"".join([jpeg[:2], b"\xff\xfe", (2 + len(comment)).to_bytes(2), comment.encode(), jpeg[2:]])
