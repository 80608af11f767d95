"""A metric that is fair to the model before training, which answers in sentences."""

import re

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
DIGIT = re.compile(rf"\b(\d|{'|'.join(NAMES)})\b")


def accuracy(prediction: str, reference: str) -> bool:
    """A reply counts if the first digit that it names, as a figure or a word, is the right one."""
    named, right = DIGIT.search(prediction.lower()), reference.rstrip(".")
    return named is not None and named[1] in (right, NAMES[int(right)])
