"""What start-up finds wrong with a command line. It goes on looking, so that one message names everything."""

from collections.abc import Iterable
from typing import NamedTuple

from megamm.errors import UserError


class Refusal(NamedTuple):
    text: str
    to_change: tuple[str, ...] = ()  # flags that are to stay, with another value
    to_remove: tuple[str, ...] = ()  # flags that may go, which can leave others without what they need


class FlagsDoNotFit(UserError):
    """Names `flags` that may all have to change, and on whose values the rest of the same check depends."""

    def __init__(self, message: str, flags: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.flags = tuple(flags)


def raise_any(refusals: Iterable[Refusal]) -> None:
    texts = list(dict.fromkeys(refusal.text for refusal in refusals))
    if len(texts) == 1:
        raise UserError(texts[0])
    if texts:
        lines = "".join("\n- " + text.replace("\n", "\n  ") for text in texts)
        raise UserError(f"the command line needs {len(texts)} changes:{lines}")
