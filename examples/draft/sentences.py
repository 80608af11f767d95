"""Sentences from a small grammar, for pages whose text a model must read and cannot know."""

import random

_PARTS = (
    ("The", "Our", "Their", "Every"),
    ("old", "young", "tired", "careful", "famous", "quiet"),
    ("farmer", "doctor", "teacher", "sailor", "painter", "driver"),
    ("found", "sold", "carried", "repaired", "painted", "opened"),
    ("a window", "the boat", "two boxes", "a table", "the gate", "some lamps"),
    ("on Monday.", "last year.", "at night.", "in the rain.", "before noon.", "by the river."),
)


def random_sentences(chance: random.Random, count: int) -> str:
    return " ".join(chance.choice(part) for _ in range(count) for part in _PARTS)
