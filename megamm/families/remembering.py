"""Lets a command that starts one model many times, in itself or in its forks, examine that model once."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

from megamm.errors import UserError

_memories: list[dict[tuple[Any, str], Any]] = []  # one for each open `remembering`. The outermost is used.


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    _memories.append({})
    try:
        yield
    finally:
        _memories.pop()


def remembered[R](describe: Callable[..., Any]) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """For a function whose result or refusal follows from what `describe` makes of its arguments."""

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        @functools.wraps(function)
        def recall(*arguments: Any) -> R:
            if not _memories:
                return function(*arguments)
            known, key = _memories[0], (function, hashlib.sha256(repr(describe(*arguments)).encode()).hexdigest())
            if key not in known:
                try:
                    known[key] = function(*arguments)
                except UserError as error:
                    known[key] = error
            if isinstance(known[key], UserError):
                raise known[key]
            return known[key]

        return recall

    return decorate


def describe_config(config: Any) -> Any:
    """Leaves out the folder, which a copy does not share."""
    return type(config), {name: value for name, value in config.to_dict().items() if name != "_name_or_path"}


def describe_processor(processor: Any) -> list[Any]:
    """Returns all that a row's tokens depend on."""
    return [processor.to_dict(), processor.chat_template, processor.tokenizer.backend_tokenizer.to_str()]
